"""Drawing a block's parameters, each given all others. `moments` explains the terms."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import float32, int64, prange, uint64

from fm_lightning.backends.numba.compiling import inner, kernel, lean
from fm_lightning.backends.numba.moments import Block, Chunk, move_rows, sum_moments
from fm_lightning.backends.numba.vectors import LANES, ZERO, aligned, load, quad, store, total


class RowState(NamedTuple):
    totals: np.ndarray
    """Σ x_i v_i, in chunks."""
    errors: np.ndarray
    """The prediction less its target."""
    weights: np.ndarray


class Priors(NamedTuple):
    """All that a draw depends on besides the rows. The arrays are shaped as the parameters."""

    noise_precision: float
    means: np.ndarray
    precisions: np.ndarray
    normals: np.ndarray
    overshoot: float
    """From 0, for a plain draw, towards 1: how far a draw leans to the other side of its mean.
    The posterior is the same, and is explored faster (Adler 1981)."""


def draw_block(
    threads: int,
    block: Block,
    own: np.ndarray,
    rows: RowState,
    parameters: np.ndarray,
    priors: Priors,
    last: bool = False,
) -> None:
    """Draw each of the block's parameters, and keep the rows up to date.

    Args:
        threads: With 1, Numba's pool is left alone, and another chain may draw at the same time.
        own: Each entity's Σ x_i v_i, in chunks.
        last: Whether the rows are not needed afterwards.
    """
    entities = len(block.weights)
    for at, first in enumerate(range(0, len(parameters), LANES)):
        count, unit = min(LANES, len(parameters) - first), np.zeros((1, LANES), np.float32)
        unit[0, 0] = first == 0
        moments = aligned(2 + count + -count % 4, entities, LANES)
        work = np.empty(entities, "f"), np.zeros((entities, LANES), "f"), np.zeros(entities, "f")
        chunk = Chunk(rows.totals[at], own[at], unit, rows.errors, rows.weights, moments, *work)
        moves = not last or at + 1 < len(own)
        _draw_chunk(ZERO, threads, first, count, block, chunk, parameters, priors, moves)


@kernel(parallel=True)
def _draw_chunk(
    zero: Any,
    threads: int,
    first: int,
    count: int,
    block: Block,
    chunk: Chunk,
    parameters: np.ndarray,
    priors: Priors,
    moves: bool,
) -> None:
    for drawn in range(1 + moves):
        if threads > 1:
            for thread in prange(threads):
                _visit_rows(zero, int64(thread), threads, block, chunk, drawn)
        else:
            _visit_rows(zero, threads - 1, threads, block, chunk, drawn)
        if not drawn:
            work = np.empty((4, len(block.weights), 4), np.float32)
            _draw_dimensions(zero, first, count, block, chunk, work, parameters, priors)


@inner
def _visit_rows(
    zero: Any, thread: int, threads: int, block: Block, chunk: Chunk, drawn: int
) -> None:
    if drawn:
        move_rows(zero, thread, threads, block, chunk)
    else:
        sum_moments(zero, thread, threads, block, chunk)


@lean
def _draw_dimensions(
    zero: Any,
    first: int,
    count: int,
    block: Block,
    chunk: Chunk,
    work: Any,
    parameters: Any,
    priors: Priors,
) -> None:
    """An entity's state is Σ e, Σ e u, its sum and its shift. A step adds base + r × growth."""
    states, bases, growths, nought, one = work[0], work[1], work[2], float32(0), float32(1)
    moments, own, error_sums = chunk.moments, chunk.own, chunk.error_sums
    plain, with_errors = moments[0], moments[1]
    for k in range(count + 1):
        done, now = uint64(max(k - 1, 0)), uint64(min(k, count - 1))
        with_done, with_now = moments[done + uint64(2)], moments[now + uint64(2)]
        for at in range(uint64(len(states))):
            if k > 0:  # Take in the draws of the dimension before.
                slope, shift = states[at, 2] - own[at, done], states[at, 3]
                moved = load(with_done, at, zero) * slope + load(plain, at, zero) * shift
                store(with_errors, at, load(with_errors, at, zero) + moved)
                error_sums[at], chunk.slopes[at, done] = states[at, 0], slope
                chunk.shifts[at] += shift
            store(states, at, quad(error_sums[at], with_errors[at, now], own[at, now], nought))
            store(bases, at, quad(plain[at, now], with_now[at, now], one, nought))
            store(growths, at, quad(block.weights[at], plain[at, now], nought, one))
        if k < count:
            _draw_features(uint64(first + k), block, work, parameters, priors)


@lean
def _draw_features(k: int, block: Block, work: Any, parameters: Any, priors: Priors) -> None:
    columns, starts, holders, amounts = block[5:]
    noise_precision, means, precisions, normals, overshoot = priors
    states, bases, growths, moves = work[0], work[1], work[2], work[3]
    nought, one, paired = float32(0), float32(1), float32(k > 0)
    zero, of_u = quad(nought, nought, nought, nought), quad(nought, one, nought, nought)
    of_r = quad(one, nought, nought, nought)
    for feature in range(uint64(len(columns))):
        column, start, stop = columns[feature], starts[feature], starts[feature + uint64(1)]
        old, curvature, slope = parameters[k, column], zero, zero
        for at in range(start, stop):
            entity, amount = holders[at], amounts[at]
            r = paired * (states[entity, 2] - amount * old)
            move = (load(bases, entity, zero) + load(growths, entity, zero) * r) * amount
            store(moves, at - start, move)
            # With these factors, a state's Σ e and Σ e u add up to Σ e × amount × (r + u).
            factors = (of_u + of_r * r) * amount
            curvature += move * factors
            slope += load(states, entity, zero) * factors
        precision = noise_precision * max(total(curvature), 0) + precisions[k, column]
        pull = noise_precision * total(slope) + precisions[k, column] * (old - means[k, column])
        noise = normals[k, column] * math.sqrt((1 - overshoot**2) / precision)
        step = float32(noise - (1 + overshoot) * pull / precision)
        parameters[k, column] = old + step
        for at in range(start, stop):
            moved = load(states, holders[at], zero) + load(moves, at - start, zero) * step
            store(states, holders[at], moved)
