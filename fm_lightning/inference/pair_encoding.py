"""Pairs of a query and an item as encoded rows. Each side is encoded once, and as a whole."""

from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from fm_lightning.batch import Rows
from fm_lightning.features.encoder import Encoder
from fm_lightning.features.field import Features
from fm_lightning.features.records import Records


class Side(NamedTuple):
    """The queries or the items."""

    records: Records
    features: dict[str, Features]
    """Of the fields that read only this side's columns."""

    @classmethod
    def of(cls, encoder: Encoder, records: Records) -> Self:
        has = set(records.names)
        own = {name: field for name, field in encoder.fields.items() if has >= set(field.columns)}
        return cls(records, {name: field.encode(records) for name, field in own.items()})

    def owns(self, encoder: Encoder) -> np.ndarray:
        """For each field, whether it reads only this side's columns."""
        return np.array([name in self.features for name in encoder.fields])


def encode_pairs(
    encoder: Encoder, queries: Side, rows: np.ndarray, items: Side, places: np.ndarray
) -> Rows:
    """Each of those rows of the queries with each of those of the items."""
    sides = (queries, rows.repeat(len(places))), (items, np.tile(places, len(rows)))
    encoded = {name: own.take(at) for side, at in sides for name, own in side.features.items()}
    if spanning := [name for name in encoder.fields if name not in encoded]:
        cells = {n: it.records.table[n].take(at) for it, at in sides for n in it.records.names}
        pairs = Records.located(pa.table(cells), "pair", np.arange(len(rows) * len(places)))
        encoded |= {name: encoder.fields[name].encode(pairs) for name in spanning}
    return encoder.assemble([encoded[name] for name in encoder.fields], len(rows) * len(places))
