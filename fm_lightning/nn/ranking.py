"""An FM as a ranker. With a query's fields on one side and an item's on the other, it is

    the query's own term + the item's own term + <Σ x v of the query, Σ x v of the item>,

so one matrix product scores many queries against many items.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fm_lightning.batch import Batch
from fm_lightning.nn.interactions import pairwise
from fm_lightning.nn.metrics import TOP as TOP
from fm_lightning.nn.metrics import Ranked as Ranked
from fm_lightning.nn.table import EmbeddingTable


class RankingBatch(NamedTuple):
    rows: Batch
    """Each event's query, then each event's item, and then the negatives."""
    corrections: Tensor
    """For each of those items, what undoes its odds of being drawn (Bengio and Senécal 2008)."""
    had: Tensor
    """(events, negatives): those that are no negatives for that event."""
    weights: Tensor
    fullness: float

    def to(self, device: torch.device) -> "RankingBatch":
        tensors = self.corrections.to(device), self.had.to(device), self.weights.to(device)
        return RankingBatch(self.rows.to(device), *tensors, self.fullness)


def sampled_softmax(own: Tensor, vectors: Tensor, batch: RankingBatch) -> Tensor:
    """Each event's loss: how unlikely its own item is among the negatives.

    Args:
        own: Each of the batch's rows' own term, and `vectors` their Σ x v.
    """
    count = len(batch.had)
    queries, targets, negatives = vectors.split([count, count, batch.had.shape[1]])
    own = own[count:] + batch.corrections
    others = torch.addmm(own[count:], queries, negatives.T).masked_fill_(batch.had, -torch.inf)
    logits = torch.cat([(own[:count] + (queries * targets).sum(1))[:, None], others], 1)
    return cross_entropy(logits, logits.new_zeros(count, dtype=torch.int64), reduction="none")


@torch.no_grad()
def side_sums(table: EmbeddingTable, batch: Batch) -> tuple[Tensor, Tensor]:
    """Each row's own term, without the bias, and its vector. Members' vectors lie side by side."""
    count, members = len(batch.labels), table.members
    batch = batch.for_members(members).to(table.bias.device)
    if table.with_fields:
        linear, pairs, vectors, _ = table.sum_rows(batch)
    else:
        weights, vectors, within, _ = table.sum_fields(batch)
        linear, pairs = (weights + within).sum(1), pairwise(vectors)
    return (linear + pairs).view(count, members).mean(1), vectors.sum(1).view(
        count, -1
    ) / members**0.5
