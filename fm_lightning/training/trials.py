"""Short fits of a plain FM on the kernels, to see how well some settings do."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from operator import attrgetter

import torch

from fm_lightning.backends import Backend, choose_backend
from fm_lightning.batch import Batch, Cursor, Rows
from fm_lightning.data.loader import EVALUATION_BATCH, Loader, in_order, steps_in_a_call
from fm_lightning.data.splits import TRAIN
from fm_lightning.memory import memory_limit, table_bytes
from fm_lightning.nn.optimizer import AdagradAdam
from fm_lightning.nn.table import EmbeddingTable
from fm_lightning.nn.tasks import Task
from fm_lightning.training.replaying import ReplayStepper
from fm_lightning.training.start import Start
from fm_lightning.training.steppers import AutogradStepper, FusedStepper, Stepper

FOLDS = 5
MOST_TRIAL_ROWS = 2_000_000
MOST_VALIDATION_ROWS = 200_000

Settings = dict[str, float]
Epoch = Iterable[Batch]


@dataclass
class Trials:
    start: Start
    rank: int
    batch_size: int
    backend: Backend
    """The model's. Unless it is Triton, with room for one more table, the CPU's kernels run."""

    def __post_init__(self) -> None:
        size = table_bytes(self.start.encoder.size, self.rank)
        if self.backend.name != "triton" or size > memory_limit(self.backend.device):
            self.backend = choose_backend("numba")

    def on_validation(self, settings: Settings, longest: int) -> tuple[float, int]:
        """The lowest validation loss, and the epochs that it took."""
        train, val, _ = self.start.encoded.splits
        losses = [math.inf]
        for table in self._train(settings, (self._epoch(train, at) for at in range(longest))):
            losses.append(mean_loss(table, self.start.task, val))
            if min(losses[:-2], default=math.inf) <= min(losses[-2:]):
                break
        return min(losses), len(losses) - 1

    def on_folds(self, settings: Settings, folds: int, epochs: int) -> float:
        """The loss summed over the rows of some folds, each held out in turn.

        It is the mean over the epochs, since a fit with few validation rows may stop at any.
        """
        total, task = 0.0, self.start.task.as_logged()
        checked = {epochs, *(2**power for power in range(epochs.bit_length()))}
        for fold, held in islice(self._folds, folds):
            batches = list(self._epoch(self.start.encoded.splits[TRAIN].take(fold), 0))
            for epoch, table in enumerate(self._train(settings, [batches] * epochs), 1):
                if epoch in checked:
                    total += len(held) * mean_loss(table, task, held) / len(checked)
        return total

    @cached_property
    def _folds(self) -> list[tuple[torch.Tensor, Rows]]:
        return split_into_folds(self.start.encoded.splits[TRAIN])

    def _epoch(self, rows: Rows, number: int) -> Iterator[Batch]:
        cursor = Cursor(
            0, number, 0, steps_in_a_call(self.batch_size), self.backend.name == "numba"
        )
        loader = Loader(rows, self.batch_size, cursor, device=self.backend.device)
        return islice(loader, MOST_TRIAL_ROWS // loader.stride + 1)

    def _train(self, settings: Settings, epochs: Iterable[Epoch]) -> Iterator[EmbeddingTable]:
        """Yield the table after each epoch."""
        start, generator = self.start, torch.Generator().manual_seed(0)
        shape = start.encoder.sizes, self.rank, start.encoder.linear_only
        table = self.backend.table(*shape, generator=generator).to(self.backend.device).float()
        penalties = settings["l2_linear"], settings["l2_factors"]
        table.set_penalties(*penalties, start.encoded.frequencies)
        table.start_from(start.task.raw_constant)
        stepper = self._stepper(table, settings["learning_rate"])
        for batches in epochs:
            table.train()
            for batch in batches:
                stepper.step(batch.to(table.bias.device))
            yield table.eval()

    def _stepper(self, table: EmbeddingTable, rate: float) -> Stepper:
        optimizer, task = AdagradAdam(table, []), self.start.task
        optimizer.param_groups[0]["lr"] = rate
        if self.backend.name == "numba":
            return FusedStepper(table, task, self.batch_size, optimizer.adagrad)
        single = AutogradStepper(table, task, attrgetter("pairs"))
        return ReplayStepper(single, optimizer, self.batch_size)


def split_into_folds(train: Rows) -> list[tuple[torch.Tensor, Rows]]:
    """For each fold, the numbers of the rows that train, and the rows that are held out."""
    assert train.labels is not None
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(0))
    order = order[:MOST_TRIAL_ROWS]
    order = order[train.labels[order].argsort(stable=True)]  # Each fold gets as many clicks.
    fold = torch.arange(len(order)) % FOLDS
    return [
        (order[fold != each].sort().values, train.take(order[fold == each].sort().values))
        for each in range(min(FOLDS, len(order)))
    ]


@torch.no_grad()
def mean_loss(table: EmbeddingTable, task: Task, rows: Rows) -> float:
    """The loss of the table as a plain FM. It is infinite if the table has diverged."""
    total = weight = 0.0
    for batch in islice(in_order(rows), MOST_VALIDATION_ROWS // EVALUATION_BATCH):
        lookup = table(batch := batch.to(table.bias.device))
        share = len(batch.labels) if batch.weights is None else batch.weights.sum().item()
        raw = lookup.linear + lookup.pairs + (task.offset - task.as_logged().offset)
        total, weight = total + task.loss(raw, batch).item() * share, weight + share
    return total / weight if weight and math.isfinite(total) else math.inf
