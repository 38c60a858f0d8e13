"""The base of the models that train by gradient descent, which is all but the Bayesian one."""

import math
from copy import deepcopy
from typing import Any, ClassVar

from fm_lightning.backends import BackendName
from fm_lightning.backends.deferred import DeferredTable
from fm_lightning.batch import Batch
from fm_lightning.data.loader import steps_in_a_call
from fm_lightning.data.module import DataModule
from fm_lightning.errors import InputError, require, require_whole
from fm_lightning.features.encoder import Encoder
from fm_lightning.models.base import Model, Space
from fm_lightning.nn.mlp import Masks
from fm_lightning.nn.optimizer import AdagradAdam
from fm_lightning.training import distributed
from fm_lightning.training import lightning_compat as compat
from fm_lightning.training.adapting import Adapter
from fm_lightning.training.replaying import ReplayStepper
from fm_lightning.training.settings import (
    PENALTIES,
    WEIGHT_DECAY,
    first_penalties,
    ranking_settings,
    start_spread,
    usual_settings,
    vector_pace,
)
from fm_lightning.training.start import Start
from fm_lightning.training.steppers import AutogradStepper, FusedStepper, RankingStepper, Stepper

TABLE_SPACE: Space = {"rank": [4, 8, 16, 32], "learning_rate": (0.005, 0.5)}
TABLE_SPACE |= {"l2_linear": (1e-7, 1e-2), "l2_factors": (1e-6, 1e-1)}
MLP_SPACE: Space = TABLE_SPACE | {"dropout": [0.0, 0.1, 0.3, 0.5]}
MLP_SPACE["dense_learning_rate"] = 2e-4, 1e-2
MOST_MEMBERS = 32


