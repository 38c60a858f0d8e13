"""What all models share under a Trainer: starting, evaluation, and the place in the data."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from copy import deepcopy
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from fm_lightning.batch import Batch, Cursor
from fm_lightning.data.encoded import Encoded
from fm_lightning.data.module import DataModule
from fm_lightning.data.provenance import Provenance
from fm_lightning.data.splits import TEST, VAL
from fm_lightning.errors import InputError
from fm_lightning.features.encoder import Encoder
from fm_lightning.models import loop
from fm_lightning.models.checkpoint import KEY, damage_reported
from fm_lightning.models.network import Backend, Network
from fm_lightning.models.reporting import Reporter
from fm_lightning.models.warming import old_rows
from fm_lightning.nn.link import Link

Space = dict[str, list[Any] | tuple[float, float]]
"""For each argument, its choices, or a range on a log scale."""


class Model(Network):
    """The model: FM, DeepFM, FwFM, DCNv2 or BayesianFM."""

    search_space: ClassVar[Space]
    trains_on_validation = False
    default_epochs = 30
    validations_in_an_epoch = 1
    """The command line raises it for a large log, unless `val_check_interval` is set."""

    def __init__(self, rank: int, backend: Backend) -> None:
        super().__init__(rank, backend)
        self.reporter, self.cursor = Reporter(self.link), Cursor(seed=0)
        self.chosen: dict[str, float] = {}
        """The settings that were left to the model, as it chose them."""
        self.trained_on = Provenance()
        self.optimizer_state: dict[int, dict[str, Tensor]] = {}
        """That of the checkpoint or of the last fit, for a warm start."""
        self._resuming = False
        self._refusal: InputError | None = None

    # Training

    @property
    def data(self) -> DataModule:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, DataModule):
            raise InputError("Give the Trainer one of fm_lightning's DataModules, not a loader.")
        return data

    def setup(self, stage: str) -> None:
        if self.trainer.strategy.root_device.type not in ("cpu", "cuda"):
            raise InputError("The table needs a CPU or a CUDA GPU. Set --trainer.accelerator cpu.")
        if self.trainer.precision in ("16-true", "bf16-true"):
            raise InputError("The table needs 32 bits. Use --trainer.precision bf16-mixed.")
        data = self.data
        loop.silence_false_alarms()
        if stage == "fit" or self.constant is not None:
            self.introduce(data)
        if stage == "fit":
            self._refusal = None
            try:
                if self.constant is None:
                    self.build(data.encoder)
                else:
                    self._take_in_new_values()
            except InputError as error:
                # Lightning loads a checkpoint only after this hook, and that may yet overrule it.
                if self.constant is None:
                    raise
                self._refusal = error
            seed = self.trainer.strategy.broadcast(int(torch.randint(2**31, ())))
            self.cursor, self._resuming = Cursor(seed, self.trainer.current_epoch), False

    def introduce(self, data: DataModule) -> None:
        """Tell the data what this model remembers of its earlier data."""
        data.follow(self.trained_on, getattr(self, "encoder", Encoder({})))

    def warm_copy(self) -> Self:
        """A copy whose next fit goes on from these weights, with rows for the data's new values."""
        trainer, self._trainer = self._trainer, None
        try:
            copy = deepcopy(self)
        finally:
            self._trainer = trainer
        return copy

    def _take_in_new_values(self) -> None:
        old, weights = self.encoder, self.state_dict()
        self.data.adopt_fields(old)
        self.build(self.data.extended(old))
        rows, own = old_rows(old, self.encoder)
        for at, name in ((1, "table.linear"), (2, "table.factors")):
            weights[name] = weights[name][rows]
            if state := self.optimizer_state.get(at):
                state["sum"] = state["sum"][rows] * own[:, None]
        self.load_state_dict(weights)

    def training_batches(self, loader: Iterable[Batch]) -> Iterable[Any]:
        """What `training_step` is to get in an epoch."""
        return loader

    @abstractmethod
    def start(self, encoded: Encoded, fresh: bool) -> None:
        """Get ready to train. The weights are `fresh` if they have never been trained."""

    def on_fit_start(self) -> None:
        data, fresh = self.data, self.constant is None
        if self._refusal:
            raise self._refusal
        self._check_task(trained=not fresh)
        encoded = data.encoded(self.encoder)
        if not encoded.spread > 0:
            raise InputError(f"The training rows of {data.title} all have one label, or no weight.")
        trained_on = data.provenance(self.encoder, self.trains_on_validation)
        if self._resuming:
            self.trained_on.refuse_resuming(trained_on)
            data.adopt_fields(self.encoder)
        elif not fresh:
            for part in (TEST,) if self.trains_on_validation else (TEST, VAL):
                data.refuse_measuring(part)
        self.trained_on = trained_on
        if data.task == "binary":
            before, self.link = self.link, Link(offset=math.log(data.negative_rate))
            if not fresh:  # Under another rate, its scores stay as they were.
                self.table.bias.data += before.offset - self.link.offset
            self.constant = math.log(encoded.mean / (1 - encoded.mean)) + self.link.offset
        else:
            self.link = Link(True, encoded.mean, encoded.spread) if fresh else self.link
            self.constant = encoded.mean
        self.reporter = Reporter(self.link).to(self.device)
        self.train()
        self.start(encoded, fresh)

    def on_fit_end(self) -> None:
        self.optimizer_state = self.trainer.optimizers[0].state_dict()["state"]

    def _check_task(self, trained: bool = True) -> None:
        if trained and self.link.regression != (self.data.task == "regression"):
            raise InputError(f"The model was not trained for --data.task {self.data.task}.")

    def on_train_epoch_start(self) -> None:
        self.cursor.epoch, self.cursor.row = self.trainer.current_epoch, 0

    def advance(self, batch_idx: int, rows: int) -> None:
        """Move the cursor past one call of `training_step`, of which a full one has `rows` rows."""
        self.cursor.row += rows - self.cursor.row % rows
        if batch_idx + 1 == self.trainer.num_training_batches:
            self.cursor.epoch, self.cursor.row = self.cursor.epoch + 1, 0

    # Evaluation

    def on_validation_start(self) -> None:
        if self.trainer.state.fn != "fit":
            self._check_task()
            self.data.refuse_measuring(VAL)

    def on_test_start(self) -> None:
        self._check_task()
        self.data.refuse_measuring(TEST)

    def validation_step(self, batch: Batch) -> None:
        constant = None if self.trainer.state.fn == "fit" else self.constant
        self.reporter.add_held_out(self(batch), batch, constant)

    def test_step(self, batch: Batch) -> None:
        self.validation_step(batch)

    def on_validation_epoch_end(self) -> None:
        self._report("val", VAL)

    def on_test_epoch_end(self) -> None:
        self._report("test", TEST)

    def _report(self, stage: str, part: int) -> None:
        labels = self.data.encoded(self.encoder).parts[part].labels
        assert labels is not None
        self.reporter.report_held_out(self, stage, labels)

    # What a checkpoint holds for training to go on

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY] |= {
            "chosen": self.chosen,
            "trained_on": self.trained_on.state(),
            "cursor": [self.cursor.seed, self.cursor.epoch, self.cursor.row],
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        stored = checkpoint[KEY]
        with damage_reported("The checkpoint"):
            self.chosen = dict(stored["chosen"])
            self.trained_on = Provenance.from_state(stored["trained_on"])
            self.cursor.seed, self.cursor.epoch, self.cursor.row = map(int, stored["cursor"])
            self.optimizer_state = checkpoint.get("optimizer_states", [{"state": {}}])[0]["state"]
        self.reporter, self._refusal = Reporter(self.link), None
        if self._trainer:
            self.introduce(self.data)
        if self._trainer and self.trainer.state.fn == "fit" and "loops" in checkpoint:
            batches = self.cursor.row // (self.data.batch_size * self.cursor.group)
            loop.rewind(checkpoint, self.cursor.epoch, batches, begun=self.cursor.row > 0)
            self._resuming = True
