"""The Factorization Machine (Rendle 2010)."""

from torch import Tensor

from fm_lightning.backends import BackendName
from fm_lightning.models.descent import GradientModel
from fm_lightning.nn.table import Lookup


class FM(GradientModel):
    """A Factorization Machine: logit = b + Σ w_i x_i + Σ_{i<j} <v_i, v_j> x_i x_j.

    Args:
        rank: The length of a feature's vector. By default 16, or 64 for ranking. 0 is logistic
            regression.
        learning_rate: Adagrad's rate, for the table. By default it is chosen from the data's shape.
        l2_linear: The penalty on Σ w_i², over all features. By default each field gets its own.
        l2_factors: The penalty on Σ ‖v_i‖², over all features. Likewise.
        backend: `auto` is `numba` on a CPU and `triton` on a GPU. `torch` uses no kernels.
        members: How many models to average, each of which leaves out a fold of the rows. By
            default 5 or 10, or 1 on a large log.
    """

    interaction, ranks = "fm", True

    def __init__(
        self,
        rank: int | None = None,
        learning_rate: float | None = None,
        l2_linear: float | None = None,
        l2_factors: float | None = None,
        backend: BackendName = "auto",
        members: int | None = None,
    ) -> None:
        super().__init__(rank, learning_rate, l2_linear, l2_factors, backend, members=members)
        self.save_hyperparameters()

    def interact(self, lookup: Lookup) -> Tensor:
        return lookup.pairs
