"""The MLP with the products of its wide layers replaced by the kernel that skips zeros."""

from typing import Any

import torch
from torch import Tensor

from fm_lightning.backends.numba.compiling import match_threads
from fm_lightning.backends.numba.product import HIGH, LOW, multiply
from fm_lightning.backends.numba.vectors import Zero
from fm_lightning.nn.mlp import MLP

SMALLEST = 256
"""With fewer rows, inputs or outputs, BLAS is as fast."""
PAYS = torch.backends.cpu.get_cpu_capability().startswith("AVX")
"""Other CPUs have narrower vectors, and some a matrix unit that only BLAS can use."""


class KernelMLP(MLP):
    """An MLP with the same state and results, which trains faster on a CPU."""

    def layer(self, units: Tensor, weight: Tensor, bias: Tensor, first: bool) -> Tensor:
        plain = self.training and PAYS and units.is_cpu and units.dtype == torch.float32
        large = plain and min(*units.shape[1:], len(weight) // len(units)) >= SMALLEST
        if large and not torch.is_autocast_enabled("cpu"):
            return _Layer.apply(units, weight, bias, first)
        return super().layer(units, weight, bias, first)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, units: Tensor, weight: Tensor, bias: Tensor, first: bool) -> Tensor:
        weights = weight.view(len(units), -1, weight.shape[1])
        context.save_for_backward(units, weights)
        products = units @ weights.mT if first else _products(units, weights.mT)
        return products.add_(bias.view(len(units), 1, -1))

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        units, weights = context.saved_tensors
        of_weights = _products(gradients.mT, units).flatten(0, 1)
        return _products(gradients, weights), of_weights, gradients.sum(1).flatten(), None


def _products(sparse: Tensor, dense: Tensor) -> Tensor:
    """One for each member."""
    out = dense.new_empty(*sparse.shape[:2], dense.shape[2])
    arrays = sparse.detach().numpy(), dense.detach().contiguous().numpy(), out.numpy()
    for member in zip(*arrays, strict=True):
        multiply((Zero(LOW), Zero(HIGH)), match_threads(), *member)
    return out
