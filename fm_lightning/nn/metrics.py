"""What is measured, as torchmetrics Metrics that take row weights."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

BINS = 2**17
"""The bins are evenly spaced in logit / (4 + |logit|): 0.00006 wide at 0, and 0.002 at ±20."""
TOP = 10


class BinaryMetrics(Metric):
    """Log loss, AUROC and accuracy from logits, with row weights, in constant memory.

    torchmetrics' own BinaryAUROC takes no weights, keeps every score, and guesses for each
    batch whether it got logits. This one keeps a fine histogram of each class's logits.
    """

    full_state_update = False
    bins = BINS
    histogram: Tensor
    loss: Tensor

    def __init__(self) -> None:
        super().__init__(compute_with_cache=False)
        self.add_state("histogram", torch.zeros(2, self.bins, dtype=torch.float64), "sum")
        self.add_state("loss", torch.zeros((), dtype=torch.float64), "sum")

    def update(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        logits, labels, half = logits.float(), labels.float(), self.bins // 2
        weights = None if weights is None else weights.float()
        losses = binary_cross_entropy_with_logits(logits, labels, weights, reduction="none")
        self.loss.add_(losses.sum(dtype=torch.float64))
        # A bin holds its upper edge, so the lower half is the logits up to and including 0.
        steps = (logits / logits.abs().add_(4)).mul_(half).nan_to_num_().ceil_()
        places = steps.clamp_(1 - half, half).add_(half - 1).add_(labels, alpha=self.bins).long()
        amounts = self.loss.new_ones(1).expand(len(places)) if weights is None else weights.double()
        self.histogram.view(-1).scatter_add_(0, places, amounts)

    def compute(self) -> dict[str, Any]:
        """The metrics that the rows define and, with both classes, their `histogram`."""
        negatives, positives = histogram = self.histogram
        ends = histogram.view(2, 2, -1).sum(2).tolist()
        (true_negatives, _), (_, true_positives), (others, clicks) = *ends, map(sum, ends)
        if not (total := others + clicks):
            return {}
        loss = self.loss.item() / total
        metrics: dict[str, Any] = {
            "bce": loss,
            "accuracy": (true_negatives + true_positives) / total,
        }
        if others and clicks:
            beaten = negatives.cumsum(0).sub_(negatives, alpha=0.5)
            scores = bin_scores(self.bins, histogram.device)
            entropy = -sum(each / total * math.log(each / total) for each in (others, clicks))
            metrics["auroc"] = positives.dot(beaten).item() / (others * clicks)
            metrics["normalized_entropy"] = loss / entropy
            metrics["calibration"] = (histogram @ scores).sum().item() / clicks
            metrics["histogram"] = histogram.clone()
        return metrics


class RunningBinaryMetrics(BinaryMetrics):
    """For the training curve, whose points come so often that fine bins would cost the most."""

    bins = 2**12


@cache
def bin_scores(bins: int = BINS, device: torch.device | None = None) -> Tensor:
    """The score in the middle of each bin."""
    squashed = (torch.arange(bins, dtype=torch.float64, device=device) + 0.5) / (bins // 2) - 1
    return (4 * squashed / (1 - squashed.abs())).sigmoid()


class GroupAUROC(Metric):
    """The mean of each group's AUROC, by the groups' weights, over those with both classes."""

    full_state_update = False
    rows: list[Tensor]

    def __init__(self) -> None:
        super().__init__(compute_with_cache=False)
        self.add_state("rows", [], "cat")

    def update(self, logits: Tensor, labels: Tensor, weights: Tensor | None, ids: Tensor) -> None:
        """The ids are those of the rows' groups."""
        weights = torch.ones_like(labels) if weights is None else weights
        columns = ids, logits, weights * (1 - labels), weights * labels
        self.rows.append(torch.stack([each.double() for each in columns], 1))

    def compute(self) -> Tensor:
        rows = dim_zero_cat(self.rows).cpu()  # A GPU's weighted `bincount` is not deterministic.
        _, group = rows[:, 0].unique(return_inverse=True)
        _, rank = rows[:, 1].unique(return_inverse=True)
        # One entry for each score within each group, in ascending order.
        ties, tie = (group * len(rows) + rank).unique(return_inverse=True)
        negatives, positives = (tie.bincount(rows[:, each]) for each in (2, 3))
        group = ties // len(rows)
        all_negatives, all_positives = group.bincount(negatives), group.bincount(positives)
        earlier = (all_negatives.cumsum(0) - all_negatives)[group]
        wins = group.bincount(positives * (negatives.cumsum(0) - earlier - negatives / 2))
        pairs, weight = all_negatives * all_positives, all_negatives + all_positives
        return (weight * wins / pairs)[pairs > 0].sum() / weight[pairs > 0].sum()


