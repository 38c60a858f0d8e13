"""Whether rows are distributed as the training rows were, by the population stability index.

Each field's features are pooled into a few bins, so no further raw value is stored.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fm_lightning.batch import Rows
from fm_lightning.features.categories import Categorical, Hashed
from fm_lightning.features.encoder import Encoder
from fm_lightning.features.field import Field
from fm_lightning.features.numbers import Bucketed
from fm_lightning.features.times import Day, Weekday

UNKNOWN, RARE, FIRST_COMMON, IGNORED, FIRST_VALUE, BINS = 0, 1, 2, 47, 48, 64
"""A field's bins. Those from FIRST_VALUE on are for the values of cells, if they are not all 1."""
RARE_ROWS = 20
"""The share of a feature with fewer training rows says little about that in fresh ones."""
SAMPLE_ROWS, LEAST_SHARE = 10_000, 1e-4
MOVED = 0.2
"""The usual limit, above which a field counts as moved. Few rows raise it."""


@dataclass
class Reference:
    """The training rows, in brief."""

    bins: np.ndarray
    """Each feature's, counted through all fields."""
    edges: dict[int, list[float]]
    """Between the bins of values, for the fields at those places."""
    expected: np.ndarray
    """(fields, BINS): the share of rows in each."""
    rows: int

    @classmethod
    def of(
        cls, encoder: Encoder, rows: Rows, frequencies: Tensor, negative_rate: float, known: Tensor
    ) -> Self:
        """`known` marks the features that there would be without these rows."""
        plain = replace(rows, weights=None)
        counts = shares = (
            frequencies if rows.weights is None else plain.frequencies(encoder.size)
        ).numpy()
        if negative_rate < 1 and rows.labels is not None:
            plain = replace(rows, weights=torch.where(rows.labels > 0, 1, 1 / negative_rate))
            shares = plain.frequencies(encoder.size).numpy()
        bins, expected = [], np.zeros((len(encoder.fields), BINS))
        for at, (field, start) in enumerate(
            zip(encoder.fields.values(), encoder.offsets, strict=True)
        ):
            own = slice(start, start + field.size)
            now, afresh = _bins(field, (counts[own] * len(rows)).round(), known[own].numpy())
            bins.append(now + at * BINS)
            expected[at] = np.bincount(afresh, shares[own], BINS)
        reference, some = (
            cls(np.concatenate(bins).astype(np.int32), {}, expected, len(rows)),
            _some_of(plain),
        )
        for at, field in enumerate(encoder.fields.values()):
            if not field.has_categories or field.kind == "weighted":
                cuts = np.linspace(0, 1, BINS - FIRST_VALUE + 1)[1:-1]
                values = _cells(some, at)[1]
                reference.edges[at] = np.quantile(values, cuts).tolist() if len(values) else []
        if reference.edges:
            found = reference.count(plain)[:, FIRST_VALUE:]
            expected[:, FIRST_VALUE:] = found / len(some)
        return reference

    def count(self, rows: Rows) -> np.ndarray:
        """(fields, BINS): how many cells fall into each, in a sample of the rows."""
        some, size = _some_of(rows), self.expected.size
        weights = np.ones(len(some)) if some.weights is None else some.weights.numpy()
        weights = weights / (weights.mean() or 1)
        singles = self.bins.take(some.indices.numpy())
        flat = np.bincount(singles.ravel(), weights.repeat(singles.shape[1]), size)
        counts = flat.reshape(-1, BINS).astype(float)
        for at in {*self.edges, *range(singles.shape[1], len(counts))}:
            indices, values, owners = _cells(some, at)
            if at >= singles.shape[1]:
                counts[at] += np.bincount(self.bins[indices] % BINS, weights[owners], BINS)
            if at in self.edges:
                places = FIRST_VALUE + np.searchsorted(self.edges[at], values)
                counts[at] += np.bincount(places, weights[owners], BINS)
        return counts

    def compare(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each field's index, and whether it has moved by more than chance explains."""
        index, chance = np.zeros((2, len(counts)))
        for part in (slice(IGNORED), slice(FIRST_VALUE, BINS)):
            found, expected = counts[:, part], self.expected[:, part]
            cells, used = found.sum(1, keepdims=True), (expected > 0).sum(1, keepdims=True)
            expected = expected / expected.sum(1, keepdims=True).clip(min=1e-30)
            # Half a cell for each bin, so that one which few rows leave empty is no alarm.
            found = (found + expected * used / 2) / (cells + used / 2).clip(min=1e-30)
            found, expected = found.clip(min=LEAST_SHARE), expected.clip(min=LEAST_SHARE)
            index += ((found - expected) * np.log(found / expected)).sum(1)
            chance += (used * (1 / cells.clip(min=1) + 1 / self.rows))[:, 0]
        return index, index > MOVED + 3 * chance

    def state(self) -> list[Any]:
        return [torch.from_numpy(self.bins), self.edges, torch.from_numpy(self.expected), self.rows]

    @classmethod
    def restored(cls, state: list[Any], encoder: Encoder) -> Self:
        bins, edges, expected, rows = state
        if (len(bins), *expected.shape) != (encoder.size, len(encoder.fields), BINS):
            raise ValueError("the training rows' distribution does not fit the fields")
        return cls(bins.numpy().clip(0, expected.numel() - 1), edges, expected.numpy().copy(), rows)


def _bins(field: Field, counts: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's bin, and the one that its training rows would have fallen into as fresh ones.

    A fresh row does not count towards its own value's feature, so more of those are unknown.
    """
    if isinstance(field, Weekday | Day):  # Any one day differs from a week.
        return np.full(field.size, IGNORED), np.full(field.size, IGNORED)
    ordered, places = isinstance(field, Bucketed), np.arange(field.size)
    ranges = len(field.edges) + 2 if isinstance(field, Bucketed) else field.size
    common = (places > 0) & (places < ranges) & (ordered | (counts >= RARE_ROWS))
    before = ((counts * common).cumsum() - counts) / max(1, counts @ common)
    bins = np.where(common, FIRST_COMMON + (before * (40 if ordered else 20)).astype(int), RARE)
    bins[0], bins[ranges:] = UNKNOWN, IGNORED
    if isinstance(field, Hashed):
        bins[(counts == 0) & ~known] = UNKNOWN
    fewest = (
        field.min_count
        if isinstance(field, Categorical)
        else field.has_items or isinstance(field, Hashed)
    )
    return bins, np.where((counts <= fewest) & ~known & (bins == RARE), UNKNOWN, bins)


def _some_of(rows: Rows) -> Rows:
    if len(rows) <= SAMPLE_ROWS:
        return rows
    chosen = np.random.default_rng(0).integers(len(rows), size=SAMPLE_ROWS)
    return rows.take(torch.from_numpy(np.sort(chosen)))


def _cells(rows: Rows, field: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One field's indices and values, and each one's row."""
    if field < (singles := rows.indices.shape[1]):
        values = np.ones(len(rows)) if rows.values is None else rows.values[:, field].numpy()
        return rows.indices[:, field].numpy(), values, np.arange(len(rows))
    assert rows.lists
    own = slice(field - singles, field - singles + 1)
    items = rows.lists._replace(
        starts=rows.lists.starts[:, own], stops=rows.lists.stops[:, own]
    ).items()
    return items.indices.numpy(), items.values.numpy(), items.owners.numpy()
