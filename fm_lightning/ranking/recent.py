"""The field of a user's items: the latest ones, as in FPMC, and the mean of all, as in SVD++."""

from typing import NamedTuple

import numpy as np
import torch

from fm_lightning.batch import Lists
from fm_lightning.ranking.catalogue import Ragged

LATEST, DECAY = 20, 0.85
"""So many of the latest items count by themselves, each DECAY times as much as the next."""
MEAN, MOST = 4.0, 500
"""The value of the mean of a query's items, which is over up to so many."""
LENGTH = 45
"""A training event has up to so many items: the latest ones, and a sample for the mean."""


class Window(NamedTuple):
    """For each of some queries, the items that describe it: the first `counts` of its row."""

    items: np.ndarray
    values: np.ndarray
    counts: np.ndarray

    def as_lists(self, features: np.ndarray) -> Lists:
        """Given each item's row of the table."""
        starts = np.arange(len(self.items))[:, None] * self.items.shape[1]
        flat = features.take(self.items).ravel(), self.values.astype(np.float32).ravel()
        indices, values, stops = map(torch.from_numpy, (*flat, starts + self.counts[:, None]))
        return Lists(indices, values, torch.from_numpy(starts), stops)


def of_query(history: Ragged, timed: bool, share: float) -> Window:
    """For queries whose items all lie in the past.

    With times, the latest items keep that share of their values, and the mean gets the rest.
    """
    counts = history.lengths.clip(max=MOST)
    ages = np.arange(max(LATEST, counts.max()))
    latest = timed * _by_age(counts) * (ages[:LATEST] < counts[:, None])
    mean = MEAN + (1 - share) * latest.sum(1)
    values = np.outer(mean / counts.clip(min=1), np.ones(len(ages)))
    values[:, :LATEST] += share * latest
    places = history.starts[1:, None] - 1 - ages
    items = history.items if len(history.items) else np.zeros(1, int)  # All queries may be new.
    return Window(items.take(places, mode="clip"), values, counts)


def before(history: Ragged, users: np.ndarray, places: np.ndarray, draws: np.ndarray) -> Window:
    """For training events at those places in the history: only items of earlier events.

    Args:
        draws: For each event, a random number from 0 to 1.
    """
    counts = (places - history.starts[users]).clip(max=MOST)
    sample = _even_sample(counts, size := LENGTH - LATEST, draws)
    ages = np.hstack([sample, np.tile(np.arange(LATEST), (len(users), 1))])
    values = np.hstack([np.full(sample.shape, MEAN / size), _by_age(counts)])
    items = history.items.take(places[:, None] - 1 - ages, mode="clip")
    return Window(items, values, (size + counts.clip(max=LATEST)) * (counts > 0))


def others(history: Ragged, users: np.ndarray, places: np.ndarray, draws: np.ndarray) -> Window:
    """The same where there are no times: items of any of the user's other events."""
    counts = history.starts[users + 1] - history.starts[users] - 1
    sample = history.starts[users, None] + _even_sample(counts, LENGTH, draws)
    items = history.items.take(sample + (sample >= places[:, None]), mode="clip")
    return Window(items, np.full(items.shape, MEAN / LENGTH), LENGTH * (counts > 0))


def _even_sample(counts: np.ndarray, size: int, draws: np.ndarray) -> np.ndarray:
    """For each count, `size` evenly spaced numbers below it."""
    return ((draws[:, None] + np.arange(size)) * (counts[:, None] / size)).astype(int)


def _by_age(counts: np.ndarray) -> np.ndarray:
    """The values of each query's latest items, whose squares sum to 1."""
    values = DECAY ** np.arange(LATEST)
    return values / np.sqrt(np.square(values).cumsum())[counts.clip(1, LATEST) - 1, None]
