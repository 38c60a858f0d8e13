"""The Factorization Machine (Rendle 2010)."""

from typing import Any

from torch import Tensor

from fm_lightning.batch import Batch
from fm_lightning.models import loop
from fm_lightning.models.base import Backend, Model
from fm_lightning.nn.table import Lookup


class FM(Model):
    """A Factorization Machine: logit = b + Σ w_i x_i + Σ_{i<j} <v_i, v_j> x_i x_j.

    Args:
        rank: The length of a feature's vector. 0 is logistic regression.
        learning_rate: Adagrad's rate.
        l2_linear: The penalty on Σ w_i², over all features.
        l2_factors: The penalty on Σ ‖v_i‖², over all features.
        backend: `auto` is the Numba kernels on a CPU, and PyTorch elsewhere.
    """

    def __init__(
        self,
        rank: int = 16,
        learning_rate: float = 0.05,
        l2_linear: float = 1e-5,
        l2_factors: float = 1e-4,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(rank, learning_rate, l2_linear, l2_factors, backend)
        self.save_hyperparameters()

    def interact(self, lookup: Lookup) -> Tensor:
        return lookup.pairs

    # With nothing beyond the table, the kernels can take whole steps, and many in one call.

    def _kernels_train(self) -> bool:
        return type(self).interact is FM.interact and self.kernels_can_run()

    def group_size(self) -> int:
        grouped = self._kernels_train() and not loop.counts_steps(self.trainer)
        return self.largest_group() if grouped else 1

    def learn(self, batch: Batch) -> tuple[Tensor | None, Tensor, Tensor]:
        if not self._kernels_train():
            return super().learn(batch)
        size = self.data.batch_size
        table: Any = self.table
        optimizer: Any = self.trainer.optimizers[0]
        logits, penalty = table.train_fm(batch, size, *optimizer.adagrad())
        loop.add_steps(self.trainer, (len(logits) - 1) // size)
        return None, logits, penalty
