"""Setting up a BayesianFM's sampler, and choosing its prior."""

import math
from itertools import islice

import torch

from fm_lightning.batch import Rows
from fm_lightning.bayes.design import Design, Pairs
from fm_lightning.bayes.sampler import Sampler
from fm_lightning.data.folds import Folds
from fm_lightning.data.loader import in_order
from fm_lightning.data.splits import TRAIN, VAL
from fm_lightning.errors import InputError, suggest
from fm_lightning.features.encoder import Encoder
from fm_lightning.nn.table import EmbeddingTable
from fm_lightning.nn.tasks import Task
from fm_lightning.training.start import Start
from fm_lightning.training.steppers import GibbsStepper

FEW_ROWS, HANDFUL = 40_000, 20
FEW_CLICKS = 100
"""With fewer among the validation rows, `make sweep` shows that trials on them alone fit noise."""
MARGIN = 2.0
"""The least gain in the summed loss that counts: four times what a useless parameter gains."""
TRIAL_RANKS, MOST_SWEEPS, MOST_BATCHES = [10, 48], 150, 24
AFFORDABLE = 0.02
"""Multiplied by clicks / fields², it is a rate for the weights that `make sweep` finds safe."""


def make_design(start: Start, history: dict[str, str], with_validation: bool) -> Design:
    """The rows that the sampler trains on."""
    encoder = start.encoder
    train, val = (start.data.as_logged(encoder, split) for split in (TRAIN, VAL))
    pairs = [(_field(encoder, a, owner=True), _field(encoder, b)) for a, b in history.items()]
    rows = [train, val] if with_validation and len(val) else [train]
    return _design(start, rows, pairs)


def _design(start: Start, rows: list[Rows], history: Pairs) -> Design:
    encoder, counted = start.encoder, start.encoded.counted
    return Design(rows, encoder.sizes, history, counted, prior_runs(encoder), encoder.linear_only)


def prior_runs(encoder: Encoder) -> list[int]:
    """The levels' sizes. A blank joins its number's ranges, whose mean it is if no row has one."""
    runs: list[int] = []
    for (_, name), size in zip(encoder.levels, encoder.level_sizes, strict=True):
        runs.append(size + (runs.pop() if name == "ranges" else 0))
    return runs


def _field(encoder: Encoder, name: str, owner: bool = False) -> int:
    names = list(encoder.fields)
    if name not in names:
        raise InputError(f"`model.history`: there is no field {name!r}. {suggest(name, names)}")
    field = encoder.fields[name]
    if field.kind == "number" or not field.interacts or (owner and field.multi_valued):
        raise InputError(f"`model.history` needs categories with vectors, which {name!r} is not.")
    return names.index(name)


def choose_prior(start: Start, histories: int) -> float:
    """Each pair of fields adds its samples' noise, so many fields, few rows or few clicks hold the
    prior down. Few rows are quick to sample, so there it is raised while a short run gains.
    """
    encoded, fields = start.encoded, start.encoder.breadth + histories
    rows, clicks = encoded.events(TRAIN), encoded.evidence(TRAIN, start.task.logistic)
    usual = max(2e-4, min(1, (8 / fields) ** 4, (rows / FEW_ROWS) ** 2))
    prior = min(usual, (AFFORDABLE * clicks / fields**2) ** 2)
    if len(train := encoded.splits[TRAIN]) < FEW_ROWS and prior < 0.5:
        margin, fold = MARGIN if prior < usual else 0, None
        # Then a fold of the training rows is held out as well, unless it would part counted rows.
        if encoded.evidence(VAL, start.task.logistic) < FEW_CLICKS and not encoded.counted:
            order = torch.from_numpy(Folds(train, 5).order)
            held = torch.arange(len(order)) % 5 == 0
            fold, train = (train.take(order[each].sort().values) for each in (held, ~held))
            margin = MARGIN
        loss = _trial(start, train, fold, tried := prior)
        # With fewer clicks than fields, or only a handful, a bolder prior wins only by luck.
        while tried < (0.5 if clicks >= max(fields, HANDFUL) else usual):
            tried = usual if tried < usual else min(1, 10 * tried)
            if (raised := _trial(start, train, fold, tried)) >= loss:
                break
            if raised < loss - margin:
                prior, loss = tried, raised
    return float(f"{prior:.2g}")


def _trial(start: Start, train: Rows, fold: Rows | None, prior: float) -> float:
    """The loss of a short run, summed over the validation rows and the fold's."""
    sizes, task, val = start.encoder.sizes, start.task, start.encoded.splits[VAL]
    design = _design(start, [train], [])
    sampler = Sampler(design, task, TRIAL_RANKS, prior, graded=False, seed=0)
    sweeps = min(MOST_SWEEPS, max(50, 10**6 // len(train)))  # Fewer rows show their pairs later.
    with torch.random.fork_rng([]):
        table = EmbeddingTable(sizes, TRIAL_RANKS[1]).eval()
    stepper = GibbsStepper(table, sampler, sweeps, burn_in=sweeps * 3 // 10)
    stepper.step(sweeps)
    stepper.update_table()
    loss = len(val) * mean_loss(table, task, val)
    return loss + len(fold) * mean_loss(table, task.as_logged(), fold) if fold else loss


@torch.no_grad()
def mean_loss(table: EmbeddingTable, task: Task, rows: Rows) -> float:
    """The loss of the table as a plain FM. It is infinite if the table has diverged."""
    total = weight = 0.0
    for batch in islice(in_order(rows), MOST_BATCHES):
        lookup = table(batch)
        share = len(batch.labels) if batch.weights is None else batch.weights.sum().item()
        raw = lookup.linear + lookup.pairs + (task.offset - task.as_logged().offset)
        total, weight = total + task.loss(raw, batch).item() * share, weight + share
    return total / weight if weight and math.isfinite(total) else math.inf
