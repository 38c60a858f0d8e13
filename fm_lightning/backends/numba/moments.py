"""The Gibbs sampler's passes over rows, for a block-structured design (Rendle 2013).

A block is some fields whose values come in few combinations, such as a user with their age and
history. Each combination is an entity. The prediction's slope in one of the block's parameters is
amount × (u + r). For a factor, u is the row's sum outside the block, and r is the rest of the sum
within it. For a weight, u is the row's value and r is 0.

No u changes while the block is drawn. So one pass sums their moments for each entity, the draws
need no rows, and a second pass hands the changes on. Dimension 0 is the weights'. Dimensions go
LANES at a time, and an array of them is (chunks, rows or entities, LANES).
"""

from typing import Any, NamedTuple

import numpy as np
from numba import float32, int64, prange, uint64

from fm_lightning.backends.numba.arrays import value_at
from fm_lightning.backends.numba.compiling import inner, kernel, lean
from fm_lightning.backends.numba.vectors import LANES, load, store, total, will_read

TILE = 128
"""An entity's rows are gathered this many at a time, which fit in the first-level cache."""
AHEAD = 16


class Block(NamedTuple):
    entities: np.ndarray
    """Each row's entity."""
    values: np.ndarray
    """Each row's value if it is a plain number, which is a block by itself. Otherwise empty."""
    rows: np.ndarray
    """Entity e has the rows rows[bounds[e] : bounds[e + 1]]."""
    bounds: np.ndarray
    weights: np.ndarray
    """For each entity, the weight of its rows."""
    columns: np.ndarray
    """The parameters' column for each of the block's features."""
    starts: np.ndarray
    """Feature j is in the entities holders[starts[j] : starts[j + 1]], with those amounts."""
    holders: np.ndarray
    amounts: np.ndarray


class Chunk(NamedTuple):
    """One chunk of dimensions while a block is drawn. Every sum over rows is a weighted one."""

    totals: np.ndarray
    """For each row, Σ x_i v_i."""
    own: np.ndarray
    """For each entity, its part of that."""
    unit: np.ndarray
    """1 in the lane of dimension 0, if the chunk has it, and 0 elsewhere."""
    errors: np.ndarray
    """For each row, the prediction less its target."""
    weights: np.ndarray
    moments: np.ndarray
    """For each entity: Σ u, Σ e u, and then Σ u u_k for each of the chunk's dimensions k."""
    error_sums: np.ndarray
    slopes: np.ndarray
    """The draws have moved a row's error by its entity's slopes · u + shift."""
    shifts: np.ndarray


@kernel(parallel=True)
def add_block(
    zero: Any,
    threads: int,
    block: Block,
    sums: tuple[np.ndarray, np.ndarray],
    rows: tuple[np.ndarray, np.ndarray],
    first: bool,
) -> None:
    """Add a block's part to all rows, which start from 0 at the `first` block.

    Args:
        sums: Each entity's own prediction, and its Σ x_i v_i.
        rows: Each row's prediction less the bias, and its Σ x_i v_i.
    """
    for thread in prange(threads):
        _add_rows(zero, int64(thread), threads, block, sums, rows, first)


@lean
def _add_rows(
    zero: Any, thread: int, threads: int, block: Block, sums: Any, rows: Any, first: bool
) -> None:
    (own_predictions, own), (predictions, totals) = sums, rows
    for row in _share(len(predictions), thread, threads):
        entity, x, pairs = block.entities[row], value_at(block.values, row), zero
        for chunk in range(uint64(len(own))):
            part = load(own[chunk], entity, zero) * x
            before = zero if first else load(totals[chunk], row, zero)
            store(totals[chunk], row, before + part)
            pairs += before * part
        earlier = float32(0) if first else predictions[row] + total(pairs)
        predictions[row] = earlier + x * own_predictions[entity]


@inner
def sum_moments(zero: Any, thread: int, threads: int, block: Block, chunk: Chunk) -> None:
    """Threads take whole entities, so their number does not change the result."""
    ends = np.empty(2, np.int64)
    for at in range(2):
        ends[at] = np.searchsorted(block.bounds, len(block.rows) * (thread + at) // threads)
    _sum_entities(zero, ends[0], ends[1], block, chunk, np.empty((2, TILE, LANES), np.float32))


@lean
def _sum_entities(
    zero: Any, first: int, stop: int, block: Block, chunk: Chunk, tiles: np.ndarray
) -> None:
    moments, unit, last = chunk.moments, load(chunk.unit, 0, zero), len(block.rows) - 1
    for entity in range(uint64(first), uint64(stop)):
        own, error_sum = load(chunk.own, entity, zero), float32(0)
        for moment in range(uint64(len(moments))):
            store(moments[moment], entity, zero)
        for start in range(block.bounds[entity], block.bounds[entity + uint64(1)], TILE):
            count = min(TILE, block.bounds[entity + uint64(1)] - start)
            plain = with_errors = zero
            for at in range(count):
                will_read(chunk.totals, block.rows[uint64(min(start + at + AHEAD, last))], zero)
                row = block.rows[uint64(start + at)]
                x, weight, error = (
                    value_at(block.values, row),
                    chunk.weights[row],
                    chunk.errors[row],
                )
                u = (load(chunk.totals, row, zero) - own * x + unit) * x
                weighted = u * weight
                store(tiles[0], at, u)
                store(tiles[1], at, weighted)
                plain, with_errors = plain + weighted, with_errors + weighted * error
                error_sum += weight * error
            _add(moments[0], entity, plain)
            _add(moments[1], entity, with_errors)
            for k in range(0, len(moments) - 2, 4):  # Four sums at a time keep the CPU busy.
                a = b = c = d = zero
                for at in range(uint64(count)):
                    each, lanes = load(tiles[1], at, zero), tiles[0, at, k:]
                    a, b = a + each * lanes[0], b + each * lanes[1]
                    c, d = c + each * lanes[2], d + each * lanes[3]
                _add(moments[k + 2], entity, a)
                _add(moments[k + 3], entity, b)
                _add(moments[k + 4], entity, c)
                _add(moments[k + 5], entity, d)
        chunk.error_sums[entity] = error_sum


@lean
def move_rows(zero: Any, thread: int, threads: int, block: Block, chunk: Chunk) -> None:
    """Bring the rows' errors and totals up to date with the draws."""
    unit = load(chunk.unit, 0, zero)
    for row in _share(len(chunk.errors), thread, threads):
        entity, x = block.entities[row], value_at(block.values, row)
        before, moves = load(chunk.totals, row, zero), load(chunk.slopes, entity, zero) * x
        outside = before - load(chunk.own, entity, zero) * x + unit
        chunk.errors[row] += total(moves * outside) + chunk.shifts[entity]
        store(chunk.totals, row, before + (moves - moves * unit))


@lean
def _share(count: int, thread: int, threads: int) -> range:
    return range(uint64(count * thread // threads), uint64(count * (thread + 1) // threads))


@lean
def _add(vectors: np.ndarray, at: int, more: Any) -> None:
    store(vectors, at, load(vectors, at, more) + more)
