"""The Factorization Machine (Rendle 2010)."""

from torch import Tensor

from fm_lightning.backends import BackendName
from fm_lightning.models.descent import GradientModel
from fm_lightning.nn.table import Lookup


class FM(GradientModel):
    """A Factorization Machine: logit = b + Σ w_i x_i + Σ_{i<j} <v_i, v_j> x_i x_j.

    Args:
        rank: The length of a feature's vector. 0 is logistic regression.
        learning_rate: Adagrad's rate, for the table. By default it is chosen on validation rows.
        l2_linear: The penalty on Σ w_i², over all features. Chosen likewise.
        l2_factors: The penalty on Σ ‖v_i‖², over all features. Chosen likewise.
        backend: `auto` is `numba` on a CPU and `triton` on a GPU. `torch` uses no kernels.
    """

    interaction = "fm"

    def __init__(
        self,
        rank: int = 16,
        learning_rate: float | None = None,
        l2_linear: float | None = None,
        l2_factors: float | None = None,
        backend: BackendName = "auto",
    ) -> None:
        super().__init__(rank, learning_rate, l2_linear, l2_factors, backend)
        self.save_hyperparameters()

    def interact(self, lookup: Lookup) -> Tensor:
        return lookup.pairs
