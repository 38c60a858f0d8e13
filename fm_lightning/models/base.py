"""What all models share: the Encoder, the table, evaluation, and the place in the data."""

import inspect
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from copy import deepcopy
from typing import Any, ClassVar, Literal, Self, get_args

import torch
from lightning import LightningModule
from torch import Tensor

from fm_lightning.batch import Batch, Cursor
from fm_lightning.data.encoded import Encoded
from fm_lightning.data.module import DataModule
from fm_lightning.data.splits import TEST, VAL
from fm_lightning.errors import InputError, require
from fm_lightning.features.encoder import Encoder
from fm_lightning.models import loop
from fm_lightning.models.checkpoint import (
    FORMAT,
    KEY,
    damage_reported,
    our_part,
    read_checkpoint,
    refuse_if_too_large,
    refuse_misfit,
    subclasses,
)
from fm_lightning.models.provenance import Provenance
from fm_lightning.models.reporting import Reporter
from fm_lightning.models.warming import old_rows
from fm_lightning.nn.link import Link
from fm_lightning.nn.table import EmbeddingTable, Lookup

MOST_RANK = 512

Backend = Literal["auto", "torch", "numba"]
Space = dict[str, list[Any] | tuple[float, float]]
"""For each argument, its choices, or a range on a log scale."""


