"""Ranking the whole catalogue for users with held-out events, beside popularity."""

from collections.abc import Iterator
from typing import Self

import numpy as np
import torch

from fm_lightning.data.splits import TEST, VAL
from fm_lightning.errors import InputError
from fm_lightning.nn.ranking import TOP, Ranked
from fm_lightning.nn.table import EmbeddingTable
from fm_lightning.ranking.catalogue import pair_keys
from fm_lightning.ranking.log import EventLog
from fm_lightning.ranking.ranker import Popularity, best_unseen, in_turns
from fm_lightning.ranking.scores import Scorer

MOST_SCORES, FEWEST_USERS = {VAL: 10**9, TEST: 5 * 10**9}, 1000
"""Where all users would take more scores than this, a random sample of them is measured."""


class HeldOut:
    """A loader, and its one batch. Relevant items are those held out that are new to their user."""

    def __init__(self, log: EventLog, split: int) -> None:
        self.ranker, data, catalogue = log.ranker, log.data, log.ranker.catalogue
        self.history = log.past if split == VAL else catalogue.history
        events = np.flatnonzero(data.splits == split)
        # An item that is not in the catalogue cannot be found, but counts.
        items = np.where(
            log.items[events] < 0,
            len(catalogue.items) + data.events.items.codes[events],
            log.items[events],
        )
        self.relevant = np.setdiff1d(pair_keys(log.users[events], items), self.history.pairs())
        self.counts = np.bincount(self.relevant >> 32, minlength=len(catalogue.users))
        self.everyone = self.users = np.flatnonzero(self.counts)
        if not len(self.users):
            name = "validation" if split == VAL else "test"
            raise InputError(
                f"No {name} event of {data.title} has an item that is new to its user. Either the "
                "model has trained on these events, or no user has three different items."
            )
        most = max(FEWEST_USERS, MOST_SCORES[split] // len(catalogue.items))
        self.users = np.sort(np.random.default_rng(0).permutation(self.users)[:most])
        self.popularity = Popularity(
            np.bincount(self.history.items, minlength=len(catalogue.items))
        )

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Self]:
        yield self

    @torch.no_grad()
    def rank(self, table: EmbeddingTable) -> Iterator[tuple[Ranked, Ranked]]:
        """For some users at a time, the model's best items and the most popular ones."""
        ranker, count = self.ranker, self.ranker.items.rows
        scorer = Scorer(ranker, table, ranker.items)
        for turn in in_turns(len(self.users), count):
            history = self.history.take(users := self.users[turn])
            _, best = best_unseen(scorer.scores([ranker.users.take(users)], history), history, TOP)
            popular = self.popularity.best_unseen(history, TOP)
            yield self._judged(users, best), self._judged(users, popular)

    def _judged(self, users: np.ndarray, items: np.ndarray) -> Ranked:
        pairs = pair_keys(users[:, None], items)
        hits = self.relevant.take(self.relevant.searchsorted(pairs), mode="clip") == pairs
        shown, found, relevant = map(torch.from_numpy, (items, hits, self.counts[users]))
        return Ranked(shown, found, relevant, self.ranker.items.rows)
