"""What all models share: Lightning's hooks, each of which hands its work to `training`."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from fm_lightning.backends import Backend, BackendName, choose_backend
from fm_lightning.batch import Batch, Cursor
from fm_lightning.data.module import DataModule, Feed
from fm_lightning.data.splits import TEST, TRAIN, VAL
from fm_lightning.errors import InputError
from fm_lightning.ranking.batches import EventLoader
from fm_lightning.ranking.held_out import HeldOut
from fm_lightning.ranking.log import EventLog
from fm_lightning.training import lightning_compat as compat
from fm_lightning.training.checkpoint import KEY
from fm_lightning.training.metric_logging import MetricLogger
from fm_lightning.training.network import Network
from fm_lightning.training.start import Start
from fm_lightning.training.steppers import Stepper

Space = dict[str, list[Any] | tuple[float, float]]
"""For each argument that `tune` varies, its choices, or a range on a log scale."""


class Model(Network):
    """The model: FM, DeepFM, FwFM, DCNv2 or BayesianFM."""

    search_space: ClassVar[Space]
    sweeps_per_epoch: ClassVar[int] = 0
    """The Gibbs sweeps in an epoch, or 0 for a model that trains on batches."""
    default_epochs = 30
    metric_logger: MetricLogger

    def __init__(self, rank: int | None, backend: BackendName) -> None:
        super().__init__(rank, backend)
        self.start: Start | None = None
        self.stepper: Stepper | None = None
        self._stepper_state: dict[str, Any] = {}
        self._built = False
        self.rows_in_epoch = 0
        """Each member's training rows or, for a sampler, a batch's rows for each sweep."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a model takes no part in the original's fit."""
        return super().__getstate__() | {"start": None, "stepper": None}

    @abstractmethod
    def make_stepper(self, start: Start, state: dict[str, Any]) -> Stepper:
        """Choose any open settings, and get ready to train. A resumed stepper has that state."""

    @property
    def data(self) -> DataModule:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, DataModule):
            raise InputError("Give the Trainer one of fm_lightning's DataModules, not a loader.")
        return data

    @property
    def backend(self) -> Backend:
        if self._trainer is None:
            return super().backend
        return choose_backend(self.backend_name, *compat.device_and_steps(self.trainer))

    @property
    def hparams_initial(self) -> Any:
        """What loggers record: the arguments, with the values that were chosen for them."""
        return super().hparams_initial | self.chosen

    # The start

    def prepare(self, data: DataModule, resumed: bool = False) -> Start:
        """Settle how the next fit on this data starts. A mistake in the data shows here."""
        self.start = Start.resolve(self, data, resumed)
        rows = len(self.start.folds.training) if self.start.folds else data.sizes[TRAIN]
        self.rows_in_epoch, self._built = self.sweeps_per_epoch * data.batch_size or rows, False
        return self.start

    def prepare_data(self) -> None:
        compat.ignore_false_alarms()  # Before the callbacks' `setup`.

    def setup(self, stage: str) -> None:
        compat.adapt(self.trainer, samples=stage == "fit" and self.sweeps_per_epoch > 0)

    def configure_model(self) -> None:
        """Lightning calls this before it loads any checkpoint, and callbacks may call it too."""
        data, trainer = self.data, self.trainer
        if trainer.state.fn == "fit":
            start = self.start if self.start and self.start.data is data else self.prepare(data)
            if not self._built:
                with torch.device("cpu"):  # So that a seed gives the same weights on any device.
                    start.build_weights(self)
                    seed = trainer.strategy.broadcast(int(torch.randint(2**31, ())))
                self.cursor = Cursor(seed, trainer.current_epoch, 0, *self.calls())
                self._built = True
        elif self.trained:
            self.meet(data)
        self._feed()

    @property
    def longest_call(self) -> int:
        """Schedules and validations keep to multiples of so many steps, with any backend."""
        return 1

    @abstractmethod
    def calls(self) -> tuple[int, bool]:
        """How many steps one call of `training_step` takes, and whether it gathers its rows."""

    def _feed(self) -> None:
        data, work, folds, crosses = self.data, self.trainer.state.fn, None, False
        if work == "fit" and self.start:
            folds, crosses = self.start.folds, self.start.cross_validates
        elif work == "validate" and self.cross_validates and data.seen.any():
            crosses = data.may_cross_validate(self.encoder)
            folds = (
                data.folds(self.encoder, self.members, with_validation=True) if crosses else None
            )
        validates = work != "fit" or not self.trains_on_validation
        feed = Feed(self.encoder, self.cursor, validates, self.sweeps_per_epoch, folds, crosses)
        if data.task == "ranking":
            log = self.start.log if work == "fit" and self.start else None
            feed = feed._replace(events=partial(self._event_loader, log))
        data.feed = feed if self.encoder.fields else None
        if work != "fit":  # A fit makes its own, once its task is settled.
            self.metric_logger = MetricLogger(self.task)

    def _event_loader(self, log: EventLog | None, split: int) -> Iterable[Any]:
        if log is None:
            assert self.catalogue is not None
            log = EventLog(self.data, self.encoder, self.catalogue.roles, self.catalogue)
        return (
            EventLoader(log, self.data.batch_size, self.cursor)
            if split == TRAIN
            else HeldOut(log, split)
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.stepper, self._stepper_state = None, checkpoint[KEY].get("stepper", {})
        if self.trainer.state.fn == "fit" and "loops" in checkpoint:
            self.chosen = self.prepare(self.data, resumed=True).chosen
            self.cursor.steps_per_call, self.cursor.gathers = self.calls()
            calls = self.cursor.row // (self.data.batch_size * self.cursor.steps_per_call)
            compat.rewind(checkpoint, self.cursor.epoch, calls, begun=self.cursor.row > 0)
        else:
            self.meet(self.data)
        self._feed()

    def on_fit_start(self) -> None:
        assert self.start is not None
        start, self.start = self.start, None
        if start.kind == "fresh" and start.data.holds_out and self.trainer.is_global_zero:
            start.show_fields()
        self.task, self.provenance = start.task, start.provenance
        self.metric_logger = MetricLogger(self.task).to(self.device)
        self.train()
        self.stepper = self.make_stepper(start, self._stepper_state)
        self.optimizer_state, self._stepper_state = {}, {}

    # Training

    @property
    def epochs_done(self) -> float:
        return self.cursor.epoch + self.cursor.row / self.rows_in_epoch

    @property
    def rows_in_step(self) -> int:
        return self.data.batch_size * self.members

    def on_train_start(self) -> None:
        self.trainer.should_stop |= bool(self.stepper and self.stepper.finished)

    def on_train_epoch_start(self) -> None:
        self.cursor.epoch, self.cursor.row = self.trainer.current_epoch, 0

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor | None:
        assert self.stepper is not None
        step, trainer = self.stepper.step(batch), self.trainer
        self.metric_logger.add_step(step, alone=self.sweeps_per_epoch > 0)
        compat.add_steps(trainer, math.ceil(step.batches) - 1)
        self.cursor.advance(self.data.batch_size, batch_idx + 1 == trainer.num_training_batches)
        trainer.should_stop |= self.stepper.finished
        return step.loss

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        trainer, calls = self.trainer, int(self.trainer.num_training_batches)
        steps = -(-self.rows_in_epoch // self.data.batch_size)
        steps = steps if self.cursor.steps_per_call > 1 else calls
        # The intervals are as near to `log_every_n_steps` as divides an epoch evenly.
        logs = max(1, steps // max(1, trainer.log_every_n_steps))  # type: ignore[attr-defined]
        points = (batch_idx + 1) * logs // calls - batch_idx * logs // calls
        if self.stepper and (
            points or trainer.should_stop or trainer.global_step == trainer.max_steps
        ):
            self.metric_logger.log_training(self, max(1, points), self.rows_in_step)
            self.stepper.update_table()

    def on_fit_end(self) -> None:
        self.optimizer_state = self.trainer.optimizers[0].state_dict()["state"]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if self.stepper:
            self.stepper.update_table()
        return super().state_dict(*args, **kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY]["stepper"] = self.training_state()

    def training_state(self) -> dict[str, Any]:
        """What `make_stepper` gets back in a resumed run."""
        return self.stepper.state() if self.stepper else self._stepper_state

    # Evaluation and prediction

    def on_validation_start(self) -> None:
        if self.trainer.state.fn != "fit":
            crosses = self.data.feed and self.data.feed.cross_validates
            self.data.refuse_evaluating(TEST if crosses else VAL)

    def on_test_start(self) -> None:
        self.data.refuse_evaluating(TEST)

    def validation_step(self, batch: Batch | HeldOut) -> None:
        if isinstance(batch, HeldOut):
            self.metric_logger.add_ranked(batch.rank(self.table))
        else:
            self.metric_logger.add_held_out(self(batch), batch, self.trainer.state.fn != "fit")

    test_step = validation_step

    def on_validation_epoch_end(self) -> None:
        self.metric_logger.log_held_out(self, "val", self.trainer.val_dataloaders)

    def on_test_epoch_end(self) -> None:
        self.metric_logger.log_held_out(self, "test", self.trainer.test_dataloaders)

    def predict_step(self, batch: Batch) -> Tensor:
        return self.task.score(self(batch))
