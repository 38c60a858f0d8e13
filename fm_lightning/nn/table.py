"""The table: a weight and a vector for each feature. This is the kernels' definition."""

from collections.abc import Sequence
from itertools import accumulate
from itertools import pairwise as neighbours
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
        first = self.linear_only
        weights = embedding(batch.indices, self.linear, sparse=True).squeeze(2)
        # Rank 0 has nothing to look up, and PyTorch has no sparse gradient of that width.
        factors = self.factors if self.factors.shape[1] else self.factors.detach()
        vectors = embedding(batch.indices[:, first:], factors, sparse=True)
        penalty = self._penalty(batch, weights, vectors) if self.training else weights.new_zeros(())
        if batch.values is not None:
            weights = weights * batch.values
            vectors = vectors * batch.values[:, first:, None]
        bounds = [bound - first for bound in batch.bounds[first:]]
        fields = _sum_within_fields(vectors, bounds) if self.with_fields else vectors[:, :0]
        return Lookup(self.bias + weights.sum(1), pairwise(vectors), fields, penalty)

    def _penalty(self, batch: Batch, weights: Tensor, vectors: Tensor) -> Tensor:
        charges = batch.shares()[:, None] * self.inverse_frequency[batch.indices]
        if batch.values is not None:
            charges = charges * (batch.values != 0)
        linear = (charges * weights.square()).sum()
        factors = (charges[:, self.linear_only :] * vectors.square().sum(2)).sum()
        return self.l2_linear * linear + self.l2_factors * factors

    def train_fm(
        self, batch: Batch, task: Task, batch_size: int, squares: Sequence[Tensor], rate: float
    ) -> tuple[Tensor, Tensor]:
        """Take a plain FM's step on each `batch_size` rows, if the backend `fuses_steps`.

        Return the raw outputs and the mean penalty.
        """
        raise NotImplementedError

    @torch.no_grad()
    def step(self, squares: Sequence[Tensor], rate: float) -> None:
        """Take one Adagrad step along the last backward pass, and use its gradients up.

        Args:
            squares: The summed squares of past gradients, for each of `parameters()`.
        """
        for parameter, summed in zip(self.parameters(), squares, strict=True):
            if parameter.grad is not None:
                gradient = parameter.grad.to_sparse(1)
                adagrad_step(parameter, summed, gradient._indices()[0], gradient._values(), rate)
                parameter.grad = None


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


def _sum_within_fields(vectors: Tensor, bounds: Sequence[int]) -> Tensor:
    """(rows, slots, rank) -> (rows, fields, rank)"""
    if len(bounds) - 1 == vectors.shape[1]:
        return vectors
    widths = [stop - start for start, stop in neighbours(bounds)]
    return torch.stack([field.sum(1) for field in vectors.split(widths, 1)], 1)
