"""Steps for a warm start, with which a chain of them comes near one fit on all their rows.

As in a Kalman filter, a weight's step is its gradient over the precision that it has by now, so
one epoch moves it as far as its new rows outweigh its earlier ones. The constants did best on
generated days, and on real tables cut into days.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fm_lightning.data.splits import TRAIN
from fm_lightning.training.network import Network
from fm_lightning.training.settings import PENALTIES, start_spread, vector_pace
from fm_lightning.training.start import Start

MOST_PRECISION = 0.9
"""That of the vectors' prior, over fields^1.25. One day may be too few rows to show any pairs, and
the penalties that it chose would then keep all later days from finding them."""


class Chain:
    def __init__(self, model: Network, start: Start) -> None:
        assert model.experience
        self.model, self.start, self.experience = model, start, model.experience
        self.rows = start.encoded.events(TRAIN)
        self.penalty_share = self.experience.prior_rows / self.experience.rows
        self.dense_share = (self.rows / self.experience.rows) ** 0.5
        """The factors on the chosen penalties, and on the chosen rate of the dense layers."""

    def set_steps(self, squares: Sequence[Tensor], rate: float, curvature: float) -> None:
        """Replace Adagrad's squares. `curvature` is that of a row's loss."""
        model, (counts, _, prior_rows) = self.model, self.experience
        if vectors := model.field_penalties.get(PENALTIES[1]):
            most = MOST_PRECISION * model.encoder.breadth**1.25 / (2 * prior_rows)
            model.field_penalties[PENALTIES[1]] = [min(each, most) for each in vectors]
        halfway = counts - self.start.encoded.frequencies * self.rows / 2
        sizes = torch.tensor(model.encoder.level_sizes)
        for name, penalties in model.field_penalties.items():
            part = PENALTIES.index(name)
            precisions = 2 * prior_rows * torch.tensor(penalties).repeat_interleave(sizes)
            precisions += curvature * halfway * (self._others() if part else 1)
            # A row's features all step for the same error, so many fields take smaller steps.
            precisions = precisions.repeat_interleave(model.members)
            precisions /= vector_pace(model.encoder) ** 0.5
            squares[1 + part].zero_()
            rows_in_step = self.start.data.batch_size * model.members
            model.table.limit_steps(part, squares, rate, precisions / rows_in_step)

    @torch.no_grad()
    def revive_vectors(self) -> None:
        """Vectors that have all shrunk to nothing have no gradient, so they start anew."""
        model, encoder = self.model, self.model.encoder
        if self._others() < (spread := start_spread(encoder, model.members)) ** 2:
            used = self.start.encoded.frequencies > 0
            used[: sum(encoder.sizes[: encoder.linear_only])] = False
            generator = torch.Generator().manual_seed(model.cursor.seed)
            noise = spread * torch.randn(model.table.factors.shape, generator=generator)
            noise *= used.repeat_interleave(model.members)[:, None]
            model.table.factors.add_(noise.to(model.table.factors))

    def _others(self) -> float:
        """The mean square of one number in the sum of a row's vectors."""
        squares = self.model.table.factors.detach().square().mean(1).cpu().float().nan_to_num()
        return float(self.start.encoded.frequencies @ squares.view(-1, self.model.members).mean(1))
