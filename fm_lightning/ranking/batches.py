"""Training batches: events as queries and their items, and negatives that they all share."""

from collections.abc import Iterator

import numpy as np
import torch

from fm_lightning.batch import Cursor, Rows
from fm_lightning.data.loader import Loader
from fm_lightning.nn.ranking import RankingBatch
from fm_lightning.ranking.log import EventLog
from fm_lightning.ranking.recent import MOST, before, others

NEGATIVES = 512
"""For each batch. Items are drawn by the root of their number of events."""
STRANGERS, WITHOUT_CONTEXT, NEW_ITEMS = 0.03, 0.5, 0.04
"""Left-out inputs teach the model to do without them. These are the shares of queries
with no items and with no context, and of batches whose items have only their attributes."""


class EventLoader:
    """Its draws follow from the cursor's seed and epoch, so a resumed run draws the same."""

    def __init__(self, log: EventLog, size: int, cursor: Cursor) -> None:
        self.log, self.cursor = log, cursor
        numbers = torch.arange(len(log.training), dtype=torch.int32)[:, None]
        self.loader = Loader(Rows(numbers, None), size, cursor)
        chances = log.counts("item") ** 0.5
        self.cumulative = chances.cumsum()
        self.expected = np.log((NEGATIVES * chances / chances.sum()).clip(min=1e-30)).astype(
            np.float32
        )
        """The logarithm of how often each item is drawn for a batch, on average."""
        self.slots = np.full(len(chances), -1)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[RankingBatch]:
        key = [self.cursor.seed, self.cursor.epoch]
        for batch in self.loader:
            events = batch.indices.numpy()[:, 0]
            yield self._batch(events, np.random.default_rng([*key, events[0]]), batch.fullness)

    def _batch(
        self, events: np.ndarray, generator: np.random.Generator, fullness: float
    ) -> RankingBatch:
        log, ranker, count = self.log, self.log.ranker, len(events)
        users, targets = log.users[log.training[events]], log.items[log.training[events]]
        describe = before if ranker.catalogue.timed else others
        window = describe(log.past, users, log.places[events], generator.random(count))
        drawn = self.cumulative.searchsorted(
            generator.random(NEGATIVES) * self.cumulative[-1], "right"
        )
        negatives, times = np.unique(drawn, return_counts=True)
        items = np.concatenate([targets, negatives])
        corrections = -self.expected[items]
        corrections[count:] += np.log(times)

        query = [
            ranker.users.take(users),
            ranker.recent(window).only(generator.random((count, 1)) >= STRANGERS),
        ]
        if log.context:
            query.append(
                log.context.take(events).only(generator.random((count, 1)) >= WITHOUT_CONTEXT)
            )
        side = ranker.items.take(items)
        if len(side.fields) > 1 and generator.random() < NEW_ITEMS:
            side.lists.indices[side.lists.starts[:, 0]] = ranker.encoder.offsets[side.fields[0]]
        rows = ranker.batch(query, [side])
        had = torch.from_numpy(self._had(users, targets, negatives))
        weights = torch.from_numpy(log.weights[events])
        return RankingBatch(rows, torch.from_numpy(corrections), had, weights, fullness)

    def _had(self, users: np.ndarray, targets: np.ndarray, negatives: np.ndarray) -> np.ndarray:
        """(events, negatives): whether its user has had that item, which no list will show them."""
        distinct, places = np.unique(users, return_inverse=True)
        theirs = self.log.past.take(distinct, MOST)
        self.slots[negatives] = np.arange(len(negatives))
        had = np.zeros((len(distinct), len(negatives) + 1), bool)
        had[theirs.rows, self.slots.take(theirs.items)] = had[places, self.slots[targets]] = True
        self.slots[negatives] = -1
        return had[places, :-1]
