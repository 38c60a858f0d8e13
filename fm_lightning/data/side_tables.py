"""Tables of users or of items, whose rows other rows refer to by an id."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fm_lightning.features.parsing import as_ids
from fm_lightning.features.records import Column, Records


def ids_of(column: Column) -> pa.Array:
    """The distinct values as ids, none of which may be blank."""
    ids = as_ids(column.values)
    if (blank := pc.equal(ids, "")).true_count:
        column.refuse(blank.to_numpy(zero_copy_only=False), "where an id is needed.")
    return ids


def own_ids(table: Records, key: str) -> pa.Array:
    """Each row's id. No id may have two rows."""
    column = table[key]
    ids = ids_of(column).take(column.codes)
    if (again := find(ids, ids) != np.arange(len(ids))).any():
        by_row = replace(column, values=ids, codes=np.arange(len(ids)))
        by_row.refuse(again, "which an earlier row has too. Give each id one row.")
    return ids


def find(wanted: pa.Array, ids: pa.Array) -> np.ndarray:
    """Where each is among the ids, or -1."""
    return pc.index_in(wanted, ids).fill_null(-1).to_numpy()
