"""What is predicted: each task has its loss, its score and its metrics."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torchmetrics import Metric

from fm_lightning.batch import Batch
from fm_lightning.nn.metrics import (
    BinaryMetrics,
    MeanLoss,
    RankingMetrics,
    RegressionMetrics,
    RunningBinaryMetrics,
)


@dataclass(frozen=True)
class Task(ABC):
    """A model computes a raw output, and its output is offset + scale × raw output."""

    offset: float = 0.0
    scale: float = 1.0
    constant: float = 0.0
    """The best output that knows nothing of a row."""
    low: float = -math.inf
    high: float = math.inf
    """The range that predicted numbers are clipped to."""

    name: ClassVar[str]
    logistic: ClassVar[bool]
    """Whether the output is a logit."""
    metrics: ClassVar[type[Metric]]
    running_metrics: ClassVar[type[Metric]]
    """The same for the training curve, where they must be quick."""
    titles: ClassVar[dict[str, str]]
    """The metrics that a report compares, and what it calls them."""
    watched: ClassVar[Sequence[str]]
    """The metrics that a fit shows as it goes."""
    monitor: ClassVar[str]
    """The metric that marks the best weights: by its lowest value times `sign`."""
    sign: ClassVar[int] = 1
    baseline: ClassVar[str] = "constant"
    """What a report shows beside the model."""

    @classmethod
    @abstractmethod
    def fitted(cls, mean: float, spread: float, negative_rate: float, old: Self | None) -> Self:
        """The task for training labels with that mean and deviation, after any earlier one."""

    @abstractmethod
    def loss(self, raw: Tensor, batch: Batch) -> Tensor:
        """The mean loss of a batch's raw outputs."""

    @abstractmethod
    def loss_from(self, metrics: dict[str, float]) -> float:
        """The same loss, from the metrics of some rows."""

    def as_logged(self) -> Self:
        """The task on the training rows' own scale, without undoing any down-sampling."""
        return self

    def output(self, raw: Tensor) -> Tensor:
        return self.offset + (raw if self.logistic else self.scale * raw.double())

    @property
    def clips(self) -> bool:
        return self.high - self.low < math.inf

    def clipped(self, output: Tensor) -> Tensor:
        if not self.clips:
            return output
        # As tensors, since ONNX would round plain numbers to 32 bits.
        return output.clamp(output.new_tensor(self.low), output.new_tensor(self.high))

    def score(self, output: Tensor) -> Tensor:
        return output.double().sigmoid() if self.logistic else self.clipped(output.double())

    def derivatives(self, raw: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The first and the second of each row's loss, in its raw output."""
        if not self.logistic:
            return raw - self.targets(labels), torch.ones_like(raw)
        return raw.sigmoid() - labels, raw.sigmoid() * (-raw).sigmoid()

    def targets(self, labels: Tensor) -> Tensor:
        """What the raw outputs are fitted to."""
        return labels if self.logistic else (labels - self.offset) / self.scale

    @property
    def raw_constant(self) -> float:
        return (self.constant - self.offset) / self.scale


class Binary(Task):
    """Clicks. The offset undoes the down-sampling of non-clicks."""

    name, logistic, monitor = "binary", True, "bce"
    metrics, running_metrics = BinaryMetrics, RunningBinaryMetrics
    titles: ClassVar = {"auroc": "AUROC", "bce": "log loss", "accuracy": "accuracy"}
    watched = "train/loss", "train/auroc", "val/bce", "val/auroc"

    @classmethod
    def fitted(cls, mean: float, spread: float, negative_rate: float, old: Self | None) -> Self:
        offset = math.log(negative_rate)
        return cls(offset, 1.0, math.log(mean / (1 - mean)) + offset)

    def loss(self, raw: Tensor, batch: Batch) -> Tensor:
        return binary_cross_entropy_with_logits(raw, batch.labels, batch.shares(), reduction="sum")

    def loss_from(self, metrics: dict[str, float]) -> float:
        return metrics["bce"]

    def as_logged(self) -> Self:
        return replace(self, offset=0.0)


class Regression(Task):
    """Numbers. They are standardized for training, so that one learning rate suits them all."""

    name, logistic, monitor = "regression", False, "rmse"
    metrics = running_metrics = RegressionMetrics
    titles: ClassVar = {"rmse": "RMSE", "mae": "MAE"}
    watched = "train/loss", "train/rmse", "val/rmse", "val/mae"

    @classmethod
    def fitted(cls, mean: float, spread: float, negative_rate: float, old: Self | None) -> Self:
        return replace(old, constant=mean) if old else cls(mean, spread, mean)

    def loss(self, raw: Tensor, batch: Batch) -> Tensor:
        return (batch.shares() * (raw - self.targets(batch.labels)).square()).sum() / 2

    def loss_from(self, metrics: dict[str, float]) -> float:
        return (metrics["rmse"] / self.scale) ** 2 / 2


class Ranking(Task):
    """The items that a user will have next. A step's raw outputs are its events' losses."""

    name, logistic, monitor, sign, baseline = "ranking", False, "ndcg@10", -1, "popularity"
    metrics, running_metrics = RankingMetrics, MeanLoss
    titles: ClassVar = {"ndcg@10": "NDCG@10", "recall@10": "recall", "coverage@10": "coverage"}
    watched = "train/loss", "val/ndcg@10", "val/recall@10"

    @classmethod
    def fitted(cls, mean: float, spread: float, negative_rate: float, old: Self | None) -> Self:
        return cls()

    def loss(self, raw: Tensor, batch: Batch) -> Tensor:
        return (batch.shares() * raw).sum()

    def loss_from(self, metrics: dict[str, float]) -> float:
        return metrics["softmax"]


TASKS: dict[str, type[Task]] = {each.name: each for each in (Binary, Regression, Ranking)}
