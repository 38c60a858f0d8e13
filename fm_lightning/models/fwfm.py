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
        learning_rate: Adagrad's rate, for the table. By default it is chosen from the data's shape.
        l2_linear: The penalty on Σ w_i², over all features. By default each field gets its own.
        l2_factors: The penalty on Σ ‖v_i‖², over all features. Likewise.
        dense_learning_rate: Adam's, for the strengths. By default it is chosen from the data.
        backend: `auto` is `numba` on a CPU and `triton` on a GPU. `torch` uses no kernels.
        members: How many models to average, each of which leaves out a fold of the rows. By
            default 5, or 1 on a large log.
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
        members: int | None = None,
    ) -> None:
        for_table = rank, learning_rate, l2_linear, l2_factors, backend
        super().__init__(*for_table, dense_learning_rate, members)
        self.save_hyperparameters()

    def build_layers(self, fields: int) -> None:
        self.pairs = WeightedPairs(fields, self.members)

    def pair_strengths(self, fields: int) -> Tensor:
        return self.pairs.of_members().cpu()

    def interact(self, lookup: Lookup) -> Tensor:
        return self.pairs(lookup.fields)
