"""Choosing the penalties and the learning rate, by short trials of a plain FM on the kernels."""

import math
from itertools import islice

import torch

from fm_lightning.batch import Cursor, Rows
from fm_lightning.data.encoded import Encoded
from fm_lightning.data.loader import EVALUATION_BATCH, ROWS_IN_A_GROUP, Loader, in_order
from fm_lightning.features.encoder import Encoder
from fm_lightning.kernels.table import KernelTable
from fm_lightning.nn.link import Link
from fm_lightning.nn.table import EmbeddingTable

BUDGET = 1.5e8
"""Rows × slots that all trials together may train on. That is about two seconds on two cores."""
NOISE = 3e-5
"""A gain in the validation loss below this is none."""
FEWEST_TRIALS = 3
MOST_TRIAL_ROWS = 2_000_000
MOST_VALIDATION_ROWS = 200_000


def choose_settings(
    encoded: Encoded,
    encoder: Encoder,
    link: Link,
    rank: int,
    batch_size: int,
    given: dict[str, float],
    effort: float = 1.0,
) -> dict[str, float]:
    """The settings that are not given. The same on any machine, backend or seed.

    From a guess, each in turn is multiplied or divided for as long as the validation loss
    falls: first by large steps, then by small ones, until the budget is spent.
    """
    rows, slots = len(encoded.parts[0]), max(2.0, encoded.frequencies.sum().item())
    best = first_guess(encoded, encoder) | given
    free = [name for name in best if name not in given]
    highest = {name: 100 * value for name, value in best.items()} | {"learning_rate": 0.3}
    budget = max(FEWEST_TRIALS, effort * BUDGET / slots / rows)
    longest = int(min(30, max(1, budget // 8)))
    losses: dict[tuple[float, ...], float] = {}

    def loss(settings: dict[str, float]) -> float:
        nonlocal budget
        key = tuple(settings.values())
        sane = all(settings[name] <= highest[name] for name in free)
        if key not in losses and budget >= 1 and sane:
            losses[key], epochs = _trial(
                encoded, encoder, link, rank, batch_size, settings, longest
            )
            budget -= epochs
        return losses.get(key, math.inf)

    for step in (3, 3, math.sqrt(3)):
        for name in (each for each in free if rank or each != "l2_factors"):
            for factor in (step, 1 / step):
                while loss(best) - NOISE > loss(
                    other := best | {name: _rounded(best[name] * factor)}
                ):
                    best = other
    return {name: best[name] for name in free}


def first_guess(encoded: Encoded, encoder: Encoder) -> dict[str, float]:
    """A penalty times the rows is a prior's precision. More fields share the same signal."""
    rows, fields = len(encoded.parts[0]), max(2, len(encoder.fields))
    return {
        "l2_factors": _rounded(0.8 * fields**1.25 / rows),
        "learning_rate": _rounded(min(0.2, 0.7 / fields)),
        "l2_linear": _rounded(0.3 * fields**0.75 / rows),
    }


def validation_loss(table: EmbeddingTable, link: Link, rows: Rows) -> float:
    """That of the table as a plain FM. Infinite if it has diverged."""
    total = weight = 0.0
    for batch in islice(in_order(rows), MOST_VALIDATION_ROWS // EVALUATION_BATCH):
        lookup = table(batch)
        share = len(batch.labels) if batch.weights is None else batch.weights.sum().item()
        raw = lookup.linear + lookup.pairs + (0 if link.regression else link.offset)
        total, weight = total + link.loss(raw, batch).item() * share, weight + share
    return total / weight if weight and math.isfinite(total) else math.inf


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


@torch.no_grad()
def _trial(
    encoded: Encoded,
    encoder: Encoder,
    link: Link,
    rank: int,
    batch_size: int,
    settings: dict[str, float],
    longest: int,
) -> tuple[float, int]:
    """The lowest validation loss, and the epochs that it took."""
    train, val, _ = encoded.parts
    generator = torch.Generator().manual_seed(0)
    table = (
        KernelTable(encoder.sizes, rank, encoder.linear_only, generator=generator).float().eval()
    )
    table.l2_linear, table.l2_factors = settings["l2_linear"], settings["l2_factors"]
    table.set_frequencies(encoded.frequencies)
    table.start_from(encoded.raw_constant(link.regression))
    squares = [torch.zeros_like(each) for each in table.parameters()]
    group, losses = max(1, ROWS_IN_A_GROUP // batch_size), [math.inf]
    for epoch in range(longest):
        loader = Loader(train, batch_size, Cursor(0, epoch, group=group))
        for batch in islice(loader, MOST_TRIAL_ROWS // loader.stride + 1):
            table.train_fm(batch, link, batch_size, squares, settings["learning_rate"])
        losses.append(validation_loss(table, link, val))
        if min(losses[:-2], default=math.inf) <= min(losses[-2:]):
            break
    return min(losses), len(losses) - 1
