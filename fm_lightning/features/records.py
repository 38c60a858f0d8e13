"""Raw rows that know where they came from, and their columns as distinct values."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fm_lightning.errors import InputError, require, suggest
from fm_lightning.features.matrices import is_matrix

# Column names are stripped when they are read, so these two cannot clash with any.
SOURCE, LINE = " source", " line"
ITEM = "\x1f"
"""A Parquet or pandas list is held as text, with this before each item."""


class ParseOptions(NamedTuple):
    """What is known of a file besides its bytes, which alone may be ambiguous."""

    decimal: str | None = None
    date_format: str | None = None
    encoding: str | None = None
    columns: Sequence[str] = ()
    """Those of a file with no header."""
    label: str | None = None
    """Only when scoring: the label's name, since such a file may lack that column."""
    libsvm: bool = False
    """Whether text files are those of libsvm or libffm."""

    def checked(self, group: str) -> Self:
        """Messages name the options as those of the group, such as "data."."""
        require(self.decimal in (None, ".", ","), f"{group}decimal", self.decimal, ". or ,")
        listed = not isinstance(self.columns, str) and len(set(self.columns)) == len(self.columns)
        require(listed, f"{group}columns", self.columns, "a list of different names")
        try:
            " ".encode(self.encoding or "utf-8")
        except LookupError:
            require(False, f"{group}encoding", self.encoding, "one such as cp1252 or utf-16")
        return self._replace(columns=tuple(str(name).strip() for name in self.columns))


@dataclass(frozen=True)
class Records:
    """Raw rows: the file's columns, and each row's place under SOURCE and LINE."""

    table: pa.Table
    parse_options: ParseOptions = field(default_factory=ParseOptions)
    repeats: np.ndarray | None = None
    """While values are counted: how many events each row stands for, if not one."""
    labels: np.ndarray | None = None
    """While a fit counts and encodes: each training row's 0 or 1, and -1 for any other row."""

    @classmethod
    def located(cls, table: pa.Table, source: str, lines: np.ndarray) -> Self:
        """Rows from one source, such as "clicks.csv, line", with their numbers there."""
        sources = pa.DictionaryArray.from_arrays(np.zeros(len(lines), np.int32), [source])
        return cls(table.append_column(SOURCE, sources).append_column(LINE, pa.array(lines)))

    @cached_property
    def derived(self) -> dict[str, Any]:
        """A place for what several fields work out from one column."""
        return {}

    def __len__(self) -> int:
        return int(self.table.num_rows)

    @property
    def names(self) -> list[str]:
        return [name for name in self.table.column_names if name not in (SOURCE, LINE)]

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, table=self.table.take(rows))

    def select(self, wanted: Sequence[str], source: object) -> Self:
        """Only the wanted columns, under those names."""
        names = self.names
        table = self.at([position(names, name, source) for name in wanted]).table
        return replace(self, table=table.rename_columns([*wanted, SOURCE, LINE]))

    def at(self, positions: Sequence[int]) -> Self:
        """Only the columns at those positions."""
        count = self.table.num_columns
        return replace(self, table=self.table.select([*positions, count - 2, count - 1]))

    def place(self, row: int) -> str:
        return f"{self.table[SOURCE][row]} {self.table[LINE][row]}"

    def __getitem__(self, name: str) -> "Column":
        if is_matrix(self.table[name].type):  # Its rows count as all distinct.
            rows, ones = np.arange(len(self)), np.ones(len(self), int)
            return Column(name, self.table[name].combine_chunks(), ones, rows, self)
        cells = by_value(self.table[name])
        values, codes = cells.dictionary, cells.indices.to_numpy()
        counts = np.bincount(codes, minlength=len(values))
        if not counts.all():  # Values of rows that `take` left behind must not be seen.
            used = counts > 0
            values, counts = values.filter(used), counts[used]
            codes = (used.cumsum(dtype=np.int32) - 1).take(codes)
        if self.repeats is not None:
            counts = np.bincount(codes, self.repeats).astype(np.int64)
        return Column(name, values, counts, codes, self)


@dataclass(frozen=True)
class Column:
    """A column as its distinct values, so that each is parsed and looked up only once."""

    name: str
    values: pa.Array
    counts: np.ndarray
    """For each value, how many rows have it."""
    codes: np.ndarray
    """For each row, the position of its value."""
    records: Records

    def refuse(self, bad: np.ndarray, problem: str) -> NoReturn:
        """Stop at the first row whose value is marked as bad."""
        row = int(bad[self.codes].argmax())
        value = self.values[self.codes[row]].as_py()
        shown = "no value" if value in (None, "") else repr(str(value)[:60])
        raise InputError(f"{self.records.place(row)}: column {self.name!r} has {shown}, {problem}")


def by_value(cells: pa.ChunkedArray) -> pa.DictionaryArray:
    """The cells with each distinct value held once. Null is a value like any other."""
    cells = pc.dictionary_encode(cells, null_encoding="encode")
    return cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()


@lru_cache(4096)
def plain(name: str) -> str:
    """A column's name, less what people vary without meaning to."""
    return "".join(name.casefold().replace("_", " ").split())


def position(names: Sequence[str], wanted: str, source: object, remedy: str = "") -> int:
    """Where a column is, whatever its letter case and spaces."""
    if names.count(wanted) == 1:
        return names.index(wanted)
    same = [i for i, name in enumerate(names) if name == wanted]
    same = same or [i for i, name in enumerate(names) if plain(name) == plain(wanted)]
    if not same:
        hint = f"{suggest(wanted, filter(None, names))} {remedy}"
        if set(wanted.split(",")) <= set(names):
            hint = f"Write several names as '[{wanted}]'."
        raise InputError(f"{source} has no column {wanted!r}. {hint}".strip())
    if len(same) > 1:
        raise InputError(f"{source} has {len(same)} columns named {wanted!r}. Rename or drop one.")
    return same[0]
