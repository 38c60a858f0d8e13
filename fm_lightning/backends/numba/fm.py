"""Many steps of a plain FM in one call. Lightning and autograd cost more than a step does."""

from typing import Any

import numpy as np
from numba import float32, uint64

from fm_lightning.backends.numba.arrays import Adagrad, Cells, ThreadScratch, Weights, rows_of
from fm_lightning.backends.numba.compiling import kernel
from fm_lightning.backends.numba.lookup import Outputs, look_up
from fm_lightning.backends.numba.update import Gradients, step_weight, update


@kernel(parallel=False)
def train(
    zero: Any,
    cells: Cells,
    labels: np.ndarray,
    weights: np.ndarray,
    logistic: bool,
    bias: tuple[np.ndarray, np.ndarray],
    table: Weights,
    adagrad: Adagrad,
    scratch: ThreadScratch,
    buffers: Outputs,
    outputs: np.ndarray,
) -> float:
    """Take a step on each batch of rows, fill `outputs`, and return the mean penalty.

    A short last batch counts for its share of a full one, as in `Batch.fullness`.

    Args:
        bias: The bias and its summed squares.
        buffers: For the lookup of one batch, which gives the batch size.
    """
    sums, totals, no_fields = buffers
    batch_size, penalty = sums.shape[1], 0.0
    for start in range(0, len(labels), batch_size):
        stop = min(start + batch_size, len(labels))
        some = rows_of(cells, start, stop)
        look_up(zero, len(scratch.starts), some, table, adagrad.inverse_frequency[:0], buffers)

        by_row = np.empty((3, stop - start), np.float32)
        fullness = float32((stop - start) / batch_size)
        scale = fullness / max(weights[start:stop].sum(), float32(1e-38))
        for row in range(stop - start):
            raw = outputs[start + row] = bias[0][0] + sums[0, row] + sums[1, row]
            score = float32(1) / (float32(1) + np.exp(-raw)) if logistic else raw
            by_row[2, row] = weights[start + row] * scale
            by_row[0, row] = by_row[1, row] = by_row[2, row] * (score - labels[start + row])
        gradients = Gradients(by_row, no_fields, totals)
        penalty += update(zero, some, gradients, table, adagrad, scratch) * batch_size
        step_weight(bias[0], bias[1], uint64(0), by_row[0].sum(), adagrad.rate, adagrad.epsilon)
    return penalty / len(labels)
