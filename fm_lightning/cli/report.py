"""What a command prints before and after its work."""

import math
import shlex
from collections.abc import Mapping

from fm_lightning.cli.runs import Run
from fm_lightning.data.module import DataModule
from fm_lightning.models.base import Model

COLUMNS = {"auroc": "AUROC", "bce": "log loss", "accuracy": "accuracy"}
MORE = {
    "normalized_entropy": "normalized entropy",
    "calibration": "calibration",
    "group_auroc": "AUROC within groups",
}


def describe(data: DataModule) -> str:
    train, val, test = data.sizes
    return f"Data: {data.title}. {train:,} training, {val:,} validation and {test:,} test rows."


def results(model: Model, data: DataModule, stage: str, figures: Mapping[str, float]) -> str:
    """The model's figures beside those of always predicting the training rows' base rate."""
    assert model.base_rate is not None
    guess, truth = model.base_rate, model.reporter.positive_rate
    constant = {
        "auroc": 0.5,
        "bce": -truth * math.log(guess) - (1 - truth) * math.log(1 - guess),
        "accuracy": truth if guess > 0.5 else 1 - truth,
    }
    ours = {name.removeprefix(f"{stage}/"): value for name, value in figures.items()}
    rows = {"val": "Validation", "test": "Test"}[stage]
    lines = [
        f"\n{rows} rows of {data.title}",
        " " * 10 + "".join(f"{c:>10}" for c in COLUMNS.values()),
    ]
    for name, row in ((type(model).__name__, ours), ("constant", constant)):
        cells = (f"{row[key]:10.4f}" if key in row else f"{'-':>10}" for key in COLUMNS)
        lines.append(f"{name:10}" + "".join(cells))
    if more := [f"{name} {ours[key]:.4f}" for key, name in MORE.items() if key in ours]:
        lines.append(f"({', '.join(more)})")
    return "\n".join(lines)


def whereabouts(run: Run, best_step: int | None, curves: bool) -> str:
    lines = [f"\nRun:     {run.folder}", f"Weights: {run.checkpoint('best')} (step {best_step})"]
    if curves:
        lines.append(f"Curves:  tensorboard --logdir {shlex.quote(str(run.folder.parent))}")
    return "\n".join(lines)
