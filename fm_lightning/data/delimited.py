"""Delimited text files, gzipped or not, read by Arrow with every cell as text."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fm_lightning.data.opening import NOT_UTF8, open_bytes, reading
from fm_lightning.errors import InputError
from fm_lightning.features.records import Records, plain

SEPARATORS = ",\t;|"
HEAD_LINES = 30
BLOCK_BYTES = 2**21
READING = {"block_size": BLOCK_BYTES, "use_threads": False}  # Threads lose count of the lines.


class Layout(NamedTuple):
    separator: str
    names: Sequence[str]
    skip: int = 0
    """The lines above the first row."""
    quoted: bool = True
    encoding: str | None = None


def find_header(path: Path, wanted: Collection[str], encoding: str | None = None) -> Layout:
    """Of the first lines and the separators, the pair that names most of the wanted columns.

    If none names any, it is the first line with the most cells.
    """
    csv.field_size_limit(max(csv.field_size_limit(), 2 * BLOCK_BYTES))
    head, keys = _head(path, encoding), {plain(name) for name in wanted}

    def merit(layout: Layout) -> tuple[int, int, int]:
        named = len(keys.intersection(map(plain, layout.names)))
        cells = len(layout.names) if named else sum(map(bool, layout.names))
        return named, cells, -layout.skip

    with reading(path):
        layouts = [
            Layout(separator, [cell.strip() for cell in cells], line, encoding=encoding)
            for separator in SEPARATORS
            for line, cells in enumerate(csv.reader(head, delimiter=separator), 1)
        ]
        best = max(layouts, key=merit)
        if head[0].count("\0") > 2 or re.search("[\udc80-\udcff]", "".join(best.names)):
            raise InputError(f"{path}, line {best.skip}: {NOT_UTF8}")
    return best


def _head(path: Path, encoding: str | None) -> list[str]:
    with reading(path), open_bytes(path, encoding) as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig", errors="surrogateescape", newline="")
        head = list(islice(text, HEAD_LINES))
    if not "".join(head).strip():
        raise InputError(f"{path} is empty.")
    return head


def without_header(
    path: Path, found: Layout, columns: Sequence[str], label: str | None = None
) -> Layout:
    """Unless it has a header that names some of them, the file has these columns, in order.

    Args:
        label: If it is given, the file may lack that column, or be any other table.
    """
    known = set(map(plain, columns)).intersection(map(plain, found.names))
    if len(known) > (found.skip > 1):  # Further down, one name may be a cell's value by chance.
        return found
    first, *rest = (line for line in _head(path, found.encoding) if line.strip())
    own = next((name for name in columns if label and plain(name) == plain(label)), "")
    forms = [columns, [name for name in columns if name != own]]
    for separator in sorted(SEPARATORS, key=first.count, reverse=True):
        cells = next(csv.reader([first], delimiter=separator))
        for names in ([*form, *spare] for spare in ([], [""]) for form in forms):
            if len(cells) == len(names) and (names[-1] or not cells[-1]):
                rows = [cells, *csv.reader(rest[:1], delimiter=separator)]
                labels = [dict(zip(names, row, strict=False)).get(own, "") for row in rows]
                if labels[0][:1].isalpha() and labels[-1].isdecimal():
                    return found  # A header with other names.
                return Layout(separator, names, encoding=found.encoding)
    if label is not None:
        return found
    return Layout(max(SEPARATORS, key=first.count), columns, encoding=found.encoding)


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
            open_bytes(path, layout.encoding) if content is None else pa.BufferReader(content),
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
    with open_bytes(path, layout.encoding) as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig", errors="replace", newline="")
        lines = islice(text, layout.skip, None)
        reader, done = csv.reader(lines, delimiter=layout.separator, strict=True), 0
        try:
            for _ in reader:
                done = reader.line_num
        except csv.Error:
            line = layout.skip + done + 1
            raise InputError(f'{path}, line {line}: a quote (") is never closed.') from None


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
