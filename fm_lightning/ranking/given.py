"""Queries and items that a caller gives to a ranking model, which may be new to it."""

from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from fm_lightning.data.side_tables import find, ids_of
from fm_lightning.features.lists import List
from fm_lightning.features.parsing import as_ids
from fm_lightning.features.records import Records
from fm_lightning.ranking.catalogue import Ragged
from fm_lightning.ranking.fields import RECENT
from fm_lightning.ranking.ranker import Ranker
from fm_lightning.ranking.sides import Side


class Queries:
    """A user in each row, with any of: context, recent items, and a new user's attributes."""

    def __init__(self, ranker: Ranker, records: Records) -> None:
        self.ranker, catalogue, encoder = ranker, ranker.catalogue, ranker.encoder
        (own_id, *attributes), column = ranker.names("user"), records[catalogue.id_column("user")]
        rows = find(as_ids(column.values), catalogue.ids("user"))[column.codes]
        stored, is_attribute = rows[:, None] >= 0, np.arange(1 + len(attributes)) > 0
        names = [own_id, *attributes, *ranker.names("context")]
        names = [name for name in names if set(encoder.fields[name].columns) <= set(records.names)]
        given = Side.of(encoder, names, records).only(~(stored & np.isin(names, attributes)))
        self.sides = [given, ranker.users.take(rows.clip(min=0)).only(stored & is_attribute)]

        self.brought_ids, self.brought = _recent_items(records)
        found = find(self.brought_ids, catalogue.ids("item"))[self.brought.items]
        past, new = (
            catalogue.history.take(rows),
            self.brought._replace(items=found).where(found >= 0),
        )
        self.history = Ragged.of(
            np.append(past.rows, new.rows), np.append(past.items, new.items), len(rows)
        )

        self.counts = np.zeros((len(encoder.fields), 2))
        """For each field, its unknown values and all its values."""
        self.counts[ranker.as_recent.fields] = (found < 0).sum(), len(found)
        self.informed = self.history.lengths > 0
        """Whether anything at all is known of a query."""
        for side in self.sides:
            unknown, has = side.count_unknown(encoder)
            self.counts[side.fields] += np.stack([unknown.sum(0), has.sum(0)], 1)
            self.informed |= (has & ~unknown).any(1)
        self.counts[ranker.users.fields[0]] = (rows < 0).sum(), len(rows)

    def take(self, rows: np.ndarray) -> tuple[list[Side], Ragged]:
        return [side.take(rows) for side in self.sides], self.history.take(rows)


def query_columns(ranker: Ranker) -> list[str]:
    """All that a query may have. Only the first, the user's id, is needed."""
    names = [*ranker.names("user"), *ranker.names("context")]
    return list(
        dict.fromkeys([*(c for name in names for c in ranker.encoder.fields[name].columns), RECENT])
    )


def _recent_items(records: Records) -> tuple[pa.Array, Ragged]:
    """The ids in the column of recent items, and each row's as positions among them."""
    if RECENT not in records.names:
        return pa.array([], pa.string()), Ragged(np.zeros(0, int), np.zeros(len(records) + 1, int))
    ids, lengths = List(RECENT).split(column := records[RECENT])
    cells = Ragged(np.arange(len(ids)), np.append(0, lengths.cumsum()))
    return ids, cells.where(ids.to_numpy(zero_copy_only=False) != "").take(column.codes)


class Items(NamedTuple):
    side: Side
    ids: pa.Array
    rows: np.ndarray
    """Where each is in the catalogue, or -1."""

    @classmethod
    def of(cls, ranker: Ranker, records: Records | None = None) -> Self:
        """The whole catalogue, or those given. Without their attributes, they must be in it."""
        catalogue = ranker.catalogue
        if records is None:
            return cls(ranker.items, catalogue.ids("item"), np.arange(ranker.items.rows))
        ids = ids_of(column := records[catalogue.id_column("item")])
        rows = find(ids, catalogue.ids("item"))
        if not (missing := [it for it in catalogue.items.column_names if it not in records.names]):
            side = Side.of(ranker.encoder, ranker.names("item"), records)
        elif (rows < 0).any():
            column.refuse(
                rows < 0, f"which is new to the model. Give its {', '.join(missing)} too."
            )
        else:
            side = ranker.items.take(rows[column.codes])
        return cls(side, ids.take(column.codes), rows[column.codes])
