"""Fields for amounts. A missing number is the field's unknown feature."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pyarrow as pa

from fm_lightning.errors import require
from fm_lightning.features.field import UNKNOWN, Features, Field, Reads, Tally
from fm_lightning.features.parsing import as_numbers, without_unit
from fm_lightning.features.records import Column, Records

MOST_DISTINCT = 2**16
"""Beyond this many, neighbouring numbers are tallied together, so that memory stays flat."""
KNOTS = 8


@dataclass
class Amount(Field):
    """A field that learns from its column's finite numbers, in ascending order.

    `decimal` is the mark to go by where values such as 4.500 leave it open. `unit` is text that
    may stand before or after each number, such as $ or EUR.
    """

    decimal: str | None = field(default=None, kw_only=True)
    unit: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        require(self.decimal in (None, ".", ","), "decimal", self.decimal, ". or ,")

    def numbers(self, column: Column) -> np.ndarray:
        """The distinct values as doubles, with NaN for the missing ones."""
        remedy = " If the column holds names, make it `categorical` in the option `fields`."
        return as_numbers(without_unit(column, self.unit), self.decimal, remedy)

    def encode(self, records: Records) -> Features:
        column = records[self.column]
        return self.encode_parsed(self.numbers(column)).take(column.codes)

    @property
    def reads(self) -> Reads:
        return "numbers"

    def tally(self, records: Records) -> Tally:
        column = records[self.column]
        numbers = self.numbers(column)
        finite = np.isfinite(numbers)
        return Tally(pa.array(numbers[finite] + 0.0), column.counts[finite])  # -0.0 is 0.0

    def merge(self, tallies: Sequence[Tally]) -> Tally:
        values, counts = super().merge(tallies)
        order = values.to_numpy().argsort()
        numbers, counts = values.to_numpy()[order], counts[order]
        if len(numbers) > MOST_DISTINCT:
            rank = (counts.cumsum() * (MOST_DISTINCT // 4 / counts.sum())).astype(int)
            steps = np.flatnonzero(np.diff(rank)) + 1
            # The extremes, and each common number, stay as they are.
            starts = np.unique([0, 1, *steps, *(steps + 1), len(numbers) - 1])
            starts = starts[starts < len(numbers)]
            sums, counts = (np.add.reduceat(each, starts) for each in (numbers * counts, counts))
            numbers = sums / counts
        return Tally(pa.array(numbers), counts)


@dataclass
class Bucketed(Amount):
    """A feature for each of at most `buckets` ranges, with about as many rows in each.

    If it is `smooth`, neighbouring ranges share features too. A row then also has the two knots
    on either side of its range, with values that add up to 1, and a trend, whose value goes
    from -1 to 1 with the range's rank. A blank has the knots and the trend of the median.
    """

    kind = "bucketed"

    buckets: int = 32
    edges: list[float] = field(default_factory=list, init=False, repr=False)
    smooth: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.buckets >= 2, "buckets", self.buckets, "at least 2")

    @property
    def size(self) -> int:
        return sum(self.levels.values())

    @property
    def multi_valued(self) -> bool:
        return self.smooth and len(self.edges) > 1

    @property
    def levels(self) -> dict[str, int]:
        ranges = 1 + len(self.edges)
        if not self.multi_valued:
            return {"": 1 + ranges}
        return {"blank": 1, "ranges": ranges, "knots": min(KNOTS, ranges // 2 + 1), "trend": 1}

    def items(self) -> tuple[np.ndarray, np.ndarray]:
        """If it is smooth: the four features of a blank and of each range, and their values."""
        _, ranges, knots, _ = self.levels.values()
        ranks = np.append(0.5, np.linspace(0, 1, ranges))
        below = np.minimum(ranks * (knots - 1), knots - 2).astype(int)
        share, knot = ranks * (knots - 1) - below, 1 + ranges + below
        indices = np.arange(1 + ranges), knot, knot + 1, np.full(1 + ranges, self.size - 1)
        values = np.ones(1 + ranges), 1 - share, share, 2 * ranks - 1
        return np.stack(indices, 1).astype(np.int32), np.stack(values, 1).astype(np.float32)

    def learn(self, tally: Tally) -> None:
        numbers, counts = tally.values.to_numpy(), tally.counts
        if len(numbers) <= self.buckets:
            cuts = np.arange(len(numbers) - 1)
        else:
            # A common value, such as 0, fills one bucket and no more. Plain quantiles would
            # spend most edges on it.
            common = np.sort(counts)[::-1][: self.buckets]
            others = counts.sum() - common.cumsum() + common
            capacity = (others / np.arange(self.buckets, 0, -1)).min()
            counts = counts.clip(max=capacity)
            bucket = (counts.cumsum() - counts / 2) // capacity
            cuts = np.flatnonzero(np.diff(bucket))
        # Halfway between two values, where rounding cannot carry a value across.
        self.edges = (numbers[cuts] / 2 + numbers[cuts + 1] / 2).tolist()

    def labels(self) -> list[str]:
        return [f"{low:g} to {high:g}" for low, high in pairwise([-np.inf, *self.edges, np.inf])]

    def encode_parsed(self, values: np.ndarray) -> Features:
        buckets = np.where(np.isnan(values), UNKNOWN, 1 + np.searchsorted(self.edges, values))
        if not self.multi_valued:
            return Features(buckets.astype(np.int32))
        indices, amounts = self.items()
        spans = (buckets[:, None] + np.arange(2)) * indices.shape[1]
        return Features(indices.ravel(), amounts.ravel(), spans)


@dataclass
class Number(Amount):
    """One feature whose value is the number, held within the training rows' range.

    `scale` is "standard" (mean 0, variance 1) or "log" (sign(x) log(1 + |x|)).
    With `linear_only` it gets a weight, but takes no part in interactions.
    """

    kind, has_categories = "number", False

    scale: str = "standard"
    linear_only: bool = False
    low: float = field(default=0.0, init=False)
    high: float = field(default=0.0, init=False)
    mean: float = field(default=0.0, init=False)
    spread: float = field(default=1.0, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.scale in ("standard", "log"), "scale", self.scale, "standard or log")

    @property
    def interacts(self) -> bool:
        return not self.linear_only

    @property
    def size(self) -> int:
        return 2

    def learn(self, tally: Tally) -> None:
        numbers, counts = tally.values.to_numpy(), tally.counts
        if len(numbers):
            self.low, self.high = float(numbers[0]), float(numbers[-1])
            self.mean = float(np.average(numbers, weights=counts).clip(self.low, self.high))
            variance = np.average((numbers - self.mean) ** 2, weights=counts)
            self.spread = float(variance**0.5) if len(numbers) > 1 else 1.0

    def encode_parsed(self, values: np.ndarray) -> Features:
        numbers = values.clip(self.low, self.high)
        if self.scale == "log":
            scaled = np.sign(numbers) * np.log1p(np.abs(numbers))
        else:
            scaled = (numbers - self.mean) / self.spread
        missing = np.isnan(numbers)
        indices = np.where(missing, UNKNOWN, 1).astype(np.int32)
        return Features(indices, np.where(missing, 1, scaled))
