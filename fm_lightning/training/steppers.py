"""The ways to take training steps. One `training_step` of Lightning is one call of a stepper."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from fm_lightning.batch import Batch
from fm_lightning.bayes.sampler import Sampler
from fm_lightning.nn.ranking import RankingBatch, sampled_softmax
from fm_lightning.nn.table import EmbeddingTable, Lookup
from fm_lightning.nn.tasks import Task


class Step(NamedTuple):
    """What one call of a stepper did."""

    raw: Tensor
    labels: Tensor
    weights: Tensor | None
    penalties: Tensor | None = None
    """For each step, its penalty times its batch's fullness."""
    loss: Tensor | None = None
    """Lightning calls `backward` on it, and then steps the optimizer."""
    batches: float = 1
    """Its rows divided by the batch size. Each batch that is begun is one step."""


class Stepper(ABC):
    finished = False
    """Whether it has nothing more to do, however many epochs are left."""

    @abstractmethod
    def step(self, batch: Any) -> Step: ...

    def update_table(self) -> None:  # noqa: B027
        """Write what has been learned to the table, if the steps themselves do not."""

    def state(self) -> dict[str, Any]:
        """What a resumed run needs besides the weights and the optimizer's state."""
        return {}


@dataclass
class AutogradStepper(Stepper):
    """It computes the loss of one batch, and leaves the rest to autograd and the optimizer."""

    table: EmbeddingTable
    task: Task
    interact: Callable[[Lookup], Tensor]

    def step(self, batch: Batch) -> Step:
        lookup = self.table(batch)
        raw = lookup.linear + self.interact(lookup)
        loss = (self.task.loss(raw, batch) + lookup.penalty) * batch.fullness
        penalties = lookup.penalty.detach()[None] * batch.fullness
        return Step(raw.detach(), batch.labels, batch.weights, penalties, loss, batch.fullness)


@dataclass
class RankingStepper(Stepper):
    """One lookup gives the queries, their items and the negatives. Negatives pay no penalty."""

    table: EmbeddingTable

    def step(self, batch: RankingBatch) -> Step:
        linear, pairs, fields, penalties = self.table.sum_rows(batch.rows)
        losses, weights = sampled_softmax(linear + pairs, fields.sum(1), batch), batch.weights
        shares = weights * (batch.fullness / len(weights))  # The weights have a mean of 1.
        penalty = (penalties[: 2 * len(weights)].view(2, -1) * shares).sum()
        loss = (losses * shares).sum() + penalty
        return Step(losses.detach(), weights, weights, penalty.detach()[None], loss, batch.fullness)


@dataclass
class FusedStepper(Stepper):
    """A kernel takes a plain FM's whole step on each `batch_size` rows, with no autograd."""

    table: EmbeddingTable
    task: Task
    batch_size: int
    adagrad: Callable[[], tuple[Sequence[Tensor], float]]
    """It gives the summed squares and the learning rate."""
    gives_loss: bool = False
    """Whether callbacks are to get each step's loss, which takes time to compute."""

    def step(self, batch: Batch) -> Step:
        raw, penalties = self.table.train_fm(batch, self.task, self.batch_size, *self.adagrad())
        loss, batches = None, len(raw) / self.batch_size
        if self.gives_loss:
            loss = (self.task.loss(raw, batch) + penalties.sum() / batches).requires_grad_()
        return Step(raw, batch.labels, batch.weights, penalties, loss, batches)


@dataclass
class GibbsStepper(Stepper):
    """Each step is one sweep over all rows. The samples before `burn_in` are dropped."""

    table: EmbeddingTable
    sampler: Sampler
    sweeps: int
    burn_in: int

    @property
    def finished(self) -> bool:  # type: ignore[override]
        return self.sampler.sweeps >= self.sweeps

    def step(self, batch: Any) -> Step:
        """The batch is the number of sweeps to make. The outputs are those of the last."""
        for _ in range(batch):
            raw = self.sampler.sweep(forget=self.sampler.sweeps == self.burn_in)
        return Step(raw, *self.sampler.labels_and_weights, batches=batch)

    def update_table(self) -> None:
        self.sampler.fold_into(self.table)

    def state(self) -> dict[str, Any]:
        return self.sampler.state()
