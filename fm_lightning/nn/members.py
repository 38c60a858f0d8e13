"""Dense layers for several members at once. Row r of a batch is for member r % members."""

import torch
from torch import Tensor


def by_member(rows: Tensor, members: int) -> Tensor:
    """(rows, ...) -> (members, rows of each, ...), with no copy."""
    return rows.unflatten(0, (-1, members)).transpose(0, 1)


def by_row(members: Tensor) -> Tensor:
    """The inverse of `by_member`."""
    return members.transpose(0, 1).flatten(0, 1)


def linear_each(units: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply each member's layer to its units. The members' outputs follow each other in `weight`.

    (members, rows, inputs) -> (members, rows, outputs)
    """
    weights = weight.view(len(units), -1, weight.shape[1]).mT
    if bias is None:
        return torch.bmm(units, weights)
    return torch.baddbmm(bias.view(len(units), 1, -1), units, weights)
