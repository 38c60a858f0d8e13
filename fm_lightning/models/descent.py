"""The base of the models that train by gradient descent, which is all but the Bayesian one."""

import math
from copy import deepcopy
from typing import Any, ClassVar

from fm_lightning.backends import BackendName
from fm_lightning.data.loader import steps_in_a_call
from fm_lightning.data.splits import TRAIN
from fm_lightning.errors import InputError, require
from fm_lightning.models.base import Model, Space
from fm_lightning.nn.mlp import Masks
from fm_lightning.nn.optimizer import AdagradAdam
from fm_lightning.training import distributed
from fm_lightning.training import lightning_compat as compat
from fm_lightning.training.replaying import ReplayStepper
from fm_lightning.training.search import choose_dense_rate, choose_settings
from fm_lightning.training.start import Start
from fm_lightning.training.steppers import AutogradStepper, FusedStepper, Stepper
from fm_lightning.training.trials import Trials

TABLE_SPACE: Space = {"rank": [4, 8, 16, 32], "learning_rate": (0.005, 0.5)}
TABLE_SPACE |= {"l2_linear": (1e-7, 1e-2), "l2_factors": (1e-6, 1e-1)}
MLP_SPACE: Space = TABLE_SPACE | {"dropout": [0.0, 0.1, 0.3, 0.5]}
MLP_SPACE["dense_learning_rate"] = 2e-4, 1e-2


class GradientModel(Model):
    """Adagrad on the table and Adam on dense layers. A subclass adds only its interaction."""

    search_space: ClassVar[Space] = TABLE_SPACE
    usual_dense_rate: ClassVar[float] = 1e-3
    _ddp_params_and_buffers_to_ignore = distributed.NOT_FOR_DDP

    def __init__(
        self,
        rank: int,
        learning_rate: float | None,
        l2_linear: float | None,
        l2_factors: float | None,
        backend: BackendName,
        dense_learning_rate: float | None = None,
    ) -> None:
        super().__init__(rank, backend)
        given = {"learning_rate": learning_rate, "l2_linear": l2_linear, "l2_factors": l2_factors}
        given["dense_learning_rate"] = dense_learning_rate
        self.given = {name: float(value) for name, value in given.items() if value is not None}
        for name, value in self.given.items():
            allowed = 0 < value < math.inf or (value == 0 and name.startswith("l2"))
            require(allowed, f"model.{name}", value, "0 or more" if "l2" in name else "positive")

    @property
    def _fuses_steps(self) -> bool:
        alone = self.trainer.world_size == 1
        return alone and self.backend.name == "numba" and self.interaction == "fm"

    @property
    def _replays_steps(self) -> bool:
        """A graph would silently freeze any Python number that someone else's model changes."""
        ours = type(self).__module__.startswith("fm_lightning.")
        return ours and self.trainer.world_size == 1 and self.backend.name == "triton"

    @property
    def longest_call(self) -> int:
        trainer: Any = self.trainer
        shape = self.data.sizes[TRAIN], len(self.encoder.fields)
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
        table, batch_size = self.table, start.data.batch_size
        optimizer: Any = self.trainer.optimizers[0]
        known = self.chosen | self.given
        found = choose_settings(Trials(start, self.rank, batch_size, self.backend), known)
        if self.interaction != "fm" and "dense_learning_rate" not in known:
            found |= choose_dense_rate(start, self.usual_dense_rate)
        if found:
            self.chosen = self.trainer.strategy.broadcast(self.chosen | found)
            self.print(f"\nChosen: {', '.join(f'{k} {v:g}' for k, v in found.items())}.")
        self.chosen = {name: value for name, value in self.chosen.items() if name not in self.given}
        known = self.chosen | self.given
        table.set_penalties(known["l2_linear"], known["l2_factors"], start.encoded.frequencies)
        if start.kind == "fresh":
            table.start_from(self.task.raw_constant)
        elif start.kind == "warm" and self.optimizer_state:
            old = {"state": deepcopy(self.optimizer_state)}
            optimizer.load_state_dict(optimizer.state_dict() | old)
        if self.trainer.world_size > 1:
            distributed.make_equal(table)
        if self._fuses_steps:
            watched = self.cursor.steps_per_call == 1
            return FusedStepper(table, self.task, batch_size, optimizer.adagrad, watched)
        single = AutogradStepper(table, self.task, self.interact)
        if self.cursor.steps_per_call == 1:
            return single
        masks = [each for each in self.modules() if isinstance(each, Masks)]
        return ReplayStepper(single, optimizer, batch_size, masks)

    def on_train_start(self) -> None:
        """Set the rates only now, since a restored optimizer has those of its checkpoint."""
        table, dense = self.trainer.optimizers[0].param_groups
        settings = {"dense_learning_rate": self.usual_dense_rate} | self.chosen | self.given
        table["lr"], dense["lr"] = settings["learning_rate"], settings["dense_learning_rate"]

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        if self.trainer.world_size > 1:
            distributed.share_gradients(self.table)
        if self.trainer.accumulate_grad_batches > 1 and not isinstance(
            self.stepper, AutogradStepper
        ):
            raise InputError("To begin accumulating in mid-run, set `model.backend` to torch.")
