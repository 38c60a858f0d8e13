"""Which inferred categories get label counts: those whose few rows have similar labels."""

from typing import NamedTuple

import numpy as np

from fm_lightning.features.categories import Categorical
from fm_lightning.features.field import Field
from fm_lightning.features.label_counts import CrossCounts, LabelCounts
from fm_lightning.features.records import Column, Records

UNCOMMON = 100
"""Values with so many rows are left out of the tests, since their pairs would decide alone.
An id that is crossed needs as many for a feature, which would otherwise name the cross's values."""
LEAST_SCORE, LEAST_FOR_PARTNER = 3.0, 4.0
"""Both are z-scores. The partner is the best of many columns, so it needs more."""
SAME_EVENT = 0.7
"""Rows whose labels correlate more are likely one event that was logged twice, and a held-out row
must not be told its twin's label."""
PRIOR_ROWS = 20


class Pairs(NamedTuple):
    """Some pairs of rows: how many, and the summed products of their standardized labels."""

    number: float
    products: float

    @classmethod
    def within(cls, groups: np.ndarray, labels: np.ndarray) -> "Pairs":
        groups = np.unique(groups, return_inverse=True)[1]
        ones = np.ones(len(groups))
        sums = ((np.bincount(groups, it) ** 2).sum() / 2 - it @ it / 2 for it in (ones, labels))
        return cls._make(sums)

    @property
    def correlation(self) -> float:
        return self.products / max(1, self.number)

    @property
    def score(self) -> float:
        return self.correlation * self.number**0.5


def with_label_counts(
    inferred: dict[str, Field], sample: Records, labels: np.ndarray
) -> dict[str, Field]:
    """New fields for categories in which most rows are alone with their value.

    The most telling of them is also crossed with the column that parts its rows best, if one does,
    as the device's model parts the people behind an IP address.
    """
    columns = {k: sample[f.column] for k, f in inferred.items() if type(f) is Categorical}
    scores = {name: _agreement(column, labels) for name, column in columns.items()}
    scores = {name: score for name, score in scores.items() if score > LEAST_SCORE}
    if len(scores) == len(inferred):  # Some field has to keep its vectors.
        return {}
    fields: dict[str, Field] = {name: LabelCounts(columns[name].name) for name in scores}
    if scores:
        best = columns[name := max(sorted(scores), key=scores.__getitem__)]
        score, other = max((_parting(best, it, labels), it.name) for it in columns.values())
        if score > LEAST_FOR_PARTNER and (crossed := f"{name}_by_{other}") not in inferred:
            fields[name] = LabelCounts(best.name, min_count=UNCOMMON)
            fields[crossed] = CrossCounts(best.name, other=other)
    return fields


def _agreement(column: Column, labels: np.ndarray) -> float:
    """The z-score that a rare value's rows agree, or 0 if common values have more rows."""
    rows = column.counts[column.codes]
    rare = (rows > 1) & (rows < LabelCounts.min_count)
    if (rows == 1).mean() <= 0.5 or rare.sum() <= (rows >= LabelCounts.min_count).sum():
        return 0.0
    pairs = Pairs.within(column.codes[rare], _standardized(labels[rare]))
    return pairs.score if pairs.correlation < SAME_EVENT else 0.0


def _parting(ids: Column, other: Column, labels: np.ndarray) -> float:
    """The z-score that an id's rows agree more if they share the other column's value too."""
    sums = np.bincount(other.codes, labels) + PRIOR_ROWS * labels.mean()
    residuals = labels - (sums / (other.counts + PRIOR_ROWS))[other.codes]
    rows = ids.counts[ids.codes] < UNCOMMON
    own, residuals = ids.codes[rows].astype(np.int64), _standardized(residuals[rows])
    together = Pairs.within(own * len(other.values) + other.codes[rows], residuals)
    apart = Pairs(*np.subtract(Pairs.within(own, residuals), together))
    if not (together.number and apart.number) or together.correlation >= SAME_EVENT:
        return 0.0
    gain = together.correlation - max(0, apart.correlation)
    return gain / (1 / together.number + 1 / apart.number) ** 0.5


def _standardized(numbers: np.ndarray) -> np.ndarray:
    return (numbers - numbers.mean()) / (numbers.std() or 1)
