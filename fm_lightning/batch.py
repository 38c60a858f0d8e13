"""Encoded rows: what the data side hands to the model side."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor


class Batch(NamedTuple):
    """Some rows, each as the table indices of its features.

    A single-valued field takes one slot. A list takes as many as the longest list in
    the batch needs, and the shorter ones are padded with the value 0.
    """

    indices: Tensor
    """(rows, slots), int32."""
    values: Tensor | None
    """(rows, slots), or None when all are 1."""
    bounds: tuple[int, ...]
    """Field f has the slots from bounds[f] up to bounds[f + 1]."""
    labels: Tensor
    """(rows,), 0 or 1. Zeros for rows that are only to be scored."""
    weights: Tensor | None
    """(rows,), or None when all are 1."""

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        tensors = {name: part for name, part in self._asdict().items() if isinstance(part, Tensor)}
        moved: dict[str, Any] = {
            name: part.to(device, non_blocking=non_blocking) for name, part in tensors.items()
        }
        return self._replace(**moved)

    def shares(self) -> Tensor:
        """Each row's part in a mean over the batch."""
        if self.weights is None:
            return torch.full_like(self.labels, 1 / len(self.labels))
        return self.weights / self.weights.sum().clamp(min=torch.finfo(self.weights.dtype).tiny)


@dataclass(frozen=True)
class Ragged:
    """A list for each row: row r has indices[starts[r] : starts[r] + lengths[r]]."""

    indices: Tensor
    starts: Tensor
    lengths: Tensor
    values: Tensor
    """(rows,): the value that all the items of a row share."""

    def take(self, rows: Tensor) -> Self:
        parts = (part.index_select(0, rows) for part in (self.starts, self.lengths, self.values))
        return type(self)(self.indices, *parts)

    def padded(self) -> tuple[Tensor, Tensor]:
        """Indices and values, (rows, longest list). Padding repeats the row's last item."""
        slots = torch.arange(int(self.lengths.max()))
        last = self.lengths[:, None] - 1
        indices = self.indices[self.starts[:, None] + slots.minimum(last)]
        return indices, self.values[:, None] * (slots <= last)


@dataclass(frozen=True)
class Rows:
    """Any number of encoded rows, from which whole batches are sliced."""

    indices: Tensor
    """(rows, single-valued fields)."""
    values: Tensor | None
    lists: list[Ragged] = field(default_factory=list)
    labels: Tensor | None = None
    weights: Tensor | None = None

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, rows: Tensor) -> Self:
        taken = {
            name: part.index_select(0, rows)
            for name, part in vars(self).items()
            if isinstance(part, Tensor)
        }
        return replace(self, lists=[each.take(rows) for each in self.lists], **taken)

    def as_batch(self) -> Batch:
        indices, values = self.indices, self.values
        bounds = list(range(indices.shape[1] + 1))
        for each in self.lists:
            more_indices, more_values = each.padded()
            values = torch.ones(indices.shape) if values is None else values
            indices = torch.cat([indices, more_indices], 1)
            values = torch.cat([values, more_values], 1)
            bounds.append(indices.shape[1])
        labels = torch.zeros(len(self)) if self.labels is None else self.labels
        return Batch(indices, values, tuple(bounds), labels, self.weights)

    def frequencies(self, chosen: Tensor, features: int) -> Tensor:
        """How often each feature occurs in one of the chosen rows, on average."""
        counts = torch.zeros(features, dtype=torch.float64)
        for some in chosen.split(max(2**14, features // 16)):
            batch = self.take(some).as_batch()
            present = None if batch.values is None else (batch.values != 0).double()
            counts += torch.bincount(
                batch.indices.view(-1), present if present is None else present.view(-1), features
            )
        return (counts / len(chosen)).float()


@dataclass
class Cursor:
    """Where training stands in its rows. The model moves it, and the loader starts from it."""

    seed: int
    """With the epoch, it decides the order of the rows."""
    epoch: int = 0
    row: int = 0
    """How many rows of this epoch are done."""
    group: int = 1
    """How many batches the model wants to be handed at once."""
