"""One optimizer for a whole model, as Lightning's automatic optimization wants it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fm_lightning.nn.table import EmbeddingTable


class AdagradAdam(torch.optim.AdamW):
    """Adagrad on the rows of the table that a batch touched, and Adam on dense layers."""

    def __init__(self, table: EmbeddingTable, dense: Sequence[nn.Parameter]) -> None:
        groups = [{"params": it} for it in ([*table.parameters()], dense)]
        super().__init__(groups, 0.0, weight_decay=0.0, fused=True)
        self.table = table
        for parameter in table.parameters():
            # Adam expects a step count in every state that it loads.
            self.state[parameter] = {"sum": torch.zeros_like(parameter), "step": torch.zeros(())}

    def adagrad(self) -> tuple[list[Tensor], float]:
        """The summed squares for each of the table's parameters, and their learning rate."""
        group = self.param_groups[0]
        return [self.state[each]["sum"] for each in group["params"]], group["lr"]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad(), _with_tf32(self.table.bias.is_cuda):
            loss = closure() if closure else None
        self.table.step(*self.adagrad())
        if self.param_groups[1]["params"]:
            super().step()  # It passes over the table, which has no gradients left.
        return loss

    @contextmanager
    def capturable(self, rates: Sequence[Tensor]) -> Iterator[None]:
        """Meanwhile read each group's rate from a tensor, as a CUDA graph needs it."""
        usual = [{key: group[key] for key in ("lr", "capturable")} for group in self.param_groups]
        for group, rate in zip(self.param_groups, rates, strict=True):
            group.update(lr=rate, capturable=rate.is_cuda)
        try:
            yield
        finally:
            for group, settings in zip(self.param_groups, usual, strict=True):
                group.update(settings)


@contextmanager
def _with_tf32(wanted: bool) -> Iterator[None]:
    """Meanwhile let a GPU multiply matrices in TF32, unless the caller has chosen a precision."""
    matmul = torch.backends.cuda.matmul
    if switched := wanted and matmul.fp32_precision == "none":
        matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        if switched:
            matmul.fp32_precision = "none"
