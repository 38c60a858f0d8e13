"""The Bayesian Factorization Machine (Freudenthaler, Schmidt-Thieme and Rendle 2011)."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from fm_lightning.bayes.sampler import Sampler
from fm_lightning.data.splits import TRAIN
from fm_lightning.errors import require, require_whole, warn
from fm_lightning.models.base import Model, Space
from fm_lightning.nn.table import Lookup
from fm_lightning.training.checkpoint import damage_reported
from fm_lightning.training.lightning_compat import most_steps
from fm_lightning.training.network import MOST_RANK
from fm_lightning.training.sampling import choose_prior, make_design
from fm_lightning.training.start import Start
from fm_lightning.training.steppers import GibbsStepper, Stepper

BURN_IN = 15
ROWS_PER_CALL = 2_000_000
"""Sweeps over this many rows take about a fifth of a second, for which Ctrl-C then waits."""


class BayesianFM(Model):
    """An FM whose posterior is sampled, then folded into one ordinary FM. CPU, one process.

    Args:
        rank: The length of a feature's vector in each sample.
        sweeps: How many samples to draw. A step is one sweep, and an epoch is 20.
        history: Such as {user: movie}: each user is also described by the films they have rated.
        prior: How readily interactions are believed, from about 0.001 to 1. By default it is
            chosen on the validation rows.
        graded: Whether to learn from the stars as well as from the label, where there are any.
        folded_rank: The length of a feature's vector in the FM that is kept.
        train_on_validation: Whether the validation rows train too, since nothing is stopped early.
    """

    interaction, sweeps_per_epoch = "fm", 20
    search_space: ClassVar[Space] = {"rank": [4, 8, 12, 16, 24], "prior": (1e-3, 3.0)}

    def __init__(
        self,
        rank: int = 10,
        sweeps: int = 200,
        history: dict[str, str] | None = None,
        prior: float | None = None,
        graded: bool = False,
        folded_rank: int = 48,
        train_on_validation: bool = True,
    ) -> None:
        require_whole(rank, "model.rank", 0, MOST_RANK)
        require_whole(sweeps, "model.sweeps", 1)
        require_whole(folded_rank, "model.folded_rank", 0, MOST_RANK)
        require(prior is None or 0 < prior < math.inf, "model.prior", prior, "positive")
        pairs = history or {}
        paired = isinstance(pairs, dict) and all(owner != other for owner, other in pairs.items())
        require(paired, "model.history", history, "pairs of two fields, such as {user: movie}")
        super().__init__(folded_rank if rank else 0, "auto")
        self.save_hyperparameters()
        self.sample_rank, self.sweeps, self.history, self.prior = rank, sweeps, pairs, prior
        self.graded, self.trains_on_validation = graded, train_on_validation
        self.default_epochs = math.ceil(sweeps / self.sweeps_per_epoch)

    def interact(self, lookup: Lookup) -> Tensor:
        return lookup.pairs

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """It never has a gradient, but Lightning counts steps by an optimizer's."""
        return torch.optim.SGD([self.table.bias])

    def calls(self) -> tuple[int, bool]:
        """As many sweeps as divide both an epoch and the whole run."""
        trainer: Any = self.trainer
        most = min(trainer.log_every_n_steps, ROWS_PER_CALL // self.data.sizes[TRAIN])
        most = min(most, most_steps(trainer, self.sweeps_per_epoch))
        whole = math.gcd(self.sweeps, self.sweeps_per_epoch)
        return max(count for count in range(1, max(1, most) + 1) if whole % count == 0), False

    def make_stepper(self, start: Start, state: dict[str, Any]) -> Stepper:
        if self.prior is None and "prior" not in self.chosen:
            self.chosen = {"prior": choose_prior(start, len(self.history))}
            self.print(f"\nChosen: prior {self.chosen['prior']:g}.")
        if (graded := self.graded and start.encoded.splits[0].grades is not None) != self.graded:
            warn("`model.graded` cannot take effect: these labels were not cut from grades.")
        design = make_design(start, self.history, self.trains_on_validation)
        ranks, prior = [self.sample_rank, self.rank], self.prior or self.chosen["prior"]
        sampler = Sampler(design, start.task, ranks, prior, graded, self.cursor.seed)
        if start.kind == "resumed":
            with damage_reported("The checkpoint"):
                sampler.restore(state)
        elif start.kind == "warm":
            sampler.build_on([each.detach().float().clone() for each in self.table.parameters()])
        return GibbsStepper(self.table, sampler, self.sweeps, min(BURN_IN, self.sweeps // 4))

    def on_train_end(self) -> None:
        if (done := self.stepper.state()["sweeps"] if self.stepper else 0) < self.sweeps:
            warn(
                f"Only {done:,} of {self.sweeps:,} sweeps ran before the Trainer stopped. All of "
                f"them take `trainer.max_epochs` {self.default_epochs}, and no early stop."
            )
