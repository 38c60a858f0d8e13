"""The settings that a gradient model starts from, given the shape of its data.

The constants did best on the validation rows of a dozen real tables, and pass `make sweep`.
"""

from typing import SupportsFloat

import numpy as np

from fm_lightning.data.module import DataModule
from fm_lightning.data.splits import TRAIN
from fm_lightning.features.encoder import Encoder
from fm_lightning.nn.table import START_SPREAD

PENALTIES = "l2_linear", "l2_factors"
MEMBERS, MOST_FEATURES = 5, 500_000
FEW_CELLS = 400_000
"""Up to this many in all training rows, a plain FM is quick enough for twice the members."""
FEW_FIELDS = 10
"""With more, the vectors start smaller and step more slowly, since each meets more others."""
WEIGHT_DECAY, SPREAD = 0.2, 0.07
"""For the dense layers and the first vectors, with several members."""
ROUGHNESS = {"ranges": 3.0}
"""A smooth number's own ranges start with higher penalties than its knots."""


def usual_settings(
    data: DataModule, encoder: Encoder, dense_rate: float | None
) -> dict[str, float]:
    """A penalty times the rows is a prior's precision, and more fields share the same signal.

    Args:
        dense_rate: The rate of the model's dense layers on a large log, if it has any.
    """
    encoded, fields = data.encoded(encoder), max(2, encoder.breadth)
    rows, clicks = encoded.events(TRAIN), encoded.evidence(TRAIN, data.task == "binary")
    large = data.is_large(cells := encoded.frequencies.sum().item())
    members = MEMBERS * (2 if dense_rate is None and rows * cells <= FEW_CELLS else 1)
    # Folds would part the click row of a count from its non-click row.
    one = large or encoded.counted or encoder.size > MOST_FEATURES or rows < members
    # A large log is at its best within an epoch or two, before its penalties have had time to rise.
    settings = {
        "members": 1 if one else members,
        "learning_rate": 0.1 if large else 0.2,
        "l2_linear": rounded(0.3 * fields**0.75 / rows),
        "l2_factors": rounded((2 if large else 0.15) * fields**1.25 / rows),
    }
    if dense_rate is None:
        return settings
    rate = min(dense_rate * clicks / 500, dense_rate if large else 6e-3)
    return settings | {"dense_learning_rate": rounded(rate), "dropout": 0.0 if large else 0.2}


def ranking_settings(data: DataModule) -> dict[str, float]:
    """They did best on the validation events of two real logs, with and without times."""
    events = data.sizes[TRAIN]
    penalties = {"l2_linear": rounded(0.1 / events), "l2_factors": rounded(4 / events)}
    return {"rank": 64, "learning_rate": 0.05} | penalties


def first_penalties(
    data: DataModule, encoder: Encoder, chosen: dict[str, float]
) -> dict[str, list[float]]:
    """Those of each level. The fewer clicks it has for each feature, the higher its vectors' is."""
    clicks = data.encoded(encoder).evidence(TRAIN, data.task == "binary")
    rough = np.array([ROUGHNESS.get(name, 1.0) for _, name in encoder.levels])
    sparse = np.sqrt(np.array(encoder.level_sizes) * 50 / clicks).clip(0.3, 10)
    factors = zip(PENALTIES, (rough, rough * sparse), strict=True)
    return {name: (chosen[name] * each).tolist() for name, each in factors if name in chosen}


def vector_pace(encoder: Encoder) -> float:
    return min(1.0, FEW_FIELDS / encoder.breadth)


def start_spread(encoder: Encoder, members: int) -> float:
    """Members that start further apart find pairs sooner, and gain more from their mean."""
    return SPREAD * vector_pace(encoder) ** 0.5 if members > 1 else START_SPREAD


def rounded(value: SupportsFloat) -> float:
    return float(f"{float(value):.2g}")
