"""The settings that follow the held-out rows, from epoch to epoch: penalties and learning rates."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fm_lightning.batch import Batch
from fm_lightning.data.splits import VAL
from fm_lightning.nn.optimizer import AdagradAdam
from fm_lightning.nn.sensitivity import Sensitivities, sensitivities
from fm_lightning.threads import on_one_thread
from fm_lightning.training.chain import BIAS_PRECISION, Chain
from fm_lightning.training.network import Network
from fm_lightning.training.penalties import level_terms, stepped
from fm_lightning.training.settings import PENALTIES, rounded
from fm_lightning.training.start import Start

RATES = "learning_rate", "dense_learning_rate"
"""Those of the optimizer's two groups."""
SLOWING = 0.6
RANKING_DECAY = 0.85
"""A ranking model's rate falls after every epoch, so that no held-out event moves a weight."""
CROWDING = 0.1, 0.3
"""A row's features step at once, so each feels this share of the curvature of all: for its
weight, and for its vector."""
LEAST_CURVATURE = 0.02
"""Where clicks are rarer than this, a step that suits the non-clicks overshoots at each click."""
BIAS_STEP = 0.2
"""As a share of Newton's step."""
SAMPLE_CELLS, SAMPLE_ROWS = 600_000, (2000, 20_000)
"""The penalties' step has that many cells, within those numbers of rows: other ones each time."""
MEASURED_ROWS, BATCH_CELLS = 100_000, 50_000


