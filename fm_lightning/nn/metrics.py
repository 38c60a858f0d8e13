"""Metrics of a binary classifier, as a torchmetrics Metric."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torchmetrics import Metric

BINS = 2**17
"""They are even in logit / (4 + |logit|): 0.00006 wide around 0, and 0.002 around ±20."""


class BinaryMetrics(Metric):
    """Log loss, AUROC and accuracy from logits, with row weights, in constant memory.

    torchmetrics' own BinaryAUROC takes no weights, keeps every score, and guesses for each
    batch whether it got logits. This one keeps a fine histogram of each class's logits.
    """

    full_state_update = False
    histogram: Tensor
    loss: Tensor

    def __init__(self) -> None:
        super().__init__(compute_with_cache=False)
        self.add_state("histogram", torch.zeros(2, BINS, dtype=torch.float64), "sum")
        self.add_state("loss", torch.zeros((), dtype=torch.float64), "sum")

    def update(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        logits, labels = logits.float(), labels.float()
        weights = torch.ones_like(labels) if weights is None else weights.float()
        losses = binary_cross_entropy_with_logits(logits, labels, weights, reduction="none")
        self.loss += losses.sum(dtype=torch.float64)
        # A bin holds its upper edge, so the lower half is the logits up to and including 0.
        steps = (logits / (4 + logits.abs()) * (BINS // 2)).nan_to_num_().ceil_()
        bins = (steps + (BINS // 2 - 1)).clamp(0, BINS - 1) + labels * BINS
        self.histogram.view(-1).scatter_add_(0, bins.long(), weights.double())

    def compute(self) -> dict[str, Tensor]:
        """`bce`, `auroc` and `accuracy`. AUROC is NaN when all rows are of one class."""
        negatives, positives = self.histogram
        total = self.histogram.sum()
        beaten = negatives.cumsum(0) - negatives / 2
        return {
            "bce": self.loss / total,
            "auroc": positives @ beaten / (positives.sum() * negatives.sum()),
            "accuracy": (negatives[: BINS // 2].sum() + positives[BINS // 2 :].sum()) / total,
        }

    def positive_rate(self) -> Tensor:
        return self.histogram[1].sum() / self.histogram.sum()
