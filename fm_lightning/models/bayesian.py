"""The Bayesian Factorization Machine (Freudenthaler, Schmidt-Thieme and Rendle 2011)."""

import math
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from fm_lightning.batch import Batch, Cursor, Rows
from fm_lightning.data.encoded import Encoded
from fm_lightning.errors import InputError, require, require_whole, suggest
from fm_lightning.models.base import Model, Space
from fm_lightning.models.checkpoint import KEY, damage_reported
from fm_lightning.models.network import MOST_RANK
from fm_lightning.nn.table import Lookup

SWEEPS_IN_AN_EPOCH = 20
BURN_IN = 15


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
        require_whole(rank, "--model.rank", 0, MOST_RANK)
        require_whole(sweeps, "--model.sweeps", 1)
        require_whole(folded_rank, "--model.folded_rank", 0, MOST_RANK)
        require(prior is None or 0 < prior < math.inf, "--model.prior", prior, "positive")
        pairs = history or {}
        paired = isinstance(pairs, dict) and all(owner != other for owner, other in pairs.items())
        require(paired, "--model.history", history, "pairs of two fields, such as {user: movie}")
        super().__init__(folded_rank if rank else 0, "auto")
        self.save_hyperparameters()
        self.sample_rank, self.sweeps, self.history, self.prior = rank, sweeps, pairs, prior
        self.graded, self.trains_on_validation = graded, train_on_validation
        self.default_epochs = math.ceil(sweeps / SWEEPS_IN_AN_EPOCH)
        self._stored: dict[str, Any] = {}
        self._sampler: Any = None

    def interact(self, lookup: Lookup) -> Tensor:
        return lookup.pairs

    @property
    def is_plain_fm(self) -> bool:
        return type(self).interact is BayesianFM.interact

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        if stage == "fit" and (
            trainer.world_size > 1 or trainer.strategy.root_device.type != "cpu"
        ):
            raise InputError(
                "BayesianFM samples on the CPU, in one process; what it gives runs anywhere. "
                "Set --trainer.accelerator cpu and --trainer.devices 1."
            )
        if stage == "fit":
            self._sampler = None
        super().setup(stage)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """It never has a gradient. Lightning counts steps by an optimizer's."""
        return torch.optim.SGD([self.table.bias])

    def training_batches(self, loader: Iterable[Batch]) -> "Sweeps":
        return Sweeps(self.cursor, self.data.batch_size)

    def start(self, encoded: Encoded, fresh: bool) -> None:
        from fm_lightning.bayes.sampler import Sampler
        from fm_lightning.models.priors import choose_prior

        if self.encoder.linear_only:
            raise InputError("BayesianFM takes no `linear_only` field. Its priors see to that.")
        history = [(self._field(a, owner=True), self._field(b)) for a, b in self.history.items()]
        if self.prior is None and "prior" not in self.chosen:
            self.chosen = {"prior": choose_prior(encoded, self.encoder, self.link)}
            self.print(f"\nChosen on the validation rows: prior {self.chosen['prior']:g}.")
        if self.graded and encoded.parts[0].grades is None:
            self.print("--model.graded cannot take effect: these labels were not cut from grades.")
        self._sampler = Sampler(
            self._rows(encoded),
            encoded.counted,
            self.encoder.sizes,
            history,
            self.link,
            (self.sample_rank, self.rank),
            self.prior or self.chosen["prior"],
            self.graded and encoded.parts[0].grades is not None,
            self.cursor.seed,
        )
        if self._resuming:
            with damage_reported("The checkpoint"):
                self._sampler.restore(self._stored)
        elif not fresh:
            self._sampler.build_on(
                [each.detach().float().clone() for each in self.table.parameters()]
            )
        self._stored = {}

    def _rows(self, encoded: Encoded) -> list[Rows]:
        """Those that train. Held-out non-clicks lose the weight that undid any down-sampling."""
        train, val, _ = encoded.parts
        if val.weights is not None and val.labels is not None:
            kept = torch.where(val.labels > 0, 1, self.data.negative_rate)
            val = replace(val, weights=val.weights * kept.to(val.weights))
        return [train, val] if self.trains_on_validation else [train]

    def _field(self, name: str, owner: bool = False) -> int:
        names = list(self.encoder.fields)
        if name not in names:
            raise InputError(f"--model.history: there is no field {name!r}. {suggest(name, names)}")
        if self.encoder.fields[name].kind in ("number", "list")[: 1 + owner]:
            raise InputError(f"--model.history needs categories, which {name!r} is not.")
        return names.index(name)

    def on_train_start(self) -> None:
        self.trainer.should_stop |= self._sampler.sweeps >= self.sweeps

    def training_step(self, batch: int, batch_idx: int) -> None:
        sampler = self._sampler
        raw = sampler.sweep(forget=sampler.sweeps == min(BURN_IN, self.sweeps // 4))
        self.advance(batch_idx, self.data.batch_size)
        self.trainer.should_stop |= sampler.sweeps >= self.sweeps
        self._latest = raw

    def on_train_batch_end(self, outputs: Any, batch: int, batch_idx: int) -> None:
        trainer = self.trainer
        stopping = trainer.should_stop or trainer.global_step == trainer.max_steps
        if stopping or not self.cursor.row:
            labels, weights = self._sampler.labels_and_weights
            self.reporter.add(self._latest, labels, weights, None)
            self.reporter.report_training(self)
            self._sampler.fold_into(self.table)

    def on_train_end(self) -> None:
        if (done := self._sampler.sweeps) < self.sweeps:
            warnings.warn(
                f"Only {done:,} of {self.sweeps:,} sweeps ran before the Trainer stopped. All of "
                f"them take max_epochs {self.default_epochs}.",
                stacklevel=1,
            )

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if self._sampler and self._trainer and self.trainer.training:  # A save in mid-epoch.
            self._sampler.fold_into(self.table)
        return super().state_dict(*args, **kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY]["sampler"] = self._sampler.state() if self._sampler else self._stored

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._stored, self._sampler = checkpoint[KEY]["sampler"], None


class Sweeps:
    """What stands in for an epoch's batches. For the cursor, each counts as one."""

    def __init__(self, cursor: Cursor, batch_size: int) -> None:
        self.cursor, self.batch_size = cursor, batch_size

    def __len__(self) -> int:
        return SWEEPS_IN_AN_EPOCH

    def __iter__(self) -> Iterator[int]:
        yield from range(self.cursor.row // self.batch_size, len(self))