class GradientModel(Model):
    """Adagrad on the table and Adam on dense layers. A subclass adds only its interaction."""

    search_space: ClassVar[Space] = TABLE_SPACE
    usual_dense_rate: ClassVar[float] = 1e-3
    _ddp_params_and_buffers_to_ignore = distributed.NOT_FOR_DDP

    def __init__(
        self,
        rank: int | None,
        learning_rate: float | None,
        l2_linear: float | None,
        l2_factors: float | None,
        backend: BackendName,
        dense_learning_rate: float | None = None,
        members: int | None = 1,
    ) -> None:
        super().__init__(rank, backend)
        given = {"learning_rate": learning_rate, "l2_linear": l2_linear, "l2_factors": l2_factors}
        given["dense_learning_rate"] = dense_learning_rate
        self.given = {name: float(value) for name, value in given.items() if value is not None}
        for name, value in self.given.items():
            allowed = 0 < value < math.inf or (value == 0 and name.startswith("l2"))
            require(allowed, f"model.{name}", value, "0 or more" if "l2" in name else "positive")
        if members is not None:
            require_whole(members, "model.members", 1, MOST_MEMBERS)
            self.given["members"] = members
        self.adapter: Adapter | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"adapter": None}

    def choose_settings(self, data: DataModule, encoder: Encoder) -> dict[str, float]:
        """A trained model keeps its members, and any other setting that it has."""
        dense_rate = None if self.interaction == "fm" else self.usual_dense_rate
        ranks = data.task == "ranking"
        usual = ranking_settings(data) if ranks else usual_settings(data, encoder, dense_rate)
        unused = {"members"} if self.trained else set()
        unused |= {"rank"} if self._rank is not None else set()
        unused |= {"dropout"} if self.hparams.get("dropout", 0) is not None else set()
        chosen = {name: value for name, value in usual.items() if name not in unused} | self.chosen
        return {name: value for name, value in chosen.items() if name not in self.given}

    @property
    def _may_join_steps(self) -> bool:
        """Several processes, and ranking, take one step at a time."""
        return self.trainer.world_size == 1 and self.data.task != "ranking"

    @property
    def _fuses_steps(self) -> bool:
        return self._may_join_steps and self.backend.name == "numba" and self.interaction == "fm"

    @property
    def _replays_steps(self) -> bool:
        """A graph would silently freeze any Python number that someone else's model changes."""
        ours = type(self).__module__.startswith("fm_lightning.")
        return ours and self._may_join_steps and self.backend.name == "triton"

    @property
    def longest_call(self) -> int:
        trainer: Any = self.trainer
        shape = self.rows_in_epoch, len(self.encoder.fields)
        return steps_in_a_call(self.data.batch_size, trainer.log_every_n_steps, *shape)

    def calls(self) -> tuple[int, bool]:
        if not (self._fuses_steps or self._replays_steps):
            return 1, False
        steps = -(-self.rows_in_epoch // self.data.batch_size)
        most = min(self.longest_call, compat.most_steps(self.trainer, steps))
        return most, most > 1 and self._fuses_steps

    def configure_optimizers(self) -> AdagradAdam:
        """The rates are set when training starts, once they have been chosen."""
        dense = [each for name, each in self.named_parameters() if not name.startswith("table.")]
        return AdagradAdam(self.table, dense)

    def make_stepper(self, start: Start, state: dict[str, Any]) -> Stepper:
        table, batch_size = self.table, self.rows_in_step
        optimizer: Any = self.trainer.optimizers[0]
        self.adapts &= start.log is None
        paced = self.adapts and "learning_rate" in self.chosen
        table.pace = vector_pace(self.encoder) if paced else 1.0
        self.adapter = Adapter(self, start, optimizer, state)
        known = {name: each for name, each in self.field_penalties.items() if name in self.chosen}
        first = first_penalties(start.data, self.encoder, self.chosen) if self.adapts else {}
        self.field_penalties = first | known
        if start.kind == "fresh":
            spread = start_spread(self.encoder, self.members)
            table.start_from(self.task.raw_constant, self.adapter.frequencies, spread)
            self._show_settings()
        elif start.kind == "warm" and self.optimizer_state:
            old = {"state": deepcopy(self.optimizer_state)}
            optimizer.load_state_dict(optimizer.state_dict() | old)
        if start.kind == "warm":
            self.adapter.begin_warm_start()
        if start.log:
            require(
                self.trainer.world_size == 1,
                "trainer.devices",
                self.trainer.world_size,
                "1 for ranking",
            )
            return RankingStepper(table)
        if self.trainer.world_size > 1:
            distributed.make_equal(table)
        if self._fuses_steps:
            watched = self.cursor.steps_per_call == 1
            return FusedStepper(table, self.task, batch_size, optimizer.adagrad, watched)
        single = AutogradStepper(table, self.task, self.interact)
        if self.cursor.steps_per_call == 1:
            return single
        masks = [each for each in self.modules() if isinstance(each, Masks)]
        fused = self.interaction == "fm" and isinstance(table, DeferredTable)
        return ReplayStepper(single, optimizer, batch_size, masks, fused)

    def _show_settings(self) -> None:
        listed = [f"{k} {v:g}" for k, v in self.chosen.items() if k not in PENALTIES]
        if self.field_penalties:
            listed.append(f"each field's {' and '.join(self.field_penalties)} as it trains")
        if listed and self.data.holds_out:
            self.print(f"\nChosen: {', '.join(listed)}.")
        if self.cross_validates:
            self.print(f"Training and validation rows are pooled, in {self.members} folds.")

    def training_state(self) -> dict[str, Any]:
        return self.adapter.state() if self.adapter else super().training_state()

    def on_train_start(self) -> None:
        """Only now, since a restored optimizer has the rates and squares of its checkpoint."""
        assert self.adapter is not None
        self.adapter.set_rates()
        self.adapter.set_penalties(self.penalty_share)
        decays = self.members > 1 and "dense_learning_rate" in self.chosen
        self.trainer.optimizers[0].param_groups[1]["weight_decay"] = WEIGHT_DECAY * decays

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        if self.adapter and self.cursor.epoch and not self.cursor.row:
            self.adapter.adapt()
        if self.adapter and self.adapter.chain and not self.trainer.global_step:
            self.adapter.chain.adjust_weights(self.adapter.earlier_penalties)

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        if self.trainer.world_size > 1:
            distributed.share_gradients(self.table)
        if self.trainer.accumulate_grad_batches > 1 and not isinstance(
            self.stepper, AutogradStepper | RankingStepper
        ):
            raise InputError("To begin accumulating in mid-run, set `model.backend` to torch.")
