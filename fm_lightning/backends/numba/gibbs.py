"""One sweep of Gibbs sampling over a block-structured design (Rendle 2013).

A block is some fields whose values come in few combinations, such as a user with their age and
history. Each combination is an entity. Rows are visited once for each block, not for each feature.

Threads share the rows in stretches, which depend on the data alone, and so does the result.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import float32, int64, prange, uint64

from fm_lightning.backends.numba.compiling import inner, kernel
from fm_lightning.backends.numba.vectors import load, quad, store

Work = tuple[np.ndarray, np.ndarray]
"""The moments and the changes of `draw_block`."""


class Block(NamedTuple):
    entities: np.ndarray
    """Each row's entity."""
    weights: np.ndarray
    """For each entity, the weight of its rows."""
    columns: np.ndarray
    """The parameters' column for each of the block's features."""
    starts: np.ndarray
    """Feature j is in the entities holders[starts[j] : starts[j + 1]], with those amounts."""
    holders: np.ndarray
    amounts: np.ndarray
    stretches: np.ndarray
    """Stretch s has the rows from stretches[s] up to stretches[s + 1]."""


class RowState(NamedTuple):
    totals: np.ndarray
    """(1 + rank, rows): the prediction less the bias, then Σ x_i v_i."""
    errors: np.ndarray
    """The prediction less its target."""
    weights: np.ndarray
    outside: np.ndarray
    """A buffer for each row's u."""


class Priors(NamedTuple):
    """All that a draw depends on besides the rows. The arrays are shaped as the parameters."""

    noise_precision: float
    means: np.ndarray
    precisions: np.ndarray
    normals: np.ndarray
    overshoot: float
    """From 0, for a plain draw, towards 1: how far a draw leans to the other side of its mean.
    The posterior is the same, and is explored faster (Adler 1981)."""


@inner
def _value(values: Any, row: int) -> Any:
    return float32(1) if values is None else values[row]


@inner
def _nearby(array: np.ndarray) -> np.ndarray:
    """What another core has written comes much faster in order than a line here and there."""
    return array.copy()


@kernel(parallel=True)
def add_block(block: Block, values: Any, sums: np.ndarray, totals: np.ndarray, first: bool) -> None:
    """Add a block's part to each row's totals, which start from 0 at the `first` block.

    Args:
        sums: (1 + rank, entities): each entity's own prediction, then its Σ x_i v_i.
    """
    for stretch in prange(len(block.stretches) - 1):
        _add_rows(int64(stretch), block, values, sums, totals, first)


@inner
def _add_rows(
    stretch: int, block: Block, values: Any, sums: np.ndarray, totals: np.ndarray, first: bool
) -> None:
    entities, predictions = block.entities, totals[0]
    start, stop = block.stretches[stretch], block.stretches[stretch + 1]
    for k in range(len(sums)):
        own, total = _nearby(sums[k]), totals[k]
        for row in range(start, stop):
            part = _value(values, row) * own[entities[row]]
            before = float32(0) if first else total[row]
            total[row] = before + part
            if k and not first:
                predictions[row] += before * part


@kernel(parallel=True)
def draw_block(
    threaded: bool,
    block: Block,
    values: Any,
    sums: np.ndarray,
    rows: RowState,
    parameters: np.ndarray,
    priors: Priors,
) -> None:
    """Draw each of the block's parameters given all others, and keep the rows up to date.

    The prediction's slope in a parameter is amount × (u + r). For a factor, u is the sum outside
    the block and r is the rest of the sum within it. For a weight, u is the value and r is 0.

    Args:
        threaded: If not, Numba's pool is left alone, and another chain may draw at the same time.
    """
    stretches, entities = len(block.stretches) - 1, len(block.weights)
    moments = np.empty((stretches, entities, 4), np.float32)  # Σ of u, u², e and e u, with weights.
    changes = np.empty((entities, 2), np.float32)  # A row's error moves by c₀ u + c₁.
    for k in range(len(parameters) + 1):
        if threaded and stretches > 1:
            for stretch in prange(stretches):
                _visit_rows(int64(stretch), k, block, values, sums, rows, (moments, changes))
        else:
            for stretch in range(stretches):
                _visit_rows(stretch, k, block, values, sums, rows, (moments, changes))
        if k < len(parameters):
            _draw_dimension(k, block, sums[k], parameters[k], priors, (moments, changes))


