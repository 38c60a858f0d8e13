"""The table on the Numba kernels."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fm_lightning.backends.deferred import DeferredTable, Pending
from fm_lightning.backends.numba import fm
from fm_lightning.backends.numba.arrays import Adagrad, Cells, ThreadScratch, Weights
from fm_lightning.backends.numba.compiling import match_threads, scoring_threads
from fm_lightning.backends.numba.lookup import Outputs, look_up, look_up_alone
from fm_lightning.backends.numba.update import GAP, Gradients, update
from fm_lightning.backends.numba.vectors import LANES, ZERO
from fm_lightning.batch import Batch
from fm_lightning.nn.table import EPSILON
from fm_lightning.nn.tasks import Task

CELLS_PER_THREAD = 8192
"""With fewer in a step, handing data between cores costs more than another thread gains."""


class KernelTable(DeferredTable):
    """A table that is fast on a CPU."""

    _arrays: tuple[np.ndarray, ...] = ()

    @property
    def uses_kernels(self) -> bool:
        return self.bias.is_cpu and self.bias.dtype == torch.float32

    @staticmethod
    def width(rank: int) -> int:
        return -(-rank // LANES) * LANES

    def run_lookup(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        sums, totals, fields = buffers = self._new_outputs(len(batch.labels), self.with_fields)
        charges = self.charges.numpy()[: None if self.training else 0]
        threads = match_threads() if self.training else scoring_threads()
        (look_up if self.training or threads > 1 else look_up_alone)(
            ZERO, threads, self._cells(batch), self._weights(), charges, _outputs(*buffers)
        )
        return sums, totals, fields[..., : self.factors.shape[1]]

    def run_update(self, pending: Pending, squares: Sequence[Tensor], rate: float) -> None:
        batch, totals, linear, pairs, fields, penalties = pending
        spare = totals.shape[1] - fields.shape[2]
        fields = pad(fields, (0, spare)) if spare else fields.contiguous()
        by_row = torch.stack([linear, pairs, penalties]).numpy()
        gradients = Gradients(by_row, _by_chunk(fields), _by_chunk(totals))
        adagrad, scratch = self._adagrad(squares, rate), self._scratch(batch, len(batch.labels))
        update(ZERO, self._cells(batch), gradients, self._weights(), adagrad, scratch)

    def train_fm(
        self, batch: Batch, task: Task, batch_size: int, squares: Sequence[Tensor], rate: float
    ) -> tuple[Tensor, Tensor]:
        rows = len(batch.labels)
        weights = np.ones(rows, np.float32) if batch.weights is None else batch.weights.numpy()
        raw, steps = torch.empty_like(batch.labels), -(-rows // batch_size)
        order = np.zeros(0, np.int64) if batch.order is None else batch.order.numpy()
        fm.train(
            ZERO, self._cells(batch), order, task.targets(batch.labels).numpy(),
            weights, task.logistic, (self.bias.detach().numpy(), squares[0].numpy()),
            self._weights(), self._adagrad(squares, rate), self._scratch(batch, batch_size),
            _outputs(*self._new_outputs(batch_size, with_fields=False)),
            raw.numpy(), (penalties := raw.new_empty(steps)).numpy(),
        )  # fmt: skip
        return raw, penalties

    @property
    def _chunks(self) -> int:
        return max(1, self.width(self.factors.shape[1]) // LANES)

    @property
    def _first(self) -> int:
        return self.linear_only if self.factors.shape[1] else len(self.sizes)

    def _new_outputs(self, rows: int, with_fields: bool) -> tuple[Tensor, Tensor, Tensor]:
        """They come from PyTorch, which aligns them to cache lines."""
        new, width = self.bias.new_empty, self._chunks * LANES
        fields = with_fields * (len(self.sizes) - self._first)
        return new(3, rows), new(rows, width), new(rows, fields, width)

    def _cells(self, batch: Batch) -> Cells:
        indices = batch.indices.contiguous().numpy().view(np.uint32)
        none = np.zeros((len(indices), 0), np.float32)
        values = none if batch.values is None else batch.values.contiguous().numpy()
        items, item_values = np.zeros(0, np.uint32), none.ravel()
        starts = stops = np.zeros((len(indices), 0), np.int64)
        if batch.lists:
            items, item_values, starts, stops = (it.contiguous().numpy() for it in batch.lists[:4])
        lists = items.view(np.uint32), item_values, starts, stops
        return Cells(indices, values, *lists, self._first)

    def _weights(self) -> Weights:
        linear, factors = self.linear.detach().numpy()[:, 0], _by_chunk(_widened(self.factors))
        return Weights(linear, factors, np.uint64(self._chunks))

    def _adagrad(self, squares: Sequence[Tensor], rate: float) -> Adagrad:
        arrays = squares[1].numpy()[:, 0], _by_chunk(_widened(squares[2]))
        settings = np.array([rate, EPSILON, rate * self.pace], np.float32)
        paired = sum(self.sizes[: self._first])
        return Adagrad._make([*arrays, self.charges.numpy(), paired, *settings])

    def _scratch(self, batch: Batch, rows: int) -> ThreadScratch:
        rows = min(rows, len(batch.labels))
        most = cells = (rows,) * batch.indices.shape[1]
        if batch.lists:
            items = (batch.lists.stops.numpy() - batch.lists.starts.numpy()).sum(0).tolist()
            most, cells = (*most, *items), (*cells, *(n * rows // len(batch.labels) for n in items))
        threads = match_threads(1 + sum(cells) * self._chunks / CELLS_PER_THREAD)
        fields, starts = _share_fields(tuple(self.sizes), cells, most, threads)
        places = len(self.linear) + GAP * threads
        if not self._arrays or len(self._arrays[0]) < places or len(self._arrays[1]) < starts[-1]:
            self._arrays = (
                np.zeros(places, np.uint32),
                np.zeros(starts[-1], np.uint32),
                _by_chunk(self.bias.new_zeros(starts[-1], self._chunks * LANES)),
                np.zeros((starts[-1], 4), np.float32),
            )
        return ThreadScratch(fields, starts[:-1], *self._arrays)


@lru_cache(16)
def _share_fields(
    sizes: Sequence[int], cells: Sequence[int], most: Sequence[int], threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """Give each thread a run of fields with about the same work, and a buffer for it.

    In a step, each field usually has so many `cells`, and never more than `most`.
    """
    # About a quarter of a large field's cells are distinct, and each costs eight cells' time.
    work = cells + 8 * np.minimum(sizes, np.array(cells) // 4)
    middles = (work.cumsum() - work / 2) / work.sum()
    fields = np.searchsorted(middles, np.arange(threads + 1) / threads)
    buffer = np.concatenate([[0], np.minimum(sizes, most).cumsum()])
    return fields, buffer[fields] + GAP * np.arange(1, threads + 2)


def _widened(vectors: Tensor) -> Tensor:
    """The same memory, with zeros up to a whole chunk. The first call moves the vectors there."""
    data = vectors.data
    (rows, rank), width = data.shape, KernelTable.width(data.shape[1])
    if rank == width and data.is_contiguous():
        return data
    if rank and (data.stride() != (width, 1) or data.untyped_storage().nbytes() < 4 * rows * width):
        with torch.inference_mode(False):  # Lightning evaluates in that mode, and then trains on.
            vectors.data = data = pad(data, (0, width - rank)).contiguous()[:, :rank]
    return data.as_strided((rows, width), (width, 1))


def _by_chunk(vectors: Tensor) -> np.ndarray:
    return vectors.numpy().reshape(-1, LANES)


def _outputs(sums: Tensor, totals: Tensor, fields: Tensor) -> Outputs:
    return Outputs(sums.numpy(), _by_chunk(totals), _by_chunk(fields))
