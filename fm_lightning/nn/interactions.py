"""Ways to turn a row's vectors into one number."""

import torch
from torch import Tensor, nn


def pairwise(vectors: Tensor) -> Tensor:
    """Sum the dot products of all pairs in O(features × rank) (Rendle 2010).

    (rows, features, rank) -> (rows,)
    """
    return 0.5 * (vectors.sum(1).square() - vectors.square().sum(1)).sum(1)


class WeightedPairs(nn.Module):
    """Σ_{f<g} r_fg <v_f, v_g>, with a learned strength r for each pair of fields (Pan et al. 2018).

    (rows, fields, rank) -> (rows,)
    """

    def __init__(self, fields: int) -> None:
        super().__init__()
        self.strengths = nn.Parameter(torch.ones(fields, fields).triu(1))

    def forward(self, vectors: Tensor) -> Tensor:
        return (self.strengths.triu(1) @ vectors * vectors).sum((1, 2))


class CrossNetwork(nn.Module):
    """Layers of x ← x₀ ⊙ (W x + b) + x over the fields' vectors side by side (Wang et al. 2021).

    (rows, fields, rank) -> (rows,)
    """

    def __init__(self, inputs: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(inputs, inputs) for _ in range(layers))
        self.output = nn.Linear(inputs, 1, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        crossed = first = vectors.flatten(1)
        for layer in self.layers:
            crossed = first * layer(crossed) + crossed
        return self.output(crossed)[:, 0]