class Model(LightningModule, ABC):
    """The model: FM, DeepFM, FwFM, DCNv2 or BayesianFM.

    raw output = bias + Σ w_i x_i + an interaction. A model has no weights until it meets its data
    or a checkpoint. From then on it owns its Encoder, and any DataModule encodes rows with that.
    """

    search_space: ClassVar[Space]
    needs_fields = False
    """Whether `interact` reads each field's vector."""
    has_deep_part = False
    """Whether the interaction has a part that no pair of fields accounts for."""
    trains_on_validation = False
    default_epochs = 30
    validations_in_an_epoch = 1
    """The command line raises it for a large log, unless `val_check_interval` is set."""

    encoder: Encoder
    table: EmbeddingTable

    def __init__(self, rank: int, backend: Backend) -> None:
        """`rank` is the table's."""
        super().__init__()
        require(0 <= rank <= MOST_RANK, "--model.rank", rank, f"from 0 to {MOST_RANK}")
        require(backend in get_args(Backend), "--model.backend", backend, "auto, torch or numba")
        self.rank, self.backend = int(rank), backend
        self.link, self.reporter, self.cursor = Link(), Reporter(Link()), Cursor(seed=0)
        self.constant: float | None = None
        """The best output that knows nothing of a row. None before training."""
        self.chosen: dict[str, float] = {}
        """The settings that were left to the model, as it chose them."""
        self.trained_on = Provenance()
        self.optimizer_state: dict[int, dict[str, Tensor]] = {}
        """That of the checkpoint, for a warm start."""
        self._resuming = self._warming = False

    @abstractmethod
    def interact(self, lookup: Lookup) -> Tensor:
        """The part of the raw output beyond the linear one: (rows,)."""

    @property
    def is_plain_fm(self) -> bool:
        """Whether the interaction is the FM's pairs and nothing else."""
        return False

    def build_layers(self, fields: int) -> None:
        """Make any dense layers, given how many fields have vectors."""

    def pair_strengths(self, fields: int) -> Tensor:
        """How much each pair of fields counts. The diagonal is for the pairs within a list."""
        return torch.ones(fields, fields)

    def forward(self, batch: Batch) -> Tensor:
        """Each row's logit on the true scale or, for regression, its prediction."""
        lookup = self.table(batch)
        return self.link.output(lookup.linear + self.interact(lookup))

    def build(self, encoder: Encoder) -> None:
        """Make new weights for the encoder's features."""
        kind = EmbeddingTable
        if self.backend != "torch":
            from fm_lightning.kernels.table import KernelTable as kind  # noqa: N813
        paired = len(encoder.fields) - encoder.linear_only
        if self.needs_fields and not (paired and self.rank):
            raise InputError(
                f"{type(self).__name__} needs a rank above 0, and a field with vectors."
            )
        refuse_if_too_large(encoder.size, self.rank)
        self.encoder = encoder
        self.table = kind(encoder.sizes, self.rank, encoder.linear_only, self.needs_fields)
        self.build_layers(paired)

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
        if stage == "fit":
            if not hasattr(self, "encoder"):
                self.build(data.encoder)
            elif self._warming:
                self._take_in_new_values()
            seed = self.trainer.strategy.broadcast(int(torch.randint(2**31, ())))
            self.cursor, self._resuming = Cursor(seed, self.trainer.current_epoch), False

    def warm_copy(self) -> Self:
        """A copy whose next fit goes on from these weights, with rows for the data's new values."""
        trainer, self._trainer = self._trainer, None
        try:
            copy = deepcopy(self)
        finally:
            self._trainer = trainer
        if trainer and trainer.optimizers:
            copy.optimizer_state = deepcopy(trainer.optimizers[0].state_dict()["state"])
        copy._warming = True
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
        encoded = data.encoded(self.encoder)
        if not encoded.spread > 0:
            raise InputError(f"The training rows of {data.title} all have one label, or no weight.")
        trained_on = Provenance.of(data, self.encoder, self.trains_on_validation)
        if self._resuming:
            self.trained_on.refuse_resuming(trained_on)
            data.adopt_fields(self.encoder)
        elif self._warming:
            self.trained_on.refuse_measuring(data, self.encoder, TEST)
        self.trained_on = trained_on
        self._check_task(trained=not fresh)
        if data.task == "binary":
            self.link = Link(offset=math.log(data.negative_rate))
            self.constant = math.log(encoded.mean / (1 - encoded.mean)) + self.link.offset
        else:
            self.link = Link(True, encoded.mean, encoded.spread) if fresh else self.link
            self.constant = encoded.mean
        self.reporter = Reporter(self.link).to(self.device)
        self.train()
        self.start(encoded, fresh)
        self._warming = False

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
            self.trained_on.refuse_measuring(self.data, self.encoder, VAL)

    def on_test_start(self) -> None:
        self._check_task()
        self.trained_on.refuse_measuring(self.data, self.encoder, TEST)

    def validation_step(self, batch: Batch) -> None:
        constant = None if self.trainer.state.fn == "fit" else self.constant
        self.reporter.add_held_out(self(batch), batch, constant)

    def test_step(self, batch: Batch) -> None:
        self.validation_step(batch)

    def on_validation_epoch_end(self) -> None:
        self.reporter.report_held_out(self, "val")

    def on_test_epoch_end(self) -> None:
        self.reporter.report_held_out(self, "test")

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # NumPy's numbers would not load as data.
        checkpoint["hyper_parameters"] = json.loads(
            json.dumps(self.hparams, default=lambda each: each.tolist())
        )
        checkpoint[KEY] = {
            "format": FORMAT,
            "model": type(self).__name__,
            "encoder": self.encoder.state,
            "link": list(self.link),
            "constant": self.constant,
            "chosen": self.chosen,
            "trained_on": list(self.trained_on),
            "cursor": [self.cursor.seed, self.cursor.epoch, self.cursor.row],
        }

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *_: Any, **changes: Any) -> Self:
        """On the CPU, as the checkpoint's own class. Lightning's would import what the file names.

        Args:
            changes: Arguments to give the model in place of the stored ones, if it takes them.
        """
        checkpoint = read_checkpoint(checkpoint_path)
        name = checkpoint[KEY]["model"]
        if name not in subclasses(cls):
            raise InputError(
                f"{checkpoint_path} holds a {name}, which is not a known {cls.__name__}."
            )
        kind = subclasses(cls)[name]
        changes = {k: v for k, v in changes.items() if k in inspect.signature(kind).parameters}
        with torch.random.fork_rng([]), damage_reported(checkpoint_path):
            model = kind(**checkpoint["hyper_parameters"] | changes)
            model.on_load_checkpoint(checkpoint)
            model.load_state_dict(checkpoint["state_dict"])
        return model

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = our_part(checkpoint)
        with damage_reported("The checkpoint"):
            encoder = Encoder.from_state(stored["encoder"])
            with torch.device("meta"):  # No size in the file is believed before it is checked.
                outline = type(self)(**self.hparams)
                outline.build(encoder)
            refuse_misfit(checkpoint, outline)
            self.link = Link(bool(stored["link"][0]), *map(float, stored["link"][1:]))
            self.constant, self.chosen = stored["constant"], dict(stored["chosen"])
            self.trained_on = Provenance(*map(int, stored["trained_on"]))
            self.cursor.seed, self.cursor.epoch, self.cursor.row = map(int, stored["cursor"])
            self.optimizer_state = checkpoint.get("optimizer_states", [{"state": {}}])[0]["state"]
        self.build(encoder)
        self.reporter, self._warming = Reporter(self.link), False
        if self._trainer and self.trainer.state.fn == "fit" and "loops" in checkpoint:
            batches = self.cursor.row // (self.data.batch_size * self.cursor.group)
            loop.rewind(checkpoint, self.cursor.epoch, batches, begun=self.cursor.row > 0)
            self._resuming = True
