"""Choosing a BayesianFM's prior on the validation rows."""

import torch

from fm_lightning.bayes.sampler import Sampler
from fm_lightning.data.encoded import Encoded
from fm_lightning.features.encoder import Encoder
from fm_lightning.models.search import choose_settings, first_guess, validation_loss
from fm_lightning.nn.link import Link
from fm_lightning.nn.table import EmbeddingTable

FEW_ROWS = 40_000
TRIAL_RANKS = 10, 48


def choose_prior(encoded: Encoded, encoder: Encoder, link: Link) -> float:
    """In proportion to the variance that the best penalty of a plain FM stands for.

    Each pair of fields adds its samples' noise, so many fields, or few rows, hold it down. Few
    rows are quick to sample, so there it is then raised for as long as a short run gains.
    """
    rows = len(encoded.parts[0])
    others = {k: v for k, v in first_guess(encoded, encoder).items() if k != "l2_factors"}
    found = choose_settings(encoded, encoder, link, 16, 1024, others, effort=0.08)
    variance = 1 / (2 * found["l2_factors"] * rows)
    most = min(1, (8 / len(encoder.fields)) ** 4, (rows / FEW_ROWS) ** 2)
    prior = max(1e-3, min(most, 15 * variance))
    if rows < FEW_ROWS and prior < 0.5:
        loss = _trial(encoded, encoder, link, prior)
        while prior < 0.5 and (raised := _trial(encoded, encoder, link, min(1, 10 * prior))) < loss:
            prior, loss = min(1, 10 * prior), raised
    return float(f"{prior:.2g}")


@torch.no_grad()
def _trial(encoded: Encoded, encoder: Encoder, link: Link, prior: float) -> float:
    """The validation loss of a short run."""
    train, val, _ = encoded.parts
    sampler = Sampler([train], encoder.sizes, [], link, TRIAL_RANKS, prior, graded=False, seed=0)
    sweeps = min(150, max(50, 10**6 // len(train)))  # Fewer rows take longer to show their pairs.
    for sweep in range(sweeps):
        sampler.sweep(forget=sweep == sweeps * 3 // 10)
    table = EmbeddingTable(encoder.sizes, TRIAL_RANKS[1], generator=torch.Generator()).eval()
    sampler.fold_into(table)
    return validation_loss(table, link, val)
