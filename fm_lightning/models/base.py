"""What all models share: the Encoder, the table, the loss and the place in the data."""

import math
from abc import ABC, abstractmethod
from typing import Any, Literal

import torch
from lightning import LightningModule
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from fm_lightning.batch import Batch, Cursor
from fm_lightning.data.module import DataModule
from fm_lightning.errors import InputError, require
from fm_lightning.features.encoder import Encoder
from fm_lightning.models import loop
from fm_lightning.models.checkpoint import FORMAT, KEY, our_part
from fm_lightning.models.reporting import Reporter
from fm_lightning.nn.optimizer import AdagradAdam
from fm_lightning.nn.table import EmbeddingTable, Lookup

Backend = Literal["auto", "torch", "numba"]


class Model(LightningModule, ABC):
    """logit = bias + Σ w_i x_i + an interaction, which is all that a subclass adds.

    A model has no weights until it meets its data or a checkpoint. From then on it owns its
    Encoder, and any DataModule encodes rows with that one.
    """

    needs_fields = False
    """Whether `interact` reads each field's vector."""

    encoder: Encoder
    table: EmbeddingTable

    def __init__(
        self, rank: int, learning_rate: float, l2_linear: float, l2_factors: float, backend: Backend
    ) -> None:
        super().__init__()
        require(rank >= 0, "--model.rank", rank, "0 or more")
        require(0 < learning_rate < math.inf, "--model.learning_rate", learning_rate, "positive")
        require(0 <= l2_linear < math.inf, "--model.l2_linear", l2_linear, "0 or more")
        require(0 <= l2_factors < math.inf, "--model.l2_factors", l2_factors, "0 or more")
        backends = ("auto", "torch", "numba")
        require(backend in backends, "--model.backend", backend, "auto, torch or numba")
        self.rank, self.learning_rate, self.backend = rank, learning_rate, backend
        self.l2_linear, self.l2_factors = l2_linear, l2_factors
        self.dense_learning_rate = 1e-3
        self.reporter = Reporter()
        self.cursor = Cursor(seed=0)
        self.base_rate: float | None = None
        """The share of positives among the training rows. None until training has begun."""
        self.trained_on = ""
        """A digest of the training rows and their batching."""

    @abstractmethod
    def interact(self, lookup: Lookup) -> Tensor:
        """The part of the logit beyond the linear one: (rows,)."""

    def build_layers(self, fields: int) -> None:
        """Make any dense layers, given how many fields have vectors."""

    def forward(self, batch: Batch) -> Tensor:
        """Each row's logit."""
        lookup = self.table(batch)
        return lookup.linear + self.interact(lookup)

    def build(self, encoder: Encoder) -> None:
        """Make new weights for the encoder's features."""
        kind = EmbeddingTable
        if self.backend != "torch":
            from fm_lightning.kernels.table import KernelTable as kind  # noqa: N813
        self.encoder = encoder
        self.table = kind(
            [field.size for field in encoder.fields.values()],
            self.rank,
            l2_linear=self.l2_linear,
            l2_factors=self.l2_factors,
            linear_only=encoder.linear_only,
            with_fields=self.needs_fields,
        )
        self.build_layers(len(encoder.fields) - encoder.linear_only)

    # Training

    @property
    def data(self) -> DataModule:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, DataModule):
            raise InputError("Give the Trainer one of fm_lightning's DataModules, not a loader.")
        return data

    def setup(self, stage: str) -> None:
        self._check_trainer()
        data = self.data
        if stage == "fit":
            if not hasattr(self, "encoder"):
                self.build(data.fit_encoder())
            seed = int(torch.randint(2**31, ()))
            self.cursor = Cursor(seed, self.trainer.current_epoch, group=self.group_size())
            self.trained_on = ""
            loop.silence_false_alarms()

    def _check_trainer(self) -> None:
        trainer = self.trainer
        if trainer.world_size > 1:
            raise InputError("Training runs in one process. Set --trainer.devices 1.")
        if trainer.strategy.root_device.type not in ("cpu", "cuda"):
            raise InputError("The table needs a CPU or a CUDA GPU. Set --trainer.accelerator cpu.")
        if trainer.precision in ("16-true", "bf16-true"):
            raise InputError(
                "The table's steps vanish in 16 bits. Use --trainer.precision bf16-mixed."
            )
        if trainer.gradient_clip_val:
            raise InputError(
                "--trainer.gradient_clip_val cannot take effect on the table, whose steps are "
                "already at most the learning rate. Lower --model.learning_rate instead."
            )
        if self.backend == "numba" and not self.kernels_can_run():
            raise InputError(
                "--model.backend numba needs a CPU, 32-bit weights and no gradient "
                "accumulation. Use --model.backend auto."
            )

    def kernels_can_run(self) -> bool:
        trainer = self.trainer
        return (
            self.backend != "torch"
            and trainer.strategy.root_device.type == "cpu"
            and trainer.precision in ("32-true", "bf16-mixed")
            and trainer.accumulate_grad_batches == 1
        )

    def group_size(self) -> int:
        """How many batches one call of `learn` is to get."""
        return 1

    def configure_optimizers(self) -> AdagradAdam:
        dense = [each for name, each in self.named_parameters() if not name.startswith("table.")]
        return AdagradAdam(self.table, self.learning_rate, dense, self.dense_learning_rate)

    def on_fit_start(self) -> None:
        statistics = self.data.statistics(self.encoder)
        if self.trained_on not in ("", statistics.digest):
            raise InputError(
                "The checkpoint cannot be resumed: it was trained on other rows, or with another "
                "batch size. Give the same --data options as in its run's config.yaml."
            )
        self.trained_on = statistics.digest
        self.table.accumulates = self.trainer.accumulate_grad_batches > 1
        self.table.set_frequencies(statistics.frequencies)
        if self.base_rate is None:
            self.base_rate = statistics.base_rate
            self.table.start_from(self.base_rate)

    def on_train_epoch_start(self) -> None:
        self.cursor.epoch, self.cursor.row = self.trainer.current_epoch, 0

    def learn(self, batch: Batch) -> tuple[Tensor | None, Tensor, Tensor]:
        """The loss to descend on, the logits, and the loss's L2 part."""
        lookup = self.table(batch)
        logits = lookup.linear + self.interact(lookup)
        bce = binary_cross_entropy_with_logits(
            logits, batch.labels, batch.shares(), reduction="sum"
        )
        return bce + lookup.penalty, logits.detach(), lookup.penalty.detach()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor | None:
        loss, logits, penalty = self.learn(batch)
        self.reporter.add(logits, batch, penalty)
        self.cursor.row += len(logits)
        if batch_idx + 1 == self.trainer.num_training_batches:
            self.cursor.epoch, self.cursor.row = self.cursor.epoch + 1, 0
        return loss

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        steps = self.trainer.num_training_batches
        if self.cursor.group > 1:
            steps = math.ceil(len(self.data.parts.train) / self.data.batch_size)
        self.reporter.report_training_if_due(self, batch_idx, int(steps))

    # Evaluation

    def validation_step(self, batch: Batch) -> None:
        self.reporter.held_out.update(self(batch), batch.labels, batch.weights)

    def test_step(self, batch: Batch) -> None:
        self.validation_step(batch)

    def on_validation_epoch_end(self) -> None:
        self.reporter.report_held_out(self, "val")

    def on_test_epoch_end(self) -> None:
        self.reporter.report_held_out(self, "test")

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[KEY] = {
            "format": FORMAT,
            "model": type(self).__name__,
            "encoder": self.encoder.state,
            "base_rate": self.base_rate,
            "trained_on": self.trained_on,
            "cursor": [self.cursor.seed, self.cursor.epoch, self.cursor.row],
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = our_part(checkpoint)
        self.build(Encoder.from_state(stored["encoder"]))
        self._check_shapes(checkpoint)
        self.base_rate, self.trained_on = stored["base_rate"], stored["trained_on"]
        self.cursor.seed, self.cursor.epoch, self.cursor.row = stored["cursor"]
        if self._trainer and self.trainer.state.fn == "fit" and "loops" in checkpoint:
            batches = self.cursor.row // (self.data.batch_size * self.cursor.group)
            loop.rewind(checkpoint, self.cursor.epoch, batches, begun=self.cursor.row > 0)

    def _check_shapes(self, checkpoint: dict[str, Any]) -> None:
        def shapes(state: dict[str, Tensor]) -> dict[str, torch.Size]:
            return {name: tensor.shape for name, tensor in state.items()}

        if shapes(checkpoint["state_dict"]) != shapes(self.state_dict()):
            theirs = checkpoint["hyper_parameters"]
            differing = ", ".join(f"{k} {v}" for k, v in theirs.items() if self.hparams.get(k) != v)
            raise InputError(
                f"The checkpoint's weights do not fit this {type(self).__name__}: they are those "
                f"of a {checkpoint[KEY]['model']} with {differing}."
            )
