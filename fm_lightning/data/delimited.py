"""Delimited text files, gzipped or not, read by Arrow with every cell as text."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fm_lightning.errors import InputError
from fm_lightning.features.records import Records, plain

SEPARATORS = ",\t;|"
HEAD_LINES = 30
BLOCK_BYTES = 2**21
READING = {"block_size": BLOCK_BYTES, "use_threads": False}  # Threads lose count of the lines.
NOT_UTF8 = "not UTF-8 text. Save the file as UTF-8."


class Layout(NamedTuple):
    separator: str
    names: Sequence[str]
    skip: int = 0
    """The lines above the first row."""
    quoted: bool = True


def find_header(path: Path, wanted: Collection[str]) -> Layout:
    """Of the first lines and the separators, the pair that names most of the wanted columns.

    If none names any, it is the first line with the most cells.
    """
    csv.field_size_limit(max(csv.field_size_limit(), 2 * BLOCK_BYTES))
    with reading(path), _open(path) as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig", errors="surrogateescape", newline="")
        head = list(islice(text, HEAD_LINES))
    if not "".join(head).strip():
        raise InputError(f"{path} is empty.")
    keys = {plain(name) for name in wanted}

    def merit(layout: Layout) -> tuple[int, int, int]:
        named = len(keys.intersection(map(plain, layout.names)))
        cells = len(layout.names) if named else sum(map(bool, layout.names))
        return named, cells, -layout.skip

    with reading(path):
        layouts = [
            Layout(separator, [cell.strip() for cell in cells], line)
            for separator in SEPARATORS
            for line, cells in enumerate(csv.reader(head, delimiter=separator), 1)
        ]
        best = max(layouts, key=merit)
        if head[0].count("\0") > 2 or re.search("[\udc80-\udcff]", "".join(best.names)):
            raise InputError(f"{path}, line {best.skip}: {NOT_UTF8}")
    return best


def without_header(found: Layout, columns: Sequence[str]) -> Layout:
    """A file that names none of the columns has them all, in order, from its first line on."""
    if not set(map(plain, columns)).isdisjoint(map(plain, found.names)):
        return found
    ends_in_separator = found.names[len(columns) :] == [""]
    return Layout(found.separator, [*columns, *[""] * ends_in_separator])


def read_delimited(path: Path, layout: Layout, content: bytes | None = None) -> Iterator[Records]:
    """The file's rows, some at a time. Lines with no value at all are skipped.

    Args:
        content: Bytes to read in place of the file's own.
    """
    skipped: list[int] = []
    ragged: list[pyarrow.csv.InvalidRow] = []

    def on_ragged(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.replace(layout.separator, "").strip():
            ragged.append(row)
            return "error"
        skipped.append(row.number)
        return "skip"

    with reading(path, ragged):
        reader = pyarrow.csv.open_csv(
            _open(path) if content is None else pa.BufferReader(content),
            pyarrow.csv.ReadOptions(column_names=layout.names, skip_rows=layout.skip, **READING),
            pyarrow.csv.ParseOptions(
                delimiter=layout.separator,
                quote_char=layout.quoted and '"',
                newlines_in_values=layout.quoted,
                ignore_empty_lines=False,
                invalid_row_handler=on_ragged,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(layout.names, pa.string())),
        )
        first, extra = layout.skip + 1, 0  # Arrow counts rows, and a row may have extra lines.
        for batch in reader:
            lines = np.arange(first, first + len(batch) + len(skipped))
            lines = lines[~np.isin(lines, skipped)][: len(batch)]
            first = lines[-1] + 1 if len(lines) else first
            if layout.quoted and (breaks := _line_breaks(batch)).any():
                if not extra:
                    _refuse_open_quotes(path, layout)
                lines += breaks.cumsum() - breaks
            records = Records.located(pa.table(batch), f"{path}, line", lines + extra)
            extra += breaks.sum() if layout.quoted else 0
            yield _without_blank_rows(records, batch)


def _open(path: Path) -> pa.NativeFile:
    return pa.input_stream(path, "gzip" if path.suffix.lower() == ".gz" else "detect")


def _without_blank_rows(records: Records, batch: pa.RecordBatch) -> Records:
    blank = np.ones(len(batch), bool)
    for cells in batch.columns:
        blank &= pc.binary_length(pc.utf8_trim_whitespace(cells)).to_numpy() == 0
        if not blank.any():
            return records
    return records.take(np.flatnonzero(~blank))


def _line_breaks(batch: pa.RecordBatch) -> np.ndarray:
    """How many each row has within its cells."""
    breaks = np.zeros(len(batch), int)
    for cells in batch.columns:
        text = cells.buffers()[2]
        if text and (np.frombuffer(text, np.uint8) <= ord("\r")).any():
            breaks += pc.count_substring_regex(cells, r"\r\n?|\n").to_numpy()
    return breaks


def _refuse_open_quotes(path: Path, layout: Layout) -> None:
    """Arrow lets a stray quote take the rows below into its cell. Python's reader does not."""
    with _open(path) as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig", errors="replace", newline="")
        lines = islice(text, layout.skip, None)
        reader, done = csv.reader(lines, delimiter=layout.separator, strict=True), 0
        try:
            for _ in reader:
                done = reader.line_num
        except csv.Error:
            line = layout.skip + done + 1
            raise InputError(f'{path}, line {line}: a quote (") is never closed.') from None


@contextmanager
def reading(path: Path, ragged: Sequence[pyarrow.csv.InvalidRow] = ()) -> Iterator[None]:
    """Word a reader's errors for a user, and raise if the file changes meanwhile."""
    version = attrgetter("st_size", "st_mtime_ns")
    try:
        before = version(path.stat())
        yield
        if version(path.stat()) != before:
            raise InputError(f"{path} changed while it was being read.")
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except (OSError, pa.ArrowInvalid, csv.Error) as error:
        if ragged:
            row = ragged[0]
            problem = f"{row.actual_columns} columns where {row.expected_columns} are expected"
            hint = "Is the file cut off, or is there a stray separator or quote?"
            raise InputError(f"{path}, line {row.number}: {problem}. {hint}") from None
        # Arrow cannot hand over a ragged row that is not UTF-8, and reports it itself.
        if line := re.search(r"Row #(\d+): (.*invalid UTF8|Expected \d+ columns)", str(error)):
            raise InputError(f"{path}, line {line[1]}: {NOT_UTF8}") from None
        if "Empty CSV" in str(error) or "Could not skip initial" in str(error):
            return
        if "straddl" in str(error) or "field limit" in str(error):
            problem = "a row of over 2 MB, or a quote that is never closed"
            raise InputError(f"{path} has {problem}.") from None
        raise InputError(f"{path} cannot be read: {error}.") from None


def refuse_cut_off(path: Path, blocks: Iterable[Records]) -> Iterator[Records]:
    """For data sets whose last column has a set width: catch a file that ends inside that cell."""
    lengths, last = np.zeros(0, int), None
    for block in filter(len, blocks):
        column = block.table.column(len(block.names) - 1)
        lengths, last = np.append(lengths, pc.binary_length(column))[-1000:], block
        yield block
    others = lengths[:-1][lengths[:-1] > 0]
    if last and len(others) and 0 < lengths[-1] < others.min() and path.suffix != ".gz":
        with path.open("rb") as file:
            file.seek(-1, io.SEEK_END)
            if file.read() not in b"\r\n":
                raise InputError(f"{last.place(len(last) - 1)}: the file is cut off in this line.")
