"""What a model takes from one fit into the next: its weights, and how sure it is of each."""

from statistics import median
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from fm_lightning.features.encoder import Encoder

FADING = 0.98
"""At each warm start, earlier rows count so much less, so that weights never stop moving."""


class Experience(NamedTuple):
    """The rows that a chain of fits has learned from."""

    counts: Tensor
    """Those with each feature."""
    rows: float
    prior_rows: float
    """Those that the chosen penalties are for. With more, they shrink, and so keep their prior."""

    def carried(self, sources: Tensor, own: Tensor) -> Self:
        """Into a warm start, whose features come from those, as in `Encoder.sources_in`."""
        return self._replace(counts=FADING * self.counts[sources] * own, rows=FADING * self.rows)

    def plus(self, other: "Experience") -> Self:
        return self._replace(counts=self.counts + other.counts, rows=self.rows + other.rows)


def carry_table(old: Tensor, sources: Tensor, members: int) -> Tensor:
    """The table rows of those features, and zeros for -1."""
    rows = old.unflatten(0, (-1, members))[sources]
    return rows.masked_fill_((sources < 0)[:, None, None], 0).flatten(0, 1)


def carry_levels(numbers: list[float], old: Encoder, new: Encoder) -> list[float]:
    """From one number for each old level to one for each new. A new field's get the median."""
    known = dict(zip(old.levels, numbers, strict=True))
    return [known.get(level, median(numbers)) for level in new.levels]


def carry_layers(model: Any, weights: dict[str, Tensor], old: Encoder) -> None:
    """Fit the old dense weights to the model's fields. Those of a new field start as in a new fit.

    An axis that grows with the fields holds them in turn: the first one, once for each member.
    """
    before, now = (list(it.fields)[it.linear_only :] for it in (old, model.encoder))
    pairs = [(now.index(name), at) for at, name in enumerate(before) if name in now]
    targets, sources = torch.tensor(pairs, dtype=torch.int64).view(-1, 2).T
    wider: nn.Module = model.outline(model.encoder, model.chosen)
    with torch.device("meta"), torch.random.fork_rng([]):
        wider.build_layers(len(now) + 1)  # type: ignore[operator]
    for name, fresh in model.named_parameters():
        sizes = zip(fresh.shape, wider.get_parameter(name).shape, strict=True)
        axes = [axis for axis, (size, grown) in enumerate(sizes) if size != grown]
        carried, covered = weights[name], torch.ones_like(weights[name])
        for axis in axes:
            shape = (model.members if axis == 0 else 1, len(before), -1)
            moved = []
            for each in (carried, covered):
                parts = each.movedim(axis, 0).unflatten(0, shape)
                whole = parts.new_zeros(len(parts), len(now), *parts.shape[2:])
                whole[:, targets] = parts[:, sources]
                moved.append(whole.flatten(0, 2).movedim(0, axis))
            carried, covered = moved
        if axes:
            weights[name] = carried.where(covered > 0, fresh.detach())
