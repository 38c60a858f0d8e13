"""A frame of a few rows, as a server gets them.

There, each call to pandas or Arrow costs more than its work. So columns that hold plain ids or
numbers are parsed together, and only the others take the way of a large table, one by one.
"""

from collections.abc import Iterable
from dataclasses import replace
from math import isnan
from typing import Any, TypeGuard

import numpy as np
import pyarrow as pa

from fm_lightning.batch import Rows
from fm_lightning.data.chunks import join
from fm_lightning.data.sources import Frame, Source
from fm_lightning.features.encoder import Encoder
from fm_lightning.features.field import Features, Field
from fm_lightning.features.parsing import as_ids
from fm_lightning.features.records import ParseOptions, position

MOST_ROWS = 500
TEXTS = ("object", "str", "string")
SHORT_FLOATS = {"float32", "float16", "Float32", "float[pyarrow]"}


def is_small(source: Source) -> TypeGuard[Frame]:
    return isinstance(source, Frame) and 0 < len(source.frame) <= MOST_ROWS and not source.defaults


def encode_small(encoder: Encoder, source: Frame, parse_options: ParseOptions) -> Rows:
    """The same as `encoder.encode` gives for the source's records."""
    stored = [name for name in encoder.columns if name not in source.names[source.frame.shape[1] :]]
    places, frame = (
        {name: position(source.names, name, source.title) for name in stored},
        source.frame,
    )
    cells = dict(zip(places, _cells(frame, places.values()), strict=True))
    plain: dict[tuple[str, type], dict[str, Field]] = {}
    for name, field in encoder.fields.items():
        if (
            field.reads
            and field.column in cells
            and (kind := _plain_type(field, cells[field.column]))
        ):
            plain.setdefault((field.reads, kind), {})[name] = field

    encoded: dict[str, Features] = {}
    for (reads, kind), fields in plain.items():
        flat = [cell for field in fields.values() for cell in cells[field.column]]
        parsed = np.array(flat, float) if reads == "numbers" else _ids(flat, kind)
        for (name, field), own in zip(fields.items(), parsed.reshape(len(fields), -1), strict=True):
            encoded[name] = field.encode_parsed(own)
    if others := {name: field for name, field in encoder.fields.items() if name not in encoded}:
        columns = list(dict.fromkeys(name for field in others.values() for name in field.columns))
        records = replace(join(list(source.read(columns))), parse_options=parse_options)
        encoded |= {name: field.encode(records) for name, field in others.items()}
    return encoder.assemble([encoded[name] for name in encoder.fields], len(frame))


def _cells(frame: Any, places: Iterable[int]) -> list[list[Any]]:
    """Those columns as Python's own values, with None for the missing ones."""
    import pandas as pd

    if not SHORT_FLOATS.isdisjoint(map(str, set(frame.dtypes.tolist()))):
        return [[NotImplemented] for _ in places]  # Python's floats would show more digits.
    # Taking out a row is four times as fast, but rounds ids to floats unless it has text too.
    if len(frame) == 1 and any(str(dtype) in TEXTS for dtype in set(frame.dtypes.tolist())):
        row = frame.iloc[0].tolist()
        columns = [[row[at].item() if isinstance(row[at], np.number) else row[at]] for at in places]
    else:
        series = [each for _, each in frame.items()]
        columns = [series[at].tolist() for at in places]
    return [
        [None if it is pd.NA or (type(it) is float and isnan(it)) else it for it in column]
        for column in columns
    ]


def _plain_type(field: Field, cells: list[Any]) -> type | None:
    """The one type of all cells that are not missing, if the field can take it as it is."""
    kinds = set(map(type, cells)) - {type(None)} or {int}
    takes = {float, int} if field.reads == "numbers" else {float, int, str}
    return kinds.pop() if len(kinds) == 1 and kinds <= takes else None


def _ids(cells: list[Any], kind: type) -> np.ndarray:
    if kind is int:  # Which may have more than 63 bits.
        cells = [None if cell is None else str(cell) for cell in cells]
    values = pa.array(cells, pa.float64() if kind is float else pa.string())
    return as_ids(values).to_numpy(zero_copy_only=False)
