"""Setting up a BayesianFM's sampler, and choosing its prior."""

from dataclasses import replace

import torch

from fm_lightning.backends import choose_backend
from fm_lightning.batch import Rows
from fm_lightning.bayes.design import Design
from fm_lightning.bayes.sampler import Sampler
from fm_lightning.data.splits import TRAIN, VAL
from fm_lightning.errors import InputError, suggest
from fm_lightning.features.encoder import Encoder
from fm_lightning.nn.table import EmbeddingTable
from fm_lightning.training.search import MARGIN, choose_settings, first_guess, has_few_clicks
from fm_lightning.training.start import Start
from fm_lightning.training.steppers import GibbsStepper
from fm_lightning.training.trials import Trials, mean_loss, split_into_folds

FEW_ROWS = 40_000
TRIAL_RANKS, MOST_SWEEPS = [10, 48], 150
AFFORDABLE = 0.02
"""Multiplied by clicks / fields², it is a rate for the weights that `make sweep` finds safe."""


def make_design(start: Start, history: dict[str, str], with_validation: bool) -> Design:
    """The rows that the sampler trains on."""
    encoder, (train, val, _) = start.encoder, start.encoded.splits
    if encoder.linear_only:
        raise InputError("BayesianFM takes no `linear_only` field. Its priors see to that.")
    if val.weights is not None and val.labels is not None:
        # Rows that train must lose the weight that undid the down-sampling of non-clicks.
        kept = torch.where(val.labels > 0, 1, start.data.negative_rate)
        val = replace(val, weights=val.weights * kept.to(val.weights))
    pairs = [(_field(encoder, a, owner=True), _field(encoder, b)) for a, b in history.items()]
    rows = [train, val] if with_validation and len(val) else [train]
    return Design(rows, encoder.sizes, pairs, start.encoded.counted)


def _field(encoder: Encoder, name: str, owner: bool = False) -> int:
    names = list(encoder.fields)
    if name not in names:
        raise InputError(f"`model.history`: there is no field {name!r}. {suggest(name, names)}")
    if encoder.fields[name].kind in ("number", "list")[: 1 + owner]:
        raise InputError(f"`model.history` needs categories, which {name!r} is not.")
    return names.index(name)


def choose_prior(start: Start) -> float:
    """Choose a prior in proportion to the variance that a plain FM's best penalty stands for.

    Each pair of fields adds its samples' noise, so many fields, few rows or few clicks hold it
    down. Few rows are quick to sample, so there it is then raised for as long as a short run gains.
    """
    encoded, fields = start.encoded, len(start.encoder.fields)
    rows, clicks = encoded.events(TRAIN), encoded.evidence(TRAIN, start.task.logistic)
    others = {name: value for name, value in first_guess(start).items() if name != "l2_factors"}
    found = choose_settings(Trials(start, 16, 1024, choose_backend("numba")), others, effort=0.08)
    variance = 1 / (2 * found["l2_factors"] * rows)
    usual = max(1e-3, min(1, (8 / fields) ** 4, (rows / FEW_ROWS) ** 2, 15 * variance))
    prior = min(usual, (AFFORDABLE * clicks / fields**2) ** 2)
    if len(train := encoded.splits[TRAIN]) < FEW_ROWS and prior < 0.5:
        margin, fold = 2 * MARGIN if prior < usual else 0, None
        if has_few_clicks(start):  # Then a fold of the training rows is held out as well.
            rest, fold = split_into_folds(train)[0]
            train, margin = train.take(rest), 2 * MARGIN
        loss = _trial(start, train, fold, tried := prior)
        # With fewer clicks than fields, a bolder prior can win a trial only by luck.
        while tried < (0.5 if clicks >= fields else usual):
            tried = usual if tried < usual else min(1, 10 * tried)
            if (raised := _trial(start, train, fold, tried)) >= loss:
                break
            if raised < loss - margin:
                prior, loss = tried, raised
    return float(f"{prior:.2g}")


def _trial(start: Start, train: Rows, fold: Rows | None, prior: float) -> float:
    """The loss of a short run, summed over the validation rows and the fold's."""
    sizes, task, val = start.encoder.sizes, start.task, start.encoded.splits[VAL]
    design = Design([train], sizes, [], start.encoded.counted)
    sampler = Sampler(design, task, TRIAL_RANKS, prior, graded=False, seed=0)
    sweeps = min(MOST_SWEEPS, max(50, 10**6 // len(train)))  # Fewer rows show their pairs later.
    table = EmbeddingTable(sizes, TRIAL_RANKS[1], generator=torch.Generator()).eval()
    stepper = GibbsStepper(table, sampler, sweeps, burn_in=sweeps * 3 // 10)
    stepper.step(sweeps)
    stepper.update_table()
    loss = len(val) * mean_loss(table, task, val)
    return loss + len(fold) * mean_loss(table, task.as_logged(), fold) if fold else loss
