"""The table's lookup and update as Triton kernels.

A batch is one flat run of cells: the single-valued fields row by row, and then any lists' items.
Gradients are summed as 64-bit integers, so the order of the atomic adds cannot change the result.
No shape depends on the data and nothing waits for the host, so a step can be replayed as a graph.

RANK is a vector's length, and WIDTH the next power of two. CELLS are handled at a time.
An argument that is None is left out when the kernel is compiled.
"""

import triton
import triton.language as tl

NO_OWNER = tl.constexpr(2**31 - 1)
ONE = tl.constexpr(2.0**44)
"""Fixed point: a sum is exact to 6e-14, and holds up to 500,000."""


@triton.jit
def look_up(
    indices, values, bounds, linear, factors, charges, sums, totals, vectors,
    rows, singles, fields, first, RANK: tl.constexpr, WIDTH: tl.constexpr, CELLS: tl.constexpr,
):  # fmt: skip
    """One program for each row. List n has the cells from bounds[n] up to bounds[n + 1]."""
    row, k = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    total, weighted, squares, penalty = _sum_cells(
        indices, values, linear, factors, charges, vectors, row * (fields - first),
        row * singles, (row + 1) * singles, row * singles + first, RANK, WIDTH, CELLS,
    )  # fmt: skip
    if bounds is not None:
        at = row * (fields - singles)
        while at < (row + 1) * (fields - singles):
            start, stop = tl.load(bounds + at), tl.load(bounds + at + 1)
            more = _sum_cells(
                indices, values, linear, factors, charges, None, 0,
                start, stop, start, RANK, WIDTH, CELLS,
            )  # fmt: skip
            total, weighted, squares = total + more[0], weighted + more[1], squares + more[2]
            penalty += more[3]
            if vectors is not None:
                place = at + (row + 1) * (singles - first)
                tl.store(vectors + place * RANK + k, more[0], k < RANK)
            at += 1
    tl.store(totals + row * WIDTH + k, total)
    tl.store(sums + row, weighted)
    tl.store(sums + rows + row, 0.5 * (tl.sum(total * total) - squares))
    tl.store(sums + 2 * rows + row, penalty)


@triton.jit
def _sum_cells(
    indices, values, linear, factors, charges, vectors, place, start, stop, first,
    RANK: tl.constexpr, WIDTH: tl.constexpr, CELLS: tl.constexpr,
):  # fmt: skip
    """Sum a run of cells. Those from `first` on have vectors, which are stored from `place` on."""
    k, total = tl.arange(0, WIDTH), tl.zeros([WIDTH], tl.float32)
    weighted, squares = tl.zeros([CELLS], tl.float32), tl.zeros([CELLS], tl.float32)
    penalty = tl.zeros([CELLS], tl.float32)
    while start < stop:
        cell = start + tl.arange(0, CELLS)
        live = cell < stop
        index = tl.load(indices + cell, live, 0).to(tl.int64)
        x = live.to(tl.float32) if values is None else tl.load(values + cell, live, 0)
        paired = (live & (cell >= first))[:, None] & (k < RANK)[None, :]
        w = tl.load(linear + index, live, 0)
        v = tl.load(factors + index[:, None] * RANK + k[None, :], paired, 0)
        norm = tl.sum(v * v, 1)
        weighted += w * x
        total += tl.sum(v * x[:, None], 0)
        squares += norm * x * x
        penalty += tl.load(charges + 2 * index, x != 0, 0) * w * w
        penalty += tl.load(charges + 2 * index + 1, x != 0, 0) * norm
        if vectors is not None:
            at = place + cell - first
            tl.store(vectors + at[:, None] * RANK + k[None, :], v * x[:, None], paired)
        start += CELLS
    return total, tl.sum(weighted), tl.sum(squares), tl.sum(penalty)


@triton.jit(do_not_specialize=["rows"])
def fm_gradients(
    sums, labels, weights, bias, bias_squares, rates, outputs, penalty, rows, fullness, epsilon,
    LOGISTIC: tl.constexpr, CELLS: tl.constexpr,
):  # fmt: skip
    """One program does autograd's part of a plain FM's step, and steps the bias.

    The first row of `sums` becomes the loss's gradient in each output, and the last each share.
    """
    total, start = rows * 1.0, 0
    if weights is not None:
        total = 0.0
        while start < rows:
            row = start + tl.arange(0, CELLS)
            total += tl.sum(tl.load(weights + row, row < rows, 0))
            start += CELLS
    scale, old, start = fullness / tl.maximum(total, 1e-30), tl.load(bias), 0
    gradients, penalties = tl.zeros([CELLS], tl.float32), tl.zeros([CELLS], tl.float32)
    while start < rows:
        row = start + tl.arange(0, CELLS)
        live = row < rows
        raw = old + tl.load(sums + row, live, 0) + tl.load(sums + rows + row, live, 0)
        weight = live.to(tl.float32) if weights is None else tl.load(weights + row, live, 0)
        score = tl.sigmoid(raw) if LOGISTIC else raw
        gradient = scale * weight * (score - tl.load(labels + row, live, 0))
        gradients += gradient
        penalties += scale * weight * tl.load(sums + 2 * rows + row, live, 0)
        tl.store(outputs + row, raw, live)
        tl.store(sums + row, gradient, live)
        tl.store(sums + 2 * rows + row, scale * weight, live)
        start += CELLS
    step = tl.sum(gradients)
    squares = tl.load(bias_squares) + step * step
    tl.debug_barrier()  # Every thread reads the bias before any writes it.
    tl.store(bias_squares, squares)
    tl.store(bias, old - tl.load(rates) * step / (tl.sqrt(squares) + epsilon))
    tl.store(penalty, tl.sum(penalties))


