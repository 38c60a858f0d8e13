"""The forward kernel: from a batch's indices to each row's sums, in parallel over rows."""

from typing import Any, NamedTuple

import numpy as np
from numba import float32, int64, prange, uint64

from fm_lightning.backends.numba.arrays import Cells, Weights, field_of, run_of, value_at
from fm_lightning.backends.numba.compiling import kernel, lean, serial
from fm_lightning.backends.numba.vectors import load, store, total, will_read

AHEAD = 4
"""How many rows ahead the table is prefetched."""


class Outputs(NamedTuple):
    sums: np.ndarray
    """(3, rows): the linear part, the pairs and the penalty."""
    totals: np.ndarray
    """For each row, Σ x_i v_i."""
    fields: np.ndarray
    """For each row and each field that has vectors, Σ x_i v_i. If it is empty, it stays so."""


@kernel(parallel=True)
def look_up(
    zero: Any, threads: int, cells: Cells, table: Weights, charges: np.ndarray, out: Outputs
) -> None:
    """Fill the outputs. With no charges, the penalty is 0."""
    for thread in prange(threads):
        start = len(cells.indices) * int64(thread) // threads
        stop = len(cells.indices) * (int64(thread) + 1) // threads
        _sum_rows(zero, start, stop, cells, table, out)
        if len(charges) or len(out.fields):
            _sum_fields(zero, start, stop, cells, table, charges, out)


look_up_alone = serial(look_up)
"""The same without Numba's pool, which neither a forked child nor two callers may enter."""


@lean
def _sum_rows(zero: Any, start: int, stop: int, cells: Cells, table: Weights, out: Outputs) -> None:
    (linear, factors, chunks), (sums, totals, _) = table, out
    for row in range(uint64(start), uint64(stop)):
        later, pairs = cells.indices[uint64(min(int64(row) + AHEAD, stop - 1))], zero
        for item in cells.starts[uint64(min(int64(row) + 2 * AHEAD, stop - 1))]:
            will_read(cells.items, item, item)
            will_read(cells.item_values, item, item)
        for chunk in range(chunks):
            weighted, summed, squared = float32(0), zero, zero
            for run in range(1 + cells.starts.shape[1]):
                indices, values, first = run_of(cells, row, run)
                coming = indices if run else later
                for at in range(uint64(len(indices))):
                    will_read(linear, coming[at], weighted)
                    weighted += linear[indices[at]] * value_at(values, at)
                    if at >= first:
                        will_read(factors, coming[at] * chunks + chunk, zero)
                        part = load(factors, indices[at] * chunks + chunk, zero) * value_at(
                            values, at
                        )
                        summed += part
                        squared += part * part
            store(totals, row * chunks + chunk, summed)
            pairs += summed * summed - squared
        sums[0, row], sums[1, row] = weighted, float32(0.5) * total(pairs)
        sums[2, row] = 0


@lean
def _sum_fields(
    zero: Any, start: int, stop: int, cells: Cells, table: Weights, charges: Any, out: Outputs
) -> None:
    """The penalty and the fields' vectors, neither of which a plain FM's step needs."""
    (linear, factors, chunks), (sums, _, fields) = table, out
    for row in range(uint64(start), uint64(stop)):
        norms = zero
        for chunk in range(chunks):
            norm = float32(0)
            for run in range(1 + cells.starts.shape[1]):
                (indices, values, first), summed = run_of(cells, row, run), zero
                for at in range(uint64(len(indices))):
                    index, x = indices[at], value_at(values, at)
                    on_weight = on_vector = float32(0)
                    if len(charges) and x:
                        on_weight, on_vector = charges[index, 0], charges[index, 1]
                    norm += linear[index] * linear[index] * on_weight
                    if at >= first:
                        vector = load(factors, index * chunks + chunk, zero)
                        norms += vector * vector * on_vector
                        summed = summed + vector * x if run else vector * x
                        if len(fields) and not run:
                            store(fields, field_of(cells, row, run, at) * chunks + chunk, summed)
                if len(fields) and run:
                    store(fields, field_of(cells, row, run, 0) * chunks + chunk, summed)
        sums[2, row] = norm + total(norms)
