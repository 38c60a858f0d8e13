"""A model's metrics: what is measured, and when it is logged."""

import math
import warnings

import torch
from lightning import LightningModule
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torchmetrics import Metric

from fm_lightning.batch import Batch
from fm_lightning.errors import DivergedError, InputError
from fm_lightning.models import loop
from fm_lightning.models.plots import draw_plots
from fm_lightning.nn.link import Link
from fm_lightning.nn.metrics import GroupAUROC

TEST_ONLY = ("normalized_entropy", "calibration")
HANDFUL = 20
DIVERGED = 1e3
"""No model that is learning has a loss this high, on logits or on standardized numbers."""


class Reporter(nn.Module):
    """Gathers metrics, and logs them against the number of optimizer steps."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self.link = link
        self.trained, self.held_out, self.guessed = (link.metrics() for _ in range(3))
        self.grouped = GroupAUROC()
        self.constant: dict[str, float] = {}
        """The figures of a constant prediction, on the rows that were last evaluated."""
        self._seen: list[tuple[Tensor, Tensor, Tensor | None, Tensor | None]] = []

    def add(
        self, raw: Tensor, labels: Tensor, weights: Tensor | None, penalty: Tensor | None
    ) -> None:
        """Only noted for now: on one batch, a metric's update costs as much as a step."""
        self._seen.append((raw, labels, weights, None if penalty is None else penalty * len(raw)))

    def report_training(self, model: LightningModule) -> None:
        """The means since the last report. Clicks are on the log's own, down-sampled, scale."""
        (raw, labels, weights, penalties), self._seen = zip(*self._seen, strict=True), []
        outputs = self.link.output(torch.cat(raw)) if self.link.regression else torch.cat(raw)
        self.trained.update(
            outputs, torch.cat(labels), None if weights[0] is None else torch.cat(weights)
        )
        figures, _ = _finish(self.trained)
        if not figures:
            return
        loss = figures["bce"] if "bce" in figures else (figures["rmse"] / self.link.scale) ** 2 / 2
        if penalties[0] is not None:
            penalty = torch.stack(penalties).sum() / len(outputs)
            figures["l2"] = model.trainer.strategy.reduce(penalty, reduce_op="mean").item()
        figures["loss"] = loss + figures.get("l2", 0)
        _log(model, "train", figures)

    def add_held_out(self, outputs: Tensor, batch: Batch, constant: float | None) -> None:
        self.held_out.update(outputs, batch.labels, batch.weights)
        if constant is not None:
            self.guessed.update(torch.full_like(outputs, constant), batch.labels, batch.weights)
        if batch.groups is not None and constant is not None:
            self.grouped.update(outputs, batch.labels, batch.weights, batch.groups)

    def report_held_out(self, model: LightningModule, stage: str, labels: Tensor) -> None:
        figures, histogram = _finish(self.held_out, keep_all=stage == "test")
        if self.guessed.update_called:
            self.constant, _ = _finish(self.guessed)
        if self.grouped.update_called:
            auroc = self.grouped.compute().item()
            self.grouped.reset()
            if math.isnan(auroc):
                warnings.warn("No group's test rows have both classes.", stacklevel=1)
            else:
                figures["group_auroc"] = auroc
        if model.trainer.sanity_checking:
            return
        rows = {"val": "validation"}.get(stage, stage)
        if not figures:
            raise InputError(f"The {rows} rows all have the weight 0.")
        _log(model, stage, figures)
        if "bce" in figures and "auroc" not in figures:
            warnings.warn(f"The {rows} rows are all of one class: there is no AUROC.", stacklevel=1)
        if model.trainer.state.fn != "fit":
            self._warn_of_doubts(model, rows, figures, labels)
        if stage == "test" and histogram is not None and model.trainer.is_global_zero:
            for logger in model.loggers:
                if isinstance(logger, TensorBoardLogger):
                    draw_plots(logger.experiment, histogram.cpu(), model.global_step)

    def _warn_of_doubts(
        self, model: LightningModule, rows: str, figures: dict[str, float], labels: Tensor
    ) -> None:
        name, loss = self.link.monitor, "RMSE" if self.link.regression else "log loss"
        doubts = []
        if round(figures[name], 4) > round(self.constant[name], 4):
            doubts.append(
                f"The model is worse than a constant: its {loss} on the {rows} rows is "
                f"{figures[name]:.4f}, against {self.constant[name]:.4f}."
            )
        clicks = int(labels.count_nonzero())
        fewest, what = min((clicks, "click"), (len(labels) - clicks, "non-click"))
        if fewest < HANDFUL and not self.link.regression:
            doubts.append(
                f"The {rows} rows have only {fewest} {what}{'s' * (fewest != 1)}, so their metrics "
                "are mostly chance."
            )
        for doubt in doubts if model.trainer.is_global_zero else ():
            warnings.warn(doubt, stacklevel=1)


def _finish(metrics: Metric, keep_all: bool = False) -> tuple[dict[str, float], Tensor | None]:
    computed = metrics.compute()
    metrics.reset()
    histogram = computed.pop("histogram", None)
    return {k: v.item() for k, v in computed.items() if keep_all or k not in TEST_ONLY}, histogram


def _log(model: LightningModule, stage: str, figures: dict[str, float]) -> None:
    unpenalized = figures.get("loss", 0) - figures.get("l2", 0)
    if not all(map(math.isfinite, figures.values())) or unpenalized > DIVERGED:
        raise DivergedError(
            f"Training diverged: the {stage} loss is huge, or not finite, at step "
            f"{model.global_step}. Lower --model.learning_rate."
        )
    named = {f"{stage}/{name}": value for name, value in figures.items()}
    loop.log_at_global_step(model.trainer)
    # Lightning would pass a training figure on only at exact multiples of its interval.
    model.log_dict(named, logger=False if stage == "train" else None, batch_size=1)
    for logger in model.loggers if stage == "train" else ():
        logger.log_metrics(named, model.global_step)
