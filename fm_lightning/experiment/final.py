"""The weights to ship: the same fit once more, on the held-out rows as well."""

import math
import warnings
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from lightning import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import GradientAccumulationScheduler, WeightAveraging
from lightning.pytorch.utilities.seed import isolate_rng
from scipy.optimize import brentq
from scipy.special import expit

from fm_lightning.data.module import DataModule
from fm_lightning.data.splits import TRAIN, VAL
from fm_lightning.errors import InputWarning
from fm_lightning.experiment import report
from fm_lightning.experiment.callbacks import SaveLast, stopping_on_signals
from fm_lightning.experiment.progress import Progress
from fm_lightning.experiment.runs import Run
from fm_lightning.experiment.trainers import listed, make_trainer
from fm_lightning.inference.scoring import in_eval_mode, outputs_of
from fm_lightning.models.base import Model
from fm_lightning.training.checkpoint import read_checkpoint
from fm_lightning.training.search import first_guess

KEPT_OPTIONS = {"accelerator", "strategy", "devices", "num_nodes", "precision", "plugins"}
KEPT_OPTIONS |= {"accumulate_grad_batches", "limit_train_batches", "deterministic"}
"""The Trainer's options that say how to take steps, and not when to stop or what to log."""
KEPT_CALLBACKS = WeightAveraging, GradientAccumulationScheduler
"""Those that change the weights. Others may wait for validation metrics."""
SETTLING_STEPS = 32
"""With fewer, a short fit ends while its mean score still swings. A tiny log gets 4 epochs."""


@dataclass(eq=False)
class Schedule(Callback):
    """Stop after `epochs`. For the last `settling`, cut the learning rates to a third, then to 0.

    No validation picks a lucky step here, so the weights have to settle by themselves.
    """

    epochs: float
    settling: float
    share: float
    """The first fit's rows divided by these. Penalties are scaled by it, to keep their prior."""
    most_steps: int
    """Those of one call, between which the rates change."""
    rates: list[float] = field(default_factory=list)

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        model.table.l2_linear *= self.share
        model.table.l2_factors *= self.share
        self.on_train_batch_end(trainer, model)  # It may have been saved at its very end.

    def on_train_batch_start(self, trainer: Trainer, model: Any, *_: Any) -> None:
        groups, left = trainer.optimizers[0].param_groups, self.epochs - self._done(model)
        self.rates = self.rates or [group["lr"] for group in groups]
        for group, rate in zip(groups, self.rates, strict=True):
            group["lr"] = rate if left > self.settling else rate * max(0, left) / self.settling / 3

    def on_train_batch_end(self, trainer: Trainer, model: Any, *_: Any) -> None:
        trainer.should_stop |= self._done(model) >= self.epochs

    def _done(self, model: Model) -> float:
        """The epochs up to where the longest call would have ended, so that all backends agree."""
        stride = model.data.batch_size * min(self.most_steps, model.longest_call)
        return model.cursor.epoch + model.cursor.row // stride * stride / model.rows_in_epoch


def final_options(options: dict[str, Any]) -> dict[str, Any]:
    """The Trainer's options for the final fit, with copies of the callbacks before their use."""
    callbacks = [c for c in listed(options.get("callbacks")) if isinstance(c, KEPT_CALLBACKS)]
    kept = {name: value for name, value in options.items() if name in KEPT_OPTIONS}
    return kept | {"callbacks": deepcopy(callbacks), "max_epochs": -1}


def fit_final(
    origin: Model, best: Model, data: DataModule, options: dict[str, Any], run: Run, minutes: float
) -> None:
    """Train the model that the run began with for about as many epochs as the best had."""
    done, whole = max(1, best.epochs_done), data.with_all_rows()
    origin.chosen, unfinished = dict(best.chosen), run.checkpoint("final-unfinished")
    alike = not (origin.trained or data.given_splits()) and data.split_method == "random"
    shift = _shift_on_fresh_rows(best, data) / 2 if alike else 0.0  # More rows overfit less.
    if resumed := unfinished.exists():
        origin.restore(read_checkpoint(unfinished))
    guess = first_guess(start := origin.prepare(whole, resumed))
    cautious = origin.chosen.get("l2_linear", 0) > 10 * guess["l2_linear"]
    if cautious and data.split_method in ("time", "tail") and not resumed:
        # The older rows had nothing to teach, but the newest may: choose again on all.
        origin.chosen = {name: v for name, v in origin.chosen.items() if name not in guess}
    steps = math.ceil((rows := whole.sizes[TRAIN]) / data.batch_size)
    settling = max(done / 3, 0 if best.sweeps_per_epoch else min(SETTLING_STEPS / steps, 4))
    epochs = 2 * done / 3 + settling
    report.say(f"\nTraining the final weights on all {rows:,} rows, to epoch {epochs:.3g}.")
    schedule = Schedule(epochs, settling, data.sizes[TRAIN] / rows, 1 + int(epochs * steps / 30))
    with isolate_rng(False), stopping_on_signals(run) as signals, warnings.catch_warnings():
        warnings.simplefilter("ignore", InputWarning)  # The first fit has given them.
        seed_everything(best.cursor.seed, verbose=False)  # The same if the run was resumed.
        callbacks = schedule, SaveLast(unfinished, minutes), Progress(lines=False), signals
        trainer = make_trainer(origin, options, run.folder, callbacks)
        trainer.fit(origin, whole, ckpt_path=unfinished if resumed else None, weights_only=True)
    # Tomorrow's weekday, say, is then scored as an average one, and not as none at all.
    for each, offset in zip(start.encoder.fields.values(), start.encoder.offsets, strict=True):
        if each.kind != "number":
            origin.table.fill_unknown(offset, start.encoded.frequencies[offset:][: each.size])
    origin.table.bias.data += shift
    trainer.save_checkpoint(run.final)
    unfinished.unlink(missing_ok=True)


def _shift_on_fresh_rows(best: Model, data: DataModule) -> float:
    """What held-out logits lack for the training rows' mean score, if that is beyond chance.

    A model with many rare ids explains its own clicks by them, and so scores fresh rows too low.
    """
    splits, model = data.encoded(best.encoder).splits, in_eval_mode(best)
    if not best.task.logistic or best.sweeps_per_epoch or splits[VAL].weights is not None:
        return 0.0
    some = (rows.take(torch.arange(0, len(rows), len(rows) // 100_000 + 1)) for rows in splits)
    trained, *held_out = (outputs_of(model, rows).double().numpy() for rows in some)
    usual, scores = expit(trained).mean(), expit(logits := np.concatenate(held_out))
    if len(logits) < 100 or abs(scores.mean() - usual) <= 3 * scores.std() / len(scores) ** 0.5:
        return 0.0
    return brentq(lambda shift: expit(logits + shift).mean() - usual, -50, 50)
