"""The table: a weight and a vector for each feature. This is the kernels' definition."""

from collections.abc import Sequence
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

    The penalty is Σ l2_linear_i w_i² + Σ l2_factors_i ‖v_i‖² over all features. A batch charges
    each occurrence of feature i that feature's terms divided by its frequency, which comes to
    the same on average.

    Args:
        sizes: Each field's number of features. Their rows follow each other in this order.
        linear_only: This many leading fields have weights but no vectors.
        with_fields: Whether a lookup returns each field's vector.
        members: How many models lie side by side. Each feature has a row for each, in a run.
    """

    charges: Tensor
    """(table rows, 2): what an occurrence costs, for w² and for ‖v‖²."""

    def __init__(
        self,
        sizes: Sequence[int],
        rank: int,
        linear_only: int = 0,
        with_fields: bool = False,
        members: int = 1,
    ) -> None:
        super().__init__()
        self.sizes = sizes = [size * members for size in sizes]
        self.linear_only, self.with_fields, self.members = linear_only, with_fields, members
        self.pace = 1.0
        """The vectors' learning rate, over that of the weights."""
        self.bias = nn.Parameter(torch.zeros(1))
        self.linear = nn.Parameter(torch.zeros(sum(sizes), 1))
        self.factors = nn.Parameter(torch.empty(sum(sizes), rank).normal_(std=START_SPREAD))
        self.register_buffer("charges", torch.zeros(sum(sizes), 2), persistent=False)

    @staticmethod
    def width(rank: int) -> int:
        """How many numbers a vector takes in memory."""
        return rank

    def set_penalties(self, penalties: Tensor, frequencies: Tensor) -> None:
        """Set the charges in place, where a CUDA graph finds them too.

        Args:
            penalties: (table rows, 2), or (2,) for all: l2_linear and l2_factors.
            frequencies: How often each row's feature occurs in a training row, on average.
        """
        self.charges.copy_(penalties * torch.where(frequencies > 0, 1 / frequencies, 0)[:, None])

    @torch.no_grad()
    def limit_steps(
        self, part: int, squares: Sequence[Tensor], rate: float, curvatures: Tensor
    ) -> None:
        """Raise Adagrad's squares until no step exceeds its gradient over its row's curvature.

        Left alone, a feature's first step is the whole rate, however little speaks for it.

        Args:
            part: 0 for the weights, and 1 for the vectors.
        """
        least = (rate * (self.pace if part else 1) * curvatures).square()
        squares[1 + part].clamp_(min=least[:, None].to(self.bias))

    def gather(self, indices: Tensor, values: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The weights w_i x_i and the vectors v_i x_i of these features, outside training."""
        weights, vectors = embedding(indices, self.linear)[..., 0], embedding(indices, self.factors)
        if values is None:
            return weights, vectors
        return weights * values, vectors * values[..., None]

    @torch.no_grad()
    def start_from(self, constant: float, frequencies: Tensor, spread: float) -> None:
        """Predict a constant, and make the features that will never be trained neutral."""
        self.bias.fill_(constant)
        self.factors.mul_(spread / START_SPREAD)[frequencies.to(self.bias.device) == 0] = 0
        self.factors[: sum(self.sizes[: self.linear_only])] = 0

    @torch.no_grad()
    def fill_unknown(self, start: int, frequencies: Tensor) -> None:
        """If a field's unknown feature is in no row, make it the mean of the field's features."""
        if not frequencies[0]:
            for each in (self.linear, self.factors):
                own = each.unflatten(0, (-1, self.members))[start : start + len(frequencies)]
                own[0] = torch.tensordot((frequencies / frequencies.sum()).to(each), own, 1)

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
            charges = self.charges[indices] * (1 if values is None else values[..., None] != 0)
            penalties = (charges[..., 0] * weights.square()).sum(1)
            penalties = penalties + (charges[:, first:, 1] * vectors.square().sum(2)).sum(1)
        if values is None:
            return weights, vectors, penalties
        return weights * values, vectors * values[:, first:, None], penalties

    def train_fm(
        self, batch: Batch, task: Task, batch_size: int, squares: Sequence[Tensor], rate: float
    ) -> tuple[Tensor, Tensor]:
        """Take a plain FM's step on each `batch_size` rows, on a backend with kernels.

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
        for each, summed, pace in (
            (self.linear, squares[1], 1),
            (self.factors, squares[2], self.pace),
        ):
            if (gradient := each.grad) is not None:
                adagrad_step(each, summed, gradient._indices()[0], gradient._values(), rate * pace)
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
