"""What a command prints before and after its work."""

import shlex
from collections.abc import Iterable, Mapping

from lightning.pytorch.utilities import rank_zero_only

from fm_lightning.cli.runs import Run
from fm_lightning.data.module import DataModule
from fm_lightning.data.splits import TEST, VAL
from fm_lightning.errors import printable
from fm_lightning.models.base import Model

NUMBERS = {"rmse": "RMSE", "mae": "MAE"}
CLICKS = {"auroc": "AUROC", "bce": "log loss", "accuracy": "accuracy"}
MORE = {
    "normalized_entropy": "normalized entropy",
    "calibration": "calibration",
    "group_auroc": "AUROC within groups",
}


@rank_zero_only
def say(text: str) -> None:
    print(printable(text))


def describe(data: DataModule) -> str:
    train, val, test = data.sizes
    return f"Data: {data.title}. {train:,} training, {val:,} validation and {test:,} test rows."


def describe_seen(data: DataModule) -> str:
    return (
        f"The old model may have trained on {data.seen.sum():,} of them. None of those is held out."
    )


def results(
    model: Model, stage: str, figures: Mapping[str, float], old: Mapping[str, float] | None = None
) -> str:
    """The model's figures beside any old model's, and those of a constant prediction."""
    columns = NUMBERS if model.link.regression else CLICKS
    rows, part = {"val": ("Validation", VAL), "test": ("Test", TEST)}[stage]
    lines = [f"\n{rows} rows of {model.data.part_title(part)}"]
    lines.append(" " * 10 + "".join(f"{name:>10}" for name in columns.values()))
    for name, row in ((type(model).__name__, figures), ("old model", old)):
        lines += [_line(name, row, [f"{stage}/{key}" for key in columns])] if row else []
    lines.append(_line("constant", model.reporter.constant, columns))
    more = {name: figures.get(f"{stage}/{key}") for key, name in MORE.items()}
    if listed := [f"{name} {value:.4f}" for name, value in more.items() if value is not None]:
        lines.append(f"({', '.join(listed)})")
    if model.link.regression:
        return "\n".join([*lines, "The constant is the training rows' mean."])
    lines.append("The constant is the training rows' click rate.")
    if f"{stage}/normalized_entropy" in figures:
        lines[-1] += " Normalized entropy is against the test rows' own."
    return "\n".join(lines)


def _line(name: str, figures: Mapping[str, float], columns: Iterable[str]) -> str:
    cells = (f" {figures[key]:9.4f}" if key in figures else f"{'-':>10}" for key in columns)
    return f"{name:10}" + "".join(cells)


def whereabouts(run: Run, best_step: int | None, curves: bool) -> str:
    lines = [f"\nRun:     {run.folder}", f"Weights: {run.checkpoint('best')} (step {best_step})"]
    if curves:
        lines.append(f"Curves:  tensorboard --logdir {shlex.quote(str(run.folder.parent))}")
    return "\n".join(lines)
