"""A ranking model's scores, as products of a query's vector and an item's.

A new item has only its attributes, which say more of a user's taste than of their next step. So it
meets a second vector of the query's, in which the latest items count for less.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fm_lightning.nn.ranking import side_sums
from fm_lightning.nn.table import EmbeddingTable
from fm_lightning.ranking.catalogue import Ragged
from fm_lightning.ranking.ranker import Ranker, all_sums
from fm_lightning.ranking.recent import of_query
from fm_lightning.ranking.sides import Side

LATEST_FOR_NEW = 0.2


def query_vectors(
    ranker: Ranker, table: EmbeddingTable, sides: Sequence[Side], history: Ragged, for_new: bool
) -> Tensor:
    window = of_query(history, ranker.catalogue.timed, LATEST_FOR_NEW if for_new else 1.0)
    return side_sums(table, ranker.batch([*sides, ranker.recent(window)]))[1]


def tells_new_apart(ranker: Ranker) -> bool:
    return ranker.catalogue.timed and len(ranker.names("item")) > 1


class Scorer:
    """For some items, whose vectors it holds."""

    def __init__(self, ranker: Ranker, table: EmbeddingTable, items: Side) -> None:
        self.ranker, self.table = ranker, table
        self.own, self.vectors = all_sums(table, items)
        unknown, _ = items.count_unknown(ranker.encoder)
        self.new = np.flatnonzero(unknown[:, 0] & tells_new_apart(ranker))

    def scores(self, sides: Sequence[Side], history: Ragged) -> Tensor:
        """(queries, items)."""
        own, vectors, new = self.own, self.vectors, self.new
        queries = query_vectors(self.ranker, self.table, sides, history, for_new=False)
        scores = torch.addmm(own, queries, vectors.T)
        if len(new):
            queries = query_vectors(self.ranker, self.table, sides, history, for_new=True)
            scores[:, new] = torch.addmm(own[new], queries, vectors[new].T)
        return scores


def embed_queries(
    ranker: Ranker, table: EmbeddingTable, sides: Sequence[Side], history: Ragged
) -> Tensor:
    """Vectors whose products with those of `embed_items` are a Scorer's scores."""
    forms = (False, True) if tells_new_apart(ranker) else (False,)
    parts = [query_vectors(ranker, table, sides, history, for_new) for for_new in forms]
    return torch.column_stack([*parts, parts[0].new_ones(len(parts[0]))])


def embed_items(ranker: Ranker, table: EmbeddingTable, items: Side) -> Tensor:
    scorer = Scorer(ranker, table, items)
    if not tells_new_apart(ranker):
        return torch.column_stack([scorer.vectors, scorer.own])
    of_new = torch.zeros_like(scorer.vectors)
    of_new[scorer.new] = scorer.vectors[scorer.new]
    return torch.column_stack([scorer.vectors - of_new, of_new, scorer.own])
