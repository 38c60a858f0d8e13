"""Metrics with 95% intervals, alone and as the difference of two models on the same rows.

Each metric is nearly a sum over rows of their influences, as in DeLong's test for AUROC. The
variance of that sum, over rows or over whole groups, is what resampling them would give.
"""

import math
from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, stdtrit

BINS, GROUPS = 2**20, 2**18
"""The bins rank the scores of rows that come in several parts. Groups are hashed into so many."""


class Scored(NamedTuple):
    """Some rows. For ranking a row is a user, and an output is one of their metrics."""

    outputs: np.ndarray
    """(models, rows): logits or numbers."""
    labels: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Scored":
        return Scored._make(it if it is None else it[..., rows] for it in self)


Parts = Callable[[], Iterable[Scored]]
"""It gives all rows anew, some at a time."""
Interval = dict[str, float]
Influences = Callable[[Scored], dict[str, np.ndarray]]


class Measured(NamedTuple):
    metrics: dict[str, Interval]
    differences: dict[str, Interval]
    """The first model's metrics less the second's, if there is one."""


def measure(parts: Parts, task: str, counted: bool = False) -> Measured:
    """For the task "binary" or "regression", or for the mean of outputs that has that name.

    Args:
        counted: Whether a row's weight is the number of events that it stands for.
    """
    values, influences = _means(parts, task)
    aurocs, of_auroc = _aurocs(parts) if task == "binary" and values else ({}, lambda _: {})
    values = aurocs | values
    squares: dict[str, np.ndarray] = dict.fromkeys(values, np.zeros(1))
    by_group, rows, sizes = dict(squares), 0.0, np.zeros(1)
    for part in parts() if values else ():
        rows += part.weights.sum() if counted else np.count_nonzero(part.weights)
        for name, each in (of_auroc(part) | influences(part)).items():
            each = np.vstack([each[0], each[0] - each[-1]])
            if part.groups is None:
                squares[name] = squares[name] + each**2 @ part.weights ** (1 if counted else 2)
            else:
                sums = [np.bincount(part.groups, it * part.weights, GROUPS) for it in each]
                by_group[name] = by_group[name] + np.stack(sums)
        sizes = (
            sizes if part.groups is None else sizes + np.bincount(part.groups, part.weights, GROUPS)
        )
    units = np.count_nonzero(sizes) or rows
    reach = stdtrit(units - 1, 0.975) * math.sqrt(units / (units - 1)) if units > 1 else math.nan
    measured = Measured({}, {})
    for name, value in values.items():
        own, paired = reach * np.sqrt(squares[name] + (by_group[name] ** 2).sum(-1)) * np.ones(2)
        measured.metrics[name] = _around(name, float(value[0]), own)
        if len(value) > 1:
            measured.differences[name] = _around("", float(value[0] - value[1]), paired)
    return measured


def _around(name: str, value: float, reach: float) -> Interval:
    """A share's interval is even in its logit, a ratio's in its logarithm. One row has none."""
    if math.isnan(reach):
        return {"value": value}
    ends = np.array([-reach, reach])
    if name in ("auroc", "accuracy") and 0 < value < 1:
        low, high = expit(logit(value) + ends / (value * (1 - value)))
    elif name and value > 0:
        low, high = value * np.exp(ends / value)
    else:
        low, high = value + ends
    return {"value": value, "low": float(low), "high": float(high)}


def _terms(part: Scored, task: str) -> dict[str, tuple[np.ndarray, np.ndarray | float]]:
    """Each metric is a weighted sum of the first over that of the second."""
    outputs, labels = part.outputs, part.labels
    if task == "regression":
        return {"rmse": ((outputs - labels) ** 2, 1), "mae": (np.abs(outputs - labels), 1)}
    if task != "binary":
        return {task: (outputs, 1)}
    small = np.exp(-np.abs(outputs))
    return {
        "bce": (np.log1p(small) + np.maximum(outputs, 0) - outputs * labels, 1),
        "accuracy": ((outputs > 0) == labels, 1),
        "calibration": (np.where(outputs > 0, 1, small) / (1 + small), labels),
    }


def _means(parts: Parts, task: str) -> tuple[dict[str, np.ndarray], Influences]:
    tops: dict[str, np.ndarray] = {}
    bottoms: dict[str, float] = {}
    for part in parts():
        for name, (top, bottom) in _terms(part, task).items():
            tops[name] = tops.get(name, 0) + top @ part.weights
            bottoms[name] = bottoms.get(name, 0) + (bottom * part.weights).sum()
    ratios = {name: tops[name][:, None] / bottom for name, bottom in bottoms.items() if bottom}

    def influences(part: Scored) -> dict[str, np.ndarray]:
        terms = _terms(part, task)
        found = {k: (terms[k][0] - it * terms[k][1]) / bottoms[k] for k, it in ratios.items()}
        if "rmse" in found:
            found["rmse"] /= 2 * np.sqrt(ratios["rmse"]).clip(min=1e-30)
        return found

    return {k: it[:, 0] ** (0.5 if k == "rmse" else 1) for k, it in ratios.items()}, influences


def _aurocs(parts: Parts) -> tuple[dict[str, np.ndarray], Influences]:
    """It is exact for rows in one part. There is none without both classes."""
    first, *others = islice(parts(), 2)
    exact = [] if others else [np.unique(it, return_inverse=True)[1] for it in first.outputs]
    bins = len(first.labels) if exact else BINS

    def places(part: Scored) -> np.ndarray:
        """Each row's rank or bin, with those of the clicks after all others."""
        ranks = exact or (part.outputs / (np.abs(part.outputs) + 4) + 1) * ((BINS - 1) / 2)
        return np.asarray(ranks).astype(np.int64) + bins * (part.labels > 0)

    counts = np.zeros((len(first.outputs), 2, bins))
    for part in parts():
        for own, at in zip(counts, places(part), strict=True):
            own += np.bincount(at, part.weights, 2 * bins).reshape(2, -1)
    if not (totals := counts.sum(2, keepdims=True)).all():
        return {}, lambda _: {}
    below = (counts.cumsum(2) - counts / 2) / totals
    aurocs = (below[:, 0] * counts[:, 1] / totals[:, 1]).sum(1)
    by_place = (np.stack([1 - below[:, 1], below[:, 0]], 1) - aurocs[:, None, None]) / totals
    by_place = by_place.reshape(len(counts), -1)
    return {"auroc": aurocs}, lambda part: {"auroc": np.take_along_axis(by_place, places(part), 1)}


def verdict(difference: Interval, sign: int) -> str:
    """Of a metric that is better the lower it is, times the sign."""
    ends = [sign * difference.get(end, 0) for end in ("low", "high")]
    return "better" if max(ends) < 0 else "worse" if min(ends) > 0 else "unclear"
