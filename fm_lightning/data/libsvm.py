"""Files of libsvm and libFM, `label index:value ...`, and of libffm, `label field:index:value ...`.

With each cell on a line of its own they are delimited text, which Arrow reads many times as fast
as scikit-learn's reader of the format does. A label becomes a cell with the index -1.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
from scipy import sparse

from fm_lightning.data.opening import count_lines, first_faulty_line, reading, whole_lines
from fm_lightning.errors import InputError
from fm_lightning.features.encoder import MOST_FIELDS
from fm_lightning.features.matrices import FIELD_BITS, LIBFFM, LIBSVM, as_column
from fm_lightning.features.records import Records
from fm_lightning.threads import in_parallel

LABEL = "label"
BLOCK_BYTES, BLOCKS_AT_A_TIME = 2**19, 16
ONE_IN_A_LINE = bytes.maketrans(b" \t+", b"\n\n0")
"""Arrow takes no plus sign, and a 0 in its place changes no number."""
STRAY_PLUS = re.compile(rb"\+(?:(?<=[^\s:eE]\+)|[^\d.])")
IGNORED = re.compile(rb"#.*|^[ \t]*qid:\d+[ \t]*|(?<=[ \t])qid:\d+|^[ \t]+", re.MULTILINE)


class Layout(NamedTuple):
    labelled: bool
    with_fields: bool

    @property
    def names(self) -> list[str]:
        return [*[LABEL] * self.labelled, LIBFFM if self.with_fields else LIBSVM]


def find_layout(path: Path) -> Layout:
    with reading(path):
        block, _ = next(whole_lines(path, None, 2**16), (b"", 1))
    if not (words := IGNORED.sub(b"", block).split()):
        raise InputError(f"{path} is empty.")
    return Layout(b":" not in words[0], next((it.count(b":") for it in words if b":" in it), 1) > 1)


def read_libsvm(path: Path, layout: Layout) -> Iterator[Records]:
    """Comments and `qid` are passed over, and so are blank lines if the rows have labels."""
    with reading(path):
        blocks = whole_lines(path, None, BLOCK_BYTES)
        while some := list(islice(blocks, BLOCKS_AT_A_TIME)):
            yield from in_parallel(partial(_as_records, path, layout), *zip(*some, strict=True))


def _as_records(path: Path, layout: Layout, block: bytes, first: int) -> Records:
    for tidied in (False, True):
        with suppress(ValueError):
            table, places = _parse(IGNORED.sub(b"", block) if tidied else block, layout)
            records = Records.located(table, f"{path}, line", first + places)
            if tidied:
                comments = [line.lstrip().startswith(b"#") for line in block.split(b"\n")]
                records = records.take(np.flatnonzero(~np.take(comments, places)))
            return records
    at = first_faulty_line(block, lambda some: _parse(IGNORED.sub(b"", some), layout))
    form = "label " * layout.labelled + "field:" * layout.with_fields + "index:value ..."
    shown = block.splitlines()[at].decode(errors="replace").strip()[:60]
    raise InputError(f"{path}, line {first + at}: {shown!r} is not {form!r}, with finite numbers.")


def _parse(block: bytes, layout: Layout) -> tuple[pa.Table, np.ndarray]:
    """The rows, and their lines from 0 on. It raises ValueError if any is malformed."""
    cells = _cells(block, layout)
    *keys, values = (each.to_numpy() for each in cells.columns)
    is_cell = keys[0] >= 0
    starts, blank = np.flatnonzero(~is_cell), np.isnan(values)
    lengths = np.diff(starts, append=len(values)) - 1
    lines = np.flatnonzero(~blank[starts] | (lengths > 0))
    labels, values, keys = values[starts[lines]], values[is_cell], [it[is_cell] for it in keys]
    limits = [MOST_FIELDS, 2**FIELD_BITS] if layout.with_fields else [2**62]
    if (
        len(starts) != count_lines(block)
        or any(it.null_count for it in cells.columns[:-1])
        or not (np.isfinite(labels).all() and np.isfinite(values).all())
        or keys[-1].min(initial=0) < 0
        or any(int(it.max(initial=0)) >= most for it, most in zip(keys, limits, strict=True))
    ):
        raise ValueError
    indices = keys[0].astype(np.int64) << FIELD_BITS | keys[1] if layout.with_fields else keys[0]
    width = int(indices.max(initial=0)) + 1
    dtype = np.int32 if width < 2**31 else np.int64
    bounds = np.append(0, lengths[lines].cumsum()).astype(dtype)
    matrix = sparse.csr_array(
        (values, indices.astype(dtype, copy=False), bounds), (len(lines), width)
    )
    return pa.table(
        [*[labels.astype(np.float32)] * layout.labelled, as_column(matrix)], layout.names
    ), lines


def _cells(block: bytes, layout: Layout) -> pa.Table:
    """Most files have only small whole numbers, which take less time and memory."""
    if (b"+" in block and STRAY_PLUS.search(block)) or b"x" in block or b"X" in block:
        raise ValueError  # Arrow would take 1+2 for 102, and 0x10 for 16.
    names = ["field"] * layout.with_fields + ["index", "value"]
    marker = b"-1:" * (len(names) - 1) + b"0 " * (not layout.labelled)
    text = (marker + block.replace(b"\n", b"\n" + marker)).translate(ONE_IN_A_LINE)

    def read(keys: pa.DataType, values: pa.DataType) -> pa.Table:
        types = dict.fromkeys(names, keys) | {"value": values}
        return pyarrow.csv.read_csv(
            pa.BufferReader(memoryview(text)[: -len(marker)]),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(text)),
            pyarrow.csv.ParseOptions(delimiter=":", quote_char=False),
            pyarrow.csv.ConvertOptions(column_types=types, null_values=[""]),
        )

    with suppress(pa.ArrowInvalid):
        return read(pa.int32(), pa.float32() if b"." in block else pa.int8())
    return read(pa.int64(), pa.float32())
