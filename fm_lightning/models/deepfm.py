"""DeepFM (Guo, Tang, Ye, Li and He 2017)."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

from fm_lightning.backends import BackendName
from fm_lightning.models.base import Space
from fm_lightning.models.descent import MLP_SPACE, GradientModel
from fm_lightning.nn.table import Lookup


class DeepFM(GradientModel):
    """An FM plus an MLP over the fields' vectors, with the same vectors in both parts.

    Args:
        rank: The length of a feature's vector.
        learning_rate: Adagrad's rate, for the table. By default it is chosen from the data's shape.
        l2_linear: The penalty on Σ w_i², over all features. By default each field gets its own.
        l2_factors: The penalty on Σ ‖v_i‖², over all features. Likewise.
        hidden: The widths of the MLP's layers.
        dropout: The share of each layer's outputs that training drops. By default 0.2, or 0 on
            a large log.
        dense_learning_rate: Adam's rate, for the MLP. By default it is chosen from the data.
        backend: `auto` is `numba` on a CPU and `triton` on a GPU. `torch` uses no kernels.
        members: How many models to average, each of which leaves out a fold of the rows. By
            default 5, or 1 on a large log.
    """

    search_space: ClassVar[Space] = MLP_SPACE

    def __init__(
        self,
        rank: int = 16,
        learning_rate: float | None = None,
        l2_linear: float | None = None,
        l2_factors: float | None = None,
        hidden: Sequence[int] = (64, 64),
        dropout: float | None = None,
        dense_learning_rate: float | None = None,
        backend: BackendName = "auto",
        members: int | None = None,
    ) -> None:
        for_table = rank, learning_rate, l2_linear, l2_factors, backend
        super().__init__(*for_table, dense_learning_rate, members)
        self.save_hyperparameters()
        self.hidden, self.dropout = hidden, dropout

    def build_layers(self, fields: int) -> None:
        dropout = self.chosen["dropout"] if self.dropout is None else self.dropout
        self.mlp = self.backend.mlp(fields * self.rank, self.hidden, dropout, self.members)

    def interact(self, lookup: Lookup) -> Tensor:
        return lookup.pairs + self.mlp(lookup.fields)
