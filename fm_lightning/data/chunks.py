"""Blocks of raw rows, joined into chunks whose cells have the few types that fields read."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fm_lightning.errors import InputError
from fm_lightning.features.matrices import is_matrix, join_matrices
from fm_lightning.features.parsing import as_ids, is_numeric
from fm_lightning.features.records import ITEM, LINE, SOURCE, Records, by_value
from fm_lightning.threads import in_parallel, one_ahead

CHUNK_ROWS = 2**18
MATRIX_ROWS = 2**15
"""A sparse matrix is not held by value, so its chunks are shorter and their memory is reused."""


def in_chunks(blocks: Iterable[Records]) -> Iterator[Records]:
    """The same rows, CHUNK_ROWS at a time, with each column held by value.

    Where the cuts fall does not depend on how a file is written, so neither does any result.
    """
    return map(join, one_ahead(regrouped(blocks)))


def regrouped(blocks: Iterable[Records]) -> Iterator[list[Records]]:
    held: list[Records] = []
    count = 0
    for block in blocks:
        has_matrix = any(map(is_matrix, block.table.schema.types))
        size = min(CHUNK_ROWS, MATRIX_ROWS) if has_matrix else CHUNK_ROWS
        while len(block):
            missing = size - count
            held.append(replace(block, table=block.table[:missing]))
            block = replace(block, table=block.table[missing:])
            if (count := count + len(held[-1])) == size:
                yield held
                held, count = [], 0
    if held:
        yield held


def join(blocks: Sequence[Records]) -> Records:
    """Join blocks, with each column held by value. Columns that differ in type become text."""

    def joined(name: str) -> pa.Array:
        pieces = [piece for block in blocks for piece in block.table[name].chunks]
        if name == LINE:
            return pa.concat_arrays(pieces)
        if is_matrix(pieces[0].type):
            return join_matrices(pieces)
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
        return as_scalars(cells.dictionary).take(cells.indices)
    if pa.types.is_map(kind):
        return as_scalars(cells.cast(pa.list_(kind.field(0).type)))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        starts = np.append(0, lengths.cumsum()).astype(np.int32)
        lists = pa.ListArray.from_arrays(starts, _as_items(cells.flatten()))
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


def _as_items(items: pa.Array) -> pa.Array:
    """A list's items as text. Pairs, such as those of a map, become `id:weight`."""
    if pa.types.is_struct(items.type) and items.type.num_fields == 2:
        return pc.binary_join_element_wise(*map(_as_items, items.flatten()), ":")
    items = items.cast(pa.float32()) if items.type == pa.float16() else items
    if pa.types.is_floating(items.type) and not pc.all(pc.equal(pc.floor(items), items)).as_py():
        return items.cast(pa.string()).fill_null("")  # A vector's many numbers need no tidying.
    return as_ids(as_scalars(items))


def _fits_a_double(cells: pa.Array) -> bool:
    """Whether they are numbers that a double holds to the last digit of an id."""
    if not is_numeric(cells):
        return False
    return all(abs(end or 0) < 2**53 for end in pc.min_max(cells).as_py().values())
