"""How much each row's output owes to the weight and to the vector of each of its features."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fm_lightning.batch import Batch
from fm_lightning.nn.table import EmbeddingTable, Lookup


class Sensitivities(NamedTuple):
    """Those of some rows, on the CPU. A cell is one feature of one row."""

    raw: Tensor
    """(rows,): the raw outputs."""
    rows: Tensor
    indices: Tensor
    """(cells,): each cell's row, and its table row."""
    slopes: Tensor
    """(cells, 2): the output's derivatives in a factor on the cell's weight, and on its vector."""
    norms: Tensor
    """(cells, 2): w² and ‖v‖², or 0 if the cell's value is."""


@torch.no_grad()
def sensitivities(
    table: EmbeddingTable, interact: Callable[[Lookup], Tensor], batch: Batch
) -> Sensitivities:
    """The batch is on the CPU, and so are all sums, since a GPU's would not be repeatable."""
    device, count, fields = table.bias.device, len(batch.labels), len(table.sizes)
    indices, values, _, places = batch.cells()
    weights, vectors = (each.cpu() for each in table.gather(indices.to(device)))
    norms = (
        torch.stack([weights.square(), vectors.norm(dim=1).square()], 1) * (values != 0)[:, None]
    )
    rows, weights, squares = places // fields, weights * values, norms[:, 1] * values.square()
    vectors *= values[:, None]

    def summed(cells: Tensor, targets: Tensor, length: int) -> Tensor:
        return cells.new_zeros(length, *cells.shape[1:]).index_add_(0, targets, cells)

    linear = summed(weights, rows, count).to(device) + table.bias
    by_field = summed(vectors, places, count * fields).requires_grad_()
    by_row = summed(squares, rows, count).requires_grad_()
    with torch.enable_grad():
        paired = by_field.unflatten(0, (count, fields))[:, table.linear_only :].to(device)
        pairs = 0.5 * (paired.sum(1).square().sum(1) - by_row.to(device))
        raw = linear + interact(Lookup(linear, pairs, paired, linear.new_zeros(())))
        in_field, in_squares = torch.autograd.grad(
            raw.sum(), [by_field, by_row], materialize_grads=True
        )
    of_vectors = (
        in_field.index_select(0, places).mul_(vectors).sum(1) + 2 * in_squares[rows] * squares
    )
    return Sensitivities(
        raw.detach().cpu(), rows, indices, torch.stack([weights, of_vectors], 1), norms
    )
