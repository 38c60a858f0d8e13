"""From dicts to a frame of pandas, and from its columns to Arrow's."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fm_lightning.errors import InputError
from fm_lightning.features.records import ITEM


def as_frame(data: dict[str, Any] | list[dict[str, Any]]) -> Any:
    """A dict is columns or, if any value is a single one, a row."""
    if isinstance(data, dict) and not all(
        pd.api.types.is_list_like(it) and not isinstance(it, dict) for it in data.values()
    ):
        data = [data]
    try:  # As objects, since one None would round a column of long ids to floats.
        if isinstance(data, list):
            return pd.DataFrame(data, dtype=object)
        return pd.DataFrame({name: _as_series(cells) for name, cells in data.items()})
    except (TypeError, ValueError) as error:
        raise InputError(f"The rows do not make a table: {error}.") from None


def _as_series(cells: Any) -> Any:
    flat = getattr(cells, "ndim", None) == 1
    return pd.Series(cells).array if flat else pd.Series(list(cells), dtype=object).to_numpy()


def with_dicts_as_columns(frame: Any) -> Any:
    for at, dtype in reversed(list(enumerate(frame.dtypes.tolist()))):
        if dtype == np.dtype(object) or str(dtype).startswith("struct"):
            cells = frame.iloc[:, at].to_numpy()
            if isinstance(next((it for it in cells if pd.isna(it) is not True), None), dict):
                members = pd.json_normalize([it if isinstance(it, dict) else {} for it in cells])
                members = members.add_prefix(f"{frame.columns[at]}.").set_axis(frame.index)
                frame = pd.concat([frame.iloc[:, :at], members, frame.iloc[:, at + 1 :]], axis=1)
    return frame


def from_pandas(series: Any) -> pa.Array:
    if not str(getattr(series.dtype, "categories", series).dtype).startswith(
        ("interval", "period")
    ):
        try:
            return pa.array(series, from_pandas=True)
        except (pa.ArrowException, OverflowError, TypeError):  # Mixed types, or beyond 64 bits.
            pass
    texts = series.astype(object).map(_as_text, na_action="ignore")
    return pa.array(texts, pa.string(), from_pandas=True)


def _as_text(cell: Any) -> str:
    """pandas holds a Parquet map as a list of pairs."""
    if isinstance(cell, list) and all(isinstance(it, tuple) and len(it) == 2 for it in cell):
        return "".join(f"{ITEM}{key}:{value}" for key, value in cell) or ITEM
    return str(cell)
