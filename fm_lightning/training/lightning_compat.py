"""Fitting Lightning to the table. All that leans on Lightning's private names is here."""

import warnings
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch import callbacks
from lightning.pytorch.accelerators import CPUAccelerator

from fm_lightning.errors import InputError, warn

FALSE_ALARMS = (
    "You're resuming from a checkpoint that ended before the epoch ended",
    r"The number of training batches \(\d+\) is smaller than the logging interval",
    "`training_step` returned `None`",
    "Be aware that when using `ckpt_path`, callbacks .*(BestAndLast|Patience)",
    "Total length of `(list|Loader)` across ranks is zero",  # No validation rows, or no test rows.
    r".*isinstance\(treespec, LeafSpec\)",  # Between Lightning and PyTorch.
    r"It is recommended to use `self.log\(.*sync_dist=True",  # The Metrics have synced.
    "This instance was constructed with capturable=True",  # For the steps before a capture.
    ".*WeightAveraging doesn't support sharding",
)
"""Warnings of trouble that is ruled out here, or that no user can act on."""
ANY_NUMBER = 2**31
UNSUITED = {
    callbacks.LearningRateFinder: "Adagrad's steps depend on all earlier ones, so a range test "
    "says nothing. Leave `model.learning_rate` unset to have it chosen, or use `tune`.",
    callbacks.BatchSizeFinder: "a batch takes next to no memory. Set `data.batch_size`.",
    callbacks.StochasticWeightAveraging: "it copies the model before the table has a size. Use "
    "WeightAveraging or EMAWeightAveraging.",
}


def ignore_false_alarms() -> None:
    warnings.filterwarnings("ignore", "|".join(FALSE_ALARMS))


def adapt(trainer: Trainer, samples: bool) -> None:
    """Raise for a setting that cannot work, and keep off Apple's GPU. BayesianFM `samples`."""
    ignore_false_alarms()
    given: Any = trainer
    if trainer.strategy.root_device.type == "mps":
        warn("Apple's GPU has no sparse gradients, so this runs on the CPU.")
        given.strategy.accelerator = CPUAccelerator()
        given.strategy._root_device = torch.device("cpu")
    for kind, reason in UNSUITED.items():
        if _has(trainer, kind):
            raise InputError(f"{kind.__name__} cannot work here: {reason}")
    device, plain_steps = device_and_steps(trainer)
    if not device.startswith(("cpu", "cuda")):
        raise InputError("The table needs a CPU or a CUDA GPU. Set `trainer.accelerator` cpu.")
    if trainer.precision in ("16-true", "bf16-true", "16-mixed"):
        raise InputError(
            "The table needs 32 bits, and no loss scaling. Use `trainer.precision` bf16-mixed."
        )
    if trainer.gradient_clip_val:
        raise InputError(
            "`trainer.gradient_clip_val` cannot take effect on the table, whose steps are "
            "already at most the learning rate. Lower `model.learning_rate` instead."
        )
    plain = device == "cpu" and plain_steps and trainer.world_size == 1
    if samples and (not plain or _has(trainer, callbacks.WeightAveraging)):
        raise InputError(
            "BayesianFM samples in 32 bits on the CPU, in one process, with no gradient "
            "accumulation and no WeightAveraging. Set `trainer.accelerator` cpu and "
            "`trainer.devices` 1, and leave those out. What it gives runs anywhere."
        )


def _has(trainer: Trainer, kind: type) -> bool:
    return any(isinstance(each, kind) for each in trainer.callbacks)  # type: ignore[attr-defined]


def device_and_steps(trainer: Trainer) -> tuple[str, bool]:
    """What `choose_backend` needs to know of a Trainer."""
    scheduled = _has(trainer, callbacks.GradientAccumulationScheduler)
    single = trainer.accumulate_grad_batches == 1 and not scheduled
    return str(trainer.strategy.root_device), single and trainer.precision != "64-true"


def most_steps(trainer: Trainer, steps_in_epoch: int) -> int:
    """How many steps may pass as one before a setting or a callback would notice."""
    if _counts_steps(trainer):
        return 1
    share = getattr(trainer, "val_check_interval", None) or 1
    limits = [getattr(each, "most_steps", ANY_NUMBER) for each in trainer.callbacks]  # type: ignore[attr-defined]
    return max(1, min([int(share * steps_in_epoch) if share < 1 else ANY_NUMBER, *limits]))


def _counts_steps(trainer: Trainer) -> bool:
    # With a time between validations, the Trainer has no such attribute.
    limited = trainer.limit_train_batches, getattr(trainer, "val_check_interval", None)
    if trainer.max_steps != -1 or any(isinstance(each, int) for each in limited):
        return True
    return trainer.limit_train_batches != 1 or any(map(_watches_steps, trainer.callbacks))  # type: ignore[attr-defined]


def _watches_steps(callback: Callback) -> bool:
    if isinstance(callback, callbacks.ModelCheckpoint):
        return callback._every_n_train_steps > 0
    hooks = "train_batch_start train_batch_end before_backward after_backward before_optimizer_step"
    names = [f"on_{hook}" for hook in hooks.split()]
    if isinstance(callback, callbacks.LambdaCallback):
        return any(name in vars(callback) for name in names)
    hooked = any(getattr(type(callback), name) is not getattr(Callback, name) for name in names)
    blind = callbacks.ProgressBar, callbacks.Timer, callbacks.Checkpoint
    return hooked and not isinstance(callback, blind) and not hasattr(callback, "most_steps")


def add_steps(trainer: Trainer, steps: int) -> None:
    """Make `global_step` count steps that a kernel took on its own."""
    progress = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step
    progress.total.ready += steps
    progress.total.completed += steps


def validate_next(trainer: Trainer, due: bool) -> None:
    """Decide whether a validation follows the batch that has just been trained on."""
    trainer.val_check_batch = 1 if due else trainer.num_training_batches


def log_at_global_step(trainer: Trainer) -> None:
    """Have Lightning's loggers count optimizer steps, and not calls of `training_step`."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step


def rewind(checkpoint: dict[str, Any], epoch: int, batches: int, begun: bool) -> None:
    """Make a checkpoint say that `epoch` epochs and `batches` batches are done, and no more.

    Where Lightning goes on depends on which hook saved: after a stop in mid-epoch it skips the
    rest of that epoch. This is the one state from which it goes on in the right place.
    """
    loop = checkpoint["loops"]["fit_loop"]
    checkpoint["epoch"] = epoch
    started = epoch + begun
    epochs = {"ready": started, "started": started, "processed": epoch, "completed": epoch}
    loop["epoch_progress"] = {"total": epochs, "current": epochs}
    done = loop["epoch_loop.batch_progress"]["total"]["processed"]
    for name, total, current in (("epoch_loop", done, batches), ("epoch_loop.val_loop", 0, 0)):
        counts = {"total": dict.fromkeys(epochs, total), "current": dict.fromkeys(epochs, current)}
        loop[f"{name}.batch_progress"] = counts | {"is_last_batch": False}
