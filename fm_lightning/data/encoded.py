"""Encoded rows as arrays on disk that are mapped into memory, not read."""

import json
import math
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fm_lightning.batch import Lists, Rows
from fm_lightning.data.splits import TEST, TRAIN, VAL
from fm_lightning.errors import InputError

LIST_ARRAYS = "lists.indices", "lists.values", "lists.starts", "lists.stops"


class Encoded(NamedTuple):
    splits: list[Rows]
    """The rows, indexed by TRAIN, VAL and TEST."""
    frequencies: Tensor
    """For each feature, how often it occurs in a training row, on average."""
    mean: float
    spread: float
    """The training labels' mean and standard deviation."""
    checksum: int
    """Of the training rows as they are encoded."""
    counted: bool = False
    """Whether a row's weight is the number of events that it stands for."""

    def events(self, split: int) -> float:
        """How many observations the split holds."""
        rows = self.splits[split]
        return float(rows.weights.sum()) if self.counted and rows.weights is not None else len(rows)

    def evidence(self, split: int, logistic: bool) -> float:
        """How many of those have the rarer label. For numbers, half of all."""
        rows = self.splits[split]
        if not logistic or rows.labels is None:
            return self.events(split) / 2
        clicks = rows.labels * (rows.weights if self.counted and rows.weights is not None else 1)
        return min(float(clicks.sum()), self.events(split) - float(clicks.sum()))


def save_encoded(chunks: Iterable[tuple[Rows, np.ndarray]], features: int, folder: Path) -> None:
    """Each chunk is some rows, and the split that each belongs to."""
    moments, checksum, first = np.zeros(3), 0, None
    for rows, splits in chunks:
        assert rows.labels is not None
        for split in (TRAIN, VAL, TEST):
            own = torch.from_numpy(np.flatnonzero(splits == split))
            _append(rows if len(own) == len(rows) else rows.take(own), folder / str(split))
        trains = splits == TRAIN
        labels = rows.labels.numpy()[trains]
        weights = np.ones(len(labels)) if rows.weights is None else rows.weights.numpy()[trains]
        # Measured from one of the labels, so that their variance is not lost to rounding.
        first = labels[0].item() if first is None and len(labels) else first
        moments += [(weights * (labels.astype(float) - (first or 0)) ** n).sum() for n in range(3)]
        checksum = zlib.crc32(labels.data, checksum)
    frequencies = _open(folder / str(TRAIN), features).frequencies(features)
    checksum = zlib.crc32(frequencies.numpy().data, checksum)
    shift, square = (moments[1:] / (moments[0] or 1)).tolist()
    spread = math.sqrt(max(0, square - shift**2))
    statistics = frequencies, (first or 0) + shift, spread, checksum
    torch.save(statistics, folder / "statistics.pt")


def open_encoded(folder: Path, features: int, counted: bool) -> Encoded:
    splits = [_open(folder / str(split), features) for split in (TRAIN, VAL, TEST)]
    statistics = torch.load(folder / "statistics.pt", weights_only=True)
    return Encoded._make([splits, *statistics, counted])


def _append(rows: Rows, folder: Path) -> None:
    """Add to the rows in a folder: a file for each array, and one that gives their shapes."""
    folder.mkdir(exist_ok=True)
    index = folder / "arrays.json"
    shapes = json.loads(index.read_text()) if index.exists() else {}
    arrays = {name: each for name, each in vars(rows).items() if isinstance(each, Tensor)}
    if rows.lists:
        _, (stored, *_) = shapes.get("lists.indices", (None, [0]))
        # Rows share their lists, but those of other splits' rows need not be stored.
        fewer = (rows.lists.stops - rows.lists.starts).sum() < len(rows.lists.indices)
        indices, values, starts, stops, _ = rows.lists.own() if fewer else rows.lists
        arrays |= zip(LIST_ARRAYS, (indices, values, starts + stored, stops + stored), strict=True)
    for name, tensor in arrays.items():
        array = tensor.numpy()
        with (folder / name).open("ab") as file:
            file.write(array.data if array.size else b"")
        _, (stored, *_) = shapes.get(name, (None, [0]))
        shapes[name] = array.dtype.name, [stored + len(array), *array.shape[1:]]
    index.write_text(json.dumps(shapes))


def _open(folder: Path, features: int) -> Rows:
    """The kernels check no bounds, so every index is checked here against `features`."""
    damaged = InputError(f"The cache in {folder} is damaged. Delete that folder.")
    arrays: dict[str, Any] = {}
    for name, (dtype, shape) in json.loads((folder / "arrays.json").read_text()).items():
        path, empty = folder / name, 0 in shape
        try:
            array = np.zeros(shape, dtype) if empty else np.memmap(path, dtype, "c", shape=shape)
        except (OSError, ValueError):
            raise damaged from None
        if name.endswith("indices") and not empty and array.view(np.uint32).max() >= features:
            raise damaged
        arrays[name] = torch.from_numpy(array)
    parts: list[Any] = [arrays.pop(name) for name in LIST_ARRAYS if name in arrays]
    if any(each.numpy().view(np.uint64).max(initial=0) > len(parts[0]) for each in parts[2:]):
        raise damaged
    lists = Lists(*parts) if parts else None
    return Rows(arrays.pop("indices"), arrays.pop("values", None), lists, **arrays)
