"""Choosing the penalties and the learning rate, by short trials of a plain FM on the kernels."""

import math
from functools import cache

from fm_lightning.data.splits import TRAIN, VAL
from fm_lightning.training.start import Start
from fm_lightning.training.trials import FOLDS, Settings, Trials

BUDGET = 1.5e8
"""The cells that all trials together may train on. That takes a few seconds on two cores."""
NOISE = 3e-5
"""Smaller gains in the validation loss are ignored."""
FEWEST_TRIALS = 3
HIGHEST_RATE = 0.3

FEW_CLICKS = 100
"""With fewer among the validation rows, `make sweep` shows that a search on them fits noise."""
MARGIN = 1.0
"""The least gain in the summed loss that counts: twice what a useless parameter gains."""
LADDERS = {
    "l2_linear": (300, 30, 10, 3, 1, 0.3, 0.1, 0.01),
    "l2_factors": (10, 3, 1, 0.3, 0.1, 0.03),
    "learning_rate": (0.03, 0.1, 0.3, 1, 3, 9),
}
"""Multiples of the first guess, from cautious to bold."""


def choose_settings(trials: Trials, given: Settings, effort: float = 1.0) -> Settings:
    """Choose the settings that are not given. No clock or seed has a say in them."""
    start = trials.start
    rows, cells = len(start.encoded.splits[TRAIN]), max(2.0, start.encoded.frequencies.sum().item())
    guess = {name: given.get(name, value) for name, value in first_guess(start).items()}
    if not (free := [name for name in guess if name not in given]):
        return {}
    search = _cautious_search if has_few_clicks(start) else _coordinate_search
    varied = [name for name in free if trials.rank or name != "l2_factors"]
    budget = max(FEWEST_TRIALS, effort * BUDGET / cells / rows)
    best = search(trials, guess, varied, budget)
    return {name: best[name] for name in free}


def has_few_clicks(start: Start) -> bool:
    """Whether to cross-validate. Counted rows never do, since folds would separate their pairs."""
    clicks = start.encoded.evidence(VAL, start.task.logistic)
    return clicks < FEW_CLICKS and not start.encoded.counted


def _coordinate_search(trials: Trials, best: Settings, free: list[str], budget: float) -> Settings:
    """Multiply or divide each setting in turn for as long as the validation loss falls.

    First by large steps, then by small ones, until the budget of epochs is spent.
    """
    highest = {name: 100 * value for name, value in best.items()} | {"learning_rate": HIGHEST_RATE}
    longest = int(min(30, max(1, budget // 8)))
    losses: dict[tuple[float, ...], float] = {}

    def loss(settings: Settings) -> float:
        nonlocal budget
        key = tuple(settings.values())
        sane = all(settings[name] <= highest[name] for name in free)
        if key not in losses and budget >= 1 and sane:
            losses[key], epochs = trials.on_validation(settings, longest)
            budget -= epochs
        return losses.get(key, math.inf)

    for step in (3, 3, math.sqrt(3)):
        for name in free:
            for times in (step, 1 / step):
                while loss(best) - NOISE > loss(new := best | {name: _rounded(best[name] * times)}):
                    best = new
    return best


def _cautious_search(trials: Trials, guess: Settings, free: list[str], budget: float) -> Settings:
    """For a log with too few clicks to validate on: cross-validation on the training rows.

    It starts from a model that is nearly the constant. Each setting in turn is then made as bold
    as it needs to be, and no bolder, to come within `MARGIN` of its lowest loss.
    """
    ladders = {k: [_rounded(guess[k] * each) for each in LADDERS[k]] for k in LADDERS if k in free}
    if rates := ladders.get("learning_rate"):
        ladders["learning_rate"] = sorted({min(rate, HIGHEST_RATE) for rate in rates})
    folds = int(min(FOLDS, max(1, budget // 40)))
    epochs = int(min(30, max(2, budget // (12 * folds))))
    losses = cache(lambda **settings: trials.on_folds(settings, folds, epochs))
    best = guess | {name: ladder[0] for name, ladder in ladders.items() if name != "learning_rate"}
    for name, ladder in ladders.items():
        tried: list[float] = []
        for value in ladder:
            tried.append(losses(**best | {name: value}))
            if tried[-1] > min(tried) + MARGIN:
                break
        best[name] = ladder[[loss <= min(tried) + MARGIN for loss in tried].index(True)]
    return best


def choose_dense_rate(start: Start, usual: float) -> Settings:
    """With few clicks, scale the dense layers' rate by their number, or those layers overfit."""
    if start.kind != "fresh" or not start.data.holds_out or not has_few_clicks(start):
        return {}
    share = min(1, start.encoded.evidence(TRAIN, start.task.logistic) / 2000)
    return {"dense_learning_rate": _rounded(usual * share)}


def first_guess(start: Start) -> Settings:
    """A penalty times the rows is a prior's precision. More fields share the same signal."""
    rows, fields = start.encoded.events(TRAIN), max(2, len(start.encoder.fields))
    return {
        "l2_factors": _rounded(0.8 * fields**1.25 / rows),
        "learning_rate": _rounded(min(0.2, 0.7 / fields)),
        "l2_linear": _rounded(0.3 * fields**0.75 / rows),
    }


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
