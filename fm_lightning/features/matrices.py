"""A sparse matrix as one column of a table: each row is a list of indices and their values."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
from scipy import sparse

LIBSVM, LIBFFM = "libsvm features", "libffm features"
"""The column's names."""
FIELD_BITS = 40
"""libffm's field f and index i make the index f × 2^40 + i."""
STRIP = 2000
PARTS = ["matrix index", "matrix value"]


def is_matrix(kind: pa.DataType) -> bool:
    return pa.types.is_large_list(kind) and getattr(kind.value_type, "names", None) == PARTS


def as_column(matrix: sparse.csr_array) -> pa.Array:
    """Each row's indices ascend, and values of one index are added up.

    If all values are 1, they are left out, which halves what is cached.
    """
    if not (matrix.has_canonical_format and matrix.data.all()):
        matrix = matrix.astype(np.float32)
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
    ones = (matrix.data == 1).all()
    values = pa.nulls(matrix.nnz) if ones else matrix.data.astype(np.float32, copy=False)
    cells = pa.StructArray.from_arrays([matrix.indices, values], PARTS)
    return pa.LargeListArray.from_arrays(matrix.indptr.astype(np.int64), cells)


def as_matrix(column: pa.Array | pa.ChunkedArray) -> sparse.csr_array:
    """It shares the column's memory."""
    indices, values, starts = as_cells(column)
    parts = np.ones(len(indices), np.float32) if values is None else values, indices, starts
    return sparse.csr_array(parts, (len(column), np.iinfo(indices.dtype).max))


def as_cells(
    column: pa.Array | pa.ChunkedArray,
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """All indices, their values unless all are 1, and the rows' bounds among them."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    (indices, values), starts = column.flatten().flatten(), column.offsets.to_numpy()
    starts = (starts - starts[0]).astype(indices.type.to_pandas_dtype())
    return indices.to_numpy(), None if values.type == pa.null() else values.to_numpy(), starts


def join_matrices(pieces: Sequence[pa.Array]) -> pa.Array:
    if len({each.type for each in pieces}) == 1:
        return pa.concat_arrays(pieces)
    matrices = list(map(as_matrix, pieces))
    width = max(each.shape[1] for each in matrices)
    for each in matrices:
        each.resize(each.shape[0], width)
    return as_column(sparse.vstack(matrices, "csr"))


class Grid:
    """A matrix whose rows all have as many cells, each with the value 1."""

    def __init__(self, by_row: np.ndarray) -> None:
        self.by_row = by_row
        # Folding 64 rows into one gives NumPy long lines to compare.
        whole, cells = len(by_row) // 64 * 64, by_row.shape[1]
        folded = by_row[:whole].reshape(-1, 64 * cells) if whole else by_row
        ends = np.vstack([folded.min(0), folded.max(0)]).reshape(-1, cells)
        ends = np.vstack([ends, by_row[whole:]])
        self.ranges = np.stack([ends.min(0), ends.max(0)])
        """(2, cells of a row): the lowest and the highest index at each place."""

    @cached_property
    def by_place(self) -> np.ndarray:
        """(cells of a row, rows). It is turned over in strips, which stay in the cache."""
        turned = np.empty(self.by_row.shape[::-1], self.by_row.dtype)
        for start in range(0, len(self.by_row), STRIP):
            turned[:, start : start + STRIP] = self.by_row[start : start + STRIP].T
        return turned


def as_grid(column: pa.Array | pa.ChunkedArray) -> Grid | None:
    indices, values, starts = as_cells(column)
    if not len(indices) or np.ptp(np.diff(starts)) or not (values is None or (values == 1).all()):
        return None
    return Grid(indices.reshape(len(column), -1))
