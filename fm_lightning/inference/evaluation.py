"""What evaluating clicks, numbers and a top ten have in common: the report, and its verdict."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from fm_lightning.data.reading import SourceLike, title_of
from fm_lightning.data.sources import Source
from fm_lightning.errors import InputError, suggest, warn
from fm_lightning.features.records import ParseOptions
from fm_lightning.inference.scoring import Watch
from fm_lightning.models.base import Model
from fm_lightning.nn.intervals import Interval, Measured, verdict
from fm_lightning.nn.tasks import Task

OPTIONS = "label", "positive", "threshold", "trials", "weight", "negative_rate", "group_by"


class Rival(NamedTuple):
    """Another model, or a column of scores. With neither, there is no comparison."""

    name: str
    model: Model | None
    column: str | None


class Evaluation(ABC):
    sources: list[Source]

    def __init__(
        self,
        model: Model,
        parse_options: ParseOptions,
        rows: SourceLike,
        rival: Rival,
        by: Sequence[str],
        options: dict[str, Any],
    ) -> None:
        for name in options.keys() - OPTIONS:
            raise InputError(f"`evaluate` has no option {name!r}. {suggest(name, OPTIONS)}")
        if rival.model and rival.model.task.name != model.task.name:
            tasks = f"{rival.model.task.name}, and this one for {model.task.name}"
            raise InputError(
                f"The models cannot be compared: {rival.name} is for the task {tasks}."
            )
        self.model, self.parse_options, self.rival, self.by = model, parse_options, rival, by
        self.given = {name: value for name, value in options.items() if value is not None}
        self.title, self.watch = title_of(rows), Watch(model)
        self.report: dict[str, Any] = {"rows": 0, "metrics": {}, "notes": []}
        self.sources = self.open(rows)

    @abstractmethod
    def open(self, rows: SourceLike) -> list[Source]:
        """Raise if the rows lack a column."""

    @abstractmethod
    def run(self, in_full: bool) -> None:
        """Fill in the report. With `in_full`, also find what each field adds."""

    def note(self, text: str, doubtful: bool = False) -> None:
        self.report["notes"].append(text)
        if doubtful:
            warn(text)

    def put(self, rows: int, measured: Measured) -> None:
        self.report |= {"rows": rows, "metrics": measured.metrics}
        if measured.differences:
            self.report["against"] = {"name": self.rival.name} | against(self.model.task, measured)

    def put_slices(self, name: str, slices: dict[str, tuple[int, Measured]], whole: bool) -> None:
        entries = self.report.setdefault("by", {}).setdefault(name, {})
        for value, (rows, measured) in sorted(slices.items(), key=lambda it: -it[1][0]):
            entries[value] = {"rows": rows} | measured.metrics
            if measured.differences:
                entries[value]["against"] = against(self.model.task, measured)
        if not whole:
            self.note(f"{name!r} has more values: only its {len(slices)} largest slices are given.")


def against(task: Task, measured: Measured) -> dict[str, Any]:
    return {
        "verdict": verdict(measured.differences[task.monitor], task.sign)
    } | measured.differences


def spelt(interval: Interval | None, sign: str = "") -> str:
    """Such as 0.8100 (0.8000 to 0.8200)."""
    if not interval:
        return "-"
    value, *ends = (f"{each:{sign}.4f}" for each in interval.values())
    return f"{value} ({' to '.join(ends)})" if ends else value


def verdict_sentence(task: Task, name: str, compared: dict[str, Any]) -> str:
    change = f"{task.titles[task.monitor]} differs by {spelt(compared[task.monitor], '+')}"
    return f"Verdict against {name}: {compared['verdict']}. The {change}."
