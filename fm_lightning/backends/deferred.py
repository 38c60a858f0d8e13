"""What the tables on kernels share: a backward pass that leaves its work to the step."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fm_lightning.batch import Batch
from fm_lightning.nn.table import EmbeddingTable


class Pending(NamedTuple):
    """A lookup since the last step, and the loss's gradients in its outputs."""

    batch: Batch
    totals: Tensor
    """(rows, width): Σ x_i v_i, in as many columns as the kernels like."""
    linear: Tensor
    pairs: Tensor
    fields: Tensor
    penalties: Tensor


class DeferredTable(EmbeddingTable, ABC):
    """An EmbeddingTable with the same state and results, whose lookup and update are kernels.

    A backward pass only notes the gradients that reach the lookup's outputs. `step` takes them
    the rest of the way and updates the table in one pass, so only the bias ever has a `.grad`.
    """

    pending: tuple[Pending, ...] = ()

    @property
    @abstractmethod
    def uses_kernels(self) -> bool:
        """If not, as on another device or in 64 bits, it works as its base class does."""

    @abstractmethod
    def run_lookup(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The sums, the totals and the fields' vectors.

        The sums are (3, rows): the linear part, the pairs and the penalty.
        """

    @abstractmethod
    def run_update(self, pending: Pending, squares: Sequence[Tensor], rate: float) -> None:
        """Step the weights and the factors."""

    def sum_rows(self, batch: Batch) -> tuple[Tensor, ...]:
        if not self.uses_kernels:
            return super().sum_rows(batch)
        return _Lookup.apply(self.linear, self, batch)

    def step(self, squares: Sequence[Tensor], rate: float) -> None:
        pending, self.pending = self.pending, ()
        if len(pending) == 1:
            self.run_update(pending[0], squares, rate)
        else:  # The kernels take one batch, so PyTorch adds up several.
            for batch, _, *gradients in pending:
                with torch.enable_grad():
                    outputs = zip(super().sum_rows(batch), gradients, strict=True)
                    torch.stack([(output * it).sum() for output, it in outputs]).sum().backward()
        super().step(squares, rate)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, _: Tensor, table: DeferredTable, batch: Batch) -> tuple[Tensor, ...]:
        """A parameter is among the arguments only so that autograd calls `backward`."""
        sums, totals, fields = table.run_lookup(batch)
        context.saved = table, batch, totals
        return sums[0], sums[1], fields, sums[2]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, ...]:
        table, batch, totals = context.saved
        table.pending += (Pending(batch, totals, *gradients),)
        return None, None, None
