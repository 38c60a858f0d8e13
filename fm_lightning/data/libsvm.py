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

from fm_lightning.data.opening import first_faulty_line, reading, whole_lines
from fm_lightning.errors import InputError
from fm_lightning.features.encoder import MOST_FIELDS
from fm_lightning.features.matrices import FIELD_BITS, LIBFFM, LIBSVM, as_column
from fm_lightning.features.records import Records
from fm_lightning.threads import in_parallel

LABEL = "label"
BLOCK_BYTES, BLOCKS_AT_A_TIME = 2**21, 8
ONE_IN_A_LINE = bytes.maketrans(b" \t+", b"\n\n0")
"""Arrow takes no plus sign, and a 0 in its place changes no number."""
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
    types = {"field": pa.int64()} if layout.with_fields else {}
    types |= {"index": pa.int64(), "value": pa.float32()}
    marker = b"-1:" * (len(types) - 1) + b"0 " * (not layout.labelled)
    text = (marker + block[:-1].replace(b"\n", b"\n" + marker)).translate(ONE_IN_A_LINE)
    cells = pyarrow.csv.read_csv(
        pa.BufferReader(text),
        pyarrow.csv.ReadOptions(column_names=types, use_threads=False, block_size=len(text) + 1),
        pyarrow.csv.ParseOptions(delimiter=":", quote_char=False),
        pyarrow.csv.ConvertOptions(column_types=types, null_values=[""]),
    )
    *keys, values = (each.to_numpy() for each in cells.columns)
    is_cell = keys[0] >= 0
    starts, blank = np.flatnonzero(~is_cell), np.isnan(values)
    lengths = np.diff(starts, append=len(values)) - 1
    lines = np.flatnonzero(~blank[starts] | (lengths > 0))
    labels, values, keys = values[starts[lines]], values[is_cell], [it[is_cell] for it in keys]
    limits = [MOST_FIELDS, 2**FIELD_BITS] if layout.with_fields else [2**62]
    if (
        len(starts) != block.count(b"\n")
        or any(it.null_count for it in cells.columns[:-1])
        or not (np.isfinite(labels).all() and np.isfinite(values).all())
        or any(
            it.view(np.uint64).max(initial=0) >= most for it, most in zip(keys, limits, strict=True)
        )
    ):
        raise ValueError
    indices = keys[0] << FIELD_BITS | keys[1] if layout.with_fields else keys[0]
    width = int(indices.max(initial=0)) + 1
    dtype = np.int32 if width < 2**31 else np.int64
    bounds = np.append(0, lengths[lines].cumsum()).astype(dtype)
    matrix = sparse.csr_array((values, indices.astype(dtype), bounds), (len(lines), width))
    return pa.table([*[labels] * layout.labelled, as_column(matrix)], layout.names), lines
