"""Many steps of a plain FM in one call. Lightning and autograd cost more than a step does."""

from typing import Any

import numpy as np
from numba import float32, int64, prange, uint64

from fm_lightning.backends.numba.arrays import Adagrad, Cells, ThreadScratch, Weights
from fm_lightning.backends.numba.compiling import kernel, lean
from fm_lightning.backends.numba.lookup import Outputs, look_up
from fm_lightning.backends.numba.update import Gradients, step_weight, update
from fm_lightning.backends.numba.vectors import LANES, will_read

AHEAD = 12
"""How many rows ahead they are prefetched."""


@kernel(parallel=False)
def train(
    zero: Any,
    cells: Cells,
    order: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    logistic: bool,
    bias: tuple[np.ndarray, np.ndarray],
    table: Weights,
    adagrad: Adagrad,
    scratch: ThreadScratch,
    buffers: Outputs,
    outputs: np.ndarray,
    penalties: np.ndarray,
) -> None:
    """Take a step on each batch of rows. Fill in each row's output and each step's penalty.

    A short last batch, and its penalty, count for their share, as in `Batch.fullness`.

    Args:
        order: As `Batch.order`, or empty if the cells are in order already.
        bias: The bias and its summed squares.
        buffers: For the lookup of one batch, which gives the batch size.
    """
    sums, totals, no_fields = buffers
    batch_size = sums.shape[1]
    indices = np.empty((batch_size, cells.indices.shape[1]), np.uint32)
    values = np.empty((batch_size, cells.values.shape[1]), np.float32)
    for step, start in enumerate(range(0, len(labels), batch_size)):
        stop = min(start + batch_size, len(labels))
        rows = cells.indices[start:stop], cells.values[start:stop]
        if len(order):
            rows = indices[: stop - start], values[: stop - start]
            _gather(len(scratch.starts), order[start:stop], (cells.indices, cells.values), rows)
        lists = cells.items, cells.item_values, cells.starts[start:stop], cells.stops[start:stop]
        some = Cells(*rows, *lists, cells.first)
        look_up(zero, len(scratch.starts), some, table, adagrad.charges[:0], buffers)

        by_row = np.empty((3, stop - start), np.float32)
        fullness = float32((stop - start) / batch_size)
        scale = fullness / max(weights[start:stop].sum(), float32(1e-38))
        for row in range(stop - start):
            raw = outputs[start + row] = bias[0][0] + sums[0, row] + sums[1, row]
            score = float32(1) / (float32(1) + np.exp(-raw)) if logistic else raw
            by_row[2, row] = weights[start + row] * scale
            by_row[0, row] = by_row[1, row] = by_row[2, row] * (score - labels[start + row])
        gradients = Gradients(by_row, no_fields, totals)
        penalties[step] = update(zero, some, gradients, table, adagrad, scratch)
        step_weight(bias[0], bias[1], uint64(0), by_row[0].sum(), adagrad.rate, adagrad.epsilon)


@kernel(parallel=True)
def _gather(threads: int, order: np.ndarray, sources: Any, targets: Any) -> None:
    """One step's rows stay in the cache, where those of a whole call would not."""
    (indices, values), (their_indices, their_values) = sources, targets
    for thread in prange(threads):
        start = len(order) * int64(thread) // threads
        stop = len(order) * (int64(thread) + 1) // threads
        _copy_rows(order[start:stop], indices, their_indices[start:stop])
        _copy_rows(order[start:stop], values, their_values[start:stop])


@lean
def _copy_rows(order: np.ndarray, source: np.ndarray, target: np.ndarray) -> None:
    width = source.shape[1]
    for row in range(len(order) if width else 0):
        later = source[order[min(row + AHEAD, len(order) - 1)]]
        here, there = target[row], source[order[row]]
        for at in range(0, width + LANES - 1, LANES):
            will_read(later, min(at, width - 1), at)
        for cell in range(uint64(width)):
            here[cell] = there[cell]
