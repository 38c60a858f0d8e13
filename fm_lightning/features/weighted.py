"""Lists whose items each have a value, such as a user's interests and their strengths."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from fm_lightning.features.field import Features, Tally
from fm_lightning.features.lists import List, share_of
from fm_lightning.features.parsing import as_ids, number_readings
from fm_lightning.features.records import ITEM, Column, Records

PAIR = r"(?s)^(?P<id>.*):(?P<weight>[^:]*)$"
WEIGHT = r":\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*"
SUMS = pa.array([ITEM + name for name in ("rows", "squares", "largest")])
"""These are tallied along with the ids, none of which can begin so."""


@dataclass
class Weighted(List):
    """A list of `id:weight`, such as "sport:0.7|news:0.1", or a Parquet map.

    An item's value is its weight, held within the training rows' largest, over a `scale` that
    gives a row's squares the sum 1 on average. Weights of one feature add up.
    """

    kind = "weighted"

    scale: float = field(default=1.0, init=False)
    largest: float = field(default=0.0, init=False)

    def pairs(self, column: Column) -> tuple[pa.Array, np.ndarray, np.ndarray]:
        """The ids and weights of all distinct cells, and each one's cell. A blank's is NaN."""
        items, lengths = self.split(column)
        cells, blank = np.arange(len(lengths)).repeat(lengths), pc.equal(items, "")
        ids, texts = pc.extract_regex(items, PAIR).flatten()
        ((weights, _),) = number_readings(Column("", texts, cells, cells, column.records), ".")
        if (bad := ~np.isfinite(weights) & ~blank.to_numpy(zero_copy_only=False)).any():
            column.refuse(np.bincount(cells, bad) > 0, "but each of its items must be id:weight.")
        return as_ids(ids), weights, cells

    def tally(self, records: Records) -> Tally:
        ids, weights, cells = self.pairs(column := records[self.column])
        sizes, counts = np.nan_to_num(np.abs(weights)), column.counts[cells]
        rows = column.counts[np.bincount(cells, sizes) > 0].sum()
        sums = rows, counts @ sizes**2, sizes.max(initial=0)
        return Tally(pa.concat_arrays([ids, SUMS]), np.append(counts, sums))

    def merge(self, tallies: Sequence[Tally]) -> Tally:
        ids, counts = super().merge([Tally(it.values[:-3], it.counts[:-3]) for it in tallies])
        rows, squares, largest = np.array([each.counts[-3:] for each in tallies]).T
        sums = rows.sum(), squares.sum(), largest.max()
        return Tally(pa.concat_arrays([ids, SUMS]), np.append(counts, sums))

    def learn(self, tally: Tally) -> None:
        rows, squares, self.largest = tally.counts[-3:].tolist()
        self.scale = (squares / rows) ** 0.5 if squares else 1.0
        super().learn(tally)

    def extend(self, tally: Tally) -> None:
        super().extend(Tally(tally.values[:-3], tally.counts[:-3]))

    def encode(self, records: Records) -> Features:
        ids, weights, cells = self.pairs(column := records[self.column])
        values = np.nan_to_num(weights.clip(-self.largest, self.largest) / self.scale, nan=1)
        places, shape = (cells, self.find(ids).indices), (len(column.values), self.size)
        return Features.of(sparse.csr_array((values, places), shape)).take(column.codes)


def weighted_separator(column: Column, marks: str) -> str | None:
    """The mark, if any, that splits the cells into items which are nearly all `id:weight`."""
    if share_of(column, pc.match_substring_regex(column.values, WEIGHT)) < 0.05:
        return None
    for mark in marks:
        items, lengths = List(column.name, separator=mark).split(column)
        items = items.filter(pc.not_equal(items, ""))
        paired = pc.match_substring_regex(items, rf"^[^:]+{WEIGHT}$").true_count
        clocks = pc.match_substring_regex(items, r"(^| )[0-2]?\d:[0-5]\d$").true_count
        if paired > 0.9 * len(items) > clocks and (lengths > 1).any():
            ids, weights = pc.extract_regex(items, PAIR).flatten()
            # In a list such as tag:12|tag:907, the numbers are part of the ids.
            whole = not pc.any(pc.match_substring(weights, ".")).as_py()
            return None if whole and len(weights.unique()) > 4 * len(ids.unique()) else mark
    return None
