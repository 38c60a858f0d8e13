"""Ways to turn a row's vectors into one number."""

from torch import Tensor


def pairwise(vectors: Tensor) -> Tensor:
    """Sum the dot products of all pairs in O(slots × rank) (Rendle 2010).

    (rows, slots, rank) -> (rows,)
    """
    return 0.5 * (vectors.sum(1).square() - vectors.square().sum(1)).sum(1)
