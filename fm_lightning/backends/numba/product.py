"""A matrix product that skips the zeros of its left side.

Behind a ReLU and dropout, about two in three units are 0, and so are their gradients. BLAS
multiplies them all the same, and a sparse format takes longer to build than the product does.
"""

from typing import Any

import numpy as np
from numba import int64, prange, uint64
from numpy import ndarray

from fm_lightning.backends.numba.compiling import inner, kernel
from fm_lightning.backends.numba.vectors import CACHE_LINE, load, store

LOW, HIGH = 64, 16
WIDTH = LOW + HIGH
"""Columns that are summed at once, as two vectors that leave AVX2 a few registers to spare.
The right side must have at least as many."""
DEPTH = 80
"""Rows of the right side that are used at once, which then fit in the first-level cache."""
HEIGHT = 256
"""Rows of the left side that are used at once, whose sums then fit in the second-level cache."""


@kernel(parallel=True)
def multiply(zeros: Any, threads: int, left: ndarray, right: ndarray, out: ndarray) -> None:
    """out = left @ right, the same for any number of threads. `zeros` are LOW and HIGH long."""
    for thread in prange(threads):
        start = len(left) * int64(thread) // threads
        stop = len(left) * (int64(thread) + 1) // threads
        _multiply_rows(zeros, left, right, out, start, stop)


@inner
def _multiply_rows(
    zeros: Any, left: ndarray, right: ndarray, out: ndarray, start: int, stop: int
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
            _list_nonzeros(left, top, height, first, depth, (places, amounts, ends))
            for strip in range(strips):
                column = min(strip * WIDTH, columns - WIDTH)  # The last overlaps its neighbour.
                for place in range(depth):
                    taken = _load(flat_right, (first + place) * columns + column, zeros)
                    _store(panel, place * WIDTH, taken)
                for row in range(height):
                    kept = (strip * HEIGHT + row) * WIDTH
                    low, high = _load(sums, kept, zeros) if first else zeros
                    for at in range(ends[row], ends[row + 1]):
                        more, amount = _load(panel, places[at], zeros), amounts[at]
                        low, high = low + more[0] * amount, high + more[1] * amount
                    if first + depth < inputs:
                        _store(sums, kept, (low, high))
                    else:
                        _store(flat_out, (top + row) * columns + column, (low, high))


@inner
def _load(flat: ndarray, start: int, like: Any) -> Any:
    return load(flat, start, like[0]), load(flat, int64(start) + LOW, like[1])


@inner
def _store(flat: ndarray, start: int, vectors: Any) -> None:
    store(flat, start, vectors[0])
    store(flat, start + LOW, vectors[1])


@inner
def _list_nonzeros(
    left: ndarray, top: int, height: int, first: int, depth: int, found: tuple[ndarray, ...]
) -> None:
    """Of a block of `left`: row r's are from ends[r] up to ends[r + 1].

    A place is where its row of the panel starts. The loop has no branch, for speed.
    """
    (places, amounts, ends), count = found, uint64(0)
    for row in range(height):
        for place in range(uint64(depth)):
            amount = left[uint64(top + row), uint64(first) + place]
            places[count], amounts[count] = place * uint64(WIDTH), amount
            count += uint64(amount != 0)
        ends[row + 1] = count


@inner
def _aligned(rows: int) -> ndarray:
    """A buffer for that many rows of WIDTH, which starts on a cache line."""
    buffer = np.empty(rows * WIDTH + CACHE_LINE, np.float32)
    start = -int64(buffer.ctypes.data) % CACHE_LINE // buffer.itemsize
    return buffer[start : start + rows * WIDTH]
