"""Encoded rows: what the data side hands to the model side."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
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
    groups: Tensor | None = None
    """(rows,): a number for each row's group, if AUROC within groups is asked for."""
    total: float | None = None
    """If processes share a batch: the whole batch's weight, divided by their number."""
    fullness: float = 1.0
    """The share of a full step that it gets, so that a short last batch adds little noise."""

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        return self._apply(lambda each: each.to(device, non_blocking=non_blocking))

    def shares(self) -> Tensor:
        """Each row's weight in a mean over the batch."""
        if self.weights is None:
            return torch.full_like(self.labels, 1 / len(self.labels))
        if self.total is not None:
            return self.weights / (self.total or 1)
        return self.weights / self.weights.sum().clamp(min=torch.finfo(self.weights.dtype).tiny)

    def shard(self, process: int, processes: int) -> "Batch":
        """One process's rows. All get as many, so some may get a row that weighs nothing."""
        rows = len(self.labels)
        each = -(-rows // processes)
        mine = torch.arange(process * each, (process + 1) * each)
        whole = self._replace(weights=torch.ones(rows)) if self.weights is None else self
        taken = whole._apply(lambda each: each[mine.clamp(max=rows - 1)])
        assert taken.weights is not None
        assert whole.weights is not None
        total = whole.weights.sum().item() / processes
        return taken._replace(weights=taken.weights * (mine < rows), total=total)

    def _apply(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch._make(change(each) if isinstance(each, Tensor) else each for each in self)


@dataclass(frozen=True)
class Ragged:
    """A list for each row: row r has indices[starts[r] : starts[r] + lengths[r]]."""

    indices: Tensor
    starts: Tensor
    lengths: Tensor
    values: Tensor
    """(rows,): the value that all the items of a row share."""

    def take(self, rows: Tensor) -> Self:
        arrays = (each.index_select(0, rows) for each in (self.starts, self.lengths, self.values))
        return type(self)(self.indices, *arrays)

    def padded(self) -> tuple[Tensor, Tensor]:
        """Indices and values, (rows, longest list). Padding repeats the row's last item."""
        # Slot by slot, and in NumPy: on many short lists, any other way takes over twice as long.
        indices, starts, lengths, values = (each.numpy() for each in vars(self).values())
        slots = np.arange(lengths.max(), dtype=lengths.dtype)[:, None]
        items = indices.take(starts + np.minimum(slots, lengths - 1))
        return torch.from_numpy(items.T), torch.from_numpy((values * (slots < lengths)).T)


@dataclass(frozen=True)
class Rows:
    """Any number of encoded rows, from which whole batches are sliced."""

    indices: Tensor
    """(rows, single-valued fields)."""
    values: Tensor | None
    lists: list[Ragged] = field(default_factory=list)
    labels: Tensor | None = None
    weights: Tensor | None = None
    groups: Tensor | None = None
    grades: Tensor | None = None
    """The numbers, such as stars, that labels of 0 and 1 were cut from."""

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, rows: Tensor) -> Self:
        taken = {k: v.index_select(0, rows) for k, v in vars(self).items() if torch.is_tensor(v)}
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
        return Batch(indices, values, tuple(bounds), labels, self.weights, self.groups)

    def frequencies(self, features: int) -> Tensor:
        """How often each feature occurs in a row, on average."""
        counts, total = torch.zeros(features, dtype=torch.float64), 0.0
        step = max(2**14, features // 32)  # Each round costs a pass over all features.
        for start in range(0, len(self), step):
            batch = self.take(torch.arange(start, min(start + step, len(self)))).as_batch()
            total += len(batch.labels) if batch.weights is None else batch.weights.sum().item()
            amounts = None if batch.values is None else batch.values != 0
            if batch.weights is not None:
                amounts = batch.weights[:, None] * (1 if amounts is None else amounts)
            if amounts is not None:
                amounts = amounts.double().expand(batch.indices.shape).flatten()
            counts += torch.bincount(batch.indices.flatten(), amounts, features)
        return (counts / (total or 1)).float()


@dataclass
class Cursor:
    """Where training stands in its rows. The model moves it, and the loader starts from it."""

    seed: int
    """With the epoch, it decides the order of the rows."""
    epoch: int = 0
    row: int = 0
    """How many rows of this epoch are done."""
    steps_per_call: int = 1
    """How many batches the model wants to be handed at once."""

    def advance(self, batch_size: int, last: bool) -> None:
        """Move past one call of `training_step`, which may be the epoch's last."""
        rows = batch_size * self.steps_per_call
        self.epoch, self.row = self.epoch + last, 0 if last else self.row + rows - self.row % rows
