"""Gathering a model's metrics, and logging them against the number of optimizer steps."""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torchmetrics import Metric

from fm_lightning.batch import Batch
from fm_lightning.errors import DivergedError, InputError, warn
from fm_lightning.nn.metrics import GroupAUROC, Ranked
from fm_lightning.nn.tasks import Task
from fm_lightning.ranking.held_out import HeldOut
from fm_lightning.threads import on_one_thread
from fm_lightning.training.lightning_compat import log_at_global_step
from fm_lightning.training.plots import draw_plots
from fm_lightning.training.steppers import Step

TEST_ONLY = ("normalized_entropy", "calibration")
HANDFUL = 20
DIVERGED = 1e3
"""No model that is learning has a loss this high, on logits or on standardized numbers."""


class MetricLogger(nn.Module):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task, self.grouped = task, GroupAUROC()
        self.trained, self.guessed = task.running_metrics(), task.metrics()
        self.held_out = task.metrics()
        self.constant: dict[str, float] = {}
        """The metrics of the task's baseline, on the rows that were last evaluated."""
        self.by_user = np.zeros((2, 0))
        """For ranking: the NDCG and recall of each user who was last evaluated."""
        self._steps: list[Step] = []

    def add_step(self, step: Step, alone: bool) -> None:
        """Only note the step, since a metric's update costs as much. `alone` drops earlier ones."""
        self._steps = [*([] if alone else self._steps), step._replace(loss=None)]

    def log_training(self, model: LightningModule, points: int, batch_size: int) -> None:
        """Log the means since the last time, as one point of each curve or as several."""
        whole, self._steps = _joined(self._steps), []
        steps = math.ceil(whole.batches)
        if (points := min(points, steps)) == 1:
            return self._log_point(model, whole, model.global_step)
        with on_one_thread():  # After so long a call, the loader's thread may be at work.
            for start, stop in pairwise(steps * point // points for point in range(points + 1)):
                some = _part(whole, start, stop, batch_size)
                self._log_point(model, some, model.global_step - steps + stop)

    def _log_point(self, model: LightningModule, some: Step, step: int) -> None:
        """Clicks are on the log's own, down-sampled, scale."""
        self.trained.update(self.task.as_logged().output(some.raw), some.labels, some.weights)
        metrics, _ = _finish(self.trained)
        if not metrics:
            return
        metrics["loss"] = self.task.loss_from(metrics)
        if some.penalties is not None:
            penalty = model.trainer.strategy.reduce(some.penalties.sum(), reduce_op="mean")
            metrics["l2"] = penalty.item() / some.batches
            metrics["loss"] += metrics["l2"]
        named = _checked("train", metrics, step)
        # `log_dict` takes as long as many steps, and would pass on only some steps' metrics.
        model.trainer.callback_metrics.update(
            zip(named, torch.tensor([*named.values()]), strict=True)
        )
        log_at_global_step(model.trainer)
        for logger in model.loggers:
            logger.log_metrics(named, step)

    def add_held_out(self, outputs: Tensor, batch: Batch, in_full: bool) -> None:
        """With `in_full`, also evaluate the constant and any groups."""
        self.held_out.update(self.task.clipped(outputs), batch.labels, batch.weights)
        if in_full:
            constant = torch.full_like(outputs, self.task.constant)
            self.guessed.update(constant, batch.labels, batch.weights)
        if in_full and batch.groups is not None:
            self.grouped.update(outputs, batch.labels, batch.weights, batch.groups)

    def add_ranked(self, ranked: Iterable[tuple[Ranked, Ranked]]) -> None:
        by_user = []
        for best, popular in ranked:
            by_user.append(best.by_user())
            self.held_out.update(best)
            self.guessed.update(popular)
        self.by_user = np.concatenate(by_user, 1)

    def log_held_out(self, model: LightningModule, stage: str, loader: Any) -> None:
        metrics, histogram = _finish(self.held_out, keep_all=stage == "test")
        trainer, name = model.trainer, {"val": "validation"}.get(stage, stage)
        self.constant = _finish(self.guessed)[0] if self.guessed.update_called else {}
        if trainer.sanity_checking:
            return
        if not metrics:
            raise InputError(f"The {name} rows all have the weight 0.")
        if self.grouped.update_called:
            if math.isnan(auroc := self.grouped.compute().item()):
                warn(f"No group's {name} rows have both classes.")
            else:
                metrics["group_auroc"] = auroc
        if self.task.baseline != "constant":
            metrics |= {f"{self.task.baseline}/{key}": it for key, it in self.constant.items()}
        log_at_global_step(trainer)
        model.log_dict(_checked(stage, metrics, model.global_step), batch_size=1)
        if self.task.logistic and "auroc" not in metrics:
            warn(f"The {name} rows are all of one class: there is no AUROC.")
        if trainer.state.fn != "fit":
            self._warn_of_doubts(name, metrics[self.task.monitor], loader)
        if stage == "test" and histogram is not None and trainer.is_global_zero:
            for logger in model.loggers:
                if isinstance(logger, TensorBoardLogger):
                    draw_plots(logger.experiment, histogram.cpu(), model.global_step)

    def _warn_of_doubts(self, name: str, value: float, loader: Any) -> None:
        task, baseline = self.task, self.constant[self.task.monitor]
        if task.sign * round(value, 4) > task.sign * round(baseline, 4):
            warn(
                f"The model is worse than {'a ' * (task.baseline == 'constant')}{task.baseline}: "
                f"its {task.titles[task.monitor]} on the {name} rows is {value:.4f}, against "
                f"{baseline:.4f}."
            )
        if isinstance(loader, HeldOut) and len(loader.users) < len(loader.everyone):
            users = f"{len(loader.users):,} of the {len(loader.everyone):,} users"
            warn(f"The {name} metrics are those of a random {users}, since the catalogue is large.")
        if not task.logistic:
            return
        rows, clicks = loader.rows, np.count_nonzero(np.asarray(loader.rows.labels))
        fewest, what = min((clicks, "click"), (len(rows) - clicks, "non-click"))
        if 0 < fewest < HANDFUL:
            what += "s" * int(fewest != 1)
            warn(f"The {name} rows have only {fewest} {what}, so their metrics are mostly chance.")


def _joined(steps: list[Step]) -> Step:
    if len(steps) == 1:
        return steps[0]
    *tensors, _, batches = zip(*steps, strict=True)
    joined = (None if each[0] is None else torch.cat(each) for each in tensors)
    return Step._make([*joined, None, sum(batches)])


def _part(whole: Step, start: int, stop: int, batch_size: int) -> Step:
    """What the steps from `start` up to `stop` did."""
    rows = slice(start * batch_size, stop * batch_size)
    cuts = zip(whole[:4], (rows, rows, rows, slice(start, stop)), strict=True)
    tensors: list[Any] = [each if each is None else each[cut] for each, cut in cuts]
    return Step._make([*tensors, None, len(tensors[0]) / batch_size])


def _finish(metric: Metric, keep_all: bool = False) -> tuple[dict[str, float], Tensor | None]:
    computed = metric.compute()
    metric.reset()
    histogram = computed.pop("histogram", None)
    return {k: float(v) for k, v in computed.items() if keep_all or k not in TEST_ONLY}, histogram


def _checked(stage: str, metrics: dict[str, float], step: int) -> dict[str, float]:
    """The metrics under their full names, unless training has diverged."""
    unpenalized = metrics.get("loss", 0) - metrics.get("l2", 0)
    if not all(map(math.isfinite, metrics.values())) or unpenalized > DIVERGED:
        where = f"in the {stage} loss, at step {step}"
        raise DivergedError(f"Training diverged {where}. Lower `model.learning_rate`.")
    return {f"{stage}/{name}": value for name, value in metrics.items()}
