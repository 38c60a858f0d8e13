"""What the kernels are handed. Indices are unsigned, which spares Numba a test for each."""

from typing import NamedTuple

import numpy as np
from numba import float32, int64, uint64

from fm_lightning.backends.numba.compiling import lean


class Cells(NamedTuple):
    """A batch's features. What it lacks is an empty array, so one compiled kernel takes all."""

    indices: np.ndarray
    values: np.ndarray
    items: np.ndarray
    item_values: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    first: int
    """The first field that has vectors. At rank 0 none has, and there is one chunk all the same."""


class Weights(NamedTuple):
    """The table's parameters. Like any array of vectors here, `factors` has a row for each chunk.

    A vector is cut into chunks as wide as the kernel's SIMD type, and the last is filled with 0.
    """

    linear: np.ndarray
    factors: np.ndarray
    chunks: np.uint64


class Adagrad(NamedTuple):
    """All that a step needs besides the weights and their gradients."""

    linear_squares: np.ndarray
    factor_squares: np.ndarray
    charges: np.ndarray
    paired: int
    """The first feature that has a vector."""
    rate: np.float32
    epsilon: np.float32
    factor_rate: np.float32


class ThreadScratch(NamedTuple):
    """Each thread's fields, and a buffer in which it sums their features' gradients.

    Between updates, `places`, `vectors` and `scalars` are all zero.
    """

    fields: np.ndarray
    """Thread t has the fields from fields[t] up to fields[t + 1]."""
    starts: np.ndarray
    """Thread t's buffer begins at starts[t], which is never 0."""
    places: np.ndarray
    """For each feature, where it is in the buffer; 0 for nowhere."""
    features: np.ndarray
    vectors: np.ndarray
    scalars: np.ndarray


@lean
def run_of(cells: Cells, row: int, run: int) -> tuple[np.ndarray, np.ndarray, int]:
    """The indices and values of a run of cells, and the first of them that has a vector.

    A row's run 0 is its single-valued fields, and each of its lists is one more.
    """
    if run == 0:
        return cells.indices[row], cells.values[row], uint64(cells.first)
    start, stop = cells.starts[row, uint64(run - 1)], cells.stops[row, uint64(run - 1)]
    paired = cells.first < cells.indices.shape[1] + run
    return cells.items[start:stop], cells.item_values[start:stop], uint64(0 if paired else 2**31)


@lean
def value_at(values: np.ndarray, at: int) -> float:
    return values[at] if len(values) else float32(1)


@lean
def field_of(cells: Cells, row: int, run: int, at: int) -> int:
    """Where a cell's field is among the vectors of all rows' fields."""
    singles = cells.indices.shape[1]
    field = singles + run - 1 if run else int64(at)
    return uint64(
        int64(row) * (singles + cells.starts.shape[1] - cells.first) + field - cells.first
    )
