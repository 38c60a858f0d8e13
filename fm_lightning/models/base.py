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
from fm_lightning.data.splits import TRAIN
from fm_lightning.errors import InputError, require
from fm_lightning.features.encoder import Encoder
from fm_lightning.models import loop, replicas
from fm_lightning.models.checkpoint import FORMAT, KEY, our_part
from fm_lightning.models.reporting import Reporter
from fm_lightning.nn.optimizer import AdagradAdam
from fm_lightning.nn.table import EmbeddingTable, Lookup

ROWS_IN_A_GROUP = 2**16

Backend = Literal["auto", "torch", "numba"]


class Model(LightningModule, ABC):
    """The model: FM or DeepFM.

    logit = bias + Σ w_i x_i + an interaction, which is all that a subclass adds. A model has no
    weights until it meets its data or a checkpoint. From then on it owns its Encoder, and any
    DataModule encodes rows with that one.
    """

    needs_fields = False
    """Whether `interact` reads each field's vector."""

    validations_in_an_epoch = 1
    """The command line raises it for a large log, unless `val_check_interval` is set."""
    _ddp_params_and_buffers_to_ignore = replicas.NOT_FOR_DDP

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
        """The true share of positives, going by the training rows. None before training."""
        self.offset = 0.0
        """Added to every logit outside training, to undo the down-sampling of non-clicks."""
        self.trained_on = ""
        """A digest of the training rows and their batching."""

    @abstractmethod
    def interact(self, lookup: Lookup) -> Tensor:
        """The part of the logit beyond the linear one: (rows,)."""

    def build_layers(self, fields: int) -> None:
        """Make any dense layers, given how many fields have vectors."""

    def forward(self, batch: Batch) -> Tensor:
        """Each row's logit, on the true scale."""
        lookup = self.table(batch)
        return lookup.linear + self.interact(lookup) + self.offset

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
                self.build(data.encoder)
            seed = self.trainer.strategy.broadcast(int(torch.randint(2**31, ())))
            self.cursor = Cursor(seed, self.trainer.current_epoch, group=self.group_size())
            self.trained_on = ""
            loop.silence_false_alarms()

    def _check_trainer(self) -> None:
        trainer = self.trainer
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
                "--model.backend numba needs a CPU, 32-bit weights, one process and no gradient "
                "accumulation. Use --model.backend auto."
            )

    def kernels_can_run(self) -> bool:
        trainer = self.trainer
        return (
            self.backend != "torch"
            and trainer.strategy.root_device.type == "cpu"
            and trainer.precision in ("32-true", "bf16-mixed")
            and trainer.accumulate_grad_batches == trainer.world_size == 1
        )

    def group_size(self) -> int:
        """How many batches one call of `learn` is to get."""
        return 1

    def largest_group(self) -> int:
        interval: int = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        return max(1, min(ROWS_IN_A_GROUP // self.data.batch_size, interval))

    def configure_optimizers(self) -> AdagradAdam:
        dense = [each for name, each in self.named_parameters() if not name.startswith("table.")]
        return AdagradAdam(self.table, self.learning_rate, dense, self.dense_learning_rate)

    def on_fit_start(self) -> None:
        data, trainer = self.data, self.trainer
        encoded = data.encoded(self.encoder)
        if not 0 < encoded.base_rate < 1:
            raise InputError(f"The training rows of {data.title} are all of one class.")
        digest = f"{encoded.checksum:08x}/{data.batch_size}"
        if self.trained_on not in ("", digest):
            raise InputError(
                "The checkpoint cannot be resumed: it was trained on other rows, or with another "
                "batch size. Give the same --data options as in its run's config.yaml."
            )
        self.trained_on, self.offset = digest, math.log(data.negative_rate)
        self.table.needs_gradients = trainer.accumulate_grad_batches > 1 or trainer.world_size > 1
        self.table.set_frequencies(encoded.frequencies)
        if self.base_rate is None:
            self.table.start_from(encoded.base_rate)
        rate = encoded.base_rate
        self.base_rate = rate / (rate + (1 - rate) / data.negative_rate)
        if trainer.world_size > 1:
            replicas.make_equal(self.table)

    def on_train_epoch_start(self) -> None:
        self.cursor.epoch, self.cursor.row = self.trainer.current_epoch, 0

    def learn(self, batch: Batch) -> tuple[Tensor | None, Tensor, Tensor]:
        """The loss to descend on, the logits, and the loss's L2 part."""
        lookup = self.table(batch)
        logits = lookup.linear + self.interact(lookup)
        bce = binary_cross_entropy_with_logits(
            logits, batch.labels, batch.shares(), reduction="sum"
        )
        # The noise of a short last batch must not get a full step just before validation.
        fullness = min(1, (self.data.sizes[TRAIN] - self.cursor.row) / self.data.batch_size)
        return (bce + lookup.penalty) * fullness, logits.detach(), lookup.penalty.detach()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor | None:
        loss, logits, penalty = self.learn(batch)
        self.reporter.add(logits, batch, penalty)
        cursor, stride = self.cursor, self.data.batch_size * self.cursor.group
        cursor.row += stride - cursor.row % stride
        if batch_idx + 1 == self.trainer.num_training_batches:
            cursor.epoch, cursor.row = cursor.epoch + 1, 0
        return loss

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        if self.trainer.world_size > 1:
            replicas.share_gradients(self.table)

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        steps = self.trainer.num_training_batches
        if self.cursor.group > 1:
            steps = math.ceil(self.data.sizes[TRAIN] / self.data.batch_size)
        if self.validations_in_an_epoch > 1:
            # At whole groups, so that where they fall does not depend on the grouping.
            stride = self.data.batch_size * self.largest_group()
            period = stride * math.ceil(
                self.data.sizes[TRAIN] / self.validations_in_an_epoch / stride
            )
            loop.validate_next(self.trainer, self.cursor.row % period == 0)
        self.reporter.report_training_if_due(self, batch_idx, int(steps))

    # Evaluation

    def validation_step(self, batch: Batch) -> None:
        self.reporter.add_held_out(self(batch), batch)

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
            "offset": self.offset,
            "trained_on": self.trained_on,
            "cursor": [self.cursor.seed, self.cursor.epoch, self.cursor.row],
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = our_part(checkpoint)
        self.build(Encoder.from_state(stored["encoder"]))
        self._check_shapes(checkpoint)
        self.base_rate, self.trained_on = stored["base_rate"], stored["trained_on"]
        self.offset = stored["offset"]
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
