"""One file, frame or stream, whatever its format: its columns' names, and its rows in blocks."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from scipy import sparse

from fm_lightning.data import chunks, frames, json_lines, libsvm
from fm_lightning.data.delimited import find_header, read_delimited, without_header
from fm_lightning.data.opening import inner_name, open_bytes, reading
from fm_lightning.errors import InputError
from fm_lightning.features.matrices import LIBSVM, as_column
from fm_lightning.features.parsing import as_ids
from fm_lightning.features.records import ParseOptions, Records, plain, position


class Source(ABC):
    omits_keys = False
    """Whether a row may lack a column that others have."""

    def __init__(self, title: str, names: Iterable[object], files: Sequence[Path] = ()) -> None:
        self.title, self.files, self.place = title, list(files), f"{title}, row"
        self.names = [str(name).strip() for name in names]
        self.constants: dict[str, str | None] = {}
        """The last of the names: columns with one value, such as day=3 in the file's path."""
        self.defaults: dict[str, str] = {}

    def add_constant(self, name: str, value: str | None) -> None:
        """Unless it has that column."""
        if plain(name) not in map(plain, self.names):
            self.names.append(name)
            self.constants[plain(name)] = value

    def add_default(self, name: str, value: str) -> None:
        """The value of a column for the rows that lack it."""
        if self.omits_keys and plain(name) in map(plain, self.names):
            self.defaults[plain(name)] = value
        self.add_constant(name, value)

    def own_name(self, name: str, option: str) -> str:
        """The name of the column that a data option names, as the file spells it."""
        return self.names[position(self.names, name, self.title, f"Set `data.{option}`.")]

    def read(self, wanted: Sequence[str]) -> Iterator[Records]:
        """The wanted columns, under those names, some rows at a time."""
        constant = [name for name in wanted if plain(name) in self.constants]
        stored = [name for name in wanted if name not in constant]
        found = [position(self.names, name, self.title) for name in stored]
        for block in self.blocks(found or [0]):  # Only a column tells how many rows there are.
            count, columns = len(block), dict(zip(stored, block.table.columns, strict=False))
            for name in constant:
                columns[name] = pa.repeat(
                    pa.scalar(self.constants[plain(name)], pa.string()), count
                )
            for name in (it for it in wanted if plain(it) in self.defaults):
                columns[name] = _filled(pa.chunked_array(columns[name]), self.defaults[plain(name)])
            cells = [*map(columns.get, wanted), *block.table.columns[-2:]]
            yield replace(block, table=pa.table(cells, [*wanted, *block.table.column_names[-2:]]))

    @abstractmethod
    def blocks(self, found: list[int]) -> Iterator[Records]:
        """The columns at those positions, under any names."""

    def numbered(self, tables: Iterable[pa.Table]) -> Iterator[Records]:
        start = len(self.files)  # A frame's rows count from 0, as `iloc`'s do.
        for table in tables:
            yield Records.located(table, self.place, start + np.arange(len(table)))
            start += len(table)


def open_file(path: Path, wanted: Collection[str], options: ParseOptions) -> Source:
    """A binary format is known by its first bytes, since parts often have no suffix."""
    with reading(path), open_bytes(path) as stream:
        start, suffix = stream.read(8), inner_name(path).suffix.lower()
    if start.startswith(b"PAR1") or suffix in (".parquet", ".pq"):
        return Parquet(path)
    if start.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return Feather(path)
    if options.libsvm:
        return LibSVMFile(path)
    if start.startswith(b'{"') or suffix in (".json", ".jsonl", ".ndjson"):
        return JSONLines(path, options.encoding)
    return Delimited(path, wanted, options)


def in_memory(data: Any, wanted: Collection[str], role: str) -> Source:
    title = f"The {role}DataFrame"
    if isinstance(data, dict) or (isinstance(data, list) and data and isinstance(data[0], dict)):
        source = Frame(frames.as_frame(data), wanted, title)
        source.omits_keys = isinstance(data, list)
        return source
    if sparse.issparse(data):
        data = pa.table({LIBSVM: as_column(sparse.csr_array(data))})
    if hasattr(data, "iloc") and data.ndim == 2:
        return Frame(data, wanted, title)
    if hasattr(data, "__arrow_c_stream__") and not hasattr(data, "iloc"):
        return Stream(data, title)
    kind = f"{type(data).__module__.partition('.')[0]}.{type(data).__name__}"
    raise InputError(
        "Give a path or a list of paths, a frame of pandas, Polars or Arrow, a DuckDB relation, "
        f"a dict or a list of dicts, not a {kind.removeprefix('builtins.')}."
        + " Call its collect() first."
        * hasattr(data, "collect")
    )


class Delimited(Source):
    def __init__(self, path: Path, wanted: Collection[str], options: ParseOptions) -> None:
        self.layout = find_header(path, options.columns or wanted, options.encoding)
        if options.columns:
            self.layout = without_header(path, self.layout, options.columns, options.label)
        super().__init__(str(path), self.layout.names, [path])
        self.place = f"{path}, line"

    def blocks(self, found: list[int]) -> Iterator[Records]:
        for block in read_delimited(self.files[0], self.layout):
            yield block.at(found)


