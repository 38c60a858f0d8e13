"""One step of each field's penalties towards a lower loss on held-out rows.

Lowering a penalty by the factor exp(d) makes a parameter grow by about d × give of itself. Its
give is the share of its curvature that comes from the penalty, and not from its training rows.
So the held-out outputs are about linear in the d of all levels, and one Gauss-Newton step finds
them, with no trial runs. A normal prior keeps that step small where the rows say little.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, cg
from torch import Tensor

from fm_lightning.nn.sensitivity import Sensitivities

OWN, ALIKE, COMMON = 0.8, 0.3, 0.5
"""The prior's deviations for the parts of d: a level's own, its name's, and that of all."""
PRICES, NEAR = (0.2, 2.5), 0.3
"""What a level pays, in the summed loss, for each unit by which its logarithm differs from that
of its like. Within about NEAR, it pays less. Among many useless fields some look useful by chance,
and without a price those would be freed, and flatter the validation metrics."""
LONGEST = 1.0


def level_terms(
    some: Sensitivities, levels: Tensor, count: int, charges: Tensor, curvatures: Tensor
) -> Tensor:
    """(rows, levels, 2): each output's derivative in the d of each level's weights and vectors.

    Args:
        levels: Each cell's level, of `count`.
        charges: Each cell's, as in the table.
        curvatures: The second derivative of each row's loss.
    """

    def summed(cells: Tensor, targets: Tensor, length: int) -> Tensor:
        return torch.stack([torch.bincount(targets, each, length) for each in cells.T], 1)

    bends = summed(some.slopes.square() * curvatures[some.rows, None], levels, count)
    of_rows = (bends / summed(some.norms, levels, count)).index_select(0, levels)
    give = (2 * charges / (2 * charges + of_rows)).nan_to_num()
    places = some.rows * count + levels
    return summed(some.slopes * give, places, len(some.raw) * count).unflatten(0, (-1, count))


def stepped(
    penalties: Tensor,
    names: Sequence[str],
    terms: Tensor,
    slopes: Tensor,
    curvatures: Tensor,
    gain: float,
) -> Tensor:
    """The next penalties: (levels, parts).

    Args:
        names: The levels' names. Levels of one name, such as all trends, tend to move together.
        terms: (rows, levels, parts), from `level_terms`.
        slopes: The first derivative of each row's loss, and `curvatures` the second.
        gain: By how much the summed loss beats a constant's. Beside much, chance matters little.
    """
    alike = torch.nn.functional.one_hot(torch.from_numpy(np.unique(names, return_inverse=True)[1]))
    alike, logs = alike.double(), penalties.log()
    apart = logs - alike / alike.sum(0) @ (alike.T @ logs)
    price = np.clip(PRICES[1] * penalties.numel() / max(gain, 1), *PRICES)
    spring = float(price) / (apart.abs() + NEAR)
    own = (spring + OWN**-2).rsqrt()
    expected = apart * spring * own.square()
    shared = torch.cat([ALIKE * alike, torch.full((len(names), 1), COMMON)], 1)

    terms, slopes, curvatures = terms.double(), slopes.double(), curvatures.double()
    terms = terms - torch.tensordot(curvatures / curvatures.sum(), terms, 1)  # The bias follows.
    slopes = slopes + curvatures * torch.tensordot(terms, expected, 2)
    design = torch.cat([own * terms, (terms.mT @ shared).mT], 1).flatten(1)

    def curved(step: np.ndarray) -> np.ndarray:
        return step + ((design @ torch.from_numpy(step) * curvatures) @ design).numpy()

    hessian = LinearOperator((design.shape[1],) * 2, curved, dtype=float)
    solution, _ = cg(hessian, (-slopes @ design).numpy(), maxiter=200)
    parts = torch.from_numpy(solution).view(-1, logs.shape[1])
    step = expected + own * parts[: len(names)] + shared @ parts[len(names) :]
    return (logs - step.nan_to_num().clamp(-LONGEST, LONGEST)).exp()
