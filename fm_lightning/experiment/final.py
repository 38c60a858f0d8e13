"""The weights to ship: the same fit once more, on the held-out rows as well."""

import warnings
from copy import deepcopy
from typing import Any

import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, WeightAveraging

from fm_lightning.data.module import DataModule
from fm_lightning.data.splits import TRAIN
from fm_lightning.errors import InputWarning
from fm_lightning.experiment import report
from fm_lightning.experiment.callbacks import SaveLast, StopAfter, stopping_on_signals
from fm_lightning.experiment.progress import Progress
from fm_lightning.experiment.runs import Run
from fm_lightning.experiment.trainers import listed, make_trainer
from fm_lightning.models.base import Model
from fm_lightning.training.checkpoint import read_checkpoint

KEPT_OPTIONS = {"accelerator", "strategy", "devices", "num_nodes", "precision", "plugins"}
KEPT_OPTIONS |= {
    "accumulate_grad_batches",
    "limit_train_batches",
    "log_every_n_steps",
    "deterministic",
}
"""The Trainer's options that say how to take steps, and not when to stop or what to log."""


def final_options(options: dict[str, Any]) -> dict[str, Any]:
    """The Trainer's options for the final fit, with unused copies of callbacks that change weights.

    Other callbacks are left out, since they may wait for validation metrics.
    """
    kinds = WeightAveraging, GradientAccumulationScheduler
    callbacks = [
        deepcopy(each) for each in listed(options.get("callbacks")) if isinstance(each, kinds)
    ]
    kept = {name: value for name, value in options.items() if name in KEPT_OPTIONS}
    return kept | {"callbacks": callbacks, "max_epochs": -1}


def fit_final(
    origin: Model, best: Model, data: DataModule, options: dict[str, Any], run: Run, minutes: float
) -> None:
    """Train the model that the run began with for as many epochs as the best weights had."""
    epochs, whole = max(1, best.epochs_done), data.with_all_rows()
    origin.chosen, unfinished = dict(best.chosen), run.checkpoint("final-unfinished")
    if resumed := unfinished.exists():
        origin.restore(read_checkpoint(unfinished))
    origin.prepare(whole, resumed)
    report.say(
        f"\nTraining the final weights on all {whole.sizes[TRAIN]:,} rows, to epoch {epochs:.3g}."
    )
    with torch.random.fork_rng([]), stopping_on_signals(run) as signals, warnings.catch_warnings():
        warnings.simplefilter("ignore", InputWarning)  # The first fit has given them.
        torch.manual_seed(best.cursor.seed)  # The same whether or not the run was resumed.
        callbacks = StopAfter(epochs), SaveLast(unfinished, minutes), Progress(lines=False), signals
        trainer = make_trainer(origin, options, run.folder, callbacks)
        trainer.fit(origin, whole, ckpt_path=unfinished if resumed else None, weights_only=True)
    trainer.save_checkpoint(run.final)
    unfinished.unlink(missing_ok=True)
