"""Trainers with the recipe's defaults."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar

from fm_lightning.data.module import DataModule
from fm_lightning.data.splits import TRAIN
from fm_lightning.errors import InputError, require
from fm_lightning.experiment.callbacks import Monitor, Patience, ValidateWithinEpoch
from fm_lightning.experiment.progress import Progress
from fm_lightning.experiment.saving import AtomicCheckpointIO
from fm_lightning.models.base import Model
from fm_lightning.nn.tasks import TASKS

DEFAULTS = {"devices": 1, "num_sanity_val_steps": 0, "enable_model_summary": False}
ROWS_BETWEEN_VALIDATIONS, MOST_VALIDATIONS = 250_000, 8


def make_trainer(
    model: Model, options: dict[str, Any], folder: Path, callbacks: Iterable[Callback] = ()
) -> Trainer:
    """A Trainer with the user's options, and with these callbacks besides theirs."""
    given: dict[str, Any] = DEFAULTS | options | {"default_root_dir": folder}
    require(not given.get("barebones"), "trainer.barebones", True, "false, or nothing is tested")
    if given.get("max_epochs") is None:
        given["max_epochs"] = model.default_epochs if given.get("max_steps", -1) == -1 else -1
    if given.get("accelerator", "auto") == "auto":  # For a fit, `with_device` has chosen.
        given["accelerator"] = "cpu"
    given["callbacks"] = [*listed(given.get("callbacks")), *callbacks]
    has_bar = any(isinstance(each, ProgressBar) for each in given["callbacks"])
    if given.get("enable_progress_bar") is not False and not has_bar:
        given["callbacks"].append(Progress())
    saves = any(isinstance(each, Checkpoint) for each in given["callbacks"])
    given["enable_checkpointing"] = saves and given.get("enable_checkpointing") is not False
    given["logger"] = listed(given.get("logger"))
    given["plugins"] = [*listed(given.get("plugins")), AtomicCheckpointIO()]
    for stale in folder.glob("hpc_ckpt_*.ckpt"):  # Under SLURM, Lightning would load it unasked.
        stale.unlink(missing_ok=True)
    for name in ("utilities", "trainer", "accelerators"):  # Leave out Lightning's notes and tips.
        logging.getLogger(f"lightning.pytorch.{name}").setLevel(logging.WARNING)
    try:
        return Trainer(**given)
    except ValueError as error:
        raise InputError(f"The Trainer's options: {error}") from None


def early_stopping(
    data: DataModule, options: dict[str, Any], patience: int | None
) -> list[Callback]:
    """The callbacks that decide how often a fit validates, and when it stops."""
    require(patience is None or patience >= 1, "command.patience", patience, "at least 1, or null")
    times = min(max(data.sizes[TRAIN] // ROWS_BETWEEN_VALIDATIONS, 1), MOST_VALIDATIONS)
    # Ranking the whole catalogue takes as long as a good part of an epoch.
    times = times if options.get("val_check_interval") is None and data.task != "ranking" else 1
    callbacks: list[Callback] = [ValidateWithinEpoch(times)] if times > 1 else []
    return callbacks + ([Patience(monitor(data), patience + times - 1)] if patience else [])


def monitor(data: DataModule) -> Monitor:
    return Monitor(f"val/{TASKS[data.task].monitor}", TASKS[data.task].sign)


def evaluate(trainer: Trainer, model: Model, data: DataModule, stage: str) -> dict[str, float]:
    """The model's metrics on the rows of the stage, which is `val` or `test`."""
    results = (trainer.test if stage == "test" else trainer.validate)(model, data, verbose=False)
    return dict(results[0]) if results else {}


def listed(given: Any) -> list[Any]:
    """A Trainer argument that may be off, on, one object or several, as a list of objects."""
    if given is None or isinstance(given, bool):
        return []
    return list(given) if isinstance(given, Sequence) else [given]
