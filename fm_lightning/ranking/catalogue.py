"""What a ranking model remembers besides its weights: its users, its items, and who had what."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch

from fm_lightning.data.chunks import join
from fm_lightning.data.side_tables import find, own_ids
from fm_lightning.features.parsing import as_ids
from fm_lightning.features.records import Records


class Ragged(NamedTuple):
    """Some items for each of some users: those of row r are items[starts[r] : starts[r + 1]]."""

    items: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, items: np.ndarray, count: int) -> Self:
        """From pairs of a row and an item. Each row's items keep their order."""
        starts = np.append(0, np.bincount(rows, minlength=count).cumsum())
        return cls(items[rows.argsort(kind="stable")], starts)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts)

    @property
    def rows(self) -> np.ndarray:
        """Each item's row."""
        return np.arange(len(self.starts) - 1, dtype=np.int32).repeat(self.lengths)

    def where(self, kept: np.ndarray) -> "Ragged":
        return Ragged(self.items[kept], np.append(0, kept.cumsum())[self.starts])

    def take(self, rows: np.ndarray, most: int = 2**31) -> "Ragged":
        """Up to so many of each row's last items. The row -1 has none."""
        lengths = np.minimum(self.starts[rows + 1] - self.starts[rows], most) * (rows >= 0)
        starts = np.append(0, lengths.cumsum())
        places = np.arange(starts[-1]) + (self.starts[rows + 1] - starts[1:]).repeat(lengths)
        return Ragged(self.items[places], starts)

    def pairs(self) -> np.ndarray:
        return pair_keys(self.rows, self.items)


def pair_keys(rows: np.ndarray, items: np.ndarray) -> np.ndarray:
    """One number for each pair of a row and an item."""
    return rows.astype(np.int64) << 32 | items


@dataclass(frozen=True)
class Catalogue:
    users: pa.Table
    items: pa.Table
    """Their ids as text, and then the attributes that the fields read."""
    history: Ragged
    """Each user's items, the latest last. Test events are never among them."""
    held: np.ndarray
    """For each of those events, whether it validates and has not trained."""
    timed: bool
    """Whether the events have times. If not, their order means nothing."""
    roles: dict[str, str]
    """What each field describes: the "user", the "item", the "context" or "recent" items."""

    def side(self, role: str) -> Records:
        table = self.users if role == "user" else self.items
        return Records.located(table, f"The model's {role}s, row", np.arange(len(table)))

    def id_column(self, role: str) -> str:
        return (self.users if role == "user" else self.items).column_names[0]

    def ids(self, role: str) -> pa.Array:
        return (self.users if role == "user" else self.items).column(0).combine_chunks()

    @cached_property
    def state(self) -> dict[str, Any]:
        arrays = _packed(self.users), _packed(self.items), *self.history, self.held
        return {"arrays": list(map(torch.tensor, arrays)), "timed": self.timed, "roles": self.roles}

    @classmethod
    def of(cls, state: dict[str, Any]) -> Self:
        *packed, items, starts, held = (each.numpy().copy() for each in state["arrays"])
        users, listed = (pa.ipc.open_stream(pa.py_buffer(each)).read_all() for each in packed)
        for table in (users, listed):
            table.validate(full=True)
        fits = len(starts) == len(users) + 1 and starts[-1] == len(items) == len(held)
        if not (
            fits and (np.diff(starts) >= 0).all() and 0 <= items.min() <= items.max() < len(listed)
        ):
            raise ValueError("the histories do not fit the users and the items")
        return cls(users, listed, Ragged(items, starts), held, state["timed"], dict(state["roles"]))


def _packed(table: pa.Table) -> np.ndarray:
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as stream:
        stream.write(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def updated(old: pa.Table, given: Records | None, more_ids: Sequence[pa.Array] = ()) -> pa.Table:
    """A table of users or items with the given rows, and with blank ones for any further ids.

    A given row replaces an old one of the same id in its place. Others are added at the end.
    """
    key, names = old.column_names[0], old.column_names
    ids, sources = old.column(0).combine_chunks(), np.arange(len(old))
    blocks = [Records.located(old, "", sources)]
    if given is not None:
        theirs, sources = own_ids(given, given.names[0]), sources.copy()
        found, places = find(theirs, ids), len(old) + np.arange(len(given))
        sources[found[found >= 0]] = places[found >= 0]
        ids, sources = (
            pa.concat_arrays([ids, theirs.filter(found < 0)]),
            np.append(sources, places[found < 0]),
        )
        blocks.append(given.select([given.names[0], *names[1:]], given.place(0).rpartition(",")[0]))
        blocks[1] = replace(
            blocks[1], table=blocks[1].table.rename_columns(blocks[0].table.column_names)
        )
    for more in more_ids:
        ids = pa.concat_arrays([ids, more.filter(find(more, ids) < 0).sort()])
    rows = pa.array(
        np.resize(sources, len(ids)), pa.int64(), mask=np.arange(len(ids)) >= len(sources)
    )
    whole = join(filled).table if (filled := list(filter(len, blocks))) else old
    columns = {name: _plain(whole[name]).take(rows) for name in names[1:]}
    return pa.table({key: as_ids(ids)} | columns)


def _plain(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return cells.cast(getattr(cells.type, "value_type", cells.type))
