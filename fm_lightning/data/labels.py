"""A column as labels."""

import numpy as np

from fm_lightning.features.parsing import as_ids
from fm_lightning.features.records import Column


def as_labels(column: Column) -> np.ndarray:
    """Whether each row is positive."""
    texts = as_ids(column.values).to_numpy(zero_copy_only=False)
    if (bad := ~np.isin(texts, ["0", "1"])).any():
        column.refuse(bad, "which is not a label: 0 or 1.")
    return np.asarray(texts == "1")[column.codes]
