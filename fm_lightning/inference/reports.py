"""An evaluation's report as text, as JSON, and as one HTML file that needs no other."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fm_lightning.data.sources import Source
from fm_lightning.errors import require
from fm_lightning.files import replacing
from fm_lightning.inference.evaluation import Evaluation, spelt, verdict_sentence
from fm_lightning.inference.writing import refuse_overwriting

MOST_WORST = 10


def report_path(output: Any, inputs: Iterable[Source]) -> Path:
    path = Path(output).expanduser()
    require(
        path.suffix.lower() in (".html", ".json"),
        "command.output",
        str(output),
        "a .html or .json file",
    )
    refuse_overwriting(path, inputs)
    return path


def write_report(evaluation: Evaluation, path: Path) -> None:
    is_json = path.suffix.lower() == ".json"
    text = json.dumps(evaluation.report, indent=2) + "\n" if is_json else as_html(evaluation)
    with replacing(path) as partial:
        partial.write_text(text, "utf-8")


def titles_of(evaluation: Evaluation) -> dict[str, str]:
    titles = evaluation.model.task.titles | {"calibration": "calibration"}
    return {name: title for name, title in titles.items() if name in evaluation.report["metrics"]}


def worst_slices(evaluation: Evaluation) -> list[tuple[str, str, dict[str, Any]]]:
    """Columns, values and their entries, by how sure it is that they are bad.

    For clicks that is by AUROC, since a slice's log loss mostly follows its click rate.
    """
    task, by = evaluation.model.task, evaluation.report.get("by", {})
    name, sign = ("auroc", -1) if task.logistic else (task.monitor, task.sign)

    def at_best(entry: dict[str, Any]) -> tuple[float, float]:
        """Those with no interval come after the others, by their value."""
        interval = entry.get(name, {})
        sure = interval.get("low", 0) < interval.get("high", 0)
        end = min(sign * interval["low"], sign * interval["high"]) if sure else -math.inf
        return -end, -sign * interval.get("value", -sign * math.inf)

    slices = [(column, *each) for column, entries in by.items() for each in entries.items()]
    return sorted(slices, key=lambda each: at_best(each[2]))


def as_text(evaluation: Evaluation) -> str:
    report, task, titles = evaluation.report, evaluation.model.task, titles_of(evaluation)
    unit, against = "users" if evaluation.model.catalogue else "rows", report.get("against", {})
    lines = [f"{report['rows']:,} {unit} of {evaluation.title}, with 95% intervals\n"]
    lines += [f"{'':12}{'this model':30}difference"] * bool(against)
    for name, title in titles.items():
        difference = spelt(against.get(name), "+") if against else ""
        lines.append(f"{title:12}{spelt(report['metrics'][name]):29} {difference}".rstrip())
    if worst := worst_slices(evaluation)[:MOST_WORST]:
        labels = [f"{column} = {value!r:.40}" for column, value, _ in worst]
        width, shown = max(12, *map(len, labels)), list(titles)[:2]
        lines += [
            "",
            f"{'Worst slices':{width}}{unit:>10}  "
            + "".join(f"{titles[it]:28}" for it in shown).rstrip(),
        ]
        for label, (_, _, entry) in zip(labels, worst, strict=True):
            cells = "".join(f"{spelt(entry.get(name)):27} " for name in shown)
            lines.append(f"{label:{width}}{entry['rows']:10,}  {cells}".rstrip())
    lines += ["", *report["notes"]] * bool(report["notes"])
    lines += ["", verdict_sentence(task, against["name"], against)] if against else []
    return "\n".join(lines)


def as_html(evaluation: Evaluation) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    pages = Environment(
        loader=PackageLoader(__package__, ""), autoescape=True, undefined=StrictUndefined
    )
    pages.filters["spelt"] = spelt
    return pages.get_template("report.html").render(
        report=evaluation.report,
        data=evaluation.title,
        model=type(evaluation.model).__name__,
        task=evaluation.model.task,
        unit="users" if evaluation.model.catalogue else "rows",
        titles=titles_of(evaluation),
        worst=worst_slices(evaluation),
        most_worst=MOST_WORST,
    )
