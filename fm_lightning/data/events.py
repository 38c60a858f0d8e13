"""Events with no label, as arrays of who had what and when, and which of them are held out."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from fm_lightning.data.side_tables import ids_of
from fm_lightning.data.splits import SEED, SHARES, TEST, TRAIN, VAL, time_keys
from fm_lightning.features.field import Field
from fm_lightning.features.records import Records


class EventColumns(NamedTuple):
    """What a data set of events has to say about itself."""

    user: str
    item: str
    time: str | None
    context: Sequence[str]
    users: Records | None
    items: Records | None
    """Each has the column of its ids, and attributes."""
    named: dict[str, Field]
    """The fields that are not to be inferred."""


class Ids(NamedTuple):
    distinct: pa.Array
    codes: np.ndarray
    """For each event, the position of its id."""

    @classmethod
    def read(cls, chunks: Sequence[Records], name: str) -> Self:
        values, places, done = [], [], 0
        for column in (chunk[name] for chunk in chunks):
            values.append(ids_of(column))
            places.append(column.codes + done)
            done += len(column.values)
        encoded = pa.concat_arrays(values).dictionary_encode()
        return cls(encoded.dictionary, encoded.indices.to_numpy().take(np.concatenate(places)))

    def among(self, events: np.ndarray) -> tuple[pa.Array, np.ndarray]:
        """The ids that those events have, and how many have each."""
        counts = np.bincount(self.codes[events], minlength=len(self.distinct))
        return self.distinct.filter(counts > 0), counts[counts > 0]


class Events(NamedTuple):
    users: Ids
    items: Ids
    order: np.ndarray
    """The events user by user: by time and then as in the file, or else in a random order."""

    @classmethod
    def read(cls, chunks: Sequence[Records], columns: EventColumns) -> Self:
        users, items = Ids.read(chunks, columns.user), Ids.read(chunks, columns.item)
        if columns.time:
            times = np.concatenate([time_keys(chunk[columns.time]) for chunk in chunks])
            order = times.argsort(kind="stable")
        else:
            order = np.random.default_rng(SEED).permutation(len(users.codes))
        return cls(users, items, order[users.codes[order].argsort(kind="stable")])

    def hold_out(self) -> np.ndarray:
        """Each user's last events test, and those before them validate. One at least trains."""
        counts = left = np.bincount(self.users.codes)
        place = np.arange(len(self.order)) - (counts.cumsum() - counts).repeat(counts)
        splits = np.full(len(self.order), TRAIN, np.uint8)
        held = np.zeros(len(self.order), bool)
        for split in (TEST, VAL):
            left = (left + -left // round(1 / SHARES[split])).clip(min=1)
            now = place >= left.repeat(counts)
            splits[self.order[now & ~held]], held = split, now
        return splits
