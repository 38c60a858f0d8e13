"""The table: a weight and a vector for each feature. This is the kernels' definition."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from fm_lightning.batch import Batch
from fm_lightning.nn.interactions import pairwise
from fm_lightning.nn.tasks import Task

START_SPREAD = 0.01
EPSILON = 1e-10


class Lookup(NamedTuple):
    """What a model gets from the table for a batch."""

    linear: Tensor
    """(rows,): b + Σ w_i x_i."""
    pairs: Tensor
    """(rows,): Σ_{i<j} <v_i, v_j> x_i x_j."""
    fields: Tensor
    """(rows, fields, rank): Σ x_i v_i within each field. No fields unless asked for."""
    penalty: Tensor
    """(): the batch's estimate of the L2 penalty. Zero outside training."""


class FieldSums(NamedTuple):
    """The features of each row, summed within each field."""

    weights: Tensor
    """(rows, fields): Σ w_i x_i."""
    vectors: Tensor
    """(rows, fields that have vectors, rank): Σ x_i v_i."""
    pairs: Tensor
    """(rows, fields): the pairs within a list. For any other field it is 0."""
    penalties: Tensor
    """(rows,): what the row is charged. Zeros outside training."""


class EmbeddingTable(nn.Module):
    """One table for all fields, whose step costs nothing for the rows it does not touch.

    The penalty is l2_linear Σ w_i² + l2_factors Σ ‖v_i‖² over all features. A batch charges
    each occurrence of feature i that feature's term divided by its frequency, which comes to
    the same on average.

    Args:
        sizes: Each field's number of features. Their rows follow each other in this order.
        linear_only: This many leading fields have weights but no vectors.
        with_fields: Whether a lookup returns each field's vector.
    """

    inverse_frequency: Tensor

    def __init__(
        self,
        sizes: Sequence[int],
        rank: int,
        linear_only: int = 0,
        with_fields: bool = False,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.sizes, self.linear_only, self.with_fields = list(sizes), linear_only, with_fields
        self.l2_linear = self.l2_factors = 0.0
        self.bias = nn.Parameter(torch.zeros(1))
        self.linear = nn.Parameter(torch.zeros(sum(sizes), 1))
        factors = torch.empty(sum(sizes), rank).normal_(std=START_SPREAD, generator=generator)
        self.factors = nn.Parameter(factors)
        self.register_buffer("inverse_frequency", torch.zeros(sum(sizes)), persistent=False)

    @staticmethod
    def width(rank: int) -> int:
        """How many numbers a vector takes in memory."""
        return rank

    def set_penalties(self, l2_linear: float, l2_factors: float, frequencies: Tensor) -> None:
        """The frequencies say how often each feature occurs in a training row, on average."""
        self.l2_linear, self.l2_factors = l2_linear, l2_factors
        self.inverse_frequency.copy_(torch.where(frequencies > 0, 1 / frequencies, 0))

    def grown_from(self, old: "EmbeddingTable") -> tuple[Tensor, Tensor]:
        """For each row, the smaller table's row for its value, and whether that was its own.

        A value that is new was unknown before, so it comes from its field's first row.
        """
        own = [torch.arange(now) < then for then, now in zip(old.sizes, self.sizes, strict=True)]
        starts = accumulate(old.sizes[:-1], initial=0)
        rows = [start + torch.arange(len(it)) * it for start, it in zip(starts, own, strict=True)]
        return torch.cat(rows), torch.cat(own)

    def gather(self, indices: Tensor, values: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The weights w_i x_i and the vectors v_i x_i of these features, outside training."""
        weights, vectors = self.linear[indices][..., 0], self.factors[indices]
        if values is None:
            return weights, vectors
        return weights * values, vectors * values[..., None]

    @torch.no_grad()
    def start_from(self, constant: float) -> None:
        """Predict a constant, and make the features that will never be trained neutral."""
        self.bias.fill_(constant)
        self.factors[self.inverse_frequency == 0] = 0
        self.factors[: sum(self.sizes[: self.linear_only])] = 0

    @torch.no_grad()
    def fill_unknown(self, start: int, frequencies: Tensor) -> None:
        """If a field's unknown feature is in no row, make it the mean of the field's features."""
        if not frequencies[0]:
            for each in (self.linear[start:], self.factors[start:]):
                each[0] = (frequencies / frequencies.sum()).to(each) @ each[: len(frequencies)]

    def forward(self, batch: Batch) -> Lookup:
        linear, pairs, fields, penalties = self.sum_rows(batch)
        penalty = (batch.shares() * penalties).sum() if self.training else linear.new_zeros(())
        return Lookup(self.bias + linear, pairs, fields, penalty)

    def sum_rows(self, batch: Batch) -> tuple[Tensor, ...]:
        """The parts of a `Lookup`, but without the bias, and with a penalty for each row."""
        weights, vectors, within, penalties = self.sum_fields(batch)
        fields = vectors if self.with_fields else vectors[:, :0]
        return weights.sum(1), pairwise(vectors) + within.sum(1), fields, penalties

    def sum_fields(self, batch: Batch) -> FieldSums:
        weights, vectors, penalties = self._look_up(batch.indices, batch.values, self.linear_only)
        singles = FieldSums(weights, vectors, torch.zeros_like(weights), penalties)
        if batch.lists is None:
            return singles
        indices, values, _, bounds = batch.lists.items()
        weights, vectors, penalties = self._look_up(indices[:, None], values[:, None], 0)
        items = torch.cat([weights, penalties[:, None], vectors.square().sum(2), vectors[:, 0]], 1)
        sums = torch.segment_reduce(items, "sum", offsets=bounds, unsafe=True)
        sums = sums.unflatten(0, batch.lists.starts.shape)
        (weights, penalties, squares), vectors = sums[..., :3].unbind(2), sums[..., 3:]
        return FieldSums(
            torch.cat([singles.weights, weights], 1),
            torch.cat([singles.vectors, vectors], 1),
            torch.cat([singles.pairs, 0.5 * (vectors.square().sum(2) - squares)], 1),
            singles.penalties + penalties.sum(1),
        )

    def _look_up(self, indices: Tensor, values: Tensor | None, first: int) -> tuple[Tensor, ...]:
        """Each cell's w_i x_i, its x_i v_i from the column `first` on, and each row's penalty."""
        weights = embedding(indices, self.linear, sparse=True).squeeze(2)
        # PyTorch has no sparse gradient for rank 0.
        factors = self.factors if self.factors.shape[1] else self.factors.detach()
        vectors = embedding(indices[:, first:], factors, sparse=True)
        penalties = weights.new_zeros(len(weights))
        if self.training:
            charges = self.inverse_frequency[indices] * (1 if values is None else values != 0)
            on_weights = (charges * weights.square()).sum(1)
            on_factors = (charges[:, first:] * vectors.square().sum(2)).sum(1)
            penalties = self.l2_linear * on_weights + self.l2_factors * on_factors
        if values is None:
            return weights, vectors, penalties
        return weights * values, vectors * values[:, first:, None], penalties

    def train_fm(
        self, batch: Batch, task: Task, batch_size: int, squares: Sequence[Tensor], rate: float
    ) -> tuple[Tensor, Tensor]:
        """Take a plain FM's step on each `batch_size` rows, on the Numba backend.

        Return the raw outputs, and each step's penalty times its batch's fullness.
        """
        raise NotImplementedError

    @torch.no_grad()
    def step(self, squares: Sequence[Tensor], rate: float) -> None:
        """Take one Adagrad step along the last backward pass, and use its gradients up.

        Args:
            squares: The summed squares of past gradients, for each of `parameters()`.
        """
        if (gradient := self.bias.grad) is not None:
            squares[0].addcmul_(gradient, gradient)
            self.bias.sub_(rate * gradient / (squares[0].sqrt() + EPSILON))
        for parameter, summed in zip((self.linear, self.factors), squares[1:], strict=True):
            if (gradient := parameter.grad) is not None:
                adagrad_step(parameter, summed, gradient._indices()[0], gradient._values(), rate)
        self.bias.grad = self.linear.grad = self.factors.grad = None


def adagrad_step(
    table: Tensor, squares: Tensor, rows: Tensor, gradients: Tensor, rate: float
) -> None:
    """Sum the gradients of each row that is named more than once, and step it.

    No shape here depends on the data, so a GPU never has to wait for the host. To that end a
    row is written once for each time that it is named, always with the same value.
    """
    rows, order = rows.sort(stable=True)
    run = (rows != rows.roll(1)).cumsum(0)
    run = run - run[0]
    lengths = torch.zeros_like(run).scatter_add_(0, run, torch.ones_like(run))
    sums = torch.segment_reduce(gradients[order], "sum", lengths=lengths, unsafe=True)[run]
    squares[rows] = updated = squares[rows] + sums.square()
    table[rows] = table[rows] - rate * sums / (updated.sqrt() + EPSILON)
