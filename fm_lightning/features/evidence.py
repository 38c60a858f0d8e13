"""What the training labels say about a column of numbers: are they ids, amounts or times?

Each test asks whether rows of one group have more similar labels than chance would give them.
Its result is a z-score, which is near 0 when they do not.
"""

import numpy as np

from fm_lightning.features.records import Column

CONVINCING = 5.0
"""A z-score that chance reaches in about one column of a thousand, since its tail is long."""
RANGES = 32


class Evidence:
    """The labels of some training rows, and any weights."""

    def __init__(self, labels: np.ndarray, weights: np.ndarray | None = None) -> None:
        self.labels = labels.astype(float)
        self.weights = np.ones(len(labels)) if weights is None or not weights.any() else weights

    def of_groups(self, column: Column, groups: np.ndarray) -> float:
        """That different values with the same group have similar labels.

        Args:
            groups: One for each of the column's distinct values. NaN is in none.
        """
        known = ~np.isnan(groups)
        residuals = self._residuals(known[column.codes].astype(int))
        sums = np.bincount(column.codes, residuals, len(groups))
        return _agreement(sums[known], np.unique(groups[known], return_inverse=True)[1])

    def of_order(self, column: Column, numbers: np.ndarray) -> float:
        """That neighbouring numbers have similar labels, as amounts do."""
        return max(self.of_groups(column, _ranges(column, numbers, n)) for n in (4, RANGES))

    def of_identity(self, column: Column, numbers: np.ndarray) -> float:
        """That rows with the very same number are more alike than their range explains."""
        ranges = np.nan_to_num(_ranges(column, numbers, RANGES), nan=RANGES).astype(int)
        return _agreement(self._residuals(ranges[column.codes]), column.codes)

    def _residuals(self, groups: np.ndarray) -> np.ndarray:
        """Each row's label less its group's mean, times its weight."""
        weights = np.bincount(groups, self.weights)
        means = np.bincount(groups, self.weights * self.labels) / np.where(weights, weights, 1)
        return self.weights * (self.labels - means[groups])


def _ranges(column: Column, numbers: np.ndarray, count: int) -> np.ndarray:
    """For each number, which of `count` ranges with about as many rows it is in."""
    order = numbers.argsort()[: np.count_nonzero(~np.isnan(numbers))]
    rows, ranges = column.counts[order], np.full(len(numbers), np.nan)
    ranges[order] = (rows.cumsum() - rows / 2) * count // rows.sum()
    return ranges


def _agreement(residuals: np.ndarray, groups: np.ndarray) -> float:
    """The summed products of all pairs within a group, over their deviation under random signs."""
    sums, squares, fourths = (np.bincount(groups, residuals**power) for power in (1, 2, 4))
    variance = 2 * (squares**2 - fourths).sum()
    return float((sums**2 - squares).sum() / np.sqrt(variance)) if variance > 1e-18 else 0.0
