"""The table with its lookup and update replaced by the kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fm_lightning.backends.numba import fm
from fm_lightning.backends.numba.arrays import Adagrad, Slots, ThreadScratch, Weights
from fm_lightning.backends.numba.compiling import match_threads, scoring_threads
from fm_lightning.backends.numba.lookup import look_up, look_up_alone
from fm_lightning.backends.numba.update import GAP, update
from fm_lightning.backends.numba.vectors import Zero
from fm_lightning.batch import Batch
from fm_lightning.nn.table import EPSILON, EmbeddingTable, Lookup
from fm_lightning.nn.tasks import Task


class KernelTable(EmbeddingTable):
    """An EmbeddingTable with the same state and results, which is fast on a CPU.

    A backward pass only notes the gradients that reach the lookup's outputs. `step` takes them
    the rest of the way and updates the table in one pass, so there is never a `.grad`. Off the
    CPU, or in 64 bits, it works as its base class does.
    """

    pending: tuple[tuple[Batch, np.ndarray, tuple[Tensor, ...]], ...] = ()
    """For each lookup since the last step: its batch, its totals and its outputs' gradients."""
    _arrays: tuple[np.ndarray, ...] = ()

    @property
    def uses_kernels(self) -> bool:
        return self.bias.is_cpu and self.bias.dtype == torch.float32

    def forward(self, batch: Batch) -> Lookup:
        if not self.uses_kernels:
            return super().forward(batch)
        return Lookup(*_Lookup.apply(self.bias, self, batch))

    def step(self, squares: Sequence[Tensor], rate: float) -> None:
        pending, self.pending = self.pending, ()
        if len(pending) != 1:  # The kernel takes one batch, so PyTorch adds up several.
            for batch, _, gradients in pending:
                with torch.enable_grad():
                    outputs = zip(super().forward(batch), gradients, strict=True)
                    torch.stack([(output * it).sum() for output, it in outputs]).sum().backward()
            return super().step(squares, rate)
        ((batch, totals, (linear, pairs, fields, penalty)),) = pending
        by_row = np.stack([linear.numpy(), pairs.numpy(), batch.shares().numpy() * penalty.item()])
        update(
            self._zero(), *self._slots(batch), by_row, totals, _by_field(fields.contiguous()),
            self._weights(), self._adagrad(squares, rate), self._scratch(batch, len(batch.labels)),
        )  # fmt: skip
        return None

    def train_fm(
        self, batch: Batch, task: Task, batch_size: int, squares: Sequence[Tensor], rate: float
    ) -> tuple[Tensor, Tensor]:
        weights = torch.ones_like(batch.labels) if batch.weights is None else batch.weights
        raw = torch.empty_like(batch.labels)
        penalty = fm.train(
            self._zero(), batch_size, *self._slots(batch), task.targets(batch.labels).numpy(),
            weights.numpy(), task.logistic,
            self._weights(), self._adagrad(squares, rate), self._scratch(batch, batch_size),
            self._vectors(batch_size), raw.numpy(),
        )  # fmt: skip
        return raw, torch.tensor(penalty)

    # Rank 0 runs as rank 1 with no field that has vectors, since LLVM has no empty vector.

    def _zero(self) -> Zero:
        return Zero(max(self.factors.shape[1], 1))

    def _first(self) -> int:
        return self.linear_only if self.factors.shape[1] else len(self.sizes)

    def _vectors(self, count: int) -> np.ndarray:
        """Zero vectors from PyTorch, which aligns them to cache lines."""
        return torch.zeros(count, max(self.factors.shape[1], 1), dtype=torch.float32).numpy()

    def _slots(self, batch: Batch) -> tuple[Slots, np.ndarray | None]:
        indices = batch.indices.contiguous().numpy().view(np.uint32)
        values = None if batch.values is None else batch.values.contiguous().numpy()
        return Slots(indices, np.array(batch.bounds, np.uint64), self._first()), values

    def _weights(self) -> Weights:
        return Weights(*_as_arrays(self.bias, self.linear, self.factors))

    def _adagrad(self, squares: Sequence[Tensor], rate: float) -> Adagrad:
        paired = sum(self.sizes[: self._first()])
        settings = np.array([rate, EPSILON, self.l2_linear, self.l2_factors], np.float32)
        arrays = *_as_arrays(*squares), self.inverse_frequency.numpy()
        return Adagrad._make([*arrays, paired, *settings])

    def _scratch(self, batch: Batch, rows: int) -> ThreadScratch:
        """Give each thread a run of fields with about the same work, and a buffer for it."""
        threads = match_threads()
        cells = min(rows, len(batch.labels)) * np.diff(batch.bounds)
        # About a quarter of a large field's cells are distinct, and each costs eight cells' time.
        work = cells + 8 * np.minimum(self.sizes, cells // 4)
        middles = (work.cumsum() - work / 2) / work.sum()
        fields = np.searchsorted(middles, np.arange(threads + 1) / threads)
        buffer = np.concatenate([[0], np.minimum(self.sizes, cells).cumsum()])
        starts = buffer[fields] + GAP * np.arange(1, threads + 2)
        places = len(self.linear) + GAP * threads
        if not self._arrays or len(self._arrays[0]) < places or len(self._arrays[1]) < starts[-1]:
            self._arrays = (
                np.zeros(places, np.uint32),
                np.zeros(starts[-1], np.uint32),
                self._vectors(starts[-1]),
                np.zeros((starts[-1], 4), np.float32),
            )
        return ThreadScratch(fields, starts[:-1], *self._arrays)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, bias: Tensor, table: KernelTable, batch: Batch) -> tuple[Tensor, ...]:
        """The bias is an argument only so that autograd calls `backward`."""
        rows, count = len(batch.labels), len(table.sizes) - table.linear_only
        sums, totals = np.empty((4, rows), np.float32), table._vectors(rows)
        fields = bias.new_empty(rows, count if table.with_fields else 0, table.factors.shape[1])
        inverse_frequency = table.inverse_frequency.numpy() if table.training else None
        threads = match_threads() if table.training else scoring_threads()
        (look_up if table.training or threads > 1 else look_up_alone)(
            table._zero(), threads, *table._slots(batch), table._weights(), inverse_frequency,
            sums, totals, _by_field(fields),
        )  # fmt: skip
        shares = batch.shares().numpy()
        penalty = (shares * (table.l2_linear * sums[2] + table.l2_factors * sums[3])).sum()
        context.saved = table, batch, totals
        return torch.from_numpy(sums[0]), torch.from_numpy(sums[1]), fields, torch.tensor(penalty)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, ...]:
        table, batch, totals = context.saved
        table.pending += ((batch, totals, gradients),)
        return None, None, None


def _as_arrays(bias: Tensor, linear: Tensor, factors: Tensor) -> tuple[np.ndarray, ...]:
    return bias.detach().numpy(), linear.detach().numpy()[:, 0], factors.detach().numpy()


def _by_field(vectors: Tensor) -> np.ndarray | None:
    return vectors.flatten(0, 1).numpy() if vectors.numel() else None
