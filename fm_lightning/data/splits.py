"""Which rows train, which validate and which test."""

from typing import Literal, NamedTuple

import numpy as np

from fm_lightning.errors import InputError
from fm_lightning.features.records import Records

TEST_SHARE, VAL_SHARE = 0.2, 0.1
SEED = 42

Split = Literal["random", "tail"]


class Parts(NamedTuple):
    """Row numbers."""

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray


def split_rows(records: Records, split: Split) -> Parts:
    """Hold out a fifth of the rows for testing, and a tenth of the rest for validation."""
    if len(records) < 3:
        raise InputError(
            f"{records.place(len(records) - 1)}: too few rows to train, validate and test on."
        )
    rest, test = hold_out(np.arange(len(records)), TEST_SHARE, split)
    return Parts(*hold_out(rest, VAL_SHARE, split), test)


def hold_out(rows: np.ndarray, share: float, split: Split) -> tuple[np.ndarray, np.ndarray]:
    from sklearn.model_selection import train_test_split

    kept, held = train_test_split(
        rows, test_size=share, random_state=SEED, shuffle=split == "random"
    )
    return kept, held
