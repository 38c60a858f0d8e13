"""The chain and its running posterior together, in the terms of the rest of the package."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fm_lightning.backends.numba.compiling import match_threads
from fm_lightning.bayes.chain import Chain
from fm_lightning.bayes.design import Design
from fm_lightning.bayes.posterior import Posterior
from fm_lightning.data.loader import in_order
from fm_lightning.errors import InputError
from fm_lightning.nn.table import EmbeddingTable
from fm_lightning.nn.tasks import Task
from fm_lightning.threads import in_parallel

PROBIT_TO_LOGIT = 1.7
GRADES_SPREAD = 1.3


class Sampler:
    def __init__(
        self, design: Design, task: Task, ranks: list[int], prior: float, graded: bool, seed: int
    ) -> None:
        """The ranks are each sample's and the folded model's.

        With `graded`, a second chain learns the rows' grades, and both go into the posterior.
        """
        self.rows, self.probit = design.rows, task.logistic
        self.unit = PROBIT_TO_LOGIT if self.probit else 1.0
        self.earlier: list[Tensor] = []
        self.labels_and_weights = torch.from_numpy(design.labels), torch.from_numpy(design.weights)
        targets = task.targets(self.labels_and_weights[0]).numpy()
        self.chains = [Chain(design, targets, self.probit, ranks[0], prior, seed)]
        if graded:
            # On the probit's scale, where the noise has variance 1 and is most of the whole.
            grades = GRADES_SPREAD * (design.grades - design.grades.mean()) / design.grades.std()
            self.chains.append(Chain(design, grades, False, ranks[0], prior, seed + 1))
        self.posterior = Posterior(design.counts, ranks[1])
        self._folded = 0

    @property
    def sweeps(self) -> int:
        return self.chains[0].sweeps

    def sweep(self, forget: bool) -> Tensor:
        """Draw a sample, and return its raw outputs. `forget` drops all samples before it."""
        if forget:
            self.posterior.clear()
        threads = match_threads()
        samples, draws = zip(*(chain.begin_sweep(threads) for chain in self.chains), strict=True)
        in_parallel(lambda draw: draw(threads if len(draws) == 1 else 1), draws)
        self.posterior.add(samples)
        return torch.from_numpy(samples[0].predictions) * self.unit

    @torch.no_grad()
    def build_on(self, earlier: list[Tensor]) -> None:
        """Learn only what an earlier FM, given as bias, weights and factors, gets wrong."""
        self.earlier = earlier
        table = EmbeddingTable(self.chains[0].design.sizes, earlier[2].shape[1]).float().eval()
        table.load_state_dict(dict(zip(table.state_dict(), earlier, strict=True)))
        lookups = (table(batch) for rows in self.rows for batch in in_order(rows))
        outputs = torch.cat([each.linear + each.pairs for each in lookups]).numpy()
        for chain in self.chains:
            chain.add_to(outputs / np.float32(self.unit))

    @torch.no_grad()
    def fold_into(self, table: EmbeddingTable) -> None:
        if self.posterior.samples and self._folded != self.sweeps:
            self._folded = self.sweeps
            folded = self.posterior.fold(self.probit, self.earlier, self.unit)
            table.bias[0], table.linear[:, 0], table.factors[:] = folded

    def state(self) -> dict[str, Any]:
        return {
            "sweeps": self.sweeps,
            "rows": sum(map(len, self.rows)),
            "parameters": torch.from_numpy(np.stack([each.parameters for each in self.chains])),
            "biases": [float(each.bias) for each in self.chains],
            "earlier": self.earlier,
            "posterior": self.posterior.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        if state["rows"] != sum(map(len, self.rows)):
            raise InputError("The checkpoint cannot be resumed with another train_on_validation.")
        if state["parameters"].shape != (len(self.chains), *self.chains[0].parameters.shape):
            raise InputError("The checkpoint cannot be resumed with another rank or history.")
        for chain, *own in zip(self.chains, state["parameters"], state["biases"], strict=True):
            chain.parameters[:], chain.bias, chain.sweeps = own[0].numpy(), own[1], state["sweeps"]
        vars(self.posterior).update({k: state["posterior"][k] for k in self.posterior.state()})
        if state["earlier"]:
            self.build_on(state["earlier"])
