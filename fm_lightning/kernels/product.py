"""A matrix product that skips the zeros of its left side.

Behind a ReLU and dropout, about two in three units are 0, and so are their gradients. BLAS
multiplies them all the same, and a sparse format takes longer to build than the product does.
"""

from typing import Any

import numpy as np
from numba import int64, prange, uint64

from fm_lightning.kernels.compiling import inner, kernel
from fm_lightning.kernels.vectors import CACHE_LINE, load, store

WIDTH = 64
"""Columns that are summed at once, in registers. The right side must have at least as many."""
DEPTH = 100
"""Rows of the right side that are used at once, which then fit in the first-level cache."""
HEIGHT = 256
"""Rows of the left side that are used at once, whose sums then fit in the second-level cache."""


@kernel(parallel=True)
def multiply(zero: Any, threads: int, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """out = left @ right, the same for any number of threads. `zero` has the length WIDTH."""
    for thread in prange(threads):
        start = len(left) * int64(thread) // threads
        stop = len(left) * (int64(thread) + 1) // threads
        _multiply_rows(zero, left, right, out, start, stop)


@inner
def _multiply_rows(
    zero: Any, left: np.ndarray, right: np.ndarray, out: np.ndarray, start: int, stop: int
) -> None:
    inputs, columns = right.shape
    flat_right, flat_out = right.ravel(), out.ravel()
    strips = -(-columns // WIDTH)
    panel, sums = _aligned(DEPTH), _aligned(strips * HEIGHT)
    places, amounts = np.empty(HEIGHT * DEPTH, np.uint32), np.empty(HEIGHT * DEPTH, np.float32)
    ends = np.zeros(1 + HEIGHT, np.uint64)
    for top in range(start, stop, HEIGHT):
        height = min(HEIGHT, stop - top)
        for first in range(0, inputs, DEPTH):
            depth = min(DEPTH, inputs - first)
            _list_nonzeros(left, top, height, first, depth, places, amounts, ends)
            for strip in range(strips):
                column = min(strip * WIDTH, columns - WIDTH)  # The last overlaps its neighbour.
                for place in range(depth):
                    store(panel, place, load(flat_right, (first + place) * columns + column, zero))
                for row in range(height):
                    summed = load(sums, strip * HEIGHT + row, zero) if first else zero
                    for at in range(ends[row], ends[row + 1]):
                        summed += load(panel, places[at], zero) * amounts[at]
                    if first + depth < inputs:
                        store(sums, strip * HEIGHT + row, summed)
                    else:
                        store(flat_out, (top + row) * columns + column, summed)


@inner
def _list_nonzeros(
    left: np.ndarray,
    top: int,
    height: int,
    first: int,
    depth: int,
    places: np.ndarray,
    amounts: np.ndarray,
    ends: np.ndarray,
) -> None:
    """Of a block of `left`: row r's are from ends[r] up to ends[r + 1]. No branch, for speed."""
    count = uint64(0)
    for row in range(height):
        for place in range(uint64(depth)):
            amount = left[uint64(top + row), uint64(first) + place]
            places[count], amounts[count] = place, amount
            count += uint64(amount != 0)
        ends[row + 1] = count


@inner
def _aligned(rows: int) -> np.ndarray:
    """A matrix of WIDTH columns that starts on a cache line."""
    room = np.empty(rows * WIDTH + CACHE_LINE, np.float32)
    start = -int64(room.ctypes.data) % CACHE_LINE // room.itemsize
    return room[start : start + rows * WIDTH].reshape(rows, WIDTH)
