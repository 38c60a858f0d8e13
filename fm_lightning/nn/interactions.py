"""Ways to turn a row's vectors into one number."""

from typing import Any

import torch
from torch import Tensor, nn

from fm_lightning.nn.members import by_member, by_row, linear_each


def pairwise(vectors: Tensor) -> Tensor:
    """Sum the dot products of all pairs in O(features × rank) (Rendle 2010).

    (rows, features, rank) -> (rows,)
    """
    return 0.5 * (vectors.sum(1).square() - vectors.square().sum(1)).sum(1)


class WeightedPairs(nn.Module):
    """Σ_{f<g} r_fg <v_f, v_g>, with a learned strength r for each pair of fields (Pan et al. 2018).

    (rows, fields, rank) -> (rows,)
    """

    def __init__(self, fields: int, members: int = 1) -> None:
        super().__init__()
        self.strengths = nn.Parameter(torch.ones(fields, fields).triu(1).repeat(members, 1))

    def of_members(self) -> Tensor:
        """(members, fields, fields)"""
        return self.strengths.unflatten(0, (-1, self.strengths.shape[1])).triu(1)

    def forward(self, vectors: Tensor) -> Tensor:
        strengths = self.of_members()
        own = vectors.unflatten(0, (-1, len(strengths)))
        return (strengths @ own * own).sum((2, 3)).flatten()


class CrossNetwork(nn.Module):
    """Layers of x ← x₀ ⊙ (W x + b) + x over the fields' vectors side by side (Wang et al. 2021).

    (rows, fields, rank) -> (rows,)
    """

    def __init__(self, inputs: int, layers: int, members: int = 1) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(inputs, members * inputs) for _ in range(layers))
        self.output = nn.Linear(inputs, members, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        crossed = first = by_member(vectors.flatten(1), self.output.out_features)
        layer: Any
        for layer in self.layers:
            crossed = first * linear_each(crossed, layer.weight, layer.bias) + crossed
        return by_row(linear_each(crossed, self.output.weight))[:, 0]
