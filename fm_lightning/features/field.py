"""What every kind of field has in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from fm_lightning.features.parsing import as_ids, as_numbers
from fm_lightning.features.records import Records

UNKNOWN = 0
"""Every field's first feature. It takes the values that have no feature of their own."""

Reads = Literal["ids", "numbers"] | None


class Tally(NamedTuple):
    values: pa.Array
    counts: np.ndarray
    """How many rows have each."""


class Features(NamedTuple):
    """One field of some rows, as numbers from 0 up to the field's size."""

    indices: np.ndarray
    """One for each row or, for a list, the items of all rows."""
    values: np.ndarray | None = None
    """One for each index, or None when all are 1."""
    spans: np.ndarray | None = None
    """For a list, (rows, 2): where each row's items start and stop."""

    @classmethod
    def of(cls, matrix: sparse.csr_array) -> "Features":
        """A list, from a matrix with a column for each feature."""
        bounds = matrix.indptr.astype(np.int64)
        indices = matrix.indices.astype(np.int32, copy=False)
        values = matrix.data.astype(np.float32, copy=False)
        return cls(indices, values, np.stack([bounds[:-1], bounds[1:]], 1))

    def as_list(self) -> "Features":
        if self.spans is not None:
            return self
        values = np.ones(len(self.indices)) if self.values is None else self.values
        return Features(
            self.indices, values.astype(np.float32), np.arange(len(values))[:, None] + np.arange(2)
        )

    def take(self, rows: np.ndarray) -> "Features":
        if self.spans is not None:
            return self._replace(spans=self.spans.take(rows, 0))
        values = None if self.values is None else self.values.take(rows)
        return Features(self.indices.take(rows), values)


@dataclass
class Field(ABC):
    """One input as the model sees it.

    Arguments are the settings, and attributes with `init=False` are what it learns.
    Both are stored in checkpoints, so both are built-in values.
    """

    column: str
    default: str | int | float | None = field(default=None, kw_only=True)
    """The column's value in rows that are scored without it."""

    kind: ClassVar[str]
    has_categories: ClassVar[bool] = True
    """Whether its features are alternatives, so that their mean can stand for an unknown one."""
    has_items: ClassVar[bool] = False
    """Whether each of a row's features is a value of its own, which may be unknown."""
    is_quick: ClassVar[bool] = False
    """Whether it is done with a chunk of rows before a thread could have begun."""

    @property
    def multi_valued(self) -> bool:
        """Whether a row has a list of its features."""
        return False

    @property
    def reads(self) -> Reads:
        """How its column is parsed, if that and `encode_parsed` are all that the kind does."""
        return None

    @property
    def columns(self) -> list[str]:
        """The raw columns that the field reads."""
        return [self.column]

    @property
    def interacts(self) -> bool:
        """Whether its features have vectors as well as weights."""
        return True

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of features, the unknown one included."""

    @property
    def breadth(self) -> float:
        """How many plain categories it weighs as much as."""
        return 1

    @property
    def levels(self) -> dict[str, int]:
        """Its features in runs that each get penalties of their own: their names and sizes."""
        return {"": self.size}

    @abstractmethod
    def tally(self, records: Records) -> Tally:
        """Count what some of the training rows hold."""

    def merge(self, tallies: Sequence[Tally]) -> Tally:
        """Add tallies up, so that each value stands once."""
        table = pa.concat_tables(pa.table(each._asdict()) for each in tallies)
        sums = table.group_by("values", use_threads=False).aggregate([("counts", "sum")])
        return Tally(sums["values"].combine_chunks(), sums["counts_sum"].to_numpy())

    @abstractmethod
    def learn(self, tally: Tally) -> None:
        """Settle the features, given the tally of all training rows."""

    def extend(self, tally: Tally) -> None:  # noqa: B027
        """Take in the new values of later rows, if this kind can. Old features keep their place."""

    def age(self) -> None:  # noqa: B027
        """Begin a warm start, which has seen no value yet."""

    def forget(self, after: int) -> None:  # noqa: B027
        """Drop the values that so many warm starts in a row have not seen."""

    def places_in(self, old: "Field") -> np.ndarray:
        """For each feature, the same one in an earlier state of this field, or -1."""
        return np.where(np.arange(self.size) < old.size, np.arange(self.size), -1)

    def labels(self) -> list[str]:
        """What the features after the unknown one stand for, as far as that can be said."""
        return []

    def names(self, name: str) -> list[str]:
        """One for each of its features, given the field's own."""
        known = ["(unknown)", *self.labels()]
        return [
            f"{name}={each}" for each in [*known, *(f"#{n}" for n in range(len(known), self.size))]
        ]

    def encode(self, records: Records) -> Features:
        """A kind has this of its own, or `reads` and `encode_parsed`."""
        column = records[self.column]
        if self.reads == "numbers":
            values = as_numbers(column)
        else:
            values = as_ids(column.values).to_numpy(zero_copy_only=False)
        return self.encode_parsed(values).take(column.codes)

    def encode_parsed(self, values: np.ndarray) -> Features:
        """The features of ids as `as_ids` spells them, or of doubles with NaN for the missing."""
        raise NotImplementedError
