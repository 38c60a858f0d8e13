"""Labels and weights, as people write them."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fm_lightning.batch import Rows
from fm_lightning.errors import InputError
from fm_lightning.features.parsing import NUMBER, as_ids, as_numbers
from fm_lightning.features.records import Column

USUAL = (("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes"))


class Classes(NamedTuple):
    """A label's two values, in lower case."""

    negative: str
    positive: str

    @classmethod
    def of(cls, columns: Iterable[Column], positive: str | int | None) -> Self:
        """The commonest values are the classes. `read` then names any row with another."""
        counts: Counter[str] = Counter()
        spelt: dict[str, str] = {}
        for column in columns:
            for text, count in zip(_texts(column), column.counts, strict=True):
                counts[text] += count
            spelt |= dict(zip(_texts(column), as_ids(column.values).to_pylist(), strict=True))
        found = [text for text, _ in counts.most_common() if text]
        some = ", ".join(repr(spelt[text]) for text in found[:5])
        has = f"Column {column.name!r} has {some or 'no value'}"
        has += f" and {len(found) - 5} more" * (len(found) > 5)
        if positive is None:
            pair = max(USUAL, key=lambda pair: sum(counts[text] for text in pair))
            third = len(found) > 2 and counts[pair[0]] and counts[pair[1]]
            if not (third or set(found[:2]) <= set(pair)):
                remedy = "Set `data.positive` to the one that is a click."
                raise InputError(f"{has}. {_for_numbers(found) or remedy}")
            return cls(*pair)
        wanted = as_ids(pa.array([str(positive)]))[0].as_py().lower()
        # YAML turns `yes` and `no` into `true` and `false`.
        same = {"true": ("yes", "1"), "false": ("no", "0")}.get(wanted, ())
        match = next((text for text in (wanted, *same) if text in found), None)
        if match is None:
            raise InputError(f"{has}, but never `data.positive`, which is {positive!r}.")
        return cls(next((text for text in found if text != match), match + " "), match)

    def read(self, column: Column) -> np.ndarray:
        """Whether each row is positive."""
        texts = _texts(column)
        if (bad := ~np.isin(texts, self)).any():
            problem = f"but a label is {self.negative!r} or {self.positive!r}."
            column.refuse(bad, f"{problem} {_for_numbers(texts)}".strip())
        return np.asarray(texts == self.positive)[column.codes]


def _for_numbers(texts: Iterable[str]) -> str:
    """What to do with a label of more than two numbers."""
    if sum(bool(re.match(NUMBER, each.replace(",", "."))) for each in texts) <= 2:
        return ""
    return (
        "For grades, set `data.threshold` to the lowest that is a click. For counts or rates of "
        "clicks, set `data.trials` to the column of impressions. To predict the number itself, set "
        "`data.task` regression."
    )


def read_labels(column: Column, classes: Classes | None, threshold: float | None) -> np.ndarray:
    """Clicks, by their classes or from a threshold up. With neither, they are numbers."""
    if classes:
        return classes.read(column)
    return as_targets(column) if threshold is None else as_targets(column) >= threshold


def _texts(column: Column) -> np.ndarray:
    texts = pc.replace_substring_regex(pc.utf8_lower(as_ids(column.values)), r"^\+1$", "1")
    return texts.to_numpy(zero_copy_only=False)


def as_weights(column: Column) -> np.ndarray:
    weights = as_numbers(column)
    if (bad := ~((weights >= 0) & (weights < 1e30))).any():
        column.refuse(bad, "but a weight is a finite number, 0 or more.")
    return weights[column.codes]


def as_targets(column: Column) -> np.ndarray:
    numbers = as_numbers(column)
    if (bad := ~(np.abs(numbers) < 1e30)).any():
        column.refuse(bad, "but a label is a finite number.")
    return numbers[column.codes]


def contradicting_rate(rows: Rows, usual: float, kept: float, restored: bool) -> float | None:
    """The rows' click rate, if it shows that they were not sampled as the log was.

    Args:
        usual: The log's click rate.
        kept: The share of its non-clicks that the log kept.
        restored: Whether the weights of these rows' non-clicks have been divided by that.
    """
    clicked = np.asarray(rows.labels) > 0
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights.numpy()
    clicks, others = float(weights[clicked].sum()), float(weights[~clicked].sum())
    others *= kept if restored else 1
    counts = np.bincount(clicked, minlength=2)
    return contradiction(np.array([others, clicks]), counts, usual, kept)


def contradiction(weights: np.ndarray, rows: np.ndarray, usual: float, kept: float) -> float | None:
    """The same, given the weights and the numbers of the non-clicks and of the clicks."""
    if not (weights.all() and 0 < usual < 1):
        return None
    gap = abs(math.log(weights[1] / weights[0]) - math.log(usual / (1 - usual)))
    error = math.sqrt((1 / rows).sum())
    # Halfway to the odds of a whole log, and more than traffic usually drifts.
    plain = gap - 2 * error > max(math.log(1.5), -math.log(kept) / 2)
    return float(weights[1] / weights.sum()) if plain else None
