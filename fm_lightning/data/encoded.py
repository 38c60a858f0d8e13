"""Encoded rows as arrays on disk that are mapped into memory, not read."""

import json
import zlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fm_lightning.batch import Ragged, Rows
from fm_lightning.data.splits import TEST, TRAIN, VAL
from fm_lightning.errors import InputError


class Encoded(NamedTuple):
    parts: list[Rows]
    """At TRAIN, VAL and TEST."""
    frequencies: Tensor
    """For each feature, how often it occurs in a training row, on average."""
    base_rate: float
    """The share of positives among the training rows."""
    checksum: int
    """Of the training rows."""


def save_encoded(pieces: Iterable[tuple[int, Rows]], features: int, folder: Path) -> None:
    """Each piece is some rows of one part."""
    by_class, checksum = torch.zeros(2, dtype=torch.float64), 0
    for part, rows in pieces:
        _append(rows, folder / str(part))
        if part == TRAIN and rows.labels is not None:
            weights = None if rows.weights is None else rows.weights.double()
            by_class += torch.bincount(rows.labels.long(), weights, 2)
            checksum = zlib.crc32(rows.labels.numpy().data, checksum)
    frequencies = _open(folder / str(TRAIN), features).frequencies(features)
    checksum = zlib.crc32(frequencies.numpy().data, checksum)
    base_rate = (by_class[1] / by_class.sum()).item()
    torch.save((frequencies, base_rate, checksum), folder / "statistics.pt")


def open_encoded(folder: Path, features: int) -> Encoded:
    parts = [_open(folder / str(part), features) for part in (TRAIN, VAL, TEST)]
    return Encoded(parts, *torch.load(folder / "statistics.pt", weights_only=True))


def _append(rows: Rows, folder: Path) -> None:
    """Add to the rows in a folder: a file for each array, and one that gives their shapes."""
    folder.mkdir(exist_ok=True)
    index = folder / "arrays.json"
    shapes = json.loads(index.read_text()) if index.exists() else {}
    arrays = {name: part for name, part in vars(rows).items() if isinstance(part, Tensor)}
    for number, ragged in enumerate(rows.lists):
        _, (stored, *_) = shapes.get(f"{number}.indices", (None, [0]))
        ragged = replace(ragged, starts=ragged.starts + stored)
        arrays |= {f"{number}.{name}": part for name, part in vars(ragged).items()}
    for name, tensor in arrays.items():
        array = tensor.numpy()
        with (folder / name).open("ab") as file:
            file.write(array.data if array.size else b"")
        _, (stored, *_) = shapes.get(name, (None, [0]))
        shapes[name] = array.dtype.name, [stored + len(array), *array.shape[1:]]
    index.write_text(json.dumps(shapes))


def _open(folder: Path, features: int) -> Rows:
    """The kernels check no bounds, so every index is checked here against `features`."""
    damaged = InputError(f"The cache in {folder} is damaged. Run `fm-lightning cache --clear`.")
    arrays: dict[str, Tensor] = {}
    for name, (dtype, shape) in json.loads((folder / "arrays.json").read_text()).items():
        empty = 0 in shape
        try:
            array = (
                np.zeros(shape, dtype)
                if empty
                else np.memmap(folder / name, dtype, "c", shape=shape)
            )
        except (OSError, ValueError):
            raise damaged from None
        if name.endswith("indices") and not empty and array.view(np.uint32).max() >= features:
            raise damaged
        arrays[name] = torch.from_numpy(array)
    lists: list[Ragged] = []
    while f"{len(lists)}.indices" in arrays:
        parts = ("indices", "starts", "lengths", "values")
        lists.append(Ragged(*(arrays.pop(f"{len(lists)}.{part}") for part in parts)))
    return Rows(arrays.pop("indices"), arrays.pop("values", None), lists, **arrays)
