"""A catalogue as a model sees it, and the best of its items for some queries."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fm_lightning.batch import Batch
from fm_lightning.features.encoder import Encoder
from fm_lightning.nn.ranking import side_sums
from fm_lightning.nn.table import EmbeddingTable
from fm_lightning.ranking.catalogue import Catalogue, Ragged
from fm_lightning.ranking.fields import RECENT
from fm_lightning.ranking.recent import Window
from fm_lightning.ranking.sides import Side, as_batch

SCORES_AT_A_TIME, QUERIES_AT_A_TIME = 2**23, (32, 1024)
ROWS_AT_A_TIME = 2**13


class Ranker:
    def __init__(self, catalogue: Catalogue, encoder: Encoder) -> None:
        self.catalogue, self.encoder = catalogue, encoder

    def names(self, role: str) -> list[str]:
        """The fields with that role. A user's or an item's id is the first."""
        return [name for name, its in self.catalogue.roles.items() if its == role]

    @cached_property
    def users(self) -> Side:
        return Side.of(self.encoder, self.names("user"), self.catalogue.side("user"))

    @cached_property
    def items(self) -> Side:
        return Side.of(self.encoder, self.names("item"), self.catalogue.side("item"))

    @cached_property
    def as_recent(self) -> Side:
        """Each item as a feature of the field of recent items."""
        return Side.of(self.encoder, [RECENT], self.catalogue.side("item"))

    def recent(self, window: Window) -> Side:
        return self.as_recent._replace(lists=window.as_lists(self.as_recent.lists.indices.numpy()))

    def batch(self, *groups: Sequence[Side]) -> Batch:
        return as_batch(len(self.encoder.fields), *groups)


def all_sums(table: EmbeddingTable, side: Side) -> tuple[Tensor, Tensor]:
    """The own terms and the vectors of any number of rows."""
    width = table.members * table.factors.shape[1]
    own, vectors = table.bias.new_empty(side.rows), table.bias.new_empty(side.rows, width)
    for start in range(0, side.rows, ROWS_AT_A_TIME):
        rows = np.arange(start, min(start + ROWS_AT_A_TIME, side.rows))
        own[rows], vectors[rows] = side_sums(table, as_batch(len(table.sizes), [side.take(rows)]))
    return own, vectors


def in_turns(queries: int, items: int) -> Iterator[np.ndarray]:
    """The numbers of some queries at a time, so that their scores take little memory."""
    step = int(np.clip(SCORES_AT_A_TIME // items, *QUERIES_AT_A_TIME))
    return (np.arange(start, min(start + step, queries)) for start in range(0, queries, step))


def best_unseen(scores: Tensor, seen: Ragged, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's best k scores, and their items or, past the last, -1. It changes `scores`."""
    scores[seen.rows, seen.items] = -torch.inf
    best, items = (each.cpu().numpy() for each in scores.topk(min(k, scores.shape[1])))
    return best, np.where(best > -np.inf, items, -1)


class Popularity:
    """The items by the number of their events, and then in the catalogue's order."""

    def __init__(self, counts: np.ndarray) -> None:
        self.counts, self.order = counts, (-counts).argsort(kind="stable")
        self.places = self.order.argsort()

    def best_unseen(self, seen: Ragged, k: int) -> np.ndarray:
        enough = min(len(self.order), k + seen.lengths.max())
        seen = seen._replace(items=self.places[seen.items])
        scores = -torch.arange(enough, dtype=torch.float64).repeat(len(seen.lengths), 1)
        _, places = best_unseen(scores, seen.where(seen.items < enough), k)
        return np.where(places < 0, -1, self.order[places])
