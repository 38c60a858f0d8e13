"""The table on the Triton kernels."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from fm_lightning.backends.deferred import DeferredTable, Pending
from fm_lightning.backends.triton import kernels
from fm_lightning.batch import Batch
from fm_lightning.nn.table import EPSILON
from fm_lightning.nn.tasks import Task

TILE = 1024
"""About how many numbers one program handles at a time."""
LOSS_ROWS = 4096
"""As many for the loss, where one program has the whole batch."""
INTERPRETED = not isinstance(kernels.claim, triton.JITFunction)
"""With TRITON_INTERPRET=1 the kernels run on a CPU, very slowly."""


class TritonTable(DeferredTable):
    """A table that is fast on a CUDA GPU."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        rank = self.factors.shape[1]
        self.shape = {"RANK": rank, "WIDTH": triton.next_power_of_2(max(rank, 1))}
        self._scratch: dict[tuple[torch.device, int], tuple[Tensor, Tensor]] = {}
        """By the number of cells. None is ever freed, since a graph may hold its address."""
        self._owners: dict[torch.device, Tensor] = {}

    @property
    def uses_kernels(self) -> bool:
        return (self.bias.is_cuda or INTERPRETED) and self.bias.dtype == torch.float32

    def run_lookup(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        (rows, singles), (rank, width) = batch.indices.shape, self.shape.values()
        new, fields, cells = self.bias.new_empty, len(self.sizes), _cells(batch)
        sums, totals = new(3, rows), new(rows, width)
        vectors = new(rows, self.with_fields * (fields - self.linear_only), rank)
        tile = max(1, TILE // width)
        kernels.look_up[(rows,)](
            *cells[:3], self.linear, self.factors, self.charges, sums, totals,
            vectors if vectors.numel() else None, rows, singles, fields, self.linear_only,
            **self.shape, CELLS=tile if batch.lists else min(tile, triton.next_power_of_2(fields)),
            num_warps=2,
        )  # fmt: skip
        return sums, totals, vectors

    def run_update(self, pending: Pending, squares: Sequence[Tensor], rate: float) -> None:
        indices, values, _, places = _cells(pending.batch)
        tensors = [each.contiguous() if each.numel() else None for each in pending[1:]]
        owners, *sums = self._buffers_for(cells := len(indices))
        block = max(1, TILE // 2 // self.shape["WIDTH"])
        grid, first = (triton.cdiv(cells, block),), self.linear_only
        kernels.claim[(triton.cdiv(cells, 256),)](indices, owners, cells, 256)
        kernels.sum_gradients[grid](
            indices, values, places, self.factors, owners, *tensors, *sums,
            cells, len(self.sizes), first, **self.shape, CELLS=block,
        )  # fmt: skip
        kernels.adagrad[grid](
            indices, self.linear, self.factors, *squares[1:], self.charges, owners, *sums,
            self._as_tensor(rate), cells, sum(self.sizes[:first]), EPSILON, self.pace,
            **self.shape, CELLS=block,
        )  # fmt: skip

    def train_fm(
        self, batch: Batch, task: Task, batch_size: int, squares: Sequence[Tensor], rate: float
    ) -> tuple[Tensor, Tensor]:
        starts, targets = range(0, len(batch.labels), batch_size), task.targets(batch.labels)
        raw, penalties = torch.empty_like(targets), targets.new_empty(len(starts))
        for step, start in enumerate(starts):
            some = batch.take(slice(start, start + batch_size))
            (sums, totals, no_fields), rows = self.run_lookup(some), len(some.labels)
            kernels.fm_gradients[(1,)](
                sums, targets[start:], some.weights, self.bias, squares[0], self._as_tensor(rate),
                raw[start:], penalties[step:], rows, rows / batch_size, EPSILON,
                task.logistic, LOSS_ROWS, num_warps=16,
            )  # fmt: skip
            pending = Pending(some, totals, sums[0], sums[0], no_fields, sums[2])
            self.run_update(pending, squares, rate)
        return raw, penalties

    def _as_tensor(self, rate: float | Tensor) -> Tensor:
        return rate if isinstance(rate, Tensor) else self.bias.new_full((), rate)

    def _buffers_for(self, cells: int) -> tuple[Tensor, ...]:
        """Each feature's owner, and each cell's sums. The update leaves them as it found them."""
        new, device, size = self.bias.new_full, self.bias.device, triton.next_power_of_2(cells)
        if device not in self._owners:
            nobody = kernels.NO_OWNER.value
            self._owners[device] = new((len(self.linear),), nobody, dtype=torch.int32)
        if (device, size) not in self._scratch:
            sums = [new((size, width), 0, dtype=torch.int64) for width in (2, self.shape["WIDTH"])]
            self._scratch[device, size] = sums[0], sums[1]
        return self._owners[device], *self._scratch[device, size]


def _cells(batch: Batch) -> tuple[Any, ...]:
    """As `Batch.cells`, with None for what the kernels can do without."""
    if batch.lists:
        return batch.cells()
    values = None if batch.values is None else batch.values.flatten().contiguous()
    return batch.indices.flatten().contiguous(), values, None, None


def try_a_kernel(device: str) -> None:
    """Raise if Triton cannot run there. It needs a C compiler, and a GPU that it supports."""
    indices, owners = torch.zeros(2, 16, dtype=torch.int32, device=device)
    with torch.cuda.device_of(indices):
        kernels.claim[(1,)](indices, owners, 16, 256)
