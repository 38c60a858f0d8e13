"""Many steps of a plain FM in one call. Lightning and autograd cost more than a step does."""

from typing import Any

import numpy as np
from numba import float32

from fm_lightning.backends.numba.arrays import Adagrad, Slots, ThreadScratch, Weights, rows_of
from fm_lightning.backends.numba.compiling import kernel
from fm_lightning.backends.numba.lookup import look_up
from fm_lightning.backends.numba.update import update


@kernel(parallel=False)
def train(
    zero: Any,
    batch_size: int,
    slots: Slots,
    values: Any,
    labels: np.ndarray,
    weights: np.ndarray,
    logistic: bool,
    table: Weights,
    adagrad: Adagrad,
    scratch: ThreadScratch,
    totals: np.ndarray,
    outputs: np.ndarray,
) -> float:
    """Take a step on each `batch_size` rows, fill `outputs`, and return the mean penalty.

    A short last batch counts for its share of a full one, as in `Batch.fullness`.
    """
    sums = np.empty((4, batch_size), np.float32)
    penalty = 0.0
    for start in range(0, len(labels), batch_size):
        stop = min(start + batch_size, len(labels))
        some = Slots(slots.indices[start:stop], slots.bounds, slots.first)
        their = rows_of(values, start, stop)
        look_up(zero, len(scratch.starts), some, their, table, None, sums, totals, None)

        gradients = np.empty((3, stop - start), np.float32)
        fullness = float32((stop - start) / batch_size)
        scale = fullness / max(weights[start:stop].sum(), float32(1e-38))
        for row in range(stop - start):
            raw = outputs[start + row] = sums[0, row] + sums[1, row]
            score = float32(1) / (float32(1) + np.exp(-raw)) if logistic else raw
            gradients[2, row] = weights[start + row] * scale
            error = score - labels[start + row]
            gradients[0, row] = gradients[1, row] = gradients[2, row] * error
        charged = update(zero, some, their, gradients, totals, None, table, adagrad, scratch)
        penalty += charged * batch_size
    return penalty / len(labels)
