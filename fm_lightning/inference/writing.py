"""Output files, written whole or not at all."""

import csv
import io
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from fm_lightning.data.sources import Source
from fm_lightning.errors import InputError, warn
from fm_lightning.files import replacing

FORMULA = r"(?s)^(=|[-+@].*[(!|])"
"""What a spreadsheet would run. An id such as -5 or @anna is left as it is."""


def write_table(
    tables: Iterable[pa.Table], names: Sequence[str], path: Path, inputs: Iterable[Source]
) -> int:
    """Write CSV or Parquet, by the path's suffix, but never over an input. Return the rows."""
    path = path.expanduser()
    write = {".csv": _write_csv, ".parquet": _write_parquet}.get(path.suffix.lower())
    if write is None:
        raise InputError(f"`command.output` must end in .csv or .parquet, not {path.name!r}.")
    refuse_overwriting(path, inputs)
    try:
        with replacing(path) as partial:
            return write(tables, names, partial)
    except pa.ArrowException as error:
        remedy = " A .parquet file takes lists too." * (write is _write_csv)
        raise InputError(
            f"The kept columns cannot be written to {path}: {error}.{remedy}"
        ) from None


def refuse_overwriting(path: Path, inputs: Iterable[Source]) -> None:
    if path.exists() and any(path.samefile(file) for source in inputs for file in source.files):
        raise InputError(f"`command.output` {path} is an input, and would be overwritten.")


def _write_csv(tables: Iterable[pa.Table], names: Sequence[str], path: Path) -> int:
    header, rows = io.StringIO(), 0
    titles, guarded = _as_text(pa.table([pa.array(names, pa.string())], [""]))
    csv.writer(header, lineterminator="\n").writerow(titles[0].to_pylist())
    with path.open("wb") as file:
        file.write(header.getvalue().encode())
        for table, formulas in map(_as_text, tables):
            try:
                file.write(_as_csv(table, "none"))
            except pa.ArrowInvalid:  # Arrow quotes either all text or none.
                file.write(_as_csv(table, "needed"))
            rows, guarded = rows + len(table), guarded + formulas
    if guarded:
        warn(f"Put ' before {guarded:,} cells that a spreadsheet would run. Parquet keeps them.")
    return rows


def _as_text(table: pa.Table) -> tuple[pa.Table, int]:
    """The table with ' before each formula, and the number of formulas."""
    count = 0
    for at, cells in enumerate(table.columns):
        if pa.types.is_primitive(cells.type):
            continue
        if pa.types.is_fixed_size_list(cells.type):  # A vector, as JSON.
            inside = pc.binary_join(cells.cast(pa.list_(pa.string())), ",")
            table = table.set_column(
                at, table.column_names[at], pc.binary_join_element_wise("[", inside, "]", "")
            )
            continue
        text = cells.cast(pa.string())
        if found := pc.sum(formulas := pc.match_substring_regex(text, FORMULA)).as_py():
            guarded = pc.if_else(formulas, pc.binary_join_element_wise("'", text, ""), text)
            table, count = table.set_column(at, table.column_names[at], guarded), count + found
    return table, count


def _as_csv(table: pa.Table, quoting: str) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style=quoting)
    pyarrow.csv.write_csv(table, sink, options)
    return sink.getvalue()


def _write_parquet(tables: Iterable[pa.Table], names: Sequence[str], path: Path) -> int:
    empty = pa.schema({name: pa.float64() if name == "score" else pa.string() for name in names})
    first, rows = next(tables := iter(tables), empty.empty_table()), 0
    with pyarrow.parquet.ParquetWriter(path, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table.cast(first.schema))
            rows += len(table)
    return rows
