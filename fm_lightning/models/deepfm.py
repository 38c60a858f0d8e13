"""DeepFM (Guo, Tang, Ye, Li and He 2017)."""

from collections.abc import Sequence

from torch import Tensor

from fm_lightning.errors import InputError, require
from fm_lightning.models.base import Backend, Model
from fm_lightning.nn.mlp import MLP
from fm_lightning.nn.table import Lookup


class DeepFM(Model):
    """An FM plus an MLP over the fields' vectors, with the same vectors in both parts.

    Args:
        rank: The length of a feature's vector.
        learning_rate: Adagrad's rate, for the table.
        l2_linear: The penalty on Σ w_i², over all features.
        l2_factors: The penalty on Σ ‖v_i‖², over all features.
        hidden: The widths of the MLP's layers.
        dropout: The share of each layer's outputs that training drops.
        dense_learning_rate: Adam's rate, for the MLP.
        backend: `auto` is the Numba kernels for the table on a CPU, and PyTorch elsewhere.
    """

    needs_fields = True

    def __init__(
        self,
        rank: int = 16,
        learning_rate: float = 0.05,
        l2_linear: float = 1e-5,
        l2_factors: float = 1e-4,
        hidden: Sequence[int] = (64, 64),
        dropout: float = 0.0,
        dense_learning_rate: float = 1e-3,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(rank, learning_rate, l2_linear, l2_factors, backend)
        require(rank > 0, "--model.rank", rank, "at least 1 for DeepFM")
        require(all(width > 0 for width in hidden), "--model.hidden", hidden, "positive widths")
        require(0 <= dropout < 1, "--model.dropout", dropout, "at least 0 and below 1")
        rate = dense_learning_rate
        require(rate > 0, "--model.dense_learning_rate", rate, "positive")
        hidden = list(hidden)
        self.save_hyperparameters()
        self.hidden, self.dropout, self.dense_learning_rate = hidden, dropout, rate

    def build_layers(self, fields: int) -> None:
        if not fields:
            raise InputError("DeepFM needs a field that is not `linear_only`.")
        self.mlp = MLP(fields * self.rank, self.hidden, self.dropout)

    def interact(self, lookup: Lookup) -> Tensor:
        return lookup.pairs + self.mlp(lookup.fields)
