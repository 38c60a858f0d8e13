"""The latent numbers behind labels of 0 and 1, under a probit link (Albert and Chib 1993)."""

import math

import numpy as np
import torch

ROOT_TWO = math.sqrt(2)
BELOW_ONE = 1 - 2**-24


def probit_errors(
    generator: np.random.Generator, predictions: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Each prediction less a normal draw around it that lies on its label's side of 0.

    The draws invert the normal distribution, in units of √2. Over five deviations out, where 32
    bits no longer can, a draw is the bound itself.
    """
    signs = torch.from_numpy(1 - 2 * labels)
    bounds = (signs * torch.from_numpy(predictions)).div_(ROOT_TWO)
    uniform = torch.from_numpy(generator.random(len(labels), np.float32))
    levels = uniform.sub_(1).mul_(bounds.erfc()).add_(1)
    draws = levels.clamp_(-BELOW_ONE, BELOW_ONE).erfinv_().clamp_(min=bounds)
    if (weights != 1).any():  # As the mean of that many draws would be.
        means = 1 / (math.sqrt(math.pi) * torch.special.erfcx(bounds))
        draws = means + (draws - means) * torch.from_numpy(np.where(weights, weights, 1)).rsqrt()
    return draws.mul_(signs).mul_(ROOT_TWO).numpy()
