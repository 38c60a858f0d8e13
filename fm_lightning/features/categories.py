"""Fields that give each value a feature of its own."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fm_lightning.errors import require
from fm_lightning.features.field import UNKNOWN, Features, Field
from fm_lightning.features.parsing import as_ids, as_times
from fm_lightning.features.records import Records


class Keys(NamedTuple):
    """Texts to look up, how many rows have each, and which one each row has."""

    texts: pa.Array
    counts: np.ndarray
    codes: np.ndarray


@dataclass
class Categorical(Field):
    """A feature for each value that `min_count` training rows have; a blank is a value too.

    Rarer values share the unknown feature, which is how it gets trained.
    """

    kind = "categorical"

    min_count: int = 2
    vocabulary: list[str] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        require(self.min_count >= 1, "min_count", self.min_count, "at least 1")

    @property
    def size(self) -> int:
        return 1 + len(self.vocabulary)

    def keys(self, records: Records) -> Keys:
        column = records[self.column]
        return Keys(as_ids(column.values), column.counts, column.codes)

    def fit(self, records: Records) -> None:
        texts, counts, _ = self.keys(records)
        self._learn(texts, counts)

    def encode(self, records: Records) -> Features:
        texts, _, codes = self.keys(records)
        return Features(self._look_up(texts).take(codes))

    def _learn(self, texts: pa.Array, counts: np.ndarray) -> None:
        totals = pa.table({"text": texts, "rows": counts}).group_by("text", use_threads=False)
        kept = totals.aggregate([("rows", "sum")]).filter(pc.field("rows_sum") >= self.min_count)
        # Common values first, so that the rows a batch touches lie close together.
        kept = kept.sort_by([("rows_sum", "descending"), ("text", "ascending")])
        self.vocabulary = kept["text"].to_numpy().tolist()
        vars(self).pop("_positions", None)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return dict(zip(self.vocabulary, range(1, self.size), strict=True))

    def _look_up(self, texts: pa.Array) -> np.ndarray:
        found = map(self._positions.get, texts.to_numpy(zero_copy_only=False), repeat(UNKNOWN))
        return np.fromiter(found, np.int32, len(texts))


@dataclass
class List(Categorical):
    """Several values in one cell, such as "Comedy|Drama". An empty list is one blank item.

    Each of a row's n items has the value 1/√n, so that a long list weighs about as much
    as one category.
    """

    kind = "list"
    multi_valued = True

    separator: str = "|"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.separator != "", "separator", self.separator, "at least one character")

    def fit(self, records: Records) -> None:
        column = records[self.column]
        items, lengths = self._split(column.values)
        self._learn(items, column.counts.repeat(lengths))

    def encode(self, records: Records) -> Features:
        column = records[self.column]
        items, lengths = self._split(column.values)
        starts = (lengths.cumsum() - lengths)[column.codes]
        lengths = lengths[column.codes]
        return Features(self._look_up(items), lengths**-0.5, starts, lengths)

    def _split(self, cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
        """The items of all cells, and how many each cell has."""
        lists = pc.split_pattern(as_ids(cells), self.separator)
        return as_ids(lists.flatten()), lists.value_lengths().to_numpy().astype(np.int64)


@dataclass
class Day(Categorical):
    """The date of a time, in UTC."""

    kind = "day"

    def keys(self, records: Records) -> Keys:
        column = records[self.column]
        days = pa.array(np.floor(as_times(column) / 86400), from_pandas=True).cast(pa.int32())
        dates = days.cast(pa.date32()).dictionary_encode(null_encoding="encode")
        codes = dates.indices.to_numpy()
        counts = np.bincount(codes, column.counts)
        return Keys(as_ids(dates.dictionary), counts, codes.take(column.codes))