@triton.jit
def claim(indices, owners, cells, CELLS: tl.constexpr):
    """A feature's owner is its first cell in the batch. Its gradients are summed there."""
    cell = tl.program_id(0) * CELLS + tl.arange(0, CELLS)
    index = tl.load(indices + cell, cell < cells, 0)
    earlier = cell < tl.load(owners + index, cell < cells, 0)  # It spares most cells the atomic.
    tl.atomic_min(owners + index, cell, earlier, sem="relaxed")


@triton.jit
def sum_gradients(
    indices, values, places, factors, owners, totals, d_linear, d_pairs, d_vectors, d_penalty,
    scalar_sums, vector_sums, cells, fields, first,
    RANK: tl.constexpr, WIDTH: tl.constexpr, CELLS: tl.constexpr,
):  # fmt: skip
    """A cell's place is its row × fields + its field. With no lists, that is its own number."""
    cell, k = tl.program_id(0) * CELLS + tl.arange(0, CELLS), tl.arange(0, WIDTH)
    live = cell < cells
    place = cell if places is None else tl.load(places + cell, live, 0)
    row, field = (place // fields).to(tl.int64), place % fields
    x = live.to(tl.float32) if values is None else tl.load(values + cell, live, 0)
    live = x != 0
    index = tl.load(indices + cell, live, 0).to(tl.int64)
    owner = tl.load(owners + index, live, 0).to(tl.int64)
    paired = (live & (field >= first))[:, None] & (k < RANK)[None, :]
    v = tl.load(factors + index[:, None] * RANK + k[None, :], paired, 0)
    others = tl.load(totals + row[:, None] * WIDTH + k[None, :], paired, 0) - v * x[:, None]
    gradient = tl.load(d_pairs + row, live, 0)[:, None] * others
    if d_vectors is not None:
        at = row * (fields - first) + field - first
        gradient += tl.load(d_vectors + at[:, None] * RANK + k[None, :], paired, 0)
    fixed = (gradient * x[:, None] * ONE).to(tl.int64)
    tl.atomic_add(vector_sums + owner[:, None] * WIDTH + k[None, :], fixed, paired, sem="relaxed")
    on_weight = (tl.load(d_linear + row, live, 0) * x * ONE).to(tl.int64)
    tl.atomic_add(scalar_sums + 2 * owner, on_weight, live, sem="relaxed")
    share = (tl.load(d_penalty + row, live, 0) * ONE).to(tl.int64)
    tl.atomic_add(scalar_sums + 2 * owner + 1, share, live, sem="relaxed")


@triton.jit
def adagrad(
    indices, linear, factors, linear_squares, factor_squares, charges, owners,
    scalar_sums, vector_sums, rates, cells, first_paired, epsilon, pace,
    RANK: tl.constexpr, WIDTH: tl.constexpr, CELLS: tl.constexpr,
):  # fmt: skip
    """Each owner steps its feature, and clears its sums. `rates` holds the one learning rate."""
    cell, k = tl.program_id(0) * CELLS + tl.arange(0, CELLS), tl.arange(0, WIDTH)
    index = tl.load(indices + cell, cell < cells, 0).to(tl.int64)
    mine, rate = tl.load(owners + index, cell < cells, -1) == cell, tl.load(rates)
    paired = (mine & (index >= first_paired))[:, None] & (k < RANK)[None, :]
    here = cell.to(tl.int64)[:, None] * WIDTH + k[None, :]
    there = index[:, None] * RANK + k[None, :]
    share = tl.load(scalar_sums + 2 * cell + 1, mine, 0).to(tl.float32) / ONE
    on_weight = 2 * share * tl.load(charges + 2 * index, mine, 0)
    on_vector = 2 * share * tl.load(charges + 2 * index + 1, mine, 0)
    w, v = tl.load(linear + index, mine, 0), tl.load(factors + there, paired, 0)
    dw = tl.load(scalar_sums + 2 * cell, mine, 0).to(tl.float32) / ONE + on_weight * w
    dv = tl.load(vector_sums + here, paired, 0).to(tl.float32) / ONE
    dv += on_vector[:, None] * v
    w_squares = tl.load(linear_squares + index, mine, 0) + dw * dw
    v_squares = tl.load(factor_squares + there, paired, 0) + dv * dv
    tl.debug_barrier()  # Several threads may read one weight, so none writes before all have read.
    tl.store(linear_squares + index, w_squares, mine)
    tl.store(factor_squares + there, v_squares, paired)
    tl.store(linear + index, w - rate * dw / (tl.sqrt(w_squares) + epsilon), mine)
    tl.store(factors + there, v - rate * pace * dv / (tl.sqrt(v_squares) + epsilon), paired)
    tl.store(scalar_sums + 2 * cell, 0, mine)
    tl.store(scalar_sums + 2 * cell + 1, 0, mine)
    tl.store(vector_sums + here, 0, paired)
    tl.store(owners + index, NO_OWNER, mine)
