"""A model's metrics: what is measured, and when it is logged."""

import math
import warnings

import torch
from lightning import LightningModule
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn

from fm_lightning.batch import Batch
from fm_lightning.errors import InputError
from fm_lightning.models import loop
from fm_lightning.models.plots import draw_plots
from fm_lightning.nn.metrics import BinaryMetrics, GroupAUROC

TEST_ONLY = ("normalized_entropy", "calibration")

Seen = tuple[Tensor, Tensor, Tensor | None, Tensor]


class Reporter(nn.Module):
    """Gathers metrics, and logs them against the number of optimizer steps.

    A training figure is the mean since the one before. The intervals are as near to
    `log_every_n_steps` as divides an epoch evenly.
    """

    def __init__(self) -> None:
        super().__init__()
        self.trained = BinaryMetrics()
        self.held_out = BinaryMetrics()
        self.grouped = GroupAUROC()
        self.positive_rate = math.nan
        """Of the rows that were last evaluated."""
        self._seen: list[Seen] = []

    def add(self, logits: Tensor, batch: Batch, penalty: Tensor) -> None:
        """Only noted for now: on one batch, a metric's update costs as much as a step."""
        self._seen.append((logits, batch.labels, batch.weights, penalty * len(logits)))

    def report_training_if_due(self, model: LightningModule, batch_idx: int, steps: int) -> None:
        """Call after each `training_step`, of an epoch that has this many optimizer steps."""
        trainer = model.trainer
        calls = int(trainer.num_training_batches)
        reports = max(1, steps // max(1, trainer.log_every_n_steps))  # type: ignore[attr-defined]
        due = (batch_idx + 1) * reports // calls > batch_idx * reports // calls
        if not (due or trainer.global_step == trainer.max_steps):
            return
        (logits, labels, weights, penalties), self._seen = zip(*self._seen, strict=True), []
        all_weights = None if weights[0] is None else torch.cat(weights)
        self.trained.update(torch.cat(logits), torch.cat(labels), all_weights)
        figures, _ = _finish(self.trained)
        penalty = torch.stack(penalties).sum() / sum(map(len, labels))
        figures["l2"] = trainer.strategy.reduce(penalty, reduce_op="mean").item()
        figures["loss"] = figures.get("bce", 0) + figures["l2"]
        _log(model, "train", figures)

    def add_held_out(self, logits: Tensor, batch: Batch) -> None:
        self.held_out.update(logits, batch.labels, batch.weights)
        if batch.groups is not None:
            self.grouped.update(logits, batch.labels, batch.weights, batch.groups)

    def report_held_out(self, model: LightningModule, stage: str) -> None:
        figures, histogram = _finish(self.held_out, TEST_ONLY if stage == "test" else ())
        self.positive_rate = (histogram[1].sum() / histogram.sum()).item()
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
        if "auroc" not in figures:
            warnings.warn(f"The {rows} rows are all of one class: there is no AUROC.", stacklevel=1)
        elif stage == "test" and model.trainer.is_global_zero:
            for logger in model.loggers:
                if isinstance(logger, TensorBoardLogger):
                    draw_plots(logger.experiment, histogram.cpu(), model.global_step)


def _finish(metrics: BinaryMetrics, more: tuple[str, ...] = ()) -> tuple[dict[str, float], Tensor]:
    """Those figures that the rows define, and the histogram."""
    computed = metrics.compute()
    metrics.reset()
    classes = int(computed["histogram"].sum(1).count_nonzero())
    names = [(), ("bce", "accuracy"), ("bce", "accuracy", "auroc", *more)][classes]
    return {name: computed[name].item() for name in names}, computed["histogram"]


def _log(model: LightningModule, stage: str, figures: dict[str, float]) -> None:
    if not all(map(math.isfinite, figures.values())):
        raise InputError(
            f"Training diverged: the {stage} loss is not finite at step {model.global_step}. "
            "Lower --model.learning_rate."
        )
    named = {f"{stage}/{name}": value for name, value in figures.items()}
    loop.log_at_global_step(model.trainer)
    # Lightning would pass a training figure on only at exact multiples of its interval.
    model.log_dict(named, logger=False if stage == "train" else None, batch_size=1)
    for logger in model.loggers if stage == "train" else ():
        logger.log_metrics(named, model.global_step)
