"""Raw rows that know where they came from, and their columns as distinct values."""

from dataclasses import dataclass, replace
from typing import NoReturn, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fm_lightning.errors import InputError

# Column names are stripped when they are read, so these two cannot clash with any.
SOURCE, LINE = " source", " line"


@dataclass(frozen=True)
class Records:
    """Raw rows: the file's columns, and each row's place under SOURCE and LINE."""

    table: pa.Table
    decimal: str | None = None
    """The decimal mark, if the user has stated it."""

    @classmethod
    def located(cls, table: pa.Table, source: str, lines: np.ndarray) -> Self:
        """Rows from one source, such as "clicks.csv, line", with their numbers there."""
        sources = pa.DictionaryArray.from_arrays(np.zeros(len(lines), np.int32), [source])
        return cls(table.append_column(SOURCE, sources).append_column(LINE, pa.array(lines)))

    def __len__(self) -> int:
        return int(self.table.num_rows)

    @property
    def names(self) -> list[str]:
        return [name for name in self.table.column_names if name not in (SOURCE, LINE)]

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, table=self.table.take(rows))

    def place(self, row: int) -> str:
        return f"{self.table[SOURCE][row]} {self.table[LINE][row]}"

    def __getitem__(self, name: str) -> "Column":
        cells = pc.dictionary_encode(self.table[name], null_encoding="encode").combine_chunks()
        values, codes = cells.dictionary, cells.indices.to_numpy()
        counts = np.bincount(codes, minlength=len(values))
        if not counts.all():  # Values of rows that `take` left behind must not be seen.
            used = counts > 0
            values, counts = values.filter(used), counts[used]
            codes = (used.cumsum(dtype=np.int32) - 1).take(codes)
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
