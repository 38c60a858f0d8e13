"""One optimizer for a whole model, as Lightning's automatic optimization wants it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fm_lightning.nn.table import EmbeddingTable


class AdagradAdam(torch.optim.Adam):
    """Adagrad on the rows of the table that a batch touched, and Adam on dense layers."""

    def __init__(self, table: EmbeddingTable, dense: Sequence[nn.Parameter]) -> None:
        super().__init__([{"params": it} for it in ([*table.parameters()], dense)], 0.0, fused=True)
        self.table = table
        for parameter in table.parameters():
            # Adam expects a step count in every state that it loads.
            self.state[parameter] = {"sum": torch.zeros_like(parameter), "step": torch.zeros(())}

    def adagrad(self) -> tuple[list[Tensor], float]:
        """The summed squares for each of the table's parameters, and their learning rate."""
        group = self.param_groups[0]
        return [self.state[each]["sum"] for each in group["params"]], group["lr"]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self.table.step(*self.adagrad())
        if self.param_groups[1]["params"]:
            super().step()  # It passes over the table, which has no gradients left.
        return loss
