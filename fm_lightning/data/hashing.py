"""A 64-bit hash of each row, which is the same whatever format the row came in."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from fm_lightning.features.categories import Categorical
from fm_lightning.features.encoder import Encoder
from fm_lightning.features.field import Field
from fm_lightning.features.kinds import Spec, from_spec, to_specs
from fm_lightning.features.matrices import as_cells, is_matrix
from fm_lightning.features.numbers import Amount
from fm_lightning.features.parsing import as_ids, checksums
from fm_lightning.features.records import Column, Records
from fm_lightning.features.sparse import Sparse
from fm_lightning.features.vectors import Vector
from fm_lightning.threads import in_parallel

HASHED_FIELDS = 16
"""Only this many fields go into a row's hash. Stored fingerprints depend on the number."""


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


def hash_rows(indices: np.ndarray, values: np.ndarray | None, starts: np.ndarray) -> np.ndarray:
    """It goes some rows at a time, whose cells stay in the cache."""
    sums = []
    for start in range(0, len(starts) - 1, 2048):
        bounds = starts[start : start + 2049]
        own, cells = slice(bounds[0], bounds[-1]), np.zeros(bounds[-1] - bounds[0] + 1, np.uint32)
        cells[:-1] = indices[own]
        cells *= np.uint32(0x9E3779B1)
        cells[:-1] += (np.float32(1) if values is None else values[own]).view(np.uint32)
        cells ^= cells >> np.uint32(15)
        cells *= np.uint32(0x85EBCA6B)
        sums.append(np.add.reduceat(cells, bounds[:-1] - bounds[0], dtype=np.uint64))
    return mix(np.concatenate(sums) * (np.diff(starts) > 0))


def hash_ids(column: Column) -> np.ndarray:
    if is_matrix(column.values.type):
        return hash_rows(*as_cells(column.values))
    return mix(checksums(as_ids(column.values)).astype(np.uint64)).take(column.codes)


def hash_field(field: Field, records: Records) -> np.ndarray:
    """Hash the values as the field reads them, so that 1.50 and 1.5 are the same number."""
    if isinstance(field, Sparse) and field.low:  # The first of a matrix's fields has hashed it all.
        return np.zeros(len(records), np.uint64)
    if isinstance(field, Vector):
        column = records[field.column]
        numbers = field.numbers(column)
        return combine(map(hash_numbers, numbers.T), len(numbers)).take(column.codes)
    if isinstance(field, Amount):
        column = records[field.column]
        return hash_numbers(field.numbers(column)).take(column.codes)
    column = field.keys(records) if isinstance(field, Categorical) else records[field.column]
    return hash_ids(column)


class FormerFields(NamedTuple):
    """What it takes to hash rows as an Encoder did before a warm start changed its fields."""

    fingerprints: int
    """How many there were until then."""
    specs: dict[str, Spec]
    columns: list[str]

    @classmethod
    def of(cls, encoder: Encoder, fingerprints: int) -> Self:
        return cls(fingerprints, to_specs(hashed_fields(encoder)), encoder.columns)

    @property
    def fields(self) -> dict[str, Field]:
        return {name: from_spec(name, spec) for name, spec in self.specs.items()}


def hashed_fields(encoder: Encoder | FormerFields) -> dict[str, Field]:
    return dict(list(encoder.fields.items())[:HASHED_FIELDS])


def hash_records(
    encoder: Encoder | FormerFields, records: Records, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's hash without its label, and with it."""
    fields = hashed_fields(encoder).values()
    cells = in_parallel(hash_field, fields, [records] * len(fields), rows=len(records))
    features = combine(cells, len(records))
    return features, mix(features + hash_numbers(labels.astype(np.float32)))
