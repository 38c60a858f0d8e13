"""Any table as Records: delimited text, Parquet, a glob of either, or a DataFrame."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from fm_lightning.data.delimited import Layout, find_header, read_delimited, worded
from fm_lightning.errors import InputError
from fm_lightning.features.parsing import as_ids
from fm_lightning.features.records import ITEM, LINE, SOURCE, Records, by_value, position
from fm_lightning.threads import in_parallel, one_ahead

if TYPE_CHECKING:
    from pandas import DataFrame

    Source: TypeAlias = str | os.PathLike[str] | DataFrame
else:
    Source = str  # All that the command line may see: it would build any class that is named.

CHUNK_ROWS = 2**18


class Sheet:
    """One file or frame: its columns' names, and its rows."""

    def __init__(self, source: "Path | DataFrame", wanted: Collection[str], role: str) -> None:
        """The header of a text file is the line that names most of the `wanted` columns."""
        self.source = source
        self.files = [source] if isinstance(source, Path) else []
        self.layout: Layout | None = None
        self.title = str(source) if isinstance(source, Path) else f"The {role}DataFrame"
        self.place = f"{self.title}, row"
        names: Iterable[Any]
        if not isinstance(source, Path):
            names = source.columns.tolist()
        elif _is_parquet(source):
            names = _open_parquet(source).schema_arrow.names
        else:
            self.layout = find_header(source, wanted)
            names, self.place = self.layout.names, f"{self.title}, line"
        self.names = [str(name).strip() for name in names]

    def read(self, wanted: Sequence[str]) -> Iterator[Records]:
        """The wanted columns, under those names, some rows at a time."""
        source, found = self.source, [position(self.names, name, self.title) for name in wanted]
        if not isinstance(source, Path):
            for start in range(0, len(source), CHUNK_ROWS):
                chunk = source.iloc[start : start + CHUNK_ROWS]
                columns = [_from_pandas(chunk.iloc[:, i]) for i in found]
                yield self._numbered(pa.table(columns, wanted), start)
        elif self.layout is None:
            file, start = _open_parquet(source), 0
            theirs = [file.schema_arrow.names[i] for i in found]
            with worded(source):
                for batch in file.iter_batches(columns=list(dict.fromkeys(theirs))):
                    yield self._numbered(pa.table([batch[name] for name in theirs], wanted), start)
                    start += len(batch)
        else:
            for part in read_delimited(source, self.layout):
                yield part.select(wanted, self.title)

    def _numbered(self, table: pa.Table, start: int) -> Records:
        first = start + bool(self.files)  # A frame's rows count from 0, as `iloc`'s do.
        return Records.located(table, self.place, first + np.arange(len(table)))


def find_sheets(source: Source, wanted: Collection[str], role: str = "") -> list[Sheet]:
    """The role, such as "test ", tells a frame from the others in messages."""
    if not isinstance(source, str | os.PathLike):
        if not hasattr(source, "iloc") or source.ndim != 2:
            raise InputError(f"Give a path, a glob or a DataFrame, not a {type(source).__name__}.")
        return [Sheet(source, wanted, role)]
    path = Path(source).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give a file, or a glob such as '{path}/*.csv'.")
    paths = [path] if path.exists() else _matches(str(path))
    if not paths:
        raise InputError(f"{path} {'matches no file' if '*' in str(path) else 'does not exist'}.")
    return [Sheet(each, wanted, role) for each in paths]


def _matches(pattern: str) -> list[Path]:
    """In the order that people count in: day9 comes before day10."""
    found = glob.glob(pattern, recursive=True)  # noqa: PTH207
    found.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    return list(map(Path, found))


def in_chunks(parts: Iterable[Records]) -> Iterator[Records]:
    """The same rows, CHUNK_ROWS at a time, with each column held by value.

    Where the cuts fall does not depend on how a file is written, so neither does any result.
    """
    for chunk in one_ahead(regrouped(parts)):
        yield join(chunk)


def regrouped(parts: Iterable[Records]) -> Iterator[list[Records]]:
    held: list[Records] = []
    room = CHUNK_ROWS
    for part in parts:
        while len(part):
            held.append(replace(part, table=part.table[:room]))
            part = replace(part, table=part.table[room:])
            room -= len(held[-1])
            if not room:
                yield held
                held, room = [], CHUNK_ROWS
    if held:
        yield held


def join(parts: Sequence[Records]) -> Records:
    """As one, with each column held by value. Columns that differ in type become text."""

    def joined(name: str) -> pa.Array:
        pieces = [piece for part in parts for piece in part.table[name].chunks]
        if name == LINE:
            return pa.concat_arrays(pieces)
        try:
            pieces = pieces if name == SOURCE else [_scalar(piece) for piece in pieces]
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
            problem = f"column {name!r} has the type {pieces[0].type}, which cannot be read"
            raise InputError(f"{parts[0].place(0)}: {problem}. Convert or ignore it.") from None
        if len({piece.type for piece in pieces}) > 1:
            pieces = [each if each.type == pa.string() else as_ids(each) for each in pieces]
        return by_value(pa.chunked_array(pieces))

    names = parts[0].table.column_names
    return replace(
        parts[0], table=pa.table(in_parallel(joined, names, rows=sum(map(len, parts))), names)
    )


def _scalar(cells: pa.Array) -> pa.Array:
    """As text, numbers or times, which is all that the fields have to know."""
    kind = cells.type
    if pa.types.is_dictionary(kind):
        return _scalar(cells.dictionary.take(cells.indices))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        starts = np.append(0, lengths.cumsum()).astype(np.int32)
        lists = pa.ListArray.from_arrays(starts, as_ids(cells.flatten()))
        return pc.binary_join_element_wise("", pc.binary_join(lists, ITEM), ITEM)
    if pa.types.is_floating(kind):
        return cells.cast(pa.float64())
    if pa.types.is_integer(kind) or pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return cells
    return cells.cast(pa.string())


def _from_pandas(series: Any) -> pa.Array:
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):  # Mixed types, or beyond 64 bits.
        return pa.array(
            series.astype(object).map(str, na_action="ignore"), pa.string(), from_pandas=True
        )


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def _open_parquet(path: Path) -> Any:
    with worded(path):
        return pyarrow.parquet.ParquetFile(path)