class RegressionMetrics(Metric):
    """RMSE and MAE, with row weights."""

    full_state_update = False
    sums: Tensor

    def __init__(self) -> None:
        super().__init__(compute_with_cache=False)
        self.add_state("sums", torch.zeros(3, dtype=torch.float64), "sum")

    def update(self, outputs: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        errors = (outputs.double() - labels).abs()
        terms = torch.stack([torch.ones_like(errors), errors, errors.square()])
        self.sums += (terms if weights is None else terms * weights).sum(1)

    def compute(self) -> dict[str, Tensor]:
        weight, absolute, squared = self.sums
        return {"rmse": (squared / weight).sqrt(), "mae": absolute / weight} if weight else {}


class Ranked(NamedTuple):
    """Some users' best items."""

    items: Tensor
    """(users, up to TOP), with -1 where there are no more."""
    hits: Tensor
    """Whether each is relevant."""
    relevant: Tensor
    """(users,): how many items are."""
    catalogue: int

    def by_user(self) -> tuple[np.ndarray, np.ndarray]:
        """Each one's NDCG and recall."""
        hits, relevant = self.hits.numpy(), self.relevant.numpy()
        gains = hits @ discounts(np.arange(hits.shape[1]) + 1)
        return gains / ideal_gains(relevant), hits.sum(1) / relevant


def discounts(ranks: np.ndarray) -> np.ndarray:
    """What a hit adds to the DCG at each rank, from 1 on."""
    return 1 / np.log2(1 + ranks)


def ideal_gains(relevant: np.ndarray) -> np.ndarray:
    """The DCG of the best lists that users with so many relevant items could get."""
    return discounts(np.arange(TOP) + 1).cumsum()[relevant.clip(max=TOP) - 1]


class RankingMetrics(Metric):
    """NDCG and recall as means over users, and the share of the catalogue that anyone is shown."""

    full_state_update = False
    sums: Tensor
    shown: list[Tensor]

    def __init__(self) -> None:
        super().__init__(compute_with_cache=False)
        self.add_state("sums", torch.zeros(3, dtype=torch.float64), "sum")
        self.add_state("shown", [], "cat")

    def update(self, ranked: Ranked) -> None:
        (items, _, _, self.catalogue), (ndcgs, recalls) = ranked, ranked.by_user()
        self.sums += self.sums.new_tensor([len(ndcgs), ndcgs.sum(), recalls.sum()])
        self.shown.append(items[items >= 0].unique())

    def compute(self) -> dict[str, float]:
        users, ndcg, recall = self.sums.tolist()
        coverage = len(dim_zero_cat(self.shown).unique()) / self.catalogue
        return {
            f"ndcg@{TOP}": ndcg / users,
            f"recall@{TOP}": recall / users,
            f"coverage@{TOP}": coverage,
        }


class MeanLoss(Metric):
    """The weighted mean of outputs that are losses already."""

    full_state_update = False
    sums: Tensor

    def __init__(self) -> None:
        super().__init__(compute_with_cache=False)
        self.add_state("sums", torch.zeros(2, dtype=torch.float64), "sum")

    def update(self, losses: Tensor, _labels: Tensor, weights: Tensor) -> None:
        self.sums += torch.stack([weights, weights * losses]).sum(1)

    def compute(self) -> dict[str, Tensor]:
        return {"softmax": self.sums[1] / self.sums[0]} if self.sums[0] else {}
