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
        large = plain and min(len(units), *weight.shape) >= SMALLEST
        if large and not torch.is_autocast_enabled("cpu"):
            return _Layer.apply(units, weight, bias, first)
        return super().layer(units, weight, bias, first)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, units: Tensor, weight: Tensor, bias: Tensor, first: bool) -> Tensor:
        context.save_for_backward(units, weight)
        return (units @ weight.T if first else _product(units, weight.T)).add_(bias)

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        units, weight = context.saved_tensors
        return _product(gradients, weight), _product(gradients.T, units), gradients.sum(0), None


def _product(sparse: Tensor, dense: Tensor) -> Tensor:
    out = dense.new_empty(len(sparse), dense.shape[1])
    left, right = sparse.detach().numpy(), dense.detach().contiguous().numpy()
    multiply((Zero(LOW), Zero(HIGH)), match_threads(), left, right, out.numpy())
    return out