class LibSVMFile(Source):
    def __init__(self, path: Path) -> None:
        self.layout = libsvm.find_layout(path)
        super().__init__(str(path), self.layout.names, [path])
        self.place = f"{path}, line"

    def blocks(self, found: list[int]) -> Iterator[Records]:
        for block in libsvm.read_libsvm(self.files[0], self.layout):
            yield block.at(found)


class JSONLines(Source):
    omits_keys = True

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.encoding, self.schema = encoding, json_lines.find_schema(path, encoding)
        super().__init__(str(path), flat_names(self.schema), [path])
        self.place = f"{path}, line"

    def blocks(self, found: list[int]) -> Iterator[Records]:
        for table, lines in json_lines.read_json(self.files[0], self.encoding, self.schema):
            yield Records.located(flattened(table).select(found), self.place, lines)


class Parquet(Source):
    def __init__(self, path: Path) -> None:
        with reading(path), open_bytes(path) as stream:
            self.stored = flat_names(self._open(stream).schema_arrow)
        super().__init__(str(path), map(_unless_index, self.stored), [path])

    def _open(self, stream: Any) -> Any:
        return pyarrow.parquet.ParquetFile(stream, coerce_int96_timestamp_unit="us")

    def blocks(self, found: list[int]) -> Iterator[Records]:
        names = [self.stored[at] for at in found]
        with reading(self.files[0]), open_bytes(self.files[0]) as stream:
            batches = self._open(stream).iter_batches(columns=list(dict.fromkeys(names)))
            yield from self.numbered(flattened(pa.table(it)).select(names) for it in batches)


class Feather(Source):
    """Arrow's own format, as a file or as a stream."""

    def __init__(self, path: Path) -> None:
        with reading(path), open_bytes(path) as stream:
            names = flat_names(self._open(stream).schema)
        super().__init__(str(path), map(_unless_index, names), [path])

    def _open(self, stream: Any) -> Any:
        is_file, _ = stream.read(6) == b"ARROW1", stream.seek(0)
        if not is_file:
            return pa.ipc.open_stream(stream)
        file = pa.ipc.open_file(stream)
        batches = map(file.get_batch, range(file.num_record_batches))
        return pa.RecordBatchReader.from_batches(file.schema, batches)

    def blocks(self, found: list[int]) -> Iterator[Records]:
        with reading(self.files[0]), open_bytes(self.files[0]) as stream:
            tables = (flattened(pa.table(batch)) for batch in self._open(stream))
            yield from self.numbered(table.select(found) for table in tables)


class Stream(Source):
    """Anything with Arrow's stream interface. DuckDB has one stream open at a time."""

    def __init__(self, data: Any, title: str) -> None:
        self.data, self.used_up = data, False
        try:
            with pa.RecordBatchReader.from_stream(data) as reader:
                super().__init__(title, flat_names(reader.schema))
        except pa.ArrowInvalid:
            raise InputError(f"Give a table, not a {type(data).__name__}.") from None

    def blocks(self, found: list[int]) -> Iterator[Records]:
        if self.used_up:
            raise InputError(f"{self.title} is a reader, and is needed twice. Call its read_all().")
        self.used_up = isinstance(self.data, pa.RecordBatchReader)
        with pa.RecordBatchReader.from_stream(self.data) as reader:
            yield from self.numbered(flattened(pa.table(it)).select(found) for it in reader)


class Frame(Source):
    """One of pandas."""

    def __init__(self, frame: Any, wanted: Collection[str], title: str) -> None:
        # An index with a name is data, as it is in the frame's CSV or Parquet file.
        named = [it for it in frame.index.names if it is not None and it not in frame.columns]
        self.frame = frames.with_dicts_as_columns(
            frame.reset_index(named) if named else frame, wanted
        )
        super().__init__(title, self.frame.columns.tolist())

    def blocks(self, found: list[int]) -> Iterator[Records]:
        size, names = chunks.CHUNK_ROWS, list(map(str, found))
        parts = (self.frame.iloc[start : start + size] for start in range(0, len(self.frame), size))
        columns = ([frames.from_pandas(part.iloc[:, at]) for at in found] for part in parts)
        return self.numbered(pa.table(each, names) for each in columns)


def flattened(table: pa.Table) -> pa.Table:
    """With a struct's members as columns such as `user.age`, and Polars' text as plain text."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    for at, kind in enumerate(table.schema.types):
        if getattr(kind, "value_type", kind) == pa.string_view():
            is_list = kind.num_fields > 0
            cells = (_plain_text(it, is_list) for it in table.column(at).chunks)
            plain_kind = pa.list_(pa.string()) if is_list else pa.string()
            table = table.set_column(
                at, table.column_names[at], pa.chunked_array(cells, plain_kind)
            )
    return table


def _plain_text(cells: pa.Array, is_list: bool) -> pa.Array:
    return cells.cast(pa.list_(pa.string())) if is_list else chunks.as_scalars(cells)


def _filled(cells: pa.ChunkedArray, value: str) -> pa.ChunkedArray:
    if not cells.null_count:
        return cells
    scalars = chunks.as_scalars(cells.combine_chunks())
    return pc.if_else(
        cells.is_null(), value, scalars if scalars.type == pa.string() else as_ids(scalars)
    )


def flat_names(schema: pa.Schema) -> list[str]:
    return flattened(pa.Table.from_batches([], schema)).column_names


def _unless_index(name: str) -> str:
    return re.sub(r"^__index_level_\d+__$", "", name)