class Adapter:
    """It keeps the table's penalties and the optimizer's rates at the model's settings.

    Between epochs it moves those that were not given: the penalties by one step, and the rates
    down if the held-out loss has risen.
    """

    def __init__(
        self, model: Network, start: Start, optimizer: AdagradAdam, state: dict[str, Any]
    ) -> None:
        self.model, self.start, self.optimizer = model, start, optimizer
        self.slowdown, self.loss = state.get("slowdown", 1.0), state.get("loss", math.inf)
        self.earlier_penalties = state.get("earlier_penalties", {})
        """In a chain, those of the fit before."""
        self.sizes = torch.tensor(start.encoder.level_sizes) * model.members
        self.frequencies = start.encoded.frequencies
        self.cells = max(1.0, self.frequencies.sum().item())
        constant = torch.tensor(start.task.raw_constant)
        self.curvature = start.task.derivatives(constant, constant)[1].item()
        """That of a row's loss, where nothing is known of the row."""
        if start.folds:
            self.frequencies = start.folds.frequencies(start.encoder.size).flatten()
        self.chain = Chain(model, start, self.curvature) if model.is_chained else None

    def state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("slowdown", "loss", "earlier_penalties")}

    def set_rates(self) -> None:
        for group, name in zip(self.optimizer.param_groups, RATES, strict=True):
            chosen = self.model.chosen.get(name, 0.0) * self.slowdown
            chosen *= self.chain.dense_share if self.chain and name != RATES[0] else 1
            group["lr"] = self.model.given.get(name, chosen)

    def _set_charges(self, share: float, own_share: float) -> None:
        """With those factors on the given penalties, and on the fields' own."""
        model, own = self.model, self.model.field_penalties
        levels = [own.get(k) or [model.settings[k]] * len(self.sizes) for k in PENALTIES]
        shares = torch.tensor([own_share if k in own else share for k in PENALTIES])
        penalties = (shares * torch.tensor(levels).T).repeat_interleave(self.sizes, 0)
        model.table.set_penalties(penalties, self.frequencies)

    def set_penalties(self, share: float = 1.0) -> None:
        model, table, size = self.model, self.model.table, self.start.data.batch_size
        self._set_charges(share, self.chain.penalty_share if self.chain else share)
        # A step that has a feature at all has it in at least one row.
        met = self.frequencies.clamp(min=1 / size)
        for part, name in enumerate(PENALTIES):
            if name in model.field_penalties:
                crowding = CROWDING[part] * self.cells * max(self.curvature, LEAST_CURVATURE)
                curvatures = met * (2 * table.charges[:, part].cpu() + crowding) / model.members
                squares, rate = self.optimizer.adagrad()[0], model.settings["learning_rate"]
                table.limit_steps(part, squares, rate, curvatures)

    def begin_warm_start(self) -> None:
        """In a chain, move the penalties by the held-out rows, which are new to the weights."""
        if not (chain := self.chain):
            return
        model, self.earlier_penalties = self.model, self.model.field_penalties
        if self.start.data.holds_out:
            self._set_charges(1.0, chain.whole_share)
            with self._measuring():
                wanted = model.trainer.strategy.broadcast(self._next_penalties())
            model.field_penalties = chain.moved_towards(wanted)
        else:
            model.field_penalties = model.field_penalties | model.next_penalties
        chain.set_steps(self.optimizer.adagrad()[0], model.settings["learning_rate"])
        self._steady_bias()

    @contextmanager
    def _measuring(self) -> Iterator[None]:
        self.model.eval()
        with on_one_thread():  # So that their number makes no difference.
            yield
        self.model.train()

    def _steady_bias(self) -> None:
        squares, rate = self.optimizer.adagrad()[0], self.model.settings["learning_rate"]
        least = BIAS_PRECISION / self.start.data.batch_size if self.chain else 0
        squares[0].fill_((rate * max(least, self.curvature / BIAS_STEP)) ** 2)

    def adapt(self) -> None:
        model = self.model
        if self.start.log and self.start.data.holds_out:
            return self._slow_down(RANKING_DECAY)
        if self.chain and self.start.data.holds_out:
            return self._slow_down(self.chain.slowing)
        slows = model.adapts and not model.chosen.keys().isdisjoint(RATES)
        if not (self.start.data.holds_out and (slows or model.field_penalties)):
            return
        with self._measuring():
            loss = self._held_out_loss() if slows else self.loss
            penalties = self._next_penalties() if model.field_penalties else {}
        loss, model.field_penalties = model.trainer.strategy.broadcast((loss, penalties))
        if loss > self.loss:
            self._slow_down(SLOWING)
        self.loss = loss
        usual = {k: torch.tensor(v).log().mean().exp() for k, v in model.field_penalties.items()}
        model.chosen = model.chosen | {name: rounded(value) for name, value in usual.items()}
        self.set_penalties()
        if model.field_penalties:  # The wild first steps would slow the bias down for good.
            self._steady_bias()

    def _slow_down(self, factor: float) -> None:
        self.slowdown *= factor
        for group, name in zip(self.optimizer.param_groups, RATES, strict=True):
            group["lr"] *= factor if name in self.model.chosen else 1

    def _held_out(self, most: float, turn: int = 0) -> Iterator[Batch]:
        """Up to about so many rows, each for one member that does not train on it."""
        start, members = self.start, self.model.members
        if start.folds and start.cross_validates:
            rows, dealt = start.folds.rows, start.folds.left_out
        else:
            rows = start.data.as_logged(start.encoder, VAL)
            dealt = (torch.arange(len(rows) + -len(rows) % members) % len(rows)).view(-1, members)
        stride = math.ceil(dealt.numel() / most)
        for some in dealt[turn % stride :: stride].split(
            int(BATCH_CELLS / self.cells / members) + 1
        ):
            yield rows.deal(some).as_batch()

    @torch.no_grad()
    def _held_out_loss(self) -> float:
        model, total = self.model, 0.0
        for batch in self._held_out(MEASURED_ROWS):
            raw = model.raw_outputs(batch.to(model.device)).cpu()
            total += model.task.loss(raw, batch).item() * _weights(batch).sum().item()
        return total

    def _next_penalties(self) -> dict[str, list[float]]:
        model, (fewest, most) = self.model, SAMPLE_ROWS
        rows = min(most, max(fewest, SAMPLE_CELLS / self.cells))
        batches = list(self._held_out(rows, model.cursor.epoch))
        weights, labels = (
            torch.cat(list(map(_weights, batches))),
            torch.cat([it.labels for it in batches]),
        )
        if not weights.any():
            return model.field_penalties
        some = _joined([sensitivities(model.table, model.interact, batch) for batch in batches])
        slopes, curvatures = model.task.derivatives(some.raw, labels)

        levels = torch.bucketize(some.indices, self.sizes.cumsum(0), right=True)
        charges = model.table.charges.index_select(0, some.indices.to(model.device)).cpu()
        terms = level_terms(
            some, levels, len(self.sizes), charges, curvatures * weights / weights.mean()
        )
        # As log likelihoods: of single events, and for numbers with the noise that there is.
        weights = weights if self.start.encoded.counted else weights / weights.mean()
        if not model.task.logistic:
            weights = weights / (weights * slopes.square()).mean()
        judged, constant = (
            batches[0]._replace(labels=labels, weights=weights),
            model.task.raw_constant,
        )
        losses = [
            model.task.loss(it, judged) for it in (torch.full_like(some.raw, constant), some.raw)
        ]
        gain = float((losses[0] - losses[1]) * weights.sum())
        parts = [PENALTIES.index(name) for name in model.field_penalties]
        now = torch.tensor(list(model.field_penalties.values()), dtype=torch.float64).T
        names = [name for _, name in self.start.encoder.levels]
        later = stepped(now, names, terms[..., parts], slopes * weights, curvatures * weights, gain)
        return dict(zip(model.field_penalties, later.T.tolist(), strict=True))


def _weights(batch: Batch) -> Tensor:
    return torch.ones_like(batch.labels) if batch.weights is None else batch.weights


def _joined(parts: list[Sensitivities]) -> Sensitivities:
    """Only the last part may have fewer rows than the first."""
    size = len(parts[0].raw)
    shifted = (each._replace(rows=each.rows + at * size) for at, each in enumerate(parts))
    return Sensitivities._make(map(torch.cat, zip(*shifted, strict=True)))
