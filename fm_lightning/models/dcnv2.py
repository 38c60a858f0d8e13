"""DCN V2 (Wang, Shivanna, Cheng, Jain, Lin, Hong and Chi 2021), in its parallel form."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from fm_lightning.backends import BackendName
from fm_lightning.errors import require_whole
from fm_lightning.models.base import Space
from fm_lightning.models.descent import MLP_SPACE, GradientModel
from fm_lightning.nn.interactions import CrossNetwork
from fm_lightning.nn.table import Lookup


class DCNv2(GradientModel):
    """The linear part, plus a cross network and an MLP over the fields' vectors.

    Args:
        rank: The length of a feature's vector.
        learning_rate: Adagrad's rate, for the table. By default it is chosen from the data's shape.
        l2_linear: The penalty on Σ w_i², over all features. By default each field gets its own.
        l2_factors: The penalty on Σ ‖v_i‖², over all features. Likewise.
        cross_layers: Each one raises the degree of the interactions by one.
        hidden: The widths of the MLP's layers.
        dropout: The share of each layer's outputs that training drops. By default 0.2, or 0 on
            a large log.
        dense_learning_rate: Adam's, for the dense layers. By default it is chosen likewise.
        backend: `auto` is `numba` on a CPU and `triton` on a GPU. `torch` uses no kernels.
        members: How many models to average, each of which leaves out a fold of the rows. By
            default 5, or 1 on a large log.
    """

    search_space: ClassVar[Space] = MLP_SPACE | {"cross_layers": [1, 2, 3]}

    def __init__(
        self,
        rank: int = 16,
        learning_rate: float | None = None,
        l2_linear: float | None = None,
        l2_factors: float | None = None,
        cross_layers: int = 2,
        hidden: Sequence[int] = (64, 64),
        dropout: float | None = None,
        dense_learning_rate: float | None = None,
        backend: BackendName = "auto",
        members: int | None = None,
    ) -> None:
        for_table = rank, learning_rate, l2_linear, l2_factors, backend
        super().__init__(*for_table, dense_learning_rate, members)
        self.save_hyperparameters()
        require_whole(cross_layers, "model.cross_layers", 1)
        self.cross_layers, self.hidden, self.dropout = cross_layers, hidden, dropout

    def build_layers(self, fields: int) -> None:
        self.cross = CrossNetwork(fields * self.rank, self.cross_layers, self.members)
        dropout = self.chosen["dropout"] if self.dropout is None else self.dropout
        self.mlp = self.backend.mlp(fields * self.rank, self.hidden, dropout, self.members)

    def pair_strengths(self, fields: int) -> Tensor:
        return torch.zeros(fields, fields)

    def interact(self, lookup: Lookup) -> Tensor:
        return self.cross(lookup.fields) + self.mlp(lookup.fields)
