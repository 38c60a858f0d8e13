"""All that leans on the inside of Lightning's fit loop."""

import warnings
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint, ProgressBar, Timer


def counts_steps(trainer: Trainer) -> bool:
    """Whether a setting or a callback would notice several batches passing as one."""
    limited = (trainer.limit_train_batches, trainer.val_check_interval)
    if trainer.max_steps != -1 or any(isinstance(each, int) for each in limited):
        return True
    return trainer.limit_train_batches != 1 or any(map(_watches_steps, trainer.callbacks))  # type: ignore[attr-defined]


def _watches_steps(callback: Callback) -> bool:
    if isinstance(callback, ModelCheckpoint):
        return callback._every_n_train_steps > 0
    hooks = (
        "on_train_batch_start",
        "on_train_batch_end",
        "on_before_backward",
        "on_after_backward",
        "on_before_optimizer_step",
    )
    hooked = any(getattr(type(callback), hook) is not getattr(Callback, hook) for hook in hooks)
    return hooked and not isinstance(callback, ProgressBar | Timer | Checkpoint)


def add_steps(trainer: Trainer, steps: int) -> None:
    """Make `global_step` count steps that a kernel took on its own."""
    progress = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step
    progress.total.ready += steps
    progress.total.completed += steps


def validate_next(trainer: Trainer, due: bool) -> None:
    """Decide whether a validation follows the batch that has just been trained on."""
    trainer.val_check_batch = 1 if due else trainer.num_training_batches


def log_at_global_step(trainer: Trainer) -> None:
    """Lightning's loggers would count calls of `training_step`, not optimizer steps."""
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
    loop["epoch_loop.batch_progress"] = {
        "total": dict.fromkeys(epochs, done),
        "current": dict.fromkeys(epochs, batches),
        "is_last_batch": False,
    }
    idle = dict.fromkeys(epochs, 0)
    loop["epoch_loop.val_loop.batch_progress"] = {
        "total": idle,
        "current": idle,
        "is_last_batch": False,
    }


def silence_false_alarms() -> None:
    """These warn of trouble that is ruled out here, or that no user can act on."""
    for message in (
        "You're resuming from a checkpoint that ended before the epoch ended",
        r"The number of training batches \(\d+\) is smaller than the logging interval",
        "`training_step` returned `None`",
        "Be aware that when using `ckpt_path`, callbacks .*(BestAndLast|Patience)",
        "Total length of `list` across ranks is zero",  # A model that trains on validation rows.
        r".*isinstance\(treespec, LeafSpec\)",  # Between Lightning and PyTorch.
        r"It is recommended to use `self.log\(.*sync_dist=True",  # The Metrics have synced.
    ):
        warnings.filterwarnings("ignore", message)
