"""Many samples as one FM.

The mean of their predictions is itself an FM, with the samples' vectors side by side. Truncated
SVDs along the way keep that matrix narrow.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from fm_lightning.bayes.chain import Sample

SPARE = 32
"""Dimensions kept beyond the final rank, which later samples may yet promote."""
WATCHED_ROWS = 10_000


class Posterior:
    """Running sums over samples.

    Args:
        counts: How much each feature matters to the truncation.
        rank: That of the folded FM.
    """

    def __init__(self, counts: np.ndarray, rank: int) -> None:
        self.importance, self.rank = torch.from_numpy(counts + 1).float().sqrt()[:, None], rank
        self.clear()

    def clear(self) -> None:
        self.samples, self.bias = 0, 0.0
        self.linear = torch.zeros(len(self.importance), dtype=torch.float64)
        self.factors: list[Tensor] = []
        self.watched = torch.zeros(2, 1, dtype=torch.float64)
        """For some rows, the sums of their predictions and of their chances under a probit link."""

    def add(self, samples: Sequence[Sample]) -> None:
        """One from each chain. The first chain's is the one that gives chances."""
        for sample in samples:
            self.samples += 1
            self.bias += float(sample.bias)
            self.linear += torch.from_numpy(sample.linear)
            self.factors.append(torch.from_numpy(sample.factors))
        if sum(each.shape[1] for each in self.factors) > 2 * (self.rank + SPARE):
            self.factors = [self._truncated(torch.cat(self.factors, 1), self.rank + SPARE)]
        stride = len(samples[0].predictions) // WATCHED_ROWS + 1
        some = torch.from_numpy(np.stack([each.predictions[::stride] for each in samples]))
        chances = len(samples) * torch.special.ndtr(some[0])
        self.watched = self.watched + torch.stack([some.sum(0), chances])

    def _truncated(self, factors: Tensor, rank: int) -> Tensor:
        weighted = factors * self.importance
        _, directions = torch.linalg.eigh((weighted.T @ weighted).double())
        return factors @ directions[:, max(0, len(directions) - rank) :].flip(1).float()

    def fold(
        self, probit: bool, earlier: Sequence[Tensor], unit: float
    ) -> tuple[float, Tensor, Tensor]:
        """The mean's bias, weights and factors. A probit becomes the logit that fits it best.

        Args:
            earlier: Those of an FM that the samples add to, once it is divided by `unit`; or none.
        """
        bias, linear = self.bias / self.samples, self.linear / self.samples
        factors = torch.cat(self.factors, 1) / self.samples**0.5
        if earlier:
            bias, linear = bias + earlier[0].item() / unit, linear + earlier[1][:, 0] / unit
            factors = torch.cat([factors, earlier[2] / unit**0.5], 1)
        scale, shift = self._as_logit() if probit else (1.0, 0.0)
        factors = self._truncated(factors, self.rank) * scale**0.5
        padded = torch.nn.functional.pad(factors, (0, self.rank - factors.shape[1]))
        return bias * scale + shift, linear * scale, padded

    def _as_logit(self) -> tuple[float, float]:
        """Fitted to the posterior's own chances. The labels would overstate the scale."""
        predictions, chances = self.watched / self.samples
        inputs = torch.stack([predictions, torch.ones_like(predictions)], 1)
        start = line = inputs.new_tensor([1.7, 0])

        def loss(line: Tensor) -> Tensor:
            """A little ridge holds it near the textbook line."""
            fit = binary_cross_entropy_with_logits(inputs @ line, chances, reduction="sum")
            return fit + (line - start).square().sum() / 2

        for _ in range(20):  # Newton's method. From far off, a full step would overshoot.
            fitted = (inputs @ line).sigmoid()
            curvature = inputs.T @ (inputs * (fitted * (1 - fitted))[:, None]) + torch.eye(2)
            step = torch.linalg.solve(curvature, inputs.T @ (fitted - chances) + line - start)
            if step.norm() < 1e-6:
                break
            line = min((line - step / 2**halvings for halvings in (0, 1, 3, 6)), key=loss)
        return max(0, line[0].item()), line[1].item()

    def state(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("importance", "rank")}
