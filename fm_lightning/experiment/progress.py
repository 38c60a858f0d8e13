"""What a fit shows while it runs: a bar on a terminal, and a line for each validation."""

from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

BAR = "{desc} {percentage:3.0f}%|{bar:30}| {elapsed}<{remaining}"


class Progress(ProgressBar):
    def __init__(self, lines: bool = True) -> None:
        super().__init__()
        self.is_enabled, self.lines = True, lines
        self._bar: tqdm[Any] | None = None
        self._columns: list[str] = []

    def disable(self) -> None:
        self.is_enabled = False

    def on_train_batch_end(self, trainer: Trainer, *others: Any) -> None:
        if self._bar is None:
            done = {"initial": others[-1], "total": trainer.num_training_batches}
            style = {"bar_format": BAR, "leave": False, "disable": not self.is_enabled or None}
            self._bar = tqdm(desc=f"epoch {trainer.current_epoch + 1}", **done, **style)
        self._bar.update()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._show(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_exception()
        if not sum(trainer.num_val_batches):
            self._show(trainer, pl_module)

    def _show(self, trainer: Trainer, model: Any) -> None:
        logged = trainer.callback_metrics
        if not (self.is_enabled and self.lines):
            return
        if not self._columns:
            self._columns = [name for name in model.task.watched if name in logged]
            tqdm.write(f"\n{'epoch':>5}{'step':>9}" + "".join(f" {c:>12}" for c in self._columns))
        cells = "".join(f" {logged[name]:{max(12, len(name))}.4f}" for name in self._columns)
        tqdm.write(f"{trainer.current_epoch + 1:5}{trainer.global_step:9}{cells}")

    def on_exception(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
