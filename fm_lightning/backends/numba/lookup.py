"""The forward kernel: from a batch's indices to each row's sums, in parallel over rows."""

from typing import Any

import numpy as np
from numba import float32, int64, prange, uint64

from fm_lightning.backends.numba.arrays import Slots, Weights, value_at
from fm_lightning.backends.numba.compiling import inner, kernel, serial
from fm_lightning.backends.numba.vectors import load, store, total, will_read

AHEAD = 4
"""How many rows ahead the table is prefetched."""


@kernel(parallel=True)
def look_up(
    zero: Any,
    threads: int,
    slots: Slots,
    values: Any,
    table: Weights,
    inverse_frequency: Any,
    sums: np.ndarray,
    totals: np.ndarray,
    fields: Any,
) -> None:
    """Fill the last three arguments. `values`, `inverse_frequency` and `fields` may be None.

    Args:
        sums: (4, rows): the linear part, the pairs, and the penalties on weights and factors.
        totals: (rows, rank): Σ x_i v_i.
        fields: (rows × fields, rank): Σ x_i v_i within each field.
    """
    for thread in prange(threads):
        start = len(slots.indices) * int64(thread) // threads
        stop = len(slots.indices) * (int64(thread) + 1) // threads
        _sum_rows(zero, (start, stop), slots, values, table, inverse_frequency, (sums, totals))
        _sum_fields(zero, start, stop, slots, values, table.factors, fields)


look_up_alone = serial(look_up)
"""The same without Numba's pool, which neither a forked child nor two callers may enter."""


@inner
def _sum_rows(
    zero: Any, span: Any, slots: Slots, values: Any, table: Weights, inverse_frequency: Any, to: Any
) -> None:
    (start, stop), (sums, totals) = span, to
    (indices, bounds, first), (bias, linear, factors) = slots, table
    paired, width = bounds[first], bounds[-1]
    for row in range(uint64(start), uint64(stop)):
        later = uint64(min(int64(row) + AHEAD, stop - 1))
        weighted = weight_penalty = charge = float32(0)
        summed = squared = factor_penalty = zero
        for slot in range(width):
            index, x = indices[row, slot], value_at(values, row, slot)
            will_read(linear, indices[later, slot], x)
            weight = linear[index]
            weighted += weight * x
            if inverse_frequency is not None:
                charge = inverse_frequency[index] * float32(x != 0)
                weight_penalty += weight * weight * charge
            if slot >= paired:
                will_read(factors, indices[later, slot], zero)
                vector = load(factors, index, zero)
                square = vector * vector
                summed += vector * x
                squared += square * (x * x)
                if inverse_frequency is not None:
                    factor_penalty += square * charge
        store(totals, row, summed)
        sums[0, row] = bias[0] + weighted
        sums[1, row] = float32(0.5) * total(summed * summed - squared)
        sums[2, row] = weight_penalty
        sums[3, row] = total(factor_penalty)


@inner
def _sum_fields(
    zero: Any, start: int, stop: int, slots: Slots, values: Any, factors: np.ndarray, fields: Any
) -> None:
    if fields is None:
        return
    indices, bounds, first = slots
    count = len(bounds) - 1 - first
    for row in range(start, stop):
        for field in range(count):
            summed = zero
            for slot in range(bounds[first + field], bounds[first + field + 1]):
                summed += load(factors, indices[row, slot], zero) * value_at(values, row, slot)
            store(fields, row * count + field, summed)
