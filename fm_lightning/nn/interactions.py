"""Ways to turn a row's vectors into one number."""

from collections.abc import Sequence
from itertools import pairwise as neighbours

from torch import Tensor, nn

from fm_lightning.nn.dropout import Dropout


def pairwise(vectors: Tensor) -> Tensor:
    """Sum the dot products of all pairs in O(slots × rank) (Rendle 2010).

    (rows, slots, rank) -> (rows,)
    """
    return 0.5 * (vectors.sum(1).square() - vectors.square().sum(1)).sum(1)


class MLP(nn.Sequential):
    """ReLU layers over the fields' vectors side by side (Guo et al. 2017).

    (rows, fields, rank) -> (rows,)
    """

    def __init__(self, inputs: int, hidden: Sequence[int], dropout: float) -> None:
        widths = [inputs, *hidden]
        layers: list[nn.Module] = [nn.Flatten()]
        for before, after in neighbours(widths):
            layers += [nn.Linear(before, after), nn.ReLU(inplace=True), Dropout(dropout)]
        super().__init__(*layers, nn.Linear(widths[-1], 1, bias=False), nn.Flatten(0))
