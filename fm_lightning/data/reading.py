"""Any table as Records: delimited text, Parquet, a glob of either, or a DataFrame."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias
from urllib.parse import unquote
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from fm_lightning.data.delimited import Layout, find_header, read_delimited, reading
from fm_lightning.errors import InputError
from fm_lightning.features.parsing import as_ids, is_numeric
from fm_lightning.features.records import ITEM, LINE, SOURCE, Records, by_value, plain, position
from fm_lightning.threads import in_parallel, one_ahead

if TYPE_CHECKING:
    from pandas import DataFrame

    SourceLike: TypeAlias = str | os.PathLike[str] | DataFrame
else:
    SourceLike = str  # All that the command line may see: it would build any class that is named.

CHUNK_ROWS = 2**18


class Source:
    """One file or frame: its columns' names, and its rows."""

    def __init__(self, data: "Path | DataFrame", wanted: Collection[str], role: str) -> None:
        """The header of a text file is the line that names most of the `wanted` columns."""
        self.data = data
        self.files = [data] if isinstance(data, Path) else []
        self.layout: Layout | None = None
        self.title = str(data) if isinstance(data, Path) else f"The {role}DataFrame"
        self.place = f"{self.title}, row"
        names: Iterable[Any]
        if not isinstance(data, Path):
            self.data = _with_index_as_columns(data)
            names = self.data.columns.tolist()
        elif data.suffix.lower() in (".parquet", ".pq"):
            names = _open_parquet(data).schema_arrow.names
            names = [re.sub(r"^__index_level_\d+__$", "", name) for name in names]
        else:
            self.layout = find_header(data, wanted)
            names, self.place = self.layout.names, f"{self.title}, line"
        self.names = [str(name).strip() for name in names]
        self.partitions = _partitions(data, self.names) if isinstance(data, Path) else {}
        """Columns that stand in the path, as in day=3/part-0.parquet, and their values."""

    def own_name(self, name: str, option: str) -> str:
        """The name of the column that a data option names, as the file spells it."""
        return self.names[position(self.names, name, self.title, f"Set `data.{option}`.")]

    def read(self, wanted: Sequence[str]) -> Iterator[Records]:
        """The wanted columns, under those names, some rows at a time."""
        constants = {n: self.partitions[plain(n)][1] for n in wanted if plain(n) in self.partitions}
        for block in self._read([name for name in wanted if name not in constants]):
            table = block.table
            for name, value in constants.items():
                table = table.add_column(wanted.index(name), name, pa.repeat(value, len(table)))
            yield replace(block, table=table)

    def _read(self, wanted: Sequence[str]) -> Iterator[Records]:
        data, found = self.data, [position(self.names, name, self.title) for name in wanted]
        if not isinstance(data, Path):
            for start in range(0, len(data), CHUNK_ROWS):
                chunk = data.iloc[start : start + CHUNK_ROWS]
                columns = [_from_pandas(chunk.iloc[:, i]) for i in found]
                yield self._numbered(pa.table(columns, wanted), start)
        elif self.layout is None:
            file, start = _open_parquet(data), 0
            theirs = [file.schema_arrow.names[i] for i in found]
            with reading(data):
                for batch in file.iter_batches(columns=list(dict.fromkeys(theirs))):
                    yield self._numbered(batch.select(theirs).rename_columns(wanted), start)
                    start += len(batch)
        else:
            for block in read_delimited(data, self.layout):
                yield block.select(wanted, self.title)

    def _numbered(self, table: pa.Table | pa.RecordBatch, start: int) -> Records:
        first = start + bool(self.files)  # A frame's rows count from 0, as `iloc`'s do.
        return Records.located(pa.table(table), self.place, first + np.arange(len(table)))


def find_sheets(data: SourceLike, wanted: Collection[str], role: str = "") -> list[Source]:
    """Open a file, a glob or a frame. Messages name a frame by its role, such as "test "."""
    if not isinstance(data, str | os.PathLike):
        if not hasattr(data, "iloc") or data.ndim != 2:
            raise InputError(f"Give a path, a glob or a DataFrame, not a {type(data).__name__}.")
        return [Source(data, wanted, role)]
    path = Path(data).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give a file, or a glob such as '{path}/*.csv'.")
    paths = [path] if path.exists() else _matches(str(path))
    if not paths:
        raise InputError(f"{path} {'matches no file' if '*' in str(path) else 'does not exist'}.")
    sources = [Source(each, wanted, role) for each in paths]
    for source in sources:
        # A folder that all the files lie in is a column only for someone who asks for it.
        for key, (name, value) in source.partitions.items():
            ends = (each.partitions.get(key, (name, None))[1] for each in sources)
            if key in map(plain, wanted) or any(other != value for other in ends):
                source.names.append(name)
    return sources


