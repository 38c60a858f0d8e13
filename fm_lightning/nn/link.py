"""How a model's raw output relates to its labels, for clicks and for numbers."""

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from fm_lightning.batch import Batch
from fm_lightning.nn.metrics import BinaryMetrics, RegressionMetrics


class Link(NamedTuple):
    """output = offset + scale × raw output.

    For clicks the output is a logit, and the offset undoes any down-sampling. Numbers are
    standardized for training, so that one learning rate suits them all.
    """

    regression: bool = False
    offset: float = 0.0
    scale: float = 1.0

    @property
    def monitor(self) -> str:
        """The metric that decides which weights are best."""
        return "rmse" if self.regression else "bce"

    def metrics(self) -> BinaryMetrics | RegressionMetrics:
        return RegressionMetrics() if self.regression else BinaryMetrics()

    def output(self, raw: Tensor) -> Tensor:
        return self.offset + self.scale * (raw.double() if self.regression else raw)

    def score(self, output: Tensor) -> Tensor:
        return output.double() if self.regression else output.double().sigmoid()

    def targets(self, labels: Tensor) -> Tensor:
        return (labels - self.offset) / self.scale if self.regression else labels

    def loss(self, raw: Tensor, batch: Batch) -> Tensor:
        """The mean BCE, or half the mean squared error."""
        if self.regression:
            return (batch.shares() * (raw - self.targets(batch.labels)).square()).sum() / 2
        return binary_cross_entropy_with_logits(raw, batch.labels, batch.shares(), reduction="sum")
