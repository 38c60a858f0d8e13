"""Choosing a BayesianFM's prior on the validation rows."""

from functools import partial

import torch

from fm_lightning.batch import Rows
from fm_lightning.bayes.sampler import Sampler
from fm_lightning.data.encoded import Encoded
from fm_lightning.data.splits import TRAIN, VAL
from fm_lightning.features.encoder import Encoder
from fm_lightning.models.search import FEW_CLICKS, MARGIN, choose_settings, first_guess
from fm_lightning.models.trials import split_into_folds, validation_loss
from fm_lightning.nn.link import Link
from fm_lightning.nn.table import EmbeddingTable

FEW_ROWS = 40_000
TRIAL_RANKS = 10, 48
AFFORDABLE = 0.02
"""Times clicks over fields², the rate for the weights that `make sweep` shows to be harmless."""


def choose_prior(encoded: Encoded, encoder: Encoder, link: Link) -> float:
    """In proportion to the variance that the best penalty of a plain FM stands for.

    Each pair of fields adds its samples' noise, so many fields, few rows or few clicks hold it
    down. Few rows are quick to sample, so there it is then raised for as long as a short run gains.
    """
    rows, fields = encoded.events(TRAIN), len(encoder.fields)
    others = {k: v for k, v in first_guess(encoded, encoder).items() if k != "l2_factors"}
    found = choose_settings(encoded, encoder, link, 16, 1024, others, effort=0.08)
    variance = 1 / (2 * found["l2_factors"] * rows)
    usual = max(1e-3, min(1, (8 / fields) ** 4, (rows / FEW_ROWS) ** 2, 15 * variance))
    prior = min(usual, (AFFORDABLE * encoded.evidence(TRAIN, link.regression) / fields**2) ** 2)
    if len(encoded.parts[TRAIN]) < FEW_ROWS and prior < 0.5:
        train, *held_out = encoded.parts[: VAL + 1]
        margin = 2 * MARGIN if prior < usual else 0
        if encoded.evidence(VAL, link.regression) < FEW_CLICKS and not encoded.counted:
            # Too few clicks to tell a gain from chance, so a fold of the training rows helps out.
            rest, fold = split_into_folds(train)[0]
            train, held_out, margin = train.take(rest), [*held_out, fold], 2 * MARGIN
        trial = partial(_trial, train, held_out, encoded.counted, encoder, link)
        loss = trial(tried := prior)
        while (
            tried < 0.5
            and (raised := trial(tried := usual if tried < usual else min(1, 10 * tried))) < loss
        ):
            if raised < loss - margin:
                prior, loss = tried, raised
    return float(f"{prior:.2g}")


@torch.no_grad()
def _trial(
    train: Rows, held_out: list[Rows], counted: bool, encoder: Encoder, link: Link, prior: float
) -> float:
    """The loss of a short run, summed over the held-out rows."""
    sampler = Sampler([train], counted, encoder.sizes, [], link, TRIAL_RANKS, prior, False, 0)
    sweeps = min(150, max(50, 10**6 // len(train)))  # Fewer rows take longer to show their pairs.
    for sweep in range(sweeps):
        sampler.sweep(forget=sweep == sweeps * 3 // 10)
    table = EmbeddingTable(encoder.sizes, TRIAL_RANKS[1], generator=torch.Generator()).eval()
    sampler.fold_into(table)
    links = link, link._replace(offset=link.offset * link.regression)  # A fold is not restored.
    pairs = zip(links, held_out, strict=False)
    return sum(len(rows) * validation_loss(table, each, rows) for each, rows in pairs)
