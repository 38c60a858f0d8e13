"""The weights to ship, which learn from the held-out rows as well."""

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
from fm_lightning.training.chain import most_epochs
from fm_lightning.training.checkpoint import read_checkpoint
from fm_lightning.training.start import Start

KEPT_OPTIONS = {"accelerator", "strategy", "devices", "num_nodes", "precision", "plugins"}
KEPT_OPTIONS |= {"accumulate_grad_batches", "limit_train_batches", "deterministic"}
"""The Trainer's options that say how to take steps, and not when to stop or what to log."""
KEPT_CALLBACKS = WeightAveraging, GradientAccumulationScheduler
"""Those that change the weights. Others may wait for validation metrics."""
SETTLING_STEPS = 32
"""With fewer, a short fit ends while its mean score still swings. A tiny log gets 4 epochs."""


@dataclass(eq=False)
class Schedule(Callback):
    """Stop after `epochs`. For the last `settling`, divide the rates by `cut`, and fall to 0.

    No validation picks a lucky step here, so the weights have to settle by themselves.
    """

    epochs: float
    settling: float
    cut: float
    most_steps: int
    """Those of one call, between which the rates change."""
    rates: list[float] = field(default_factory=list)

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        self.on_train_batch_end(trainer, model)  # It may have been saved at its very end.

    def on_train_batch_start(self, trainer: Trainer, model: Any, *_: Any) -> None:
        groups, left = trainer.optimizers[0].param_groups, self.epochs - self._done(model)
        self.rates = self.rates or [group["lr"] for group in groups]
        for group, rate in zip(groups, self.rates, strict=True):
            group["lr"] = (
                rate if left > self.settling else rate * max(0, left) / self.settling / self.cut
            )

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
    """Train the model that the run began with for about as many epochs as the best had.

    Penalties that have followed the weights for long would keep new vectors from ever growing.
    Then the best weights train on instead, for a small part of their epochs.
    """
    if warm := origin.trained:
        origin.meet(data)
    whole = data.with_all_rows()
    whole.counted_before = data.seen if warm else data.splits == TRAIN
    alike = not (origin.trained or data.given_splits()) and data.split_method == "random"
    shift = _shift_on_fresh_rows(best, data) / 2 if alike else 0.0  # More rows overfit less.
    if goes_on := bool(best.field_penalties) and best.epochs_done > 3 and not warm:
        origin = deepcopy(best)
        origin.repeats_rows = True
    origin.chosen, origin.forget_after = best.chosen, best.forget_after
    if best.is_chained:
        origin.next_penalties = best.field_penalties
    elif list(origin.encoder.fields) in ([], list(best.encoder.fields)):
        origin.field_penalties = best.field_penalties
    if resumed := (unfinished := run.checkpoint("final-unfinished")).exists():
        origin.restore(read_checkpoint(unfinished))
    start, rows = origin.prepare(whole, resumed), whole.sizes[TRAIN]
    origin.penalty_share = sum(data.sizes[: 1 + best.cross_validates]) / rows
    schedule = _schedule(best, start, math.ceil(origin.rows_in_epoch / data.batch_size), goes_on)
    report.say(
        f"\nTraining the final weights on all {rows:,} rows, for {schedule.epochs:.3g} epochs."
    )
    with isolate_rng(False), stopping_on_signals(run) as signals, warnings.catch_warnings():
        warnings.simplefilter("ignore", InputWarning)  # The first fit has given them.
        seed_everything(best.cursor.seed, verbose=False)  # The same if the run was resumed.
        callbacks = schedule, SaveLast(unfinished, minutes), Progress(lines=False), signals
        trainer = make_trainer(origin, options, run.folder, callbacks)
        trainer.fit(origin, whole, ckpt_path=unfinished if resumed else None, weights_only=True)
    # Tomorrow's weekday, say, is then scored as an average one, and not as none at all.
    for each, offset in zip(start.encoder.fields.values(), start.encoder.offsets, strict=True):
        if each.has_categories and len(each.levels) == 1 and not start.log:
            origin.table.fill_unknown(offset, start.encoded.frequencies[offset:][: each.size])
    origin.table.bias.data += shift
    trainer.save_checkpoint(run.final)
    unfinished.unlink(missing_ok=True)


def _schedule(best: Model, start: Start, steps: int, goes_on: bool) -> Schedule:
    """For epochs of so many steps. The fit either `goes_on` from the best weights, or repeats."""
    done = max(1, best.epochs_done)
    settling = max(done / 3, 0 if best.sweeps_per_epoch else min(SETTLING_STEPS / steps, 4))
    if best.is_chained:  # Its steps are sized for meeting each row once, at the whole rate.
        settling = min(SETTLING_STEPS / 2 / steps, 1)
        backed = max(1, done - 1)  # A second epoch often wins by chance.
        epochs, cut = min(backed, most_epochs(start.encoded, best.task.logistic)) + settling / 2, 1
    elif goes_on:
        fewer = 1 if best.interaction == "fm" else 2  # Dense layers take in new rows sooner.
        epochs = settling = max(settling / fewer, 2)
        cut = 1
    else:
        epochs, cut = 2 * done / 3 + settling, 3
    return Schedule(epochs, settling, cut, 1 + int(epochs * steps / 30))


def _shift_on_fresh_rows(best: Model, data: DataModule) -> float:
    """What held-out logits lack for the training rows' mean score, if that is beyond chance.

    A model with many rare ids explains its own clicks by them, and so scores fresh rows too low.
    """
    if not best.task.logistic or best.sweeps_per_epoch:
        return 0.0
    splits, model = data.encoded(best.encoder).splits, in_eval_mode(best)
    if splits[VAL].weights is not None:
        return 0.0
    some = (it.take(torch.arange(0, len(it), len(it) // 100_000 + 1)) for it in splits if len(it))
    trained, *held_out = (outputs_of(model, rows).double().numpy() for rows in some)
    held_out = [np.zeros(0), *held_out[best.cross_validates :]]
    usual, scores = expit(trained).mean(), expit(logits := np.concatenate(held_out))
    if len(logits) < 100 or abs(scores.mean() - usual) <= 3 * scores.std() / len(scores) ** 0.5:
        return 0.0
    return brentq(lambda shift: expit(logits + shift).mean() - usual, -50, 50)
