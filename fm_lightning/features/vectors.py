"""A list of numbers with a set length, such as an embedding from another model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fm_lightning.errors import require
from fm_lightning.features.field import Features, Field, Tally
from fm_lightning.features.lists import MOST_ITEMS
from fm_lightning.features.parsing import number_readings, without_blanks
from fm_lightning.features.records import ITEM, Column, Records

LOOKED_AT = 200
"""So many of a column's distinct cells tell whether it is a vector."""


@dataclass
class Vector(Field):
    """A feature for each of `length` places, whose value is the number there.

    The numbers are held within the training rows' range, standardized, and divided by √length, so
    that a vector weighs about as much as one category. A blank number is its place's mean, and a
    blank cell is the unknown feature.
    """

    kind, has_categories = "vector", False

    length: int = 0
    """0 is the commonest among the training rows."""
    low: list[float] = field(default_factory=list, init=False, repr=False)
    high: list[float] = field(default_factory=list, init=False, repr=False)
    mean: list[float] = field(default_factory=list, init=False, repr=False)
    scale: list[float] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        require(0 <= self.length <= MOST_ITEMS, "length", self.length, f"at most {MOST_ITEMS:,}")

    @property
    def multi_valued(self) -> bool:
        return True

    @property
    def size(self) -> int:
        return 1 + self.length

    def labels(self) -> list[str]:
        return [f"[{place}]" for place in range(self.length)]

    def numbers(self, column: Column) -> np.ndarray:
        """(distinct cells, length), with NaN for the missing."""
        numbers, failed, lengths = _read(column)
        if (other := (lengths > 0) & (lengths != self.length)).any():
            found = lengths[column.codes[other[column.codes].argmax()]]
            column.refuse(other, f"which has {found:,} numbers where {self.length:,} are expected.")
        if failed.any():
            cells = np.arange(len(lengths)).repeat(lengths)
            column.refuse(np.isin(range(len(lengths)), cells[failed]), "which is not all numbers.")
        whole = np.full((len(lengths), self.length), np.nan)
        whole[lengths > 0] = numbers.reshape(-1, max(1, self.length))
        return whole

    def tally(self, records: Records) -> Tally:
        """Its counts are each place's rows, sum, sum of squares, lowest and highest number."""
        numbers = self.numbers(column := records[self.column])
        numbers = np.where(finite := np.isfinite(numbers), numbers, 0)
        sums = [column.counts @ each for each in (finite, numbers, numbers**2)]
        low, high = (
            numbers.min(0, where=finite, initial=np.inf),
            numbers.max(0, where=finite, initial=-np.inf),
        )
        return Tally(pa.nulls(5), np.stack([*sums, low, high]))

    def merge(self, tallies: Sequence[Tally]) -> Tally:
        parts = np.stack([each.counts for each in tallies], 1)
        return Tally(pa.nulls(5), np.stack([*parts[:3].sum(1), parts[3].min(0), parts[4].max(0)]))

    def learn(self, tally: Tally) -> None:
        rows, sums, squares, low, high = np.where(
            tally.counts[0], tally.counts, [[1], [0], [0], [0], [0]]
        )
        mean = (sums / rows).clip(low, high)
        variance = np.maximum(squares / rows - mean**2, (high - low) ** 2 / (2 * rows))
        scale = np.sqrt(self.length * np.where(high > low, variance, 1))
        self.low, self.high, self.mean, self.scale = (
            it.tolist() for it in (low, high, mean, scale)
        )

    def encode(self, records: Records) -> Features:
        numbers = self.numbers(column := records[self.column])
        values = np.nan_to_num((numbers.clip(self.low, self.high) - self.mean) / self.scale)
        values = np.column_stack([np.isnan(numbers).all(1), values]).astype(np.float32)
        indices = np.tile(np.arange(self.size, dtype=np.int32), len(values))
        spans = (np.arange(len(values))[:, None] + np.arange(2)) * self.size
        spans[:, 0] += values[:, 0] == 0
        spans[:, 1] -= (values[:, 0] == 1) * self.length
        return Features(indices, values.ravel(), spans).take(column.codes)


def _read(column: Column) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The numbers of all distinct cells, which of them are none, and how many each cell has."""
    text = column.values.cast(pa.string())
    if pc.all(pc.starts_with(text, ITEM)).as_py():  # Parquet's lists need no regular expression.
        text = pc.replace_substring(text, ITEM, "", max_replacements=1)
    else:
        text = pc.replace_substring(pc.replace_substring_regex(text, f"^{ITEM}", ""), ITEM, ",")
        text = pc.utf8_trim(without_blanks(text), "[](){} \t\r\n")
        text = pc.replace_substring_regex(text, r"\s*[,;|]\s*|\s+", ITEM)
    lists = pc.split_pattern(pc.if_else(pc.equal(text, ""), None, text), ITEM)
    ((numbers, failed),) = number_readings(replace(column, values=lists.flatten()), ".")
    return numbers, failed, pc.list_value_length(lists).fill_null(0).to_numpy()


def usual_length(column: Column) -> int:
    lengths = _read(_some_of(column))[2]
    return int(np.bincount(lengths[lengths > 0], minlength=1).argmax())


def is_vector(column: Column) -> bool:
    """Whether nine in ten of its filled cells are as many numbers, some of them with fractions."""
    numbers, failed, lengths = _read(_some_of(column))
    usual = usual_length(column)
    if usual < 2 or failed.mean() > 0.01 or (lengths == usual).sum() < 0.9 * (lengths > 0).sum():
        return False
    return bool((numbers[np.isfinite(numbers)] % 1 > 0).any())


def _some_of(column: Column) -> Column:
    count = len(column.values)
    return replace(column, values=column.values.take(np.arange(0, count, count // LOOKED_AT + 1)))
