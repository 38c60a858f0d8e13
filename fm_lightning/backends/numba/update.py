"""The backward kernel: sum each feature's gradients, then take one Adagrad step on it.

Fields own disjoint rows of the table, so threads take whole fields and need no locks, and
the result is the same for any number of threads.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import float32, int64, prange, uint32, uint64

from fm_lightning.backends.numba.arrays import (
    Adagrad,
    Cells,
    ThreadScratch,
    Weights,
    field_of,
    run_of,
    value_at,
)
from fm_lightning.backends.numba.compiling import inner, kernel, lean
from fm_lightning.backends.numba.vectors import load, quad, store, total, will_read, will_write

AHEAD, ROWS_AHEAD = 24, 3
"""How many features ahead the table is prefetched, and how many rows ahead the places are."""
GAP = 32
"""Each thread shifts `places` by this much more, so that no two write to one cache line."""


class Gradients(NamedTuple):
    """The loss's gradients in a lookup's outputs."""

    by_row: np.ndarray
    """(3, rows): in each row's linear part, pairs and penalty."""
    fields: np.ndarray
    """In each field's vector, or empty."""
    totals: np.ndarray
    """No gradient, but the lookup's Σ x_i v_i, which the pairs' gradient needs."""


@kernel(parallel=True)
def update(
    zero: Any,
    cells: Cells,
    gradients: Gradients,
    table: Weights,
    adagrad: Adagrad,
    scratch: ThreadScratch,
) -> float:
    """Update the table in place, and return the penalty that was charged."""
    penalties = np.empty(len(scratch.starts))
    for thread in prange(len(scratch.starts)):
        stop = _sum_gradients(zero, int64(thread), cells, gradients, table.chunks, scratch)
        if len(gradients.fields):
            _add_field_gradients(zero, int64(thread), cells, gradients, table.chunks, scratch)
        penalties[thread] = _step_features(zero, int64(thread), stop, table, adagrad, scratch)
    return float(_sum(penalties))


@lean
def _sum_gradients(
    zero: Any, thread: int, cells: Cells, gradients: Gradients, chunks: Any, scratch: ThreadScratch
) -> int:
    """Give each feature a place, and sum its gradients there. Return the first free place."""
    (by_row, _, totals), (fields, starts, places, features, vectors, scalars) = gradients, scratch
    places, free = places[GAP * thread :], uint32(starts[thread])
    for row in range(uint64(len(cells.indices))):
        later = cells.indices[uint64(min(int64(row) + ROWS_AHEAD, len(cells.indices) - 1))]
        own = quad(by_row[0, row], by_row[1, row], by_row[2, row], float32(0))
        for chunk in range(chunks):
            pull = load(totals, row * chunks + chunk, zero) * by_row[1, row]
            for run in _runs(cells, fields[thread], fields[thread + 1]):
                indices, values, _ = run_of(cells, row, run)
                coming = indices if run else later
                for at in _own(run, indices, fields[thread], fields[thread + 1]):
                    will_write(places, coming[at], at)
                    index, x = indices[at], value_at(values, at)
                    # With no branch, since whether a feature is new to the batch is unpredictable.
                    known = places[index]
                    place = places[index] = known if known else free
                    features[free] = index
                    free = uint32(free + (known == 0))
                    here = place * chunks + chunk
                    store(vectors, here, load(vectors, here, zero) + pull * x)
                    powers = quad(x, x * x, float32(x != 0), float32(1))
                    store(scalars, place, load(scalars, place, own) + own * powers)
            own = own * float32(0)  # The scalars are summed along with the first chunk.
    return int64(free)


@lean
def _add_field_gradients(
    zero: Any, thread: int, cells: Cells, gradients: Gradients, chunks: Any, scratch: ThreadScratch
) -> None:
    places, vectors = scratch.places[GAP * thread :], scratch.vectors
    low, high = max(cells.first, scratch.fields[thread]), scratch.fields[thread + 1]
    for row in range(uint64(len(cells.indices))):
        for run in _runs(cells, low, high):
            indices, values, _ = run_of(cells, row, run)
            for chunk in range(chunks):
                for at in _own(run, indices, low, high):
                    there = field_of(cells, row, run, at) * chunks + chunk
                    here = places[indices[at]] * chunks + chunk
                    pull = load(gradients.fields, there, zero) * value_at(values, at)
                    store(vectors, here, load(vectors, here, zero) + pull)


@lean
def _runs(cells: Cells, low: int, high: int) -> range:
    """The runs that hold the fields from `low` up to `high`."""
    return range(
        max(0, low - cells.indices.shape[1] + 1), max(0, high - cells.indices.shape[1]) + 1
    )


@lean
def _own(run: int, indices: np.ndarray, low: int, high: int) -> range:
    """The cells of those fields within such a run."""
    start, stop = (0, len(indices)) if run else (low, min(high, len(indices)))
    return range(uint64(start), uint64(max(start, stop)))


@lean
def _step_features(
    zero: Any, thread: int, stop: int, table: Weights, adagrad: Adagrad, scratch: ThreadScratch
) -> Any:
    """Step each feature that has a place, clear the place, and return the features' penalty."""
    linear, factors, chunks = table
    linear_squares, factor_squares, charges, paired, rate, epsilon, factor_rate = adagrad
    _, starts, places, features, vectors, scalars = scratch
    places = places[GAP * thread :]
    weight_penalty, factor_penalty = float32(0), zero
    for place in range(uint64(starts[thread]), uint64(stop)):
        later = features[uint64(min(int64(place) + AHEAD, stop - 1))]
        will_write(linear, later, rate)
        will_write(linear_squares, later, rate)
        will_read(charges[later], 0, rate)

        index = features[place]
        weight = linear[index]
        charge = scalars[place, 2] * charges[index, 0]
        weight_penalty += weight * weight * charge
        gradient = scalars[place, 0] + float32(2) * charge * weight
        step_weight(linear, linear_squares, uint64(index), gradient, rate, epsilon)
        charge = scalars[place, 2] * charges[index, 1]
        # ∂ pairs / ∂ v_i = x_i Σ_j x_j v_j - x_i² v_i
        shrink = float32(2) * charge - scalars[place, 1]
        for chunk in range(chunks):
            here, there = place * chunks + chunk, index * chunks + chunk
            if index >= paired:
                will_write(factors, later * chunks + chunk, zero)
                will_write(factor_squares, later * chunks + chunk, zero)
                vector = load(factors, there, zero)
                factor_penalty += vector * vector * charge
                pull = load(vectors, here, zero) + vector * shrink
                summed = load(factor_squares, there, zero) + pull * pull
                store(factor_squares, there, summed)
                store(factors, there, vector - pull * factor_rate / (np.sqrt(summed) + epsilon))
            store(vectors, here, zero)

        places[index] = 0
        scalars[place, 0] = scalars[place, 1] = scalars[place, 2] = 0
    return weight_penalty + total(factor_penalty)


@lean
def step_weight(
    weights: np.ndarray, squares: np.ndarray, index: Any, gradient: Any, rate: Any, epsilon: Any
) -> None:
    squares[index] += gradient * gradient
    weights[index] -= rate * gradient / (np.sqrt(squares[index]) + epsilon)


@inner
def _sum(numbers: np.ndarray) -> Any:
    """Out here, where Numba does not turn it into a parallel loop of its own."""
    return numbers.sum()