def _partitions(path: Path, columns: list[str]) -> dict[str, tuple[str, str]]:
    """The name and value of each folder such as day=3, unless the file has that column too."""
    folders = (name.partition("=") for name in path.parent.parts)
    return {
        plain(name): (name, "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value))
        for name, equals, value in folders
        if name and equals and plain(name) not in map(plain, columns)
    }


def _with_index_as_columns(frame: "DataFrame") -> "DataFrame":
    """An index with a name is data, as it is in the frame's CSV or Parquet file."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return frame.reset_index(named) if named else frame


def _matches(pattern: str) -> list[Path]:
    """In the order that people count in: day9 comes before day10."""
    found = glob.glob(pattern, recursive=True)  # noqa: PTH207
    found.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    return list(map(Path, found))


def in_chunks(blocks: Iterable[Records]) -> Iterator[Records]:
    """The same rows, CHUNK_ROWS at a time, with each column held by value.

    Where the cuts fall does not depend on how a file is written, so neither does any result.
    """
    return map(join, one_ahead(regrouped(blocks)))


def regrouped(blocks: Iterable[Records]) -> Iterator[list[Records]]:
    held: list[Records] = []
    missing = CHUNK_ROWS
    for block in blocks:
        while len(block):
            held.append(replace(block, table=block.table[:missing]))
            block = replace(block, table=block.table[missing:])
            missing -= len(held[-1])
            if not missing:
                yield held
                held, missing = [], CHUNK_ROWS
    if held:
        yield held


def join(blocks: Sequence[Records]) -> Records:
    """Join blocks, with each column held by value. Columns that differ in type become text."""

    def joined(name: str) -> pa.Array:
        pieces = [piece for block in blocks for piece in block.table[name].chunks]
        if name == LINE:
            return pa.concat_arrays(pieces)
        try:
            pieces = pieces if name == SOURCE else [as_scalars(piece) for piece in pieces]
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
            problem = f"column {name!r} has the type {pieces[0].type}, which cannot be read"
            raise InputError(f"{blocks[0].place(0)}: {problem}. Convert or ignore it.") from None
        if len({piece.type for piece in pieces}) > 1 and all(map(_fits_a_double, pieces)):
            pieces = [piece.cast(pa.float64()) for piece in pieces]
        elif len({piece.type for piece in pieces}) > 1:
            pieces = [each if each.type == pa.string() else as_ids(each) for each in pieces]
        return by_value(pa.chunked_array(pieces))

    names = blocks[0].table.column_names
    columns = in_parallel(joined, names, rows=sum(map(len, blocks)))
    return replace(blocks[0], table=pa.table(columns, names))


def as_scalars(cells: pa.Array) -> pa.Array:
    """Convert cells to text, numbers or times, the only types that fields read."""
    if (kind := cells.type) == pa.string():
        return cells
    if pa.types.is_dictionary(kind):
        return as_scalars(cells.dictionary.take(cells.indices))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        starts = np.append(0, lengths.cumsum()).astype(np.int32)
        lists = pa.ListArray.from_arrays(starts, as_ids(as_scalars(cells.flatten())))
        return pc.binary_join_element_wise("", pc.binary_join(lists, ITEM), ITEM)
    if pa.types.is_float64(kind):
        return cells
    if pa.types.is_floating(kind):  # Through its shortest text, so that 0.1 stays 0.1.
        return cells.cast(pa.float32()).cast(pa.string()).cast(pa.float64())
    if pa.types.is_decimal(kind):
        doubles = cells.cast(pa.string()).cast(pa.float64())
        if _fits_a_double(doubles):
            return doubles
        exact = pc.replace_substring_regex(cells.cast(pa.string()), r"\.0+$", "")
        return pc.if_else(pc.less(pc.abs(doubles), 2.0**53), as_ids(doubles), exact)
    if kind in (pa.uuid(), pa.binary(16)):
        texts = [cell and str(UUID(bytes=cell)) for cell in cells.cast(pa.binary(16)).to_pylist()]
        return pa.array(texts, pa.string())
    if pa.types.is_integer(kind) or pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return cells
    return cells.cast(pa.string())


def _fits_a_double(cells: pa.Array) -> bool:
    """Whether they are numbers that a double holds to the last digit of an id."""
    if not is_numeric(cells):
        return False
    return all(abs(end or 0) < 2**53 for end in pc.min_max(cells).as_py().values())


def _from_pandas(series: Any) -> pa.Array:
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):  # Mixed types, or beyond 64 bits.
        texts = series.astype(object).map(str, na_action="ignore")
        return pa.array(texts, pa.string(), from_pandas=True)


def _open_parquet(path: Path) -> Any:
    with reading(path):
        return pyarrow.parquet.ParquetFile(path, coerce_int96_timestamp_unit="us")
