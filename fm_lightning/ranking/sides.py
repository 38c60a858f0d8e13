"""Batches in which a row is only a query or only an item, and has none of the other's features."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch

from fm_lightning.batch import Batch, Lists, Rows
from fm_lightning.features.encoder import Encoder
from fm_lightning.features.records import Records


class Side(NamedTuple):
    """Some fields of some rows. Each field is held as a list, so that a row can be without it."""

    lists: Lists
    fields: list[int]
    """Their places among all the encoder's."""

    @classmethod
    def of(cls, encoder: Encoder, names: Iterable[str], records: Records) -> Self:
        features = {name: encoder.fields[name].encode(records) for name in names}
        return cls(encoder.as_lists(features), list(map(list(encoder.fields).index, features)))

    @property
    def rows(self) -> int:
        return len(self.lists.starts)

    def take(self, rows: np.ndarray) -> "Side":
        """With a copy of only their own items."""
        return self._replace(lists=self.lists.take(torch.from_numpy(rows)).own())

    def only(self, kept: np.ndarray) -> "Side":
        """Without the fields that are not kept: (rows, 1), or (rows, fields)."""
        stops = self.lists.stops.where(torch.from_numpy(kept), self.lists.starts)
        return self._replace(lists=self.lists._replace(stops=stops))

    def count_unknown(self, encoder: Encoder) -> tuple[np.ndarray, np.ndarray]:
        """(rows, fields) each: whether a row has the field with an unknown value, and at all."""
        indices, _, starts, stops = (each.numpy() for each in self.lists[:4])
        first, has = indices.take(starts, mode="clip"), stops > starts
        return has & (first == np.take(encoder.offsets, self.fields)), has

    def as_rows(self, weights: np.ndarray | None = None) -> Rows:
        amounts = None if weights is None else torch.from_numpy(weights)
        return Rows(torch.zeros(self.rows, 0, dtype=torch.int32), None, self.lists, weights=amounts)


def as_batch(fields: int, *groups: Sequence[Side]) -> Batch:
    """The groups' rows follow each other. The sides of one group make up the same rows."""
    starts, stops = np.zeros((2, sum(group[0].rows for group in groups), fields), np.int64)
    first = shift = 0
    for group in groups:
        rows = slice(first, first := first + group[0].rows)
        for (indices, _, begin, end, _), places in group:
            has = (end > begin).numpy()
            starts[rows, places] += (begin.numpy() + shift) * has
            stops[rows, places] += (end.numpy() + shift) * has
            shift += len(indices)
    lists = [side.lists for group in groups for side in group]
    indices, values = (
        torch.cat([it.indices for it in lists]),
        torch.cat([it.values for it in lists]),
    )
    whole = Side(Lists(indices, values, torch.from_numpy(starts), torch.from_numpy(stops)), [])
    return whole.as_rows().as_batch()
