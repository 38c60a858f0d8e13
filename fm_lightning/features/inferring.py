"""The fields that a column gets when the user has named none. docs/fields.md has the rules."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fm_lightning.features.categories import Categorical, List
from fm_lightning.features.field import Field
from fm_lightning.features.numbers import Bucketed
from fm_lightning.features.parsing import Reading, as_ids, number_readings, without_blanks
from fm_lightning.features.records import ITEM, Column, Records, plain
from fm_lightning.features.times import (
    Hour,
    TimePart,
    Weekday,
    as_times,
    evident_format,
    time_readings,
)

ID_NAME = re.compile(
    r"(?<!pa)(?<!b)id$|(^|_)(id|code|key|zip|zipcode|sku|user|item|product|customer|movie|ad"
    r"|campaign|site|app|device|publisher|advertiser|category|store|shop|session|type)$"
)
AMOUNT_NAME = re.compile(
    r"(^|_)(age|amount|price|cost|bid|paid|spend|revenue|income|salary|balance|gain|loss|total"
    r"|count|cnt|num|n|qty|quantity|duration|seconds|minutes|hours|days|size|length|score|views"
    r"|visits|clicks|impressions|cents|distance)(_|$)"
)
TIME_NAME = re.compile(r"time|date|stamp|epoch|created|(^|_)(ts|at|when)$")
LOOKS_LIKE_A_DATE = (
    r"(?i)^(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{1,2}[ -][a-z]{3,9}[ -]\d{4}"
    r"|[a-z]{3,9} \d{1,2},? \d{4})($|[ T,])"
)
MONEY_OR_PERCENT = r"^-?[$€£¥] ?-?\d[\d.,]*$|^-?\d[\d.,]* ?[$€£¥%]$"
FEW = 64
MOSTLY = 0.9
"""If this share of a column is numbers or times, then the rest is a mistake, and is reported."""


def complete_fields(
    named: dict[str, Field], columns: list[str], sample: Records
) -> tuple[dict[str, Field], list[str]]:
    """The named fields with those inferred for the other columns, and the columns that get none."""
    fields, left_out = dict(named), []
    for name in columns:
        own = {key: field for key, field in named.items() if field.columns == [name]}
        # Parts of a time stand side by side, so naming one leaves the others as they were.
        if any(plain(key) == plain(name) or not isinstance(f, TimePart) for key, f in own.items()):
            continue
        if not (inferred := infer_fields(sample[name])):
            left_out.append(name)
        for key, field in inferred.items():
            taken = any(each.kind == field.kind for each in own.values())
            if not (taken or (own and not isinstance(field, TimePart))):
                fields[key if key not in fields else f"{key}_"] = field
    return fields, left_out


def infer_fields(column: Column) -> dict[str, Field]:
    """By name. There are none for a column that is unique for each row."""
    name, ids = column.name, as_ids(column.values)
    present = without_blanks(ids).is_valid().to_numpy(zero_copy_only=False)
    if not present.any():
        return {name: Categorical(name)}
    if _is_list(column, ids):
        return {name: List(name)}
    numbers = _mostly(column, number_readings(column), present)
    if _is_time(column, ids, present, numbers is not None):
        date_format = evident_format(column)
        parts = (Hour, Weekday) if (as_times(column)[present] % 86400).any() else (Weekday,)
        return {f"{name}_{part.kind}": part(name, date_format=date_format) for part in parts}
    if pc.match_substring_regex(ids, MONEY_OR_PERCENT).true_count > max(FEW, len(ids) / 2):
        return {name: Bucketed(name)}  # Which refuses them, where a category would hide the slip.
    unique = present.all() and len(ids) == len(column.codes) >= 20
    if numbers is not None and _is_amount(_words(name), ids, numbers, column.counts, unique):
        return {name: Bucketed(name)}
    return {} if unique else {name: Categorical(name)}


def names_an_id(name: str) -> bool:
    return bool(ID_NAME.search(_words(name)))


def _words(name: str) -> str:
    return "_".join(re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold().split())


def _mostly(column: Column, readings: list[Reading], present: np.ndarray) -> np.ndarray | None:
    values, failed = min(readings, key=lambda reading: reading[1].sum())
    few_rows = column.counts[failed].sum() <= (1 - MOSTLY) * column.counts[present].sum()
    return values if few_rows or failed.sum() <= (1 - MOSTLY) * present.sum() else None


def _is_list(column: Column, ids: pa.Array) -> bool:
    if pc.any(pc.starts_with(column.values.cast(pa.string()), ITEM)).as_py():
        return True
    barred = pc.match_substring(ids, "|").to_numpy(zero_copy_only=False)
    return bool(column.counts[barred].sum() >= 0.05 * len(column.codes))


def _is_time(column: Column, ids: pa.Array, present: np.ndarray, numeric: bool) -> bool:
    if numeric:
        likely = bool(TIME_NAME.search(_words(column.name)))
    else:
        likely = pc.match_substring_regex(ids, LOOKS_LIKE_A_DATE).true_count > present.sum() / 2
    return likely and _mostly(column, time_readings(column), present) is not None


def _is_amount(
    name: str, ids: pa.Array, numbers: np.ndarray, counts: np.ndarray, unique: bool
) -> bool:
    """As opposed to a number that only names something."""
    finite = np.isfinite(numbers)
    numbers, counts = numbers[finite], counts[finite]
    if (numbers % 1).any():
        return True
    if not len(numbers) or names_an_id(name):
        return False
    if AMOUNT_NAME.search(name):
        return True
    padded = pc.any(pc.match_substring_regex(ids, r"^0\d")).as_py()
    if unique or padded or len(numbers) <= FEW or np.median(numbers) > 2**53:
        return False
    # Ids repeat, and lie evenly over their range or far from zero. Amounts thin out to a tail.
    repeats = counts.sum() / len(numbers)
    low, first, third, high = np.quantile(numbers, [0.02, 0.25, 0.75, 1])
    even = third - first >= 0.4 * (high - low)
    return not ((repeats >= 2 and even) or (repeats >= 10 and low >= 100 and 0 not in numbers))
