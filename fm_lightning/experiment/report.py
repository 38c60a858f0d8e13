"""What a run prints before and after its work."""

import shlex
from collections.abc import Iterable
from typing import TextIO

from lightning.pytorch.utilities import rank_zero_only

from fm_lightning.data.module import DataModule
from fm_lightning.data.splits import TEST, VAL
from fm_lightning.errors import printable
from fm_lightning.experiment.runs import Run
from fm_lightning.models.base import Model
from fm_lightning.nn.intervals import Interval

Metrics = dict[str, float]
MORE = {"normalized_entropy": "normalized entropy", "calibration": "calibration"}
MORE |= {"group_auroc": "AUROC within groups"}
STAGES = {"val": ("Validation", VAL), "test": ("Test", TEST)}


@rank_zero_only
def say(text: str, file: TextIO | None = None) -> None:
    print(printable(text), file=file)


def describe(data: DataModule, warm: bool = False) -> str:
    train, val, test = data.sizes
    text = f"Data: {data.title}. {train:,} training, {val:,} validation and {test:,} test rows."
    if warm and (seen := data.seen.sum()):
        text += f"\nThe old model may have trained on {seen:,} of them. None of those is held out."
    return text


def results(
    model: Model, data: DataModule, stage: str, metrics: Metrics, old: Metrics | None = None
) -> str:
    """The model's metrics beside any old model's, and those of a constant prediction."""
    columns, (rows, split) = model.task.titles, STAGES[stage]
    lines = [f"\n{rows} rows of {data.split_title(split)}"]
    lines.append(" " * 10 + "".join(f"{name:>10}" for name in columns.values()))
    for name, row in ((type(model).__name__, metrics), ("old model", old)):
        lines += [_line(name, row, [f"{stage}/{key}" for key in columns])] if row else []
        if row and f"{stage}/{model.task.monitor}/low" in row:
            for title, end in (("  95% from", "low"), ("        to", "high")):
                lines.append(_line(title, row, [f"{stage}/{key}/{end}" for key in columns]))
    lines.append(_line(model.task.baseline, model.metric_logger.constant, columns))
    more = {name: metrics.get(f"{stage}/{key}") for key, name in MORE.items()}
    if listed := [f"{name} {value:.4f}" for name, value in more.items() if value is not None]:
        lines.append(f"({', '.join(listed)})")
    if model.catalogue:
        return "\n".join(
            [*lines, "Each is of a user's top 10, among all items that they have not had."]
        )
    constant = "click rate" if model.task.logistic else "mean"
    lines.append(f"The constant is the training rows' {constant}.")
    if f"{stage}/normalized_entropy" in metrics:
        lines[-1] += " Normalized entropy is against the test rows' own."
    return "\n".join(lines)


def ends(intervals: dict[str, Interval], group: str) -> Metrics:
    """Under names such as test/auroc/low."""
    both = ((name, end) for name, each in intervals.items() for end in each if end != "value")
    return {f"{group}/{name}/{end}": intervals[name][end] for name, end in both}


def _line(name: str, metrics: Metrics, columns: Iterable[str]) -> str:
    cells = (f" {metrics[key]:9.4f}" if key in metrics else f"{'-':>10}" for key in columns)
    return f"{name:10}" + "".join(cells)


def whereabouts(run: Run, best_step: int | None) -> str:
    curves = f"tensorboard --logdir {shlex.quote(str(run.folder.parent))}"
    text = f"\nRun:     {run.folder}\nTested:  {run.best} (step {best_step})"
    text += f"\nTo ship: {run.final} (for warm starts too)" * run.has_final
    return text + f"\nCurves:  {curves}" * any(run.folder.glob("events.out.*"))
