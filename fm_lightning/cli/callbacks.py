"""When a run saves, and when it stops."""

import math
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping
from lightning.pytorch.plugins import TorchCheckpointIO

from fm_lightning.cli.runs import Run
from fm_lightning.files import replacing
from fm_lightning.models.checkpoint import read_checkpoint


class WholeFiles(TorchCheckpointIO):
    """Lightning's own save can leave an empty file, and passes over a PermissionError."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        with replacing(Path(path)) as partial, partial.open("wb") as file:
            torch.save(checkpoint, file)


class BestAndLast(Checkpoint):
    """After each validation, save last.ckpt, and best.ckpt if its loss is the lowest yet.

    Each checkpoint carries its own figures, so the score to beat is read from best.ckpt itself.
    It holds wherever the folder is moved, and whichever checkpoint is resumed.
    """

    def __init__(self, run: Run, monitor: str) -> None:
        self.run, self.monitor = run, monitor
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
            self._save(trainer)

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
        trainer.save_checkpoint(self.run.checkpoint("last"))


class Patience(EarlyStopping):
    """Early stopping that stays stopped when resumed, unless it is given more patience."""

    def __init__(self, monitor: str, patience: int) -> None:
        super().__init__(monitor, patience=patience, check_on_train_epoch_end=False)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"patience": self.patience})

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop |= self.wait_count >= self.patience
