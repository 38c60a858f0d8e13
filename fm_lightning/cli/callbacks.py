"""When a run saves, and when it stops."""

import math
import signal
import threading
import time
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities.exceptions import SIGTERMException

from fm_lightning.cli.runs import Run
from fm_lightning.errors import DivergedError
from fm_lightning.files import replacing
from fm_lightning.models.checkpoint import read_checkpoint


class WholeFiles(TorchCheckpointIO):
    """Lightning's own save can leave an empty file, and passes over a PermissionError."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        if not all(each.isfinite().all() for each in checkpoint["state_dict"].values()):
            raise DivergedError(
                "Training diverged: a weight is not finite. Lower --model.learning_rate."
            )
        for stale in Path(path).parent.glob(".*.partial.*"):  # Left by a run that was killed.
            stale.unlink(missing_ok=True)
        with replacing(Path(path)) as partial, partial.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # PyTorch's own complaint hides a full disk.
                raise error.__context__ or error from None


class BestAndLast(Checkpoint):
    """After each validation, save last.ckpt, and best.ckpt if its loss is the lowest yet.

    last.ckpt is also saved at the start, every so many minutes, and on SIGTERM.

    Each checkpoint carries its own figures, so the score to beat is read from best.ckpt itself.
    It holds wherever the folder is moved, and whichever checkpoint is resumed.
    """

    def __init__(self, run: Run, monitor: str, minutes: float) -> None:
        self.run, self.monitor, self.minutes = run, monitor, minutes
        self.saved_at = time.monotonic()
        self.figures: dict[str, float] = {}
        """Those of the weights at `self.step`."""
        self.step = 0
        self.best: dict[str, float] = {}
        self.best_step: int | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self.run = trainer.strategy.broadcast(self.run)  # Only the first process has made one.
        if (path := self.run.checkpoint("best")).exists():
            state = (
                read_checkpoint(path).get("callbacks", {}).get(self.state_key, self.state_dict())
            )
            self.best, self.best_step = state["figures"], state["step"]

    def state_dict(self) -> dict[str, Any]:
        return {"figures": self.figures, "step": self.step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.figures, self.step = state_dict["figures"], state_dict["step"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.best_step is None and trainer.global_step:  # Resumed into a new folder.
            self._save(trainer, validated=False)
        elif not trainer.global_step:  # So that `last` never finds an older run in its place.
            self._save_last(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.world_size > 1 and batch_idx % 20:  # Agreeing on the time has its cost.
            return
        if trainer.strategy.broadcast(time.monotonic() > self.saved_at + 60 * self.minutes):
            self._save_last(trainer)

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException) and trainer.state.fn == "fit":
            self._save_last(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_end(trainer, pl_module)  # An epoch that ended with no validation.

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step != self.step:
            self._save(trainer, validated=False)

    def _save(self, trainer: Trainer, validated: bool = True) -> None:
        if trainer.global_step != self.step:
            self.step = trainer.global_step
            logged = trainer.callback_metrics.items()
            self.figures = {k: v.item() for k, v in logged if validated or k.startswith("train/")}
        if (
            self.monitor not in self.best
            or self.figures.get(self.monitor, math.inf) < self.best[self.monitor]
        ):
            trainer.save_checkpoint(self.run.checkpoint("best"))
            self.best, self.best_step = self.figures, self.step
        self._save_last(trainer)

    def _save_last(self, trainer: Trainer) -> None:
        trainer.save_checkpoint(self.run.checkpoint("last"))
        self.saved_at = time.monotonic()


class Signals(Callback):
    """Ctrl-C as SIGTERM, which Lightning holds back until a step is whole. A second is not."""

    received = signal.SIGTERM

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        def as_sigterm(*_: Any) -> None:
            self.received = signal.SIGINT
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.raise_signal(signal.SIGTERM)

        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, as_sigterm)  # Lightning restores the old one after.


class Patience(EarlyStopping):
    """Early stopping that stays stopped when resumed, unless it is given more patience."""

    def __init__(self, monitor: str, patience: int) -> None:
        super().__init__(monitor, patience=patience, check_on_train_epoch_end=False)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"patience": self.patience})

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop |= self.wait_count >= self.patience
