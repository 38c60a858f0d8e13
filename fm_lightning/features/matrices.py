"""A sparse matrix as one column of a table: each row is a list of indices and their values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

LIBSVM, LIBFFM = "libsvm features", "libffm features"
"""The column's names."""
FIELD_BITS = 40
"""libffm's field f and index i make the index f × 2^40 + i."""
PARTS = ["matrix index", "matrix value"]


def is_matrix(kind: pa.DataType) -> bool:
    return pa.types.is_large_list(kind) and getattr(kind.value_type, "names", None) == PARTS


def as_column(matrix: sparse.csr_array) -> pa.Array:
    """Each row's indices ascend, and values of one index are added up."""
    if not (matrix.has_canonical_format and matrix.data.all()):
        matrix = matrix.copy()
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
    cells = [matrix.indices, matrix.data.astype(np.float32, copy=False)]
    starts = matrix.indptr.astype(np.int64)
    return pa.LargeListArray.from_arrays(starts, pa.StructArray.from_arrays(cells, PARTS))


def as_matrix(column: pa.Array | pa.ChunkedArray) -> sparse.csr_array:
    """It shares the column's memory."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    indices, values = (each.to_numpy() for each in column.flatten().flatten())
    starts = column.offsets.to_numpy()
    starts = (starts - starts[0]).astype(indices.dtype)
    return sparse.csr_array((values, indices, starts), (len(column), np.iinfo(indices.dtype).max))


def join_matrices(pieces: Sequence[pa.Array]) -> pa.Array:
    widest = max((each.type for each in pieces), key=lambda kind: kind.value_type[0].type.bit_width)
    return pa.concat_arrays([each if each.type == widest else each.cast(widest) for each in pieces])


class Grid(NamedTuple):
    """A matrix whose rows all have as many cells, each with the value 1."""

    indices: np.ndarray
    """(cells of a row, rows)."""
    ranges: np.ndarray
    """(2, cells of a row): the lowest and the highest index at each place."""


def as_grid(matrix: sparse.csr_array) -> Grid | None:
    if not matrix.nnz or np.ptp(np.diff(matrix.indptr)) or not (matrix.data == 1).all():
        return None
    by_row = matrix.indices.reshape(matrix.shape[0], -1)
    return Grid(by_row.T, np.stack([by_row.min(0), by_row.max(0)]))
