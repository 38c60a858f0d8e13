"""A field for ids that are mostly too rare for features of their own, such as IP addresses."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from fm_lightning.errors import InputError
from fm_lightning.features.categories import Categorical, Cross, hashes, packed, unpacked
from fm_lightning.features.field import UNKNOWN, Features, Tally
from fm_lightning.features.records import Column, Records

SHARED = [f"(rare: clicks {a}, non-clicks {b})" for a in ("0", "1+") for b in ("0", "1", "2+")][1:]
"""The features after the unknown one, which stands for neither. Finer ones gained nothing."""
MOST_COUNTED = 2**18


@dataclass
class LabelCounts(Categorical):
    """As `categorical`, but rare values share a few features, by their clicks and non-clicks.

    A training row's feature goes by the other rows with its value, and never by its own label.
    So it tells what it will tell of a fresh row.
    """

    kind = "label_counts"

    min_count: int = 5
    counts: str = field(default="", init=False, repr=False)
    """Packed: each rare value's hash, non-clicks and clicks. The latest are last."""

    @property
    def interacts(self) -> bool:
        """Paired with another field, a shared feature would single out a value's rows again."""
        return False

    def tally(self, records: Records) -> Tally:
        """Its counts are each value's rows that no earlier fit had, its non-clicks and clicks."""
        if records.labels is None:
            raise InputError(f"The kind {self.kind} is only for clicks, with one event in a row.")
        keys = self.keys(records)
        counts = np.column_stack([keys.counts, by_label(keys, records.labels)])
        return Tally(keys.values, counts)

    def merge(self, tallies: Sequence[Tally]) -> Tally:
        values = pa.concat_arrays([each.values for each in tallies]).dictionary_encode()
        counts = np.concatenate([each.counts for each in tallies])
        return Tally(values.dictionary, _summed(values.indices.to_numpy(), counts))

    def learn(self, tally: Tally) -> None:
        self.rare = self.idle = self.counts = ""
        self._set_vocabulary(list(SHARED))
        self.extend(tally)

    def extend(self, tally: Tally) -> None:
        """Afterwards each of these rows is in the counts just once, so it can be taken out.

        To that end a value starts anew if any of its rows may have been counted before.
        """
        super().extend(Tally(tally.values, tally.counts[:, 0]))
        rare = self.find(tally.values).indices == UNKNOWN
        keys, places = np.unique(hashes(_texts(tally.values)[rare]), return_inverse=True)
        fresh, *counts = _summed(places, tally.counts[rare]).T
        earlier = self._counts_of(keys) * (fresh == sum(counts))[:, None]
        old = unpacked(self.counts).reshape(-1, 3)
        new = np.column_stack([keys, earlier + np.stack(counts, 1)])
        self.counts = packed(np.vstack([old[~np.isin(old[:, 0], keys)], new])[-MOST_COUNTED:])
        vars(self).pop("sorted_counts", None)

    def age(self) -> None:
        """The shared features are never forgotten."""
        super().age()
        idle = unpacked(self.idle)
        idle[: 1 + len(SHARED)] = 0
        self.idle = packed(idle)

    @cached_property
    def sorted_counts(self) -> np.ndarray:
        """(values, 3), by their hashes. The last row, which matches none, ends every search."""
        counts = unpacked(self.counts).reshape(-1, 3)
        return np.vstack([counts[counts[:, 0].argsort()], [2**32, 0, 0]])

    def _counts_of(self, keys: np.ndarray) -> np.ndarray:
        found = self.sorted_counts[self.sorted_counts[:, 0].searchsorted(keys)]
        return found[:, 1:] * (found[:, :1] == keys[:, None])

    def encode(self, records: Records) -> Features:
        keys = self.keys(records)
        own = self.find(keys.values).indices[keys.codes]
        counts = self._counts_of(hashes(_texts(keys.values)))[keys.codes]
        if records.labels is not None:
            counts -= records.labels[:, None] == [0, 1]
        return Features(np.where(own == UNKNOWN, shared_features(counts), own))

    def encode_parsed(self, values: np.ndarray) -> Features:
        own, counts = super().encode_parsed(values).indices, self._counts_of(hashes(values))
        return Features(np.where(own == UNKNOWN, shared_features(counts), own))


@dataclass
class CrossCounts(LabelCounts, Cross):
    """The same for the pairs of values that two columns take together."""

    kind = "cross_counts"


def shared_features(counts: np.ndarray) -> np.ndarray:
    """For each pair of non-clicks and clicks."""
    return (counts.clip(0, [2, 1]) @ [1, 3]).astype(np.int32)


def by_label(column: Column, labels: np.ndarray) -> np.ndarray:
    """(values, 2): the non-clicks and the clicks of each."""
    return _summed(column.codes, labels[:, None] == [0, 1])


def _summed(places: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.stack([np.bincount(places, each) for each in counts.T], 1).astype(int)


def _texts(values: pa.Array) -> np.ndarray:
    return values.to_numpy(zero_copy_only=False)
