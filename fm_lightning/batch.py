"""Encoded rows: what the data side hands to the model side."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

NARROW = 16
"""Rows of up to this many numbers fit in a cache line."""


class Items(NamedTuple):
    """The items of some lists, one list after the other. Lists are numbered row by row."""

    indices: Tensor
    values: Tensor
    owners: Tensor
    """Each item's list."""
    bounds: Tensor
    """List n has the items from bounds[n] up to bounds[n + 1]. Any after the last are spare."""


class Lists(NamedTuple):
    """The list fields of some rows: list f of row r has indices[starts[r, f] : stops[r, f]].

    Taking rows copies no items, and rows with the same list share them.
    """

    indices: Tensor
    """(items,), int32."""
    values: Tensor
    """(items,)."""
    starts: Tensor
    """(rows, list fields), int64."""
    stops: Tensor
    room: int = 0
    """Once they are packed: a number of items that no step's rows exceed."""

    def take(self, rows: Tensor | slice) -> "Lists":
        return self._replace(starts=_take(self.starts, rows), stops=_take(self.stops, rows))

    def joined(self, more: "Lists") -> "Lists":
        shift = len(self.indices)
        later = more.indices, more.values, more.starts + shift, more.stops + shift
        return Lists._make([*(torch.cat(each) for each in zip(self[:4], later, strict=True)), 0])

    def items(self) -> Items:
        """If they are packed, spare items with the value 0 fill the room, so shapes are fixed."""
        lengths = (self.stops - self.starts).flatten()
        ends = lengths.cumsum(0)
        places = torch.arange(self.room or int(lengths.sum()), device=ends.device)
        ended = ends.new_zeros(len(places) + 1).scatter_add_(0, ends, torch.ones_like(ends))
        owners = ended[:-1].cumsum(0)
        live, owners = owners < len(ends), owners.clamp(max=len(ends) - 1)
        at = ((self.stops.flatten() - ends)[owners] + places) * live
        bounds = torch.cat([ends.new_zeros(1), ends])
        return Items(self.indices[at], self.values[at] * live, owners, bounds)

    def own(self) -> "Lists":
        """With only their own items, one list after the other."""
        indices, values, _, bounds = self.items()
        return Lists(
            indices, values, bounds[:-1].view_as(self.starts), bounds[1:].view_as(self.stops)
        )

    def packed(self, rows_in_step: int) -> "Lists":
        """With only their own items, for a GPU. Sizes are powers of two, so that shapes recur."""
        indices, values, starts, stops, _ = self.own()
        most = torch.cat([starts[::rows_in_step, 0], stops[-1, -1:]]).diff().max()
        room, size = (1 << int(each).bit_length() for each in (most, len(indices)))
        spare = 0, size - len(indices)
        indices, values = (torch.nn.functional.pad(each, spare) for each in (indices, values))
        return Lists(indices, values, starts, stops, room)

    def for_members(self, members: int) -> "Lists":
        """The lists with the table rows of member r % members in row r."""
        member = torch.arange(len(self.starts), device=self.starts.device)[:, None] % members
        if len(self.indices) > 2 * self.starts.numel():  # Most items may be those of other rows.
            own, lengths = self.own(), (self.stops - self.starts).sum(1)
            return own._replace(
                indices=own.indices * members + member[:, 0].int().repeat_interleave(lengths)
            )
        copies, shift = self.indices * members + member[:members].int(), member * len(self.indices)
        return Lists(
            copies.flatten(), self.values.repeat(members), self.starts + shift, self.stops + shift
        )


class Cells(NamedTuple):
    """A batch as one flat run: the single-valued fields row by row, and then any lists' items."""

    indices: Tensor
    values: Tensor
    bounds: Tensor | None
    """As in `Items`, but counted among the cells."""
    places: Tensor
    """Each cell's row × fields + its field."""


