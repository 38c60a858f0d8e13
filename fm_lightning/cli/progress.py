"""What a fit shows while it runs: a bar on a terminal, and a line for each validation."""

from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from fm_lightning.data.splits import TRAIN

SHOWN = ("train/loss", "train/auroc", "val/bce", "val/auroc")


class Progress(ProgressBar):
    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: tqdm[Any] | None = None
        self._headed = False

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._bar is None:
            self._bar = tqdm(
                desc=f"epoch {trainer.current_epoch + 1}",
                total=pl_module.data.sizes[TRAIN],
                initial=pl_module.cursor.row,
                unit=" rows",
                unit_scale=True,
                leave=False,
                disable=None if self._enabled else True,
            )
        else:
            self._bar.update(len(batch.labels) * trainer.world_size)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._enabled or trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        if not self._headed:
            tqdm.write(f"\n{'epoch':>5}{'step':>9}" + "".join(f"{name:>13}" for name in SHOWN))
            self._headed = True
        logged = trainer.callback_metrics
        cells = (f"{logged[name]:13.4f}" if name in logged else f"{'-':>13}" for name in SHOWN)
        tqdm.write(f"{trainer.current_epoch + 1:5}{trainer.global_step:9}" + "".join(cells))

    def on_train_epoch_end(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def on_exception(self, *_: Any) -> None:
        self.on_train_epoch_end()
