"""Scored rows in a temporary file, so that they can be gone through again in flat memory."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fm_lightning.features.parsing import as_ids
from fm_lightning.features.records import ITEM, Column
from fm_lightning.nn.intervals import Scored

MOST_SLICES, MOST_COUNTED = 50, 20_000
"""A column's largest slices are found among so many values, whose counts are kept."""
EXACT_ROWS = 2**18


class Cells(NamedTuple):
    """A column to slice by."""

    values: pa.Array
    codes: np.ndarray

    @classmethod
    def of(cls, column: Column) -> "Cells":
        return cls(
            pc.replace_substring(pc.utf8_ltrim(as_ids(column.values), ITEM), ITEM, "|"),
            column.codes,
        )


class Spool(AbstractContextManager):
    def __init__(self) -> None:
        self.file, self.rows = TemporaryFile(), 0  # noqa: SIM115
        self.weight = 0.0
        self.starts: list[int] = []

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def add(self, part: Scored, columns: Sequence[Cells] = ()) -> None:
        self.file.seek(0, 2)
        self.starts.append(self.file.tell())
        pickle.dump((part, columns), self.file)
        self.rows, self.weight = self.rows + len(part.labels), self.weight + part.weights.sum()

    def _read(self) -> Iterator[tuple[Scored, Sequence[Cells]]]:
        for start in self.starts:
            self.file.seek(start)
            yield pickle.load(self.file)

    def parts(self) -> Iterator[Scored]:
        """A few rows come as one part, whose AUROC is then exact."""
        parts = (part for part, _ in self._read())
        return iter([joined(list(parts))]) if self.rows <= EXACT_ROWS else parts

    def slices(self, column: int) -> tuple[dict[str, "Spool"], bool]:
        """The rows of each of the column's commonest values, and whether those are all."""
        counts = pa.table({"value": pa.array([], pa.string()), "rows": pa.array([], pa.int64())})
        for _, columns in self._read():
            values, codes = columns[column]
            more = pa.table({"value": values, "rows": np.bincount(codes, minlength=len(values))})
            counts = pa.concat_tables([counts, more]).group_by("value").aggregate([("rows", "sum")])
            order = [("rows_sum", "descending"), ("value", "ascending")]
            counts = counts.take(pc.select_k_unstable(counts, MOST_COUNTED, order))
            counts = counts.rename_columns({"rows_sum": "rows"}).select(["value", "rows"])
        names = counts["value"][:MOST_SLICES].combine_chunks()
        spools = [Spool() for _ in names]
        for part, columns in self._read():
            values, codes = columns[column]
            found = (
                pc.index_in(values, names).fill_null(len(names)).to_numpy().astype(np.uint8)[codes]
            )
            rows = np.split(
                found.argsort(kind="stable"), np.bincount(found, minlength=len(names)).cumsum()
            )
            for spool, own in zip(spools, rows, strict=False):
                spool.add(part.take(own))
        return dict(zip(names.to_pylist(), spools, strict=True)), len(counts) == len(names)


def joined(parts: Sequence[Scored]) -> Scored:
    columns = zip(*parts, strict=True)
    return Scored._make(None if it[0] is None else np.concatenate(it, -1) for it in columns)
