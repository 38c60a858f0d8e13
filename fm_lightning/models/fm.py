"""The Factorization Machine (Rendle 2010)."""

from typing import Any

from torch import Tensor

from fm_lightning.batch import Batch
from fm_lightning.models import loop
from fm_lightning.models.descent import GradientModel
from fm_lightning.models.network import Backend
from fm_lightning.nn.table import Lookup


class FM(GradientModel):
    """A Factorization Machine: logit = b + Σ w_i x_i + Σ_{i<j} <v_i, v_j> x_i x_j.

    Args:
        rank: The length of a feature's vector. 0 is logistic regression.
        learning_rate: Adagrad's rate, for the table. By default it is chosen on validation rows.
        l2_linear: The penalty on Σ w_i², over all features. Chosen likewise.
        l2_factors: The penalty on Σ ‖v_i‖², over all features. Chosen likewise.
        backend: `auto` is the Numba kernels on a CPU, and PyTorch elsewhere.
    """

    def __init__(
        self,
        rank: int = 16,
        learning_rate: float | None = None,
        l2_linear: float | None = None,
        l2_factors: float | None = None,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(rank, learning_rate, l2_linear, l2_factors, backend)
        self.save_hyperparameters()

    def interact(self, lookup: Lookup) -> Tensor:
        return lookup.pairs

    @property
    def is_plain_fm(self) -> bool:
        return type(self).interact is FM.interact

    # With nothing beyond the table, the kernels can take whole steps, and many in one call.

    def _kernels_train(self) -> bool:
        return self.is_plain_fm and self.kernels_can_run()

    def group_size(self) -> int:
        grouped = self._kernels_train() and not loop.counts_steps(self.trainer)
        return self.largest_group() if grouped else 1

    def learn(self, batch: Batch) -> tuple[Tensor | None, Tensor, Tensor]:
        if not self._kernels_train():
            return super().learn(batch)
        size = self.data.batch_size
        table: Any = self.table
        optimizer: Any = self.trainer.optimizers[0]
        raw, penalty = table.train_fm(batch, self.link, size, *optimizer.adagrad())
        loop.add_steps(self.trainer, (len(raw) - 1) // size)
        return None, raw, penalty
