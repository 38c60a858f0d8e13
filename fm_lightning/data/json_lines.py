"""Files with a JSON object in each line. A row may leave out the keys that have no value."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from fm_lightning.data.opening import NOT_UTF8, first_faulty_line, reading, whole_lines
from fm_lightning.errors import InputError

BLOCK_BYTES = 2**23


def find_schema(path: Path, encoding: str | None) -> pa.Schema:
    """It takes a pass of its own, since a key may first appear in the last line."""
    schema = pa.schema([])
    for table, lines in read_json(path, encoding, None):
        own = (it.with_type(_exact(table[it.name].combine_chunks())) for it in table.schema)
        try:
            schema = pa.unify_schemas([schema, pa.schema(own)], promote_options="permissive")
        except pa.ArrowException as error:
            raise InputError(f"{path}, from line {lines[0]} on: {error}.") from None
    if not schema.names:
        raise InputError(f"{path} is empty.")
    return schema


def _exact(cells: pa.Array) -> pa.DataType:
    """The type that keeps what Arrow's own choice loses: a time's spelling, and a long id."""
    kind = cells.type
    if pa.types.is_struct(kind):
        return pa.struct(zip(kind.names, map(_exact, cells.flatten()), strict=True))
    if pa.types.is_list(kind):
        return pa.list_(_exact(cells.flatten()))
    if kind == pa.float64() and 2**63 <= (pc.max(cells).as_py() or 0) <= 2**64:
        return pa.decimal128(20) if pc.all(pc.equal(pc.floor(cells), cells)).as_py() else kind
    return pa.string() if pa.types.is_timestamp(kind) else kind


def read_json(
    path: Path, encoding: str | None, schema: pa.Schema | None
) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Some rows at a time, and their lines."""

    def parse(block: bytes) -> pa.Table:
        whole = pyarrow.json.ReadOptions(block_size=len(block) + 1)
        return pyarrow.json.read_json(pa.BufferReader(block), whole, parsing)

    parsing = pyarrow.json.ParseOptions(explicit_schema=schema)
    with reading(path):
        for block, first in whole_lines(path, encoding, BLOCK_BYTES):
            try:
                filled = [bool(each.strip()) for each in block.decode().split("\n")]
                table = parse(block) if any(filled) else None
            except UnicodeDecodeError:
                line = first + first_faulty_line(block, bytes.decode)
                raise InputError(f"{path}, line {line}: {NOT_UTF8}") from None
            except pa.ArrowInvalid as error:
                line = first + first_faulty_line(block, lambda some: some.strip() and parse(some))
                change = re.search(r"Column\(/.+ changed from \w+ to \w+", str(error))
                problem = change[0] if change else "Each line must be one JSON object"
                problem += ", with null in place of NaN" * (b"NaN" in block and not change)
                raise InputError(f"{path}, line {line}: {problem}.") from None
            if table is not None and len(table) != sum(filled):
                raise InputError(f"{path}: Each line must be one JSON object.")
            if table is not None:
                yield table, first + np.flatnonzero(filled)
