"""A frame of a few rows, as a server gets them.

There, each call to pandas or Arrow costs more than its work. So columns that hold plain ids or
numbers are parsed together, and only the others take the way of a large table, one by one.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from fm_lightning.batch import Rows
from fm_lightning.data.reading import Sheet, join
from fm_lightning.features.encoder import Encoder
from fm_lightning.features.field import Features, Field
from fm_lightning.features.parsing import as_ids
from fm_lightning.features.records import Spelling, position

MOST_ROWS = 500


def is_request(sheet: Sheet) -> bool:
    frame: Any = sheet.source
    return not sheet.files and 0 < len(frame) <= MOST_ROWS


def encode_request(encoder: Encoder, sheet: Sheet, spelling: Spelling) -> Rows:
    """The same as `encoder.encode` gives for the sheet's records."""
    cells = _cells(sheet.source)
    places = {name: position(sheet.names, name, sheet.title) for name in encoder.columns}
    plain: dict[tuple[str, type], list[str]] = {}
    for name, field in encoder.fields.items():
        if field.reads and (kind := _plain_type(field, cells[places[field.column]])):
            plain.setdefault((field.reads, kind), []).append(name)

    encoded: dict[str, Features] = {}
    for (reads, kind), names in plain.items():
        some = cells[[places[encoder.fields[name].column] for name in names]]
        parsed = some.astype(float) if reads == "numbers" else _ids(some, kind)
        for name, values in zip(names, parsed, strict=True):
            encoded[name] = encoder.fields[name].encode_parsed(values)
    if others := {name: field for name, field in encoder.fields.items() if name not in encoded}:
        columns = list(dict.fromkeys(name for field in others.values() for name in field.columns))
        records = replace(join(list(sheet.read(columns))), spelling=spelling)
        encoded |= {name: field.encode(records) for name, field in others.items()}
    return encoder.assemble([encoded[name] for name in encoder.fields], cells.shape[1])


def _cells(frame: Any) -> np.ndarray:
    """(columns, rows) of Python's own values, with None for the missing ones."""
    import pandas as pd

    # Taking out a row is four times as fast, but where all are numbers it rounds ids to floats.
    if len(frame) == 1 and (row := frame.iloc[0]).dtype.kind == "O":
        own = (cell.item() if isinstance(cell, np.number) else cell for cell in row.tolist())
        cells = np.fromiter(own, object)[:, None]
    else:
        cells = frame.to_numpy(object, copy=True).T
    cells[pd.isna(cells)] = None
    return cells


def _plain_type(field: Field, cells: np.ndarray) -> type | None:
    """The one type of all cells that are not missing, if the field can take it as it is."""
    kinds = set(map(type, cells)) - {type(None)} or {int}
    takes = {float, int} if field.reads == "numbers" else {float, int, str}
    return kinds.pop() if len(kinds) == 1 and kinds <= takes else None


def _ids(cells: np.ndarray, kind: type) -> np.ndarray:
    flat = cells.ravel().tolist()
    if kind is int:  # Which may have more than 63 bits.
        flat = [None if cell is None else str(cell) for cell in flat]
    values = pa.array(flat, pa.float64() if kind is float else pa.string())
    return as_ids(values).to_numpy(zero_copy_only=False).reshape(cells.shape)
