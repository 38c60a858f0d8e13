"""One sweep of Gibbs sampling over a block-structured design (Rendle 2013).

A block is some fields whose values come in few combinations, such as a user with their age and
history. Each combination is an entity. Rows are visited once for each block, not for each feature.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import float32, uint64

from fm_lightning.kernels.compiling import inner, kernel
from fm_lightning.kernels.vectors import load, quad, store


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


@inner
def _value(values: Any, row: int) -> Any:
    return float32(1) if values is None else values[row]


@kernel(parallel=False)
def add_block(
    block: Block, values: Any, parameters: np.ndarray, sums: np.ndarray, totals: np.ndarray
) -> None:
    """Add a block's part to each row's totals.

    Args:
        parameters: (1 + rank, columns): the weights, then the factors.
        sums: (1 + rank, entities), filled here: Σ x_i θ_i within each entity.
        totals: (1 + rank, rows): the linear part less ½ Σ x_i² ‖v_i‖², then Σ x_i v_i.
    """
    entities, _, columns, starts, holders, amounts = block
    squares = np.zeros(sums.shape[1], np.float32)
    norms = (parameters[1:] ** 2).sum(0)
    for feature, column in enumerate(columns):
        for at in range(starts[feature], starts[feature + 1]):
            squares[holders[at]] += norms[column] * amounts[at] ** 2
    for k in range(len(parameters)):
        own, total = sums[k], totals[k]
        own[:] = 0
        for feature, column in enumerate(columns):
            parameter = parameters[k, column]
            for at in range(starts[feature], starts[feature + 1]):
                own[holders[at]] += parameter * amounts[at]
        for row in range(uint64(len(entities))):
            total[row] += _value(values, row) * own[entities[row]]
    for row in range(uint64(len(entities))):
        totals[0, row] -= float32(0.5) * _value(values, row) ** 2 * squares[entities[row]]


@kernel(parallel=False)
def draw_block(
    block: Block,
    values: Any,
    parameters: np.ndarray,
    sums: np.ndarray,
    totals: np.ndarray,
    errors: np.ndarray,
    weights: np.ndarray,
    noise_precision: float,
    means: np.ndarray,
    precisions: np.ndarray,
    normals: np.ndarray,
    overshoot: float,
) -> None:
    """Draw each of the block's parameters given all others, and keep `errors` up to date.

    The prediction's slope in a parameter is amount × (u + r). For a factor, u is the sum outside
    the block and r is the rest of the sum within it. For a weight, u is the value and r is 0.

    Args:
        errors: Each row's prediction less its target.
        means, precisions: The prior of each parameter.
        normals: A standard normal number for each parameter.
        overshoot: From 0, for a plain draw, towards 1: how far a draw leans to the other side of
            its mean. The posterior is the same, and is explored faster (Adler 1981).
    """
    entities, counts, columns, starts, holders, amounts = block
    moments = np.empty((len(counts), 4), np.float32)  # Σ of u, u², e and e u, with weights.
    changes = np.empty((len(counts), 2), np.float32)  # A row's error moves by c₀ u + c₁.
    outside = np.empty(len(entities), np.float32)  # Each row's u.
    for k in range(len(parameters)):
        own, paired = sums[k], float32(k > 0)
        moments[:], changes[:] = 0, 0
        _gather(entities, values, k > 0, own, totals[k], errors, weights, outside, moments)

        for feature, column in enumerate(columns):
            old, curvature, slope = parameters[k, column], float32(0), float32(0)
            for at in range(starts[feature], starts[feature + 1]):
                entity, amount = holders[at], amounts[at]
                r = paired * (own[entity] + changes[entity, 0] - amount * old)
                cross = r * (float32(2) * moments[entity, 0] + r * counts[entity])
                curvature += amount * amount * (moments[entity, 1] + cross)
                slope += amount * (moments[entity, 3] + r * moments[entity, 2])
            precision = noise_precision * max(curvature, 0) + precisions[k, column]
            pull = noise_precision * slope + precisions[k, column] * (old - means[k, column])
            noise = normals[k, column] * math.sqrt((1 - overshoot**2) / precision)
            step = float32(noise - (1 + overshoot) * pull / precision)
            parameters[k, column] = old + step
            for at in range(starts[feature], starts[feature + 1]):
                entity, moved = holders[at], amounts[at] * step
                r = paired * (own[entity] + changes[entity, 0] - amounts[at] * old)
                moments[entity, 2] += moved * (moments[entity, 0] + r * counts[entity])
                moments[entity, 3] += moved * (moments[entity, 1] + r * moments[entity, 0])
                changes[entity, 0] += moved
                changes[entity, 1] += moved * r

        _spread(entities, values, outside, changes, totals[k], errors)


@inner
def _gather(
    entities: np.ndarray,
    values: Any,
    paired: bool,
    own: np.ndarray,
    total: np.ndarray,
    errors: np.ndarray,
    weights: np.ndarray,
    outside: np.ndarray,
    moments: np.ndarray,
) -> None:
    for row in range(uint64(len(entities))):
        entity, x, weight = entities[row], _value(values, row), weights[row]
        u = outside[row] = x * (total[row] - x * own[entity]) if paired else x
        error = weight * errors[row]
        terms = quad(weight, weight * u, error, error) * quad(u, u, float32(1), u)
        store(moments, entity, load(moments, entity, terms) + terms)


@inner
def _spread(
    entities: np.ndarray,
    values: Any,
    outside: np.ndarray,
    changes: np.ndarray,
    total: np.ndarray,
    errors: np.ndarray,
) -> None:
    for row in range(uint64(len(entities))):
        slope, shift = changes[entities[row], 0], changes[entities[row], 1]
        errors[row] += slope * outside[row] + shift
        total[row] += _value(values, row) * slope


@kernel(parallel=False)
def probit_errors(
    generator: np.random.Generator, predictions: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Each prediction less a normal draw around it that lies on its label's side of 0."""
    errors = np.empty_like(predictions)
    for row in range(len(labels)):
        sign = 1.0 if labels[row] else -1.0
        bound = -sign * predictions[row]
        if bound < 0.3:
            draw = generator.standard_normal()
            while draw < bound:
                draw = generator.standard_normal()
        else:  # In the tail, propose from an exponential (Robert 1995).
            rate = (bound + math.sqrt(bound * bound + 4)) / 2
            draw = bound + generator.standard_exponential() / rate
            while 2 * generator.standard_exponential() < (draw - rate) ** 2:
                draw = bound + generator.standard_exponential() / rate
        if weights[row] != 1 and weights[row] > 0:  # As the mean of that many draws would be.
            tail = math.erfc(bound / math.sqrt(2)) * math.sqrt(math.pi / 2)
            mean = math.exp(-bound * bound / 2) / tail if bound < 20 else bound
            draw = mean + (draw - mean) / math.sqrt(weights[row])
        errors[row] = -sign * draw
    return errors
