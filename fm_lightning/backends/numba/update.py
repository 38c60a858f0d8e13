"""The backward kernel: sum each feature's gradients, then take one Adagrad step on it.

Fields own disjoint rows of the table, so threads take whole fields and need no locks, and
the result is the same for any number of threads.
"""

from typing import Any

import numpy as np
from numba import float32, int64, prange, uint32, uint64

from fm_lightning.backends.numba.arrays import Adagrad, Slots, ThreadScratch, Weights, value_at
from fm_lightning.backends.numba.compiling import inner, kernel
from fm_lightning.backends.numba.vectors import load, quad, store, total, will_read, will_write

AHEAD = 24
"""How many features ahead the table is prefetched."""
GAP = 32
"""Each thread shifts `places` by this much more, so that no two write to one cache line."""


@kernel(parallel=True)
def update(
    zero: Any,
    slots: Slots,
    values: Any,
    gradients: np.ndarray,
    totals: np.ndarray,
    field_gradients: Any,
    table: Weights,
    adagrad: Adagrad,
    scratch: ThreadScratch,
) -> float:
    """Update the table in place, and return the penalty that was charged.

    Args:
        gradients: (3, rows): the loss's gradients in each row's linear part, pairs and penalty.
        totals: (rows, rank): Σ x_i v_i, from the lookup.
        field_gradients: (rows × fields, rank): its gradients in each field's vector, or None.
    """
    penalties = np.empty(len(scratch.starts))
    for thread in prange(len(scratch.starts)):
        mine = int64(thread)
        stop = int64(_sum_gradients(zero, mine, slots, values, (gradients, totals), scratch))
        _add_field_gradients(zero, mine, slots, values, field_gradients, scratch)
        penalties[mine] = _step_features(zero, mine, stop, table, adagrad, scratch)
    _step(table.bias, adagrad.bias_squares, 0, _sum(gradients[0]), adagrad.rate, adagrad.epsilon)
    return float(_sum(penalties))


@inner
def _sum_gradients(
    zero: Any, thread: int, slots: Slots, values: Any, by_row: Any, scratch: ThreadScratch
) -> int:
    """Give each feature a place, and sum its gradients there. Return the first free place."""
    (indices, bounds, _), (gradients, totals) = slots, by_row
    fields, starts, places, features, vectors, scalars = scratch
    places = places[GAP * thread :]
    start, stop = bounds[fields[thread]], bounds[fields[thread + 1]]
    free = uint32(starts[thread])
    for row in range(uint64(len(indices))):
        pull = load(totals, row, zero) * gradients[1, row]
        own = quad(gradients[0, row], gradients[1, row], gradients[2, row], float32(0))
        for slot in range(start, stop):
            index, x = indices[row, slot], value_at(values, row, slot)
            # Without a branch, since whether a feature is new to the batch cannot be predicted.
            known = places[index]
            place = places[index] = known if known else free
            features[free] = index
            free = uint32(free + (known == 0))
            store(vectors, place, load(vectors, place, zero) + pull * x)
            powers = quad(x, x * x, float32(x != 0), float32(1))
            store(scalars, place, load(scalars, place, own) + own * powers)
    return int(free)


@inner
def _add_field_gradients(
    zero: Any, thread: int, slots: Slots, values: Any, field_gradients: Any, scratch: ThreadScratch
) -> None:
    if field_gradients is None:
        return
    indices, bounds, first = slots
    places, vectors = scratch.places[GAP * thread :], scratch.vectors
    count = len(bounds) - 1 - first
    for row in range(len(indices)):
        for field in range(max(first, scratch.fields[thread]), scratch.fields[thread + 1]):
            pull = load(field_gradients, row * count + field - first, zero)
            for slot in range(bounds[field], bounds[field + 1]):
                place, x = places[indices[row, slot]], value_at(values, row, slot)
                store(vectors, place, load(vectors, place, zero) + pull * x)


@inner
def _step_features(
    zero: Any, thread: int, stop: int, table: Weights, adagrad: Adagrad, scratch: ThreadScratch
) -> Any:
    """Step each feature that has a place, clear the place, and return the features' penalty."""
    _, linear, factors = table
    linear_squares, factor_squares, inverse_frequency, paired = adagrad[1:5]
    rate, epsilon, l2_linear, l2_factors = adagrad[5:]
    _, starts, places, features, vectors, scalars = scratch
    places = places[GAP * thread :]
    weight_penalty, factor_penalty = float32(0), zero
    for place in range(uint64(starts[thread]), uint64(stop)):
        later = features[uint64(min(int64(place) + AHEAD, stop - 1))]
        will_write(factors, later, zero)
        will_write(factor_squares, later, zero)
        will_write(linear, later, rate)
        will_write(linear_squares, later, rate)
        will_read(inverse_frequency, later, rate)

        index = features[place]
        weight = linear[index]
        charge = scalars[place, 2] * inverse_frequency[index]
        weight_penalty += weight * weight * charge
        gradient = scalars[place, 0] + float32(2) * l2_linear * charge * weight
        _step(linear, linear_squares, index, gradient, rate, epsilon)
        if index >= paired:
            vector = load(factors, index, zero)
            factor_penalty += vector * vector * charge
            # ∂ pairs / ∂ v_i = x_i Σ_j x_j v_j - x_i² v_i
            shrink = float32(2) * l2_factors * charge - scalars[place, 1]
            gradient = load(vectors, place, zero) + vector * shrink
            summed = load(factor_squares, index, zero) + gradient * gradient
            store(factor_squares, index, summed)
            store(factors, index, vector - gradient * rate / (np.sqrt(summed) + epsilon))

        places[index] = 0
        store(vectors, place, zero)
        scalars[place, 0] = scalars[place, 1] = scalars[place, 2] = 0
    return l2_linear * weight_penalty + l2_factors * total(factor_penalty)


@inner
def _step(
    weights: np.ndarray, squares: np.ndarray, index: int, gradient: Any, rate: Any, epsilon: Any
) -> None:
    squares[index] += gradient * gradient
    weights[index] -= rate * gradient / (np.sqrt(squares[index]) + epsilon)


@inner
def _sum(numbers: np.ndarray) -> Any:
    """Out here, where Numba does not turn it into a sum whose order depends on the threads."""
    return numbers.sum()
