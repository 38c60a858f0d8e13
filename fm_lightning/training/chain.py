"""Steps for a warm start, with which a chain of them comes near one fit on all their rows.

As in a Kalman filter, a weight's step is its gradient over the precision that it has by now, so
one epoch moves it as far as its new rows outweigh its prior and its earlier rows. The constants
did best on generated days, and on real tables cut into days.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from fm_lightning.data.encoded import Encoded
from fm_lightning.data.splits import TRAIN
from fm_lightning.training.network import Network
from fm_lightning.training.settings import PENALTIES, start_spread, vector_pace
from fm_lightning.training.start import Start
from fm_lightning.training.warm_start import FADING

Penalties = dict[str, list[float]]
MOST_PRECISION = 0.45
"""That of new vectors' prior, over fields^1.25. One day may be too few rows to show any pairs, and
the penalties that it chose would then keep all later days from finding them."""
TRUST = 0.15
"""The penalties' logarithms take this share of the step that one fit's rows ask for."""
CLICKS_FOR_AN_EPOCH = 200
BIAS_PRECISION = 50
"""That of the bias before a fit's rows, by which the logit drifts about 0.14 from day to day."""


def most_epochs(encoded: Encoded, logistic: bool) -> float:
    """Each epoch counts the rows once more, so one beyond the first needs clicks to back it."""
    return 1 + encoded.evidence(TRAIN, logistic) / CLICKS_FOR_AN_EPOCH


class Chain:
    """`curvature` is that of a row's loss."""

    def __init__(self, model: Network, start: Start, curvature: float) -> None:
        assert model.experience
        self.model, self.start, self.experience = model, start, model.experience
        self.rows, self.curvature = start.encoded.events(TRAIN), curvature
        self.spread = start_spread(model.encoder, model.members)
        self.whole_share = self.experience.prior_rows / self.experience.rows
        """The factor that the chosen penalties would have in one fit on all the chain's rows."""
        self.penalty_share = min(1, (1 - FADING) * self.experience.prior_rows / self.rows)
        """That in this fit. The weights hold their prior already, but for what has faded."""
        self.dense_share = (self.rows / self.experience.rows) ** 0.5
        """The factor on the chosen rate of the dense layers."""
        self.slowing = 1 - 1 / most_epochs(start.encoded, start.task.logistic)
        """The factor on the rates after each epoch, with which all epochs add up to that many."""

    def moved_towards(self, wanted: Penalties) -> Penalties:
        """The penalties for this fit, given those that its held-out rows ask for."""
        later = {
            name: [now * (goal / now) ** TRUST for now, goal in zip(own, wanted[name], strict=True)]
            for name, own in self.model.field_penalties.items()
        }
        if PENALTIES[1] in later and self._has_collapsed:
            precision = MOST_PRECISION * self.model.encoder.breadth**1.25
            most = precision / (2 * self.experience.prior_rows)
            later[PENALTIES[1]] = [min(each, most) for each in later[PENALTIES[1]]]
        return later

    def set_steps(self, squares: Sequence[Tensor], rate: float) -> None:
        """Replace Adagrad's squares."""
        model = self.model
        for name, penalties in model.field_penalties.items():
            precisions = self._precisions(part := PENALTIES.index(name), penalties, done=0.5)
            # A row's features all step for the same error, so many fields take smaller steps.
            precisions /= vector_pace(model.encoder) ** 0.5
            squares[1 + part].zero_()
            rows_in_step = self.start.data.batch_size * model.members
            model.table.limit_steps(part, squares, rate, precisions / rows_in_step)

    @torch.no_grad()
    def adjust_weights(self, earlier: Penalties) -> None:
        """Scale them to where they would be, had the earlier fits had this one's penalties."""
        table, collapsed = self.model.table, self._has_collapsed
        for name, penalties in earlier.items():
            if (part := PENALTIES.index(name)) == 0 or not collapsed:
                old = self._precisions(part, penalties, done=0)
                new = self._precisions(part, self.model.field_penalties[name], done=0)
                (table.linear, table.factors)[part].mul_((old / new)[:, None].to(table.bias))
        if collapsed:
            self._revive_vectors()

    def _revive_vectors(self) -> None:
        """Vectors that have all shrunk to nothing have no gradient, so they start anew."""
        model, encoder = self.model, self.model.encoder
        used = self.start.encoded.frequencies > 0
        used[: sum(encoder.sizes[: encoder.linear_only])] = False
        generator = torch.Generator().manual_seed(model.cursor.seed)
        noise = self.spread * torch.randn(model.table.factors.shape, generator=generator)
        noise *= used.repeat_interleave(model.members)[:, None]
        model.table.factors.add_(noise.to(model.table.factors))

    def _precisions(self, part: int, penalties: list[float], done: float) -> Tensor:
        """Each table row's, from its prior and its rows, once that share of this fit is `done`."""
        encoder, (counts, _, prior_rows) = self.model.encoder, self.experience
        counts = (counts - (1 - done) * self.start.encoded.frequencies * self.rows).clamp(min=0)
        if part:  # A row teaches a vector as much as the other fields' vectors are long.
            squares = self._squares + self._has_collapsed * self.spread**2
            counts *= (squares.sum() - squares).repeat_interleave(torch.tensor(encoder.sizes))
        priors = torch.tensor(penalties).repeat_interleave(torch.tensor(encoder.level_sizes))
        precisions = 2 * prior_rows * priors + self.curvature * counts
        return precisions.repeat_interleave(self.model.members)

    @property
    def _has_collapsed(self) -> bool:
        return bool(self._squares.sum() < self.spread**2)

    @cached_property
    def _squares(self) -> Tensor:
        """For each field, the mean square of one number in a row's vector, as this fit found it."""
        squares = self.model.table.factors.detach().square().mean(1).cpu().float().nan_to_num()
        squares = self.start.encoded.frequencies * squares.view(-1, self.model.members).mean(1)
        return torch.stack([each.sum() for each in squares.split(self.model.encoder.sizes)])
