"""When a run saves, when it validates and when it stops."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, LambdaCallback
from lightning.pytorch.utilities.exceptions import SIGTERMException

from fm_lightning.experiment.runs import Run
from fm_lightning.experiment.saving import InPassing
from fm_lightning.training.checkpoint import read_checkpoint
from fm_lightning.training.lightning_compat import ANY_NUMBER, validate_next

NEGLIGIBLE = 5e-4
"""A gain in the monitored metric of less than this share of it does not renew the patience."""


class Monitor(NamedTuple):
    """The metric that marks the best weights: by its lowest value times the sign."""

    name: str
    sign: int


class SaveLast(Checkpoint):
    """Save the newest state every so many minutes, and on SIGTERM."""

    def __init__(self, path: Path, minutes: float) -> None:
        self.path, self.minutes, self.saved_at = path, minutes, time.monotonic()

    def on_train_batch_start(self, trainer: Trainer, model: Any, batch: Any, index: int) -> None:
        if trainer.world_size > 1 and index % 20:  # Agreeing on the time has its cost.
            return
        if trainer.strategy.broadcast(time.monotonic() > self.saved_at + 60 * self.minutes):
            self.save_last(trainer)

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException) and trainer.state.fn == "fit":
            self.save_last(trainer)

    def save_last(self, trainer: Trainer) -> None:
        trainer.save_checkpoint(self.path)
        self.saved_at = time.monotonic()


class BestAndLast(SaveLast):
    """After each validation, save last.ckpt, and best.ckpt if its metric is the best yet.

    Within an epoch, those that come in quick succession are written only at its end.
    Each checkpoint carries its own metrics, so the loss to beat is read from best.ckpt itself.
    That holds wherever the folder is moved, and whichever checkpoint is resumed.
    """

    def __init__(self, run: Run, monitor: Monitor, minutes: float) -> None:
        super().__init__(run.checkpoint("last"), minutes)
        self.run, (self.monitor, self.sign), self.step = run, monitor, 0
        self.metrics: dict[str, float] = {}
        """Those of the weights at `self.step`."""
        self.best: dict[str, float] = {}
        self.best_step: int | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Only the first process has made a folder.
        self.run.folder = trainer.strategy.broadcast(self.run.folder)
        self.path = self.run.checkpoint("last")
        if stage == "fit" and self.run.best.exists():
            states = read_checkpoint(self.run.best).get("callbacks", {})
            state = states.get(self.state_key, self.state_dict())
            self.best, self.best_step = state["figures"], state["step"]

    def state_dict(self) -> dict[str, Any]:
        return {"figures": self.metrics, "step": self.step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.metrics, self.step = state_dict["figures"], state_dict["step"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.best_step is None and trainer.global_step:  # Resumed into a new folder.
            self._save(trainer, validated=False)
        elif not trainer.global_step:  # So that `last` never finds an older run in its place.
            self.save_last(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._save(trainer, may_wait=pl_module.cursor.row > 0)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step != self.step:  # It has ended with no validation.
            self._save(trainer, validated=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_epoch_end(trainer, pl_module)
        trainer.strategy.checkpoint_io.teardown()
        trainer.strategy.barrier()  # Every process is about to read best.ckpt.

    def _save(self, trainer: Trainer, validated: bool = True, may_wait: bool = False) -> None:
        if trainer.global_step != self.step:
            self.step, logged = trainer.global_step, trainer.callback_metrics.items()
            self.metrics = {k: v.item() for k, v in logged if validated or k.startswith("train/")}
        loss = self.sign * self.metrics.get(self.monitor, self.sign * math.inf)
        if self.monitor not in self.best or loss < self.sign * self.best[self.monitor]:
            self.run.checkpoint("final-unfinished").unlink(missing_ok=True)  # Of the old best.
            trainer.save_checkpoint(self.run.best, storage_options=InPassing([self.path], may_wait))
            self.best, self.best_step = self.metrics, self.step
        else:
            trainer.save_checkpoint(self.path, storage_options=InPassing([], may_wait))
        if not may_wait:
            self.saved_at = time.monotonic()


class Patience(EarlyStopping):
    """Early stopping that stays stopped when resumed, unless it is given more patience."""

    def __init__(self, monitor: Monitor, patience: int) -> None:
        mode, self.sign = "min" if monitor.sign > 0 else "max", monitor.sign
        super().__init__(monitor.name, patience=patience, mode=mode, check_on_train_epoch_end=False)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"patience": self.patience})

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.min_delta = -self.sign * NEGLIGIBLE * self.best_score.nan_to_num(0, 0, 0).item()
        super().on_validation_end(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop |= self.wait_count >= self.patience


@dataclass(eq=False)
class ValidateWithinEpoch(Callback):
    times: int
    most_steps = ANY_NUMBER

    def on_train_batch_end(self, trainer: Any, model: Any, *_: Any) -> None:
        # Only where the longest call would end, so that any steps per call give one result.
        if not model.sweeps_per_epoch:
            stride = model.data.batch_size * model.longest_call
            period = stride * math.ceil(model.rows_in_epoch / self.times / stride)
            validate_next(trainer, model.cursor.row % period == 0)


class Interrupted(KeyboardInterrupt):
    """A signal has stopped the run. Its state is saved, and `ckpt_path="last"` resumes it."""

    def __init__(self, run: Run, number: int) -> None:
        super().__init__(f"The run in {run.folder} is saved. To go on, give ckpt_path='last'.")
        self.run, self.signal = run, number


@contextmanager
def stopping_on_signals(run: Run) -> Iterator[Callback]:
    """Yield a callback that treats the first Ctrl-C as SIGTERM, so that the step finishes.

    A second one stops at once.
    """
    received = [signal.SIGTERM]

    def as_sigterm(*_: Any) -> None:
        received.append(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.raise_signal(signal.SIGTERM)

    def listen(*_: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, as_sigterm)  # Lightning restores the old one after.

    try:
        yield LambdaCallback(on_train_start=listen)
    except SIGTERMException:
        raise Interrupted(run, received[-1]) from None
    except SystemExit as stop:  # Lightning turns a Ctrl-C into a silent exit with the code 1.
        if isinstance(stop.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise
