"""A stack of ReLU layers whose dropout costs next to nothing, and resumes exactly."""

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise as neighbours
from typing import Any

import torch
from torch import Tensor, nn

from fm_lightning.errors import require, require_whole
from fm_lightning.nn.members import by_member, by_row, linear_each

OFFSETS = 2**18


class MLP(nn.Module):
    """ReLU layers over the fields' vectors side by side, each followed by dropout.

    (rows, fields, rank) -> (rows,)
    """

    def __init__(
        self, inputs: int, hidden: Sequence[int], dropout: float, members: int = 1
    ) -> None:
        super().__init__()
        require(isinstance(hidden, Iterable), "model.hidden", hidden, "a list, such as [64, 64]")
        for width in hidden:
            require_whole(width, "model.hidden", 1)
        require(0 <= dropout < 1, "model.dropout", dropout, "at least 0 and below 1")
        widths, self.members = [inputs, *hidden], members
        self.hidden = nn.ModuleList(nn.Linear(a, members * b) for a, b in neighbours(widths))
        self.output = nn.Linear(widths[-1], members, bias=False)
        self.masks = Masks(dropout)

    def forward(self, vectors: Tensor) -> Tensor:
        units, scale = by_member(vectors.flatten(1), self.members), 1.0
        layer: Any
        for depth, layer in enumerate(self.hidden):
            weight = layer.weight if scale == 1 else layer.weight * scale
            units = self.layer(units, weight, layer.bias, first=depth == 0)
            if self.training and self.masks.rate:
                # Autograd need not know: the ReLU passes no gradient to a unit that is 0.
                # The rest are scaled up through the next weights, which are far fewer.
                units.detach().mul_(self.masks.like(units))
                scale = 1 / (1 - self.masks.rate)
            units = units.relu_()
        return by_row(linear_each(units, self.output.weight * scale))[:, 0]

    def layer(self, units: Tensor, weight: Tensor, bias: Tensor, first: bool) -> Tensor:
        """The units of every layer but the first have been through a ReLU."""
        return linear_each(units, weight, bias)


class Masks(nn.Module):
    """Random zeros and ones, with a share `rate` of zeros.

    Drawing random numbers is most of `nn.Dropout`'s cost, so they are drawn once, and each mask
    starts at a random place among them. The places follow from a counter in the state dict, so a
    resumed run gets the masks of an unbroken one.
    """

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate, self.seed, self.counter = rate, int(torch.randint(2**31, (), device="cpu")), 0
        self.drawn = torch.empty(0)
        self.planned: Iterator[Tensor] | None = None
        """While a CUDA graph is captured: the tensors in which it will find the places."""

    def like(self, units: Tensor) -> Tensor:
        if len(self.drawn) < units.numel() + OFFSETS:
            generator = torch.Generator().manual_seed(self.seed)
            self.drawn = torch.rand(units.numel() + OFFSETS, generator=generator) >= self.rate
        self.drawn = self.drawn.to(units)
        place = next(self.planned) if self.planned else self.next_place()
        return self.drawn.unfold(0, units.numel(), 1)[place].view_as(units)

    def next_place(self) -> int:
        self.counter += 1
        return random.Random(self.seed + self.counter).randrange(OFFSETS)

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.seed, self.counter])

    def set_extra_state(self, state: Tensor) -> None:
        self.seed, self.counter = state.tolist()
        self.drawn = torch.empty(0)
