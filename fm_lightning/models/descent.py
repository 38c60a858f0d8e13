"""Training by gradient descent, for every model but the Bayesian one."""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, ClassVar

from torch import Tensor

from fm_lightning.batch import Batch
from fm_lightning.data.encoded import Encoded
from fm_lightning.data.loader import ROWS_IN_A_GROUP
from fm_lightning.data.splits import TRAIN
from fm_lightning.errors import InputError, require
from fm_lightning.models import loop, replicas
from fm_lightning.models.base import Model, Space
from fm_lightning.models.network import Backend
from fm_lightning.nn.mlp import MLP
from fm_lightning.nn.optimizer import AdagradAdam

MLP_SPACE: Space = {"dropout": [0.0, 0.1, 0.3, 0.5], "dense_learning_rate": (2e-4, 1e-2)}


class GradientModel(Model):
    """Adagrad on the table and Adam on dense layers. A subclass adds only its interaction."""

    search_space: ClassVar[Space] = {
        "rank": [4, 8, 16, 32],
        "learning_rate": (0.005, 0.5),
        "l2_linear": (1e-7, 1e-2),
        "l2_factors": (1e-6, 1e-1),
    }
    _ddp_params_and_buffers_to_ignore = replicas.NOT_FOR_DDP

    def __init__(
        self,
        rank: int,
        learning_rate: float | None,
        l2_linear: float | None,
        l2_factors: float | None,
        backend: Backend,
        dense_learning_rate: float = 1e-3,
    ) -> None:
        super().__init__(rank, backend)
        given = {"learning_rate": learning_rate, "l2_linear": l2_linear, "l2_factors": l2_factors}
        self.given = {name: float(value) for name, value in given.items() if value is not None}
        for name, value in (self.given | {"dense_learning_rate": dense_learning_rate}).items():
            if name.startswith("l2"):
                require(0 <= value < math.inf, f"--model.{name}", value, "0 or more")
            else:
                require(0 < value < math.inf, f"--model.{name}", value, "positive")
        self.dense_learning_rate = float(dense_learning_rate)

    def setup(self, stage: str) -> None:
        if self.trainer.gradient_clip_val:
            raise InputError(
                "--trainer.gradient_clip_val cannot take effect on the table, whose steps are "
                "already at most the learning rate. Lower --model.learning_rate instead."
            )
        if self.backend == "numba" and not self.kernels_can_run():
            raise InputError(
                "--model.backend numba needs a CPU, 32-bit weights, one process and no gradient "
                "accumulation. Use --model.backend auto."
            )
        super().setup(stage)
        self.cursor.group = self.group_size()

    def kernels_can_run(self) -> bool:
        trainer = self.trainer
        return (
            self.backend != "torch"
            and trainer.strategy.root_device.type == "cpu"
            and trainer.precision in ("32-true", "bf16-mixed")
            and trainer.accumulate_grad_batches == trainer.world_size == 1
        )

    def build_mlp(self, fields: int, hidden: Sequence[int], dropout: float) -> MLP:
        kind = MLP
        if self.backend != "torch":
            from fm_lightning.kernels.mlp import KernelMLP as kind  # noqa: N813
        return kind(fields * self.rank, hidden, dropout)

    def group_size(self) -> int:
        """How many batches one call of `learn` is to get."""
        return 1

    def largest_group(self) -> int:
        interval: int = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        return max(1, min(ROWS_IN_A_GROUP // self.data.batch_size, interval))

    def configure_optimizers(self) -> AdagradAdam:
        """The table's rate is set when training starts, once it has been chosen."""
        dense = [each for name, each in self.named_parameters() if not name.startswith("table.")]
        return AdagradAdam(self.table, 0.0, dense, self.dense_learning_rate)

    def start(self, encoded: Encoded, fresh: bool) -> None:
        trainer, table = self.trainer, self.table
        if len(self.chosen | self.given) < 3:
            from fm_lightning.models.search import choose_settings

            problem = encoded, self.encoder, self.link, self.rank, self.data.batch_size
            found = choose_settings(*problem, self.chosen | self.given)
            self.chosen = trainer.strategy.broadcast(self.chosen | found)
            listed = ", ".join(f"{name} {value:g}" for name, value in found.items())
            self.print(f"\nChosen on the validation rows: {listed}.")
        self.chosen = {name: value for name, value in self.chosen.items() if name not in self.given}
        settings = self.chosen | self.given
        table.l2_linear, table.l2_factors = settings["l2_linear"], settings["l2_factors"]
        table.needs_gradients = trainer.accumulate_grad_batches > 1 or trainer.world_size > 1
        table.set_frequencies(encoded.frequencies)
        if fresh:
            table.start_from(encoded.raw_constant(self.link.regression))
        if self.optimizer_state and not self._resuming:
            optimizer = trainer.optimizers[0]
            optimizer.load_state_dict(
                optimizer.state_dict() | {"state": deepcopy(self.optimizer_state)}
            )
        self.optimizer_state = {}
        if trainer.world_size > 1:
            replicas.make_equal(table)

    def on_train_start(self) -> None:
        """Now, since a restored optimizer has the rates of its checkpoint."""
        table, dense = self.trainer.optimizers[0].param_groups
        table["lr"] = (self.chosen | self.given)["learning_rate"]
        dense["lr"] = self.dense_learning_rate

    def learn(self, batch: Batch) -> tuple[Tensor | None, Tensor, Tensor]:
        """The loss to descend on, the raw outputs, and the loss's L2 part."""
        lookup = self.table(batch)
        raw = lookup.linear + self.interact(lookup)
        # The noise of a short last batch must not get a full step just before validation.
        fullness = min(1, (self.data.sizes[TRAIN] - self.cursor.row) / self.data.batch_size)
        loss = (self.link.loss(raw, batch) + lookup.penalty) * fullness
        return loss, raw.detach(), lookup.penalty.detach()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor | None:
        loss, raw, penalty = self.learn(batch)
        self.reporter.add(raw, batch.labels, batch.weights, penalty)
        self.advance(batch_idx, self.data.batch_size * self.cursor.group)
        return loss

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        if self.trainer.world_size > 1:
            replicas.share_gradients(self.table)

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        trainer, rows, size = self.trainer, self.data.sizes[TRAIN], self.data.batch_size
        if self.validations_in_an_epoch > 1:
            # At whole groups, so that where they fall does not depend on the grouping.
            stride = size * self.largest_group()
            period = stride * math.ceil(rows / self.validations_in_an_epoch / stride)
            loop.validate_next(trainer, self.cursor.row % period == 0)
        # The intervals are as near to `log_every_n_steps` as divides an epoch evenly.
        calls = int(trainer.num_training_batches)
        steps = math.ceil(rows / size) if self.cursor.group > 1 else calls
        reports = max(1, steps // max(1, trainer.log_every_n_steps))  # type: ignore[attr-defined]
        due = (batch_idx + 1) * reports // calls > batch_idx * reports // calls
        if due or trainer.global_step == trainer.max_steps:
            self.reporter.report_training(self)
