"""What the training labels say about a column of numbers: are they ids, amounts or times?

Each test asks whether rows of one group have more similar labels than chance would give them.
Its result is a z-score, which is near 0 when they do not.
"""

import numpy as np

from fm_lightning.features.records import Column

CONVINCING = 5.0
"""A z-score that chance reaches in about one column of a thousand, since its tail is long."""
RANGES = 32
MOST_FROM_ONE = 10
"""So that one odd number, such as 0 among counts, does not make a column of ids."""


class Evidence:
    """The labels of some training rows, and any weights."""

    def __init__(self, labels: np.ndarray, weights: np.ndarray | None = None) -> None:
        self.labels = labels.astype(float)
        self.weights = np.ones(len(labels)) if weights is None or not weights.any() else weights

    def of_groups(self, column: Column, groups: np.ndarray) -> float:
        """The z-score that different values with the same group have similar labels.

        Args:
            groups: One for each of the column's distinct values. NaN is in none.
        """
        known = ~np.isnan(groups)
        if not known.any():
            return 0.0
        # Each value counts by the root of its rows, so that a few common ones do not decide alone.
        weights = np.bincount(column.codes, self.weights, len(groups))[known]
        sums = np.bincount(column.codes, self.weights * self.labels, len(groups))[known]
        roots, means = np.sqrt(column.counts[known]) * (weights > 0), _ratio(sums, weights)
        terms = roots * (means - _ratio(roots @ means, roots.sum()))
        members = np.unique(groups[known], return_inverse=True)[1]
        sums, squares, fourths = (np.bincount(members, terms**power) for power in (1, 2, 4))
        # The products of all pairs within a group, over their deviation under random signs.
        variance = 2 * (squares**2 - fourths).clip(min=0).sum()
        return float((sums**2 - squares).sum() / np.sqrt(variance)) if variance > 1e-18 else 0.0

    def of_order(self, column: Column, numbers: np.ndarray) -> float:
        """The z-score that neighbouring numbers have similar labels, as amounts do."""
        return max(self.of_groups(column, _ranges(numbers, count)) for count in (4, RANGES))

    def of_identity(self, column: Column, numbers: np.ndarray) -> float:
        """The z-score that many numbers have labels of their own, beyond their range's trend."""
        count = min(RANGES, len(numbers) // 8 + 1)
        ranges = np.nan_to_num(_ranges(numbers, count), nan=count).astype(int)[column.codes]

        def range_means(values: np.ndarray) -> np.ndarray:
            sums = np.bincount(ranges, self.weights * values)
            return _ratio(sums, np.bincount(ranges, self.weights))[ranges]

        ranks = np.nan_to_num(_ranges(numbers, len(numbers)))[column.codes]
        residuals, ranks = (each - range_means(each) for each in (self.labels, ranks))
        residuals -= ranks * _ratio(range_means(ranks * residuals), range_means(ranks**2))
        sums = np.bincount(column.codes, self.weights * residuals)
        variances = np.bincount(column.codes, self.weights**2 * range_means(residuals**2))
        repeated = (column.counts > 1) & (variances > 1e-18)
        chi_squares = (sums[repeated] ** 2 / variances[repeated]).clip(max=MOST_FROM_ONE)
        return float((chi_squares - 1).sum() / np.sqrt(2 * max(1, len(chi_squares))))


def _ranges(numbers: np.ndarray, count: int) -> np.ndarray:
    """For each number, which of `count` ranges with as many distinct numbers it is in."""
    order = numbers.argsort()[: np.count_nonzero(~np.isnan(numbers))]
    ranges = np.full(len(numbers), np.nan)
    ranges[order] = np.arange(len(order)) * count // len(order)
    return ranges


def _ratio(sums: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return sums / np.where(weights, weights, 1)
