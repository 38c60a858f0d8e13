"""A 64-bit hash of each row, which is the same whatever format the row came in."""

import zlib
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from fm_lightning.features.categories import Categorical
from fm_lightning.features.field import Field
from fm_lightning.features.numbers import Amount
from fm_lightning.features.parsing import as_ids
from fm_lightning.features.records import Column, Records


def mix(hashes: np.ndarray) -> np.ndarray:
    """Scramble 64-bit numbers, as SplitMix64's last step does. Checkpoints depend on it."""
    hashes = hashes + np.uint64(0x9E3779B97F4A7C15)
    hashes ^= hashes >> np.uint64(30)
    hashes *= np.uint64(0xBF58476D1CE4E5B9)
    hashes ^= hashes >> np.uint64(27)
    hashes *= np.uint64(0x94D049BB133111EB)
    return hashes ^ (hashes >> np.uint64(31))


def combine(columns: Iterable[np.ndarray], rows: int) -> np.ndarray:
    """One hash for each row, from one for each of its cells."""
    hashes = np.zeros(rows, np.uint64)
    for column in columns:
        hashes *= np.uint64(0x100000001B3)
        hashes += column
    return mix(hashes)


def hash_numbers(numbers: np.ndarray) -> np.ndarray:
    rounded = np.nan_to_num(numbers, nan=-np.pi).clip(-1e38, 1e38).astype(np.float32) + 0
    return mix(rounded.view(np.uint32).astype(np.uint64))


def hash_ids(column: Column) -> np.ndarray:
    texts = as_ids(column.values).cast(pa.binary()).to_numpy(zero_copy_only=False)
    return mix(np.fromiter(map(zlib.crc32, texts), np.uint64, len(texts))).take(column.codes)


def hash_field(field: Field, records: Records) -> np.ndarray:
    """Hash the values as the field reads them, so that 1.50 and 1.5 are the same number."""
    if isinstance(field, Amount):
        column = records[field.column]
        return hash_numbers(field.numbers(column)).take(column.codes)
    column = field.keys(records) if isinstance(field, Categorical) else records[field.column]
    return hash_ids(column)
