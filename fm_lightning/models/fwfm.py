"""The Field-weighted Factorization Machine (Pan, Xu, Ruiz, Zhao, Pan, Sun and Lu 2018)."""

from torch import Tensor

from fm_lightning.backends import BackendName
from fm_lightning.models.descent import GradientModel
from fm_lightning.nn.interactions import WeightedPairs
from fm_lightning.nn.table import Lookup


class FwFM(GradientModel):
    """An FM that also learns how much each pair of fields matters.

    Args:
        rank: The length of a feature's vector.
        learning_rate: Adagrad's rate, for the table. By default it is chosen on validation rows.
        l2_linear: The penalty on Σ w_i², over all features. Chosen likewise.
        l2_factors: The penalty on Σ ‖v_i‖², over all features. Chosen likewise.
        dense_learning_rate: Adam's, for the strengths. By default 0.003, or less with few clicks.
        backend: `auto` is `numba` on a CPU and `triton` on a GPU. `torch` uses no kernels.
    """

    interaction, usual_dense_rate = "pairs", 3e-3

    def __init__(
        self,
        rank: int = 16,
        learning_rate: float | None = None,
        l2_linear: float | None = None,
        l2_factors: float | None = None,
        dense_learning_rate: float | None = None,
        backend: BackendName = "auto",
    ) -> None:
        super().__init__(rank, learning_rate, l2_linear, l2_factors, backend, dense_learning_rate)
        self.save_hyperparameters()

    def build_layers(self, fields: int) -> None:
        self.pairs = WeightedPairs(fields)

    def pair_strengths(self, fields: int) -> Tensor:
        return self.pairs.strengths.triu(1).cpu()

    def interact(self, lookup: Lookup) -> Tensor:
        return self.pairs(lookup.fields)
