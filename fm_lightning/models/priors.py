"""Choosing a BayesianFM's prior on the validation rows."""

import math

import torch
from torch import Tensor

from fm_lightning.bayes.sampler import Sampler
from fm_lightning.data.encoded import Encoded
from fm_lightning.data.loader import in_order
from fm_lightning.features.encoder import Encoder
from fm_lightning.models.search import choose_settings, first_guess, held_out_loss
from fm_lightning.nn.link import Link
from fm_lightning.nn.table import EmbeddingTable

FEW_ROWS = 40_000
TRIAL_RANKS, TRIAL_SWEEPS, TRIAL_BURN_IN = (10, 48), 50, 15
SLICES = 20
"""The validation rows are cut into this many, whose spread tells a gain from luck."""


def choose_prior(encoded: Encoded, encoder: Encoder, link: Link) -> float:
    """In proportion to the variance that the best penalty of a plain FM stands for.

    Each pair of fields adds its samples' noise, so many fields, or few rows, hold it down. Few
    rows are quick to sample, so there it is then raised for as long as a short run clearly gains.
    """
    rows = len(encoded.parts[0])
    others = {k: v for k, v in first_guess(encoded, encoder).items() if k != "l2_factors"}
    found = choose_settings(encoded, encoder, link, 16, 1024, others, effort=0.08)
    variance = 1 / (2 * found["l2_factors"] * rows)
    most = min(1, (8 / len(encoder.fields)) ** 4, (rows / FEW_ROWS) ** 2)
    prior = max(1e-3, min(most, 15 * variance))
    if rows < FEW_ROWS and len(encoded.parts[1]) >= SLICES and prior < 0.5:
        losses = _trial(encoded, encoder, link, prior)
        while prior < 0.5:
            gains = losses - (raised := _trial(encoded, encoder, link, min(1, 10 * prior)))
            if not gains.mean() > 2 * gains.std() / math.sqrt(len(gains)):
                break
            prior, losses = min(1, 10 * prior), raised
    return float(f"{prior:.2g}")


@torch.no_grad()
def _trial(encoded: Encoded, encoder: Encoder, link: Link, prior: float) -> Tensor:
    """The loss on each slice of the validation rows."""
    train, val, _ = encoded.parts
    sampler = Sampler([train], encoder.sizes, [], link, TRIAL_RANKS, prior, graded=False, seed=0)
    for sweep in range(TRIAL_SWEEPS):
        sampler.sweep(forget=sweep == TRIAL_BURN_IN)
    table = EmbeddingTable(encoder.sizes, TRIAL_RANKS[1], generator=torch.Generator()).eval()
    sampler.fold_into(table)
    slices = in_order(val, math.ceil(len(val) / SLICES))
    return torch.stack([held_out_loss(table, link, batch) for batch in slices])