@inner
def _visit_rows(
    stretch: int, k: int, block: Block, values: Any, sums: np.ndarray, rows: RowState, work: Work
) -> None:
    """Pass on the changes in dimension k - 1, and sum the moments for dimension k."""
    (totals, errors, weights, outside), (moments, changes) = rows, work
    entities, start, stop = block.entities, block.stretches[stretch], block.stretches[stretch + 1]
    if k > 0:
        total, moves = totals[k - 1], _nearby(changes)
        for row in range(start, stop):
            slope, shift = moves[entities[row], 0], moves[entities[row], 1]
            errors[row] += slope * outside[row] + shift
            total[row] += _value(values, row) * slope
    if k < len(sums):
        own, total, summed = _nearby(sums[k]), totals[k], moments[stretch]
        summed[:] = 0
        for row in range(start, stop):
            entity, x, weight = entities[row], _value(values, row), weights[row]
            u = outside[row] = x * (total[row] - x * own[entity]) if k else x
            error = weight * errors[row]
            terms = quad(weight, weight * u, error, error) * quad(u, u, float32(1), u)
            store(summed, entity, load(summed, entity, terms) + terms)


@inner
def _draw_dimension(
    k: int, block: Block, own: np.ndarray, parameters: np.ndarray, priors: Priors, work: Work
) -> None:
    (_, counts, columns, starts, holders, amounts, _), (moments, changes) = block, work
    noise_precision, means, precisions, normals, overshoot = priors
    paired, zero, one = float32(k > 0), float32(0), float32(1)
    # An entity's state is Σ e, Σ e u, its sum and c₁. A step moves it by base + r × growth.
    states, bases, growths = np.empty((3, len(counts), 4), np.float32)
    like, summed = quad(zero, zero, zero, zero), moments[0]
    for entity in range(uint64(len(counts))):
        for stretch in range(1, len(moments)):
            store(summed, entity, load(summed, entity, like) + load(moments[stretch], entity, like))
        store(states, entity, quad(summed[entity, 2], summed[entity, 3], own[entity], zero))
        store(bases, entity, quad(summed[entity, 0], summed[entity, 1], one, zero))
        store(growths, entity, quad(counts[entity], summed[entity, 0], zero, one))

    for feature, column in enumerate(columns):
        old, curvature, slope = parameters[column], zero, zero
        for at in range(starts[feature], starts[feature + 1]):
            entity, amount = holders[at], amounts[at]
            r = paired * (states[entity, 2] - amount * old)
            cross = r * (float32(2) * bases[entity, 0] + r * counts[entity])
            curvature += amount * amount * (bases[entity, 1] + cross)
            slope += amount * (states[entity, 1] + r * states[entity, 0])
        precision = noise_precision * max(curvature, 0) + precisions[k, column]
        pull = noise_precision * slope + precisions[k, column] * (old - means[k, column])
        noise = normals[k, column] * math.sqrt((1 - overshoot**2) / precision)
        step = float32(noise - (1 + overshoot) * pull / precision)
        parameters[column] = old + step
        for at in range(starts[feature], starts[feature + 1]):
            entity, amount = holders[at], amounts[at]
            r = paired * (states[entity, 2] - amount * old)
            move = load(bases, entity, like) + load(growths, entity, like) * r
            store(states, entity, load(states, entity, like) + move * (amount * step))

    for entity in range(uint64(len(counts))):
        changes[entity, 0], changes[entity, 1] = states[entity, 2] - own[entity], states[entity, 3]
