"""The Markov chain (Freudenthaler, Schmidt-Thieme and Rendle 2011)."""

from typing import NamedTuple

import numpy as np

from fm_lightning.bayes.design import Design
from fm_lightning.kernels.gibbs import add_block, draw_block, probit_errors

START_SPREAD = 0.1
OVERSHOOT = 0.6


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
        self.parameters[0] = 0
        self.bias, self.sweeps = 0.0, 0
        self.known: np.ndarray | float = 0.0
        """What an earlier model adds to each row's prediction."""
        self._sums = [
            np.empty((1 + rank, len(block.weights)), np.float32) for block in design.blocks
        ]
        self._unheld = np.ones(shape[1], bool)
        for block in design.blocks:
            self._unheld[block.columns] = False

    def sweep(self) -> Sample:
        """Draw everything once. Return the state before, whose sums it needs anyway."""
        design, parameters, weights = self.design, self.parameters, self.design.weights
        self.sweeps += 1
        generator = np.random.default_rng([self.seed, self.sweeps])
        totals = np.zeros((len(parameters), len(weights)), np.float32)
        for block, values, sums in zip(design.blocks, design.values, self._sums, strict=True):
            add_block(block, values, parameters, sums, totals)
        predictions = self.bias + totals[0] + 0.5 * np.einsum("kr,kr->r", totals[1:], totals[1:])
        predictions += self.known
        sample = Sample(*self._over_the_table(), predictions)

        if self.probit:
            errors, precision = probit_errors(generator, predictions, self.targets, weights), 1.0
        else:
            errors = predictions - self.targets
            squares = (weights * errors**2).sum(dtype=float)
            precision = generator.gamma((1 + weights.sum(dtype=float)) / 2, 2 / (1 + squares))
        total = weights.sum(dtype=float)
        step = generator.normal(
            -(weights * errors).sum(dtype=float) / total, (precision * total) ** -0.5
        )
        self.bias += step
        errors += np.float32(step)

        means, precisions = self._draw_priors(generator)
        normals = generator.standard_normal(parameters.shape, np.float32)
        for block, values, sums in zip(design.blocks, design.values, self._sums, strict=True):
            draw_block(
                block, values, parameters, sums, totals, errors,
                weights, precision, means, precisions, normals, OVERSHOOT,
            )  # fmt: skip
        parameters[:, self._unheld] = means[:, self._unheld]
        return sample

    def _draw_priors(self, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        sizes = self.design.group_sizes
        starts, held = sizes.cumsum() - sizes, self.parameters * ~self._unheld
        counts = np.add.reduceat(~self._unheld, starts, dtype=int)
        sums, squares = (np.add.reduceat(each, starts, 1, float) for each in (held, held**2))
        centres = sums / (counts + 1)
        precisions = generator.gamma((1 + counts) / 2, 2 / (self.rates + squares - sums * centres))
        means = generator.normal(centres, (precisions * (counts + 1)) ** -0.5)
        return means.repeat(sizes, 1), precisions.repeat(sizes, 1)

    def _over_the_table(self) -> tuple[float, np.ndarray, np.ndarray]:
        design = self.design
        # A history goes into its owner's vector, and the pairs within it into the weight.
        summed = design.expansion @ self.parameters.T
        linear, vectors = summed[:, 0], summed[:, 1:]
        linear += ((vectors**2).sum(1) - design.squared @ (self.parameters[1:] ** 2).sum(0)) / 2
        # So does what a field's mean vector adds, which leaves far less for the SVD to keep.
        means = design.averaging @ vectors
        own, all_fields = means.repeat(design.sizes, 0), means.sum(0)
        vectors = vectors - own
        linear += (vectors * (all_fields - own)).sum(1)
        return self.bias + float(all_fields @ all_fields - (means**2).sum()) / 2, linear, vectors
