"""The Markov chain (Freudenthaler, Schmidt-Thieme and Rendle 2011)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import ndtri

from fm_lightning.backends.numba.gibbs import Priors, RowState, draw_block
from fm_lightning.backends.numba.moments import add_block
from fm_lightning.backends.numba.vectors import LANES, ZERO, aligned
from fm_lightning.bayes.design import Design
from fm_lightning.bayes.probit import probit_errors

START_SPREAD = 0.1
OVERSHOOT = 0.6
CERTAIN = 1e20
"""The precision of a prior that holds a parameter at its mean."""
CORRECTION = 0.3
"""The scale of a warm start's priors. At 1, a day's noise outweighs what it adds."""


class Sample(NamedTuple):
    """An FM over the table's own rows, and its predictions for the design's rows."""

    bias: float
    linear: np.ndarray
    factors: np.ndarray
    predictions: np.ndarray


class Chain:
    """Each field has a normal prior for its weights and for each dimension of its vectors.

    Their means and precisions are drawn too. `prior` is the rate of the Gamma prior on the
    factors' precisions: the lower it is, the more readily interactions are shrunk to nothing.
    Its root, up to 1, is the rate for the weights.

    Args:
        targets: Labels of 0 and 1 for a probit link or, with `probit` off, standardized numbers.
    """

    def __init__(
        self, design: Design, targets: np.ndarray, probit: bool, rank: int, prior: float, seed: int
    ) -> None:
        self.design, self.targets, self.probit, self.seed = design, targets, probit, seed
        self.rates = np.array([min(1, prior) ** 0.5] + [prior] * rank)[:, None]
        shape = 1 + rank, design.expansion.shape[1]
        spread = START_SPREAD * min(1, prior) ** 0.25
        self.parameters = np.random.default_rng(seed).normal(0, spread, shape).astype(np.float32)
        self.parameters[0] = self.parameters[:, : design.unpaired] = 0
        self.sweeps, mean = 0, np.average(targets, weights=design.weights)
        self.bias = float(ndtri(mean)) if probit else 0.0
        """It starts at the click rate. From 0, a low one would take hundreds of sweeps."""
        self.least_precision = probit * 40 / max(1, design.total_weight * min(mean, 1 - mean))
        """Ids can separate a handful of clicks, and their weights' variance would then run away."""
        self.known: np.ndarray | float = 0.0
        """What an earlier model adds to each row's prediction."""
        self._totals = aligned(rank // LANES + 1, len(targets), LANES)
        self._unheld = np.ones(shape[1], bool)
        for block in design.blocks:
            self._unheld[block.columns] = False

    def add_to(self, known: np.ndarray) -> None:
        """Sample only a correction to an earlier model's predictions, which is likely small."""
        self.known, self.rates = known, self.rates * CORRECTION**2
        if not self.sweeps:
            self.bias, self.parameters = 0.0, self.parameters * np.float32(CORRECTION)

    def begin_sweep(self, threads: int) -> tuple[Sample, Callable[[int], None]]:
        """The present state, whose sums a sweep needs anyway, and the call that draws the next.

        That call is most of the work. It takes a number of threads too.
        """
        design, parameters = self.design, self.parameters
        self.sweeps += 1
        generator = np.random.default_rng([self.seed, self.sweeps])
        table = _added_up(design.expansion, design.squared, parameters.T)
        entities = _added_up(*design.members, table)
        sums = list(map(in_chunks, np.split(entities, design.block_starts)))
        predictions = np.empty(len(self.targets), np.float32)
        for at, block in enumerate(design.blocks):
            add_block(ZERO, threads, block, sums[at], (predictions, self._totals), at == 0)
        predictions += np.float32(self.bias) + self.known
        sample = Sample(*self._centred(table), predictions)

        errors, precision = self._draw_errors(generator, predictions)
        rows = RowState(self._totals, errors, design.weights)
        means, precisions = self._draw_priors(generator)
        normals = generator.standard_normal(parameters.shape, np.float32)
        priors = Priors(precision, means, precisions, normals, OVERSHOOT)

        def draw(threads: int) -> None:
            for block, (_, own) in zip(design.blocks, sums, strict=True):
                draw_block(
                    threads, block, own, rows, parameters, priors, block is design.blocks[-1]
                )
            parameters[:, self._unheld] = means[:, self._unheld]

        return sample, draw

    def _draw_errors(
        self, generator: np.random.Generator, predictions: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Each row's error once a new bias is drawn, and the noise's precision."""
        weights, total = self.design.weights, self.design.total_weight
        if self.probit:
            errors, precision = probit_errors(generator, predictions, self.targets, weights), 1.0
        else:
            errors = predictions - self.targets
            squares = (weights * errors**2).sum(dtype=float)
            precision = generator.gamma((1 + total) / 2, 2 / (1 + squares))
        mean = (weights * errors).sum(dtype=float) / total
        step = generator.normal(-mean, (precision * total) ** -0.5)
        self.bias += step
        return errors + np.float32(step), precision

    def _draw_priors(self, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        sizes = self.design.group_sizes
        starts, held = sizes.cumsum() - sizes, self.parameters * ~self._unheld
        counts = np.add.reduceat(~self._unheld, starts, dtype=int)
        sums, squares = (np.add.reduceat(each, starts, 1, float) for each in (held, held**2))
        centres = sums / (counts + 1)
        precisions = generator.gamma((1 + counts) / 2, 2 / (self.rates + squares - sums * centres))
        precisions[0] = precisions[0].clip(min=self.least_precision)
        means = generator.normal(centres, (precisions * (counts + 1)) ** -0.5)
        means, precisions = means.repeat(sizes, 1), precisions.repeat(sizes, 1)
        means[1:, : self.design.unpaired], precisions[1:, : self.design.unpaired] = 0, CERTAIN
        return means, precisions

    def _centred(self, table: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The same FM with each field's mean vector moved into the weights and the bias.

        That leaves far less for the SVD to keep.
        """
        means = self.design.averaging @ table[:, 1:]
        own, all_fields = means.repeat(self.design.sizes, 0), means.sum(0)
        vectors = table[:, 1:] - own
        linear = table[:, 0] + np.einsum("fk,fk->f", vectors, all_fields - own)
        return self.bias + float(all_fields @ all_fields - (means**2).sum()) / 2, linear, vectors


def in_chunks(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of (count, 1 + rank): column 0, and the others as (chunks, count, LANES) with 0 for it."""
    chunks = aligned(-(-sums.shape[1] // LANES), len(sums), LANES)
    chunks[-1] = 0
    for at, chunk in enumerate(chunks):
        chunk[:, : sums.shape[1] - at * LANES] = sums[:, at * LANES : (at + 1) * LANES]
    chunks[0, :, 0] = 0
    return sums[:, 0].copy(), chunks


def _added_up(
    amounts: sparse.csr_array, squares: sparse.csr_array, single: np.ndarray
) -> np.ndarray:
    """Sets of features as one feature each: vectors add up, and pairs within go into the weight.

    (features, 1 + rank) -> (sets, 1 + rank)
    """
    summed = amounts @ single
    whole, apart = (np.einsum("fk,fk->f", each[:, 1:], each[:, 1:]) for each in (summed, single))
    summed[:, 0] += (whole - squares @ apart) / 2
    return summed
