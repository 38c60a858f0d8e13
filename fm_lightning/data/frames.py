"""From dicts to a frame of pandas, and from its columns to Arrow's."""

from collections.abc import Collection
from contextlib import suppress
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


def with_dicts_as_columns(frame: Any, whole: Collection[str] = ()) -> Any:
    """Each key of a column of dicts as a column, but for the `whole` ones, which are maps."""
    for at, dtype in reversed(list(enumerate(frame.dtypes.tolist()))):
        may_hold = dtype == np.dtype(object) or str(dtype).startswith("struct")
        if may_hold and frame.columns[at] not in whole and _holds_dicts(cells := frame.iloc[:, at]):
            rows = [each if isinstance(each, dict) else {} for each in cells]
            members = pd.DataFrame(rows, frame.index, dtype=object).add_prefix(f"{cells.name}.")
            parts = (
                frame.iloc[:, :at],
                with_dicts_as_columns(members, whole),
                frame.iloc[:, at + 1 :],
            )
            frame = pd.concat(parts, axis=1)
    return frame


def _holds_dicts(series: Any) -> bool:
    return isinstance(next((it for it in series.to_numpy() if pd.isna(it) is not True), None), dict)


def from_pandas(series: Any) -> pa.Array:
    kind = str(getattr(series.dtype, "categories", series).dtype)
    if not (kind.startswith(("interval", "period")) or (kind == "object" and _holds_dicts(series))):
        # It fails for mixed types, and beyond 64 bits.
        with suppress(pa.ArrowException, OverflowError, TypeError):
            return pa.array(series, from_pandas=True)
    texts = series.astype(object).map(_as_text, na_action="ignore")
    return pa.array(texts, pa.string(), from_pandas=True)


def _as_text(cell: Any) -> str:
    """pandas holds a map as a dict, or as a list of pairs."""
    cell = list(cell.items()) if isinstance(cell, dict) else cell
    if isinstance(cell, list) and all(isinstance(it, tuple) and len(it) == 2 for it in cell):
        return "".join(f"{ITEM}{key}:{value}" for key, value in cell) or ITEM
    return str(cell)
