"""Output files, written whole or not at all."""

import csv
import io
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from fm_lightning.data.reading import Sheet
from fm_lightning.errors import InputError
from fm_lightning.files import replacing


def write_table(
    tables: Iterable[pa.Table], names: Sequence[str], path: Path, inputs: Iterable[Sheet]
) -> int:
    """As the path's suffix says, and never over one of the inputs. Return how many rows."""
    path = path.expanduser()
    write = {".csv": _write_csv, ".parquet": _write_parquet}.get(path.suffix.lower())
    if write is None:
        raise InputError(f"--output must end in .csv or .parquet, not {path.name!r}.")
    if path.exists() and any(path.samefile(file) for sheet in inputs for file in sheet.files):
        raise InputError(f"--output {path} is an input, and would be overwritten.")
    try:
        with replacing(path) as partial:
            return write(tables, names, partial)
    except pa.ArrowException as error:
        raise InputError(f"The kept columns cannot be written to {path}: {error}.") from None


def _write_csv(tables: Iterable[pa.Table], names: Sequence[str], path: Path) -> int:
    header, rows = io.StringIO(), 0
    csv.writer(header, lineterminator="\n").writerow(names)
    with path.open("wb") as file:
        file.write(header.getvalue().encode())
        for table in tables:
            try:
                file.write(_as_csv(table, "none"))
            except pa.ArrowInvalid:  # Arrow quotes either all text or none.
                file.write(_as_csv(table, "needed"))
            rows += len(table)
    return rows


def _as_csv(table: pa.Table, quoting: str) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style=quoting)
    pyarrow.csv.write_csv(table, sink, options)
    return sink.getvalue()


def _write_parquet(tables: Iterable[pa.Table], names: Sequence[str], path: Path) -> int:
    writer, rows = None, 0
    with ExitStack() as stack:
        for table in tables:
            writer = writer or stack.enter_context(
                pyarrow.parquet.ParquetWriter(path, table.schema)
            )
            writer.write_table(table.cast(writer.schema))
            rows += len(table)
    if writer is None:
        schema = pa.schema(
            {name: pa.float64() if name == "score" else pa.string() for name in names}
        )
        pyarrow.parquet.write_table(schema.empty_table(), path)
    return rows