class Batch(NamedTuple):
    """Some rows, each as the table indices of its features."""

    indices: Tensor
    """(rows, single-valued fields), int32."""
    values: Tensor | None
    """Shaped as the indices, or None when all are 1."""
    lists: Lists | None
    labels: Tensor
    """(rows,), 0 or 1. Zeros for rows that are only to be scored."""
    weights: Tensor | None
    """(rows,), or None when all are 1."""
    groups: Tensor | None = None
    """(rows,): a number for each row's group, if AUROC within groups is asked for."""
    whole: "Batch | None" = None
    """If processes share a batch: all of it."""
    total: float | None = None
    """If so: the whole batch's weight, divided by their number."""
    fullness: float = 1.0
    """The share of a full step that it gets, so that a short last batch adds little noise."""
    order: Tensor | None = None
    """For a kernel that gathers by itself: the batch's rows, among all that `indices` and `values`
    then hold."""
    members: int = 1
    """If it is over 1, row r is for member r % members, and has that member's table rows."""

    def for_members(self, members: int) -> "Batch":
        """Each row once for each member, unless the rows have been dealt to members already."""
        if members == self.members:
            return self
        rows = torch.arange(len(self.labels), device=self.labels.device)
        whole = Rows(self.indices, self.values, self.lists and self.lists._replace(room=0))
        return whole.deal(rows[:, None].expand(-1, members)).as_batch()

    def to(self, device: torch.device) -> "Batch":
        if self.labels.device == device:
            return self
        non_blocking = self.labels.is_cpu  # A GPU's later work waits for the copy by itself.
        return self.packed(len(self.labels)).apply(
            lambda each: each.to(device, non_blocking=non_blocking)
        )

    def packed(self, rows_in_step: int) -> "Batch":
        """The same rows, with lists that are fit to send to a GPU."""
        if self.lists is None or self.lists.room:
            return self
        whole = self.whole and self.whole.packed(len(self.whole.labels))
        return self._replace(lists=self.lists.packed(rows_in_step), whole=whole)

    def apply(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """The batch with each of its tensors changed, those of its lists too."""
        return _apply(self, change)

    def take(self, rows: Tensor | slice) -> "Batch":
        taken = Batch._make(_take(it, rows) if isinstance(it, Tensor) else it for it in self)
        return taken._replace(lists=self.lists and self.lists.take(rows))

    def cells(self) -> Cells:
        (rows, singles), indices = self.indices.shape, self.indices.flatten()
        fields = singles + (self.lists.starts.shape[1] if self.lists else 0)
        places = torch.arange(rows * fields, device=indices.device).view(rows, -1)
        values = (
            self.labels.new_ones(len(indices)) if self.values is None else self.values.flatten()
        )
        if self.lists is None:
            return Cells(indices, values, None, places.flatten())
        items = self.lists.items()
        return Cells(
            torch.cat([indices, items.indices]),
            torch.cat([values, items.values]),
            items.bounds + len(indices),
            torch.cat([places[:, :singles].flatten(), places[:, singles:].flatten()[items.owners]]),
        )

    def shares(self) -> Tensor:
        """Each row's weight in a mean over the batch."""
        if self.weights is None:
            return torch.full_like(self.labels, 1 / len(self.labels))
        if self.total is not None:
            return self.weights / (self.total or 1)
        return self.weights / self.weights.sum().clamp(min=torch.finfo(self.weights.dtype).tiny)

    def shard(self, process: int, processes: int) -> "Batch":
        """One process's rows. All get as many, so the last may get rows that weigh nothing."""
        rows = len(self.labels)
        each = -(-rows // (processes * self.members)) * self.members
        mine = torch.arange(process * each, (process + 1) * each)
        weights = torch.ones(rows) if self.weights is None else self.weights
        taken, total = self.take(at := mine.clamp(max=rows - 1)), weights.sum().item() / processes
        return taken._replace(weights=weights[at] * (mine < rows), whole=self, total=total)


def _apply(item: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(item, Batch | Lists):
        return type(item)(*(_apply(each, change) for each in item))
    return change(item) if isinstance(item, Tensor) else item


def _take(tensor: Tensor, rows: Tensor | slice) -> Tensor:
    if isinstance(rows, slice):
        return tensor[rows]
    if tensor.is_cpu and tensor.shape[1:].numel() <= NARROW:  # PyTorch is slow on short rows.
        return torch.from_numpy(tensor.numpy().take(rows.numpy(), 0))
    return tensor.index_select(0, rows)


@dataclass(frozen=True)
class Rows:
    """Any number of encoded rows, from which whole batches are sliced."""

    indices: Tensor
    """(rows, single-valued fields)."""
    values: Tensor | None
    lists: Lists | None = None
    labels: Tensor | None = None
    weights: Tensor | None = None
    groups: Tensor | None = None
    grades: Tensor | None = None
    """The numbers, such as stars, that labels of 0 and 1 were cut from."""
    members: int = 1
    """As in a Batch."""

    def __len__(self) -> int:
        return len(self.indices)

    def _tensors(self) -> dict[str, Any]:
        return {name: it for name, it in vars(self).items() if torch.is_tensor(it)}

    @property
    def bytes(self) -> int:
        """Without those of any lists."""
        return sum(each.nbytes for each in self._tensors().values())

    def to(self, device: str) -> Self:
        """Any lists stay where they are."""
        return replace(self, **{name: it.to(device) for name, it in self._tensors().items()})

    def take(self, rows: Tensor | slice) -> Self:
        taken: Any = {name: _take(it, rows) for name, it in self._tensors().items()}
        return replace(self, lists=self.lists and self.lists.take(rows), **taken)

    def deal(self, rows: Tensor) -> Self:
        """Take rows[n, m] for member m, whose table row for feature i is i × members + m."""
        taken, members = self.take(rows.flatten()), rows.shape[1]
        if members == 1:
            return taken
        member = torch.arange(members, dtype=torch.int32, device=rows.device).repeat(len(rows))
        indices = torch.add(member[:, None], taken.indices, alpha=members)
        lists = taken.lists and taken.lists.for_members(members)
        return replace(taken, indices=indices, lists=lists, members=members)

    def joined(self, more: "Rows") -> Self:
        """These rows, and then those."""
        both: Any = {k: torch.cat([it, getattr(more, k)]) for k, it in self._tensors().items()}
        return replace(
            self, lists=self.lists and more.lists and self.lists.joined(more.lists), **both
        )

    def lend(self, rows: Tensor) -> Batch:
        """A batch of those rows whose indices and values are left for a kernel to gather."""
        rest = replace(self, indices=self.indices[:, :0], values=None).take(rows).as_batch()
        return rest._replace(indices=self.indices, values=self.values, order=rows)

    def as_batch(self) -> Batch:
        labels = (
            torch.zeros(len(self), device=self.indices.device)
            if self.labels is None
            else self.labels
        )
        features = self.indices, self.values, self.lists
        return Batch(*features, labels, self.weights, self.groups, members=self.members)

    def frequencies(self, features: int) -> Tensor:
        """How often each feature occurs in a row, on average."""
        counts, total = torch.zeros(features, dtype=torch.float64), 0.0
        step = max(2**14, features // 32)  # Each round costs a pass over all features.
        for start in range(0, len(self), step):
            rows = self.take(slice(start, start + step))
            total += len(rows) if rows.weights is None else rows.weights.sum().item()
            counts += _count(rows.indices, rows.values, rows.weights, features)
            if rows.lists:
                indices, values, owners, _ = rows.lists.items()
                fields = rows.lists.starts.shape[1]
                weights = None if rows.weights is None else rows.weights[owners // fields]
                counts += _count(indices[:, None], values[:, None], weights, features)
        return (counts / (total or 1)).float()


def _count(indices: Tensor, values: Tensor | None, weights: Tensor | None, features: int) -> Tensor:
    """For each feature, the weight of the rows in which its value is not 0."""
    amounts = None if values is None else values != 0
    if weights is not None:
        amounts = weights[:, None] * (1 if amounts is None else amounts)
    if amounts is not None:
        amounts = amounts.double().expand(indices.shape).flatten()
    return torch.bincount(indices.flatten(), amounts, features)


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
    gathers: bool = False
    """Whether it can take a batch with an `order`."""

    def advance(self, batch_size: int, last: bool) -> None:
        """Move past one call of `training_step`, which may be the epoch's last."""
        rows = batch_size * self.steps_per_call
        self.epoch, self.row = self.epoch + last, 0 if last else self.row + rows - self.row % rows
