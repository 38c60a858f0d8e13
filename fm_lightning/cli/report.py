"""What a command prints before and after its work."""

import shlex
from collections.abc import Mapping

from fm_lightning.cli.runs import Run
from fm_lightning.data.module import DataModule
from fm_lightning.data.splits import TEST, VAL
from fm_lightning.models.base import Model

NUMBERS = {"rmse": "RMSE", "mae": "MAE"}
CLICKS = {"auroc": "AUROC", "bce": "log loss", "accuracy": "accuracy"}
MORE = {
    "normalized_entropy": "normalized entropy",
    "calibration": "calibration",
    "group_auroc": "AUROC within groups",
}


def describe(data: DataModule) -> str:
    train, val, test = data.sizes
    return f"Data: {data.title}. {train:,} training, {val:,} validation and {test:,} test rows."


def results(model: Model, data: DataModule, stage: str, figures: Mapping[str, float]) -> str:
    """The model's figures beside those of a constant prediction from the training rows."""
    ours = {name.removeprefix(f"{stage}/"): value for name, value in figures.items()}
    columns = NUMBERS if model.link.regression else CLICKS
    rows, part = {"val": ("Validation", VAL), "test": ("Test", TEST)}[stage]
    lines = [f"\n{rows} rows of {data.part_title(part)}"]
    lines.append(" " * 10 + "".join(f"{name:>10}" for name in columns.values()))
    for name, row in ((type(model).__name__, ours), ("constant", model.reporter.constant)):
        cells = (f" {row[key]:9.4f}" if key in row else f"{'-':>10}" for key in columns)
        lines.append(f"{name:10}" + "".join(cells))
    if more := [f"{name} {ours[key]:.4f}" for key, name in MORE.items() if key in ours]:
        lines.append(f"({', '.join(more)})")
    return "\n".join(lines)


def whereabouts(run: Run, best_step: int | None, curves: bool) -> str:
    lines = [f"\nRun:     {run.folder}", f"Weights: {run.checkpoint('best')} (step {best_step})"]
    if curves:
        lines.append(f"Curves:  tensorboard --logdir {shlex.quote(str(run.folder.parent))}")
    return "\n".join(lines)
