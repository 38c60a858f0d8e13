"""The fields that a column gets when the user has named none. docs/fields.md has the rules."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fm_lightning.features import parsing, times
from fm_lightning.features.categories import Categorical
from fm_lightning.features.evidence import CONVINCING, Evidence
from fm_lightning.features.field import Field
from fm_lightning.features.lists import SEPARATORS, List, evident_separator, is_list
from fm_lightning.features.numbers import Amount, Bucketed
from fm_lightning.features.parsing import Reading, as_ids, number_readings, without_blanks
from fm_lightning.features.records import Column, Records, plain
from fm_lightning.features.text import Text, is_text
from fm_lightning.features.times import Hour, TimePart, Weekday
from fm_lightning.features.vectors import Vector, is_vector, usual_length
from fm_lightning.features.weighted import Weighted, weighted_separator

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
MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE = rf"(?i)\d\d?[-/.]\d\d?[-/.]\d\d?|\d[ /-]?{MONTH}[ /-]?\d\d|{MONTH} +\d\d?,? \d\d"
CLOCK = r"\d:\d\d"
UNIT = re.compile(r"(?:([$€£¥₹]|[A-Z]{3} ) ?)?[-+]?\d[\d.,]* ?([$€£¥₹%]|[^\W\d_]{1,4})?")
Fields = dict[str, Field]
FEW = 64
YEARS = 1450, 2100
FINE_BUCKETS, MANY_ROWS = 64, 5000
MOSTLY = 0.9
"""If this share of a column is numbers or times, then the rest is a mistake, and is reported."""


def complete_fields(
    named: Fields, columns: list[str], sample: Records, evidence: Evidence, confirm_unique: Callable
) -> tuple[Fields, list[str]]:
    """The named fields with those inferred for the other columns, and the columns that get none.

    Args:
        confirm_unique: Whether a column that is unique in the sample is so in all training rows.
    """
    fields, left_out = dict(named), []
    for name in columns:
        own = {key: field for key, field in named.items() if field.columns == [name]}
        # Parts of a time stand side by side, so naming one leaves the others as they were.
        if any(plain(key) == plain(name) or not isinstance(f, TimePart) for key, f in own.items()):
            continue
        inferred = infer_fields(sample[name], evidence)
        if not inferred and confirm_unique(name):
            left_out.append(name)
            continue
        for key, field in (inferred or {name: Categorical(name)}).items():
            taken = any(each.kind == field.kind for each in own.values())
            if not (taken or (own and not isinstance(field, TimePart))):
                fields[key if key not in fields else f"{key}_"] = field
    return {key: with_spelling(f, sample[f.column]) for key, f in fields.items()}, left_out


def with_spelling(field: Field, column: Column) -> Field:
    """Note how the training rows are written, which settles later rows that leave it open."""
    if isinstance(field, TimePart):
        return replace(field, date_format=field.date_format or times.evident_format(column))
    if isinstance(field, Amount):
        unit = field.unit or _evident_unit(column)
        decimal = field.decimal or parsing.evident_mark(parsing.without_unit(column, unit))
        return replace(field, unit=unit, decimal=decimal)
    if isinstance(field, Vector):
        return replace(field, length=field.length or usual_length(column))
    return field


def spelt_like(field: Field, other: Field | None) -> Field:
    """The field with the other's notes on how its column is written."""
    if isinstance(field, Amount) and isinstance(other, Amount):
        return replace(field, decimal=other.decimal, unit=other.unit)
    if isinstance(field, TimePart) and isinstance(other, TimePart):
        return replace(field, date_format=other.date_format)
    if isinstance(field, Vector) and isinstance(other, Vector):
        return replace(field, length=field.length or other.length)
    return field


def infer_fields(column: Column, evidence: Evidence) -> Fields:
    """A column's fields by name. There are none for one that is unique for each row."""
    name = column.name
    present = without_blanks(as_ids(column.values)).is_valid().to_numpy(zero_copy_only=False)
    if not present.any():
        return {name: Categorical(name)}
    unique = bool(present.all()) and is_unique(column.counts)
    as_id: Fields = {} if unique else {name: Categorical(name)}
    if is_list(column):
        return {name: _with_numbers(column, "|") or List(name)}
    numbers = _mostly(column, number_readings(column), present)
    if _is_time(column, present, numbers, evidence):
        seconds = times.as_times(column)[present]
        parts: list[type[TimePart]] = [Hour, Weekday] if (seconds % 86400).any() else [Weekday]
        if (seconds // 86400 == times.NO_DATE).all():
            parts = [Hour]
        return {f"{name}_{part.kind}": part(name) for part in parts}
    if numbers is not None:
        return _for_numbers(column, numbers, evidence, as_id)
    if unit := _evident_unit(column):
        numbers = _mostly(column, number_readings(parsing.without_unit(column, unit)), present)
        if numbers is None or (numbers % 1 > 0).any() or not unit.isalpha():
            # Mixed units are then refused, where a category would hide them.
            return {name: _bucketed(column)} if len(present) > FEW else as_id
        return (
            {name: _bucketed(column)} if evidence.of_order(column, numbers) > CONVINCING else as_id
        )
    if column.values.type != pa.string():
        return as_id
    if field := _with_numbers(column, SEPARATORS + " "):
        return {name: field}
    if separator := evident_separator(column):
        return {name: List(name, separator=separator)}
    if len(present) > FEW and is_text(column):
        common = column.counts[present & (column.counts > 4)].sum() > len(column.codes) / 5
        return {name: Text(name)} | ({f"{name}_id": Categorical(name)} if common else {})
    return as_id


def _with_numbers(column: Column, separators: str) -> Field | None:
    """A vector or a weighted list, if the cells are such."""
    if is_vector(column):
        return Vector(column.name)
    separator = weighted_separator(column, separators)
    return Weighted(column.name, separator=separator) if separator else None


def _bucketed(column: Column) -> Bucketed:
    return Bucketed(
        column.name, FINE_BUCKETS if len(column.codes) >= MANY_ROWS else Bucketed.buckets
    )


def is_unique(counts: np.ndarray) -> bool:
    """Whether nearly all values occur once. A few repeats, as from retries, do not count."""
    return bool(counts.sum() >= 20 and len(counts) >= 0.99 * counts.sum())


def are_years(column: Column) -> bool:
    """Where there are no labels to show that their order matters, their range does."""
    numbers, failed = number_readings(column)[0]
    years = numbers[~np.isnan(numbers)]
    in_range = len(years) > 2 and YEARS[0] <= years.min() and years.max() <= YEARS[1]
    return bool(in_range and not failed.any() and not names_an_id(column.name))


def names_an_id(name: str) -> bool:
    return bool(ID_NAME.search(_words(name)))


def _words(name: str) -> str:
    return "_".join(re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold().split())


def _mostly(column: Column, readings: list[Reading], present: np.ndarray) -> np.ndarray | None:
    values, failed = min(readings, key=lambda reading: reading[1].sum())
    few_rows = column.counts[failed].sum() <= (1 - MOSTLY) * column.counts[present].sum()
    return values if few_rows or failed.sum() <= (1 - MOSTLY) * present.sum() else None


def _evident_unit(column: Column) -> str | None:
    """The commonest unit, such as EUR or %, if nearly all values are numbers with one."""
    if column.values.type != pa.string():
        return None
    cells = without_blanks(column.values).drop_null()
    matches = map(UNIT.fullmatch, some := cells[:: len(cells) // 200 + 1].to_pylist())
    units = Counter((each[1] or each[2]).strip() for each in matches if each and any(each.groups()))
    if not some or units.total() < MOSTLY * len(some):
        return None
    # Whole numbers with all sorts of letters, such as seats, are names.
    fractions = sum(bool(re.search(r"\d[.,]\d", each)) for each in some) > len(some) / 2
    unit, count = units.most_common(1)[0]
    return unit if fractions or not unit.isalpha() or count >= MOSTLY * len(some) else None


def _is_time(
    column: Column, present: np.ndarray, numbers: np.ndarray | None, evidence: Evidence
) -> bool:
    def share(pattern: str) -> float:
        return pc.match_substring_regex(as_ids(column.values), pattern).true_count / present.sum()

    stated = column.records.parse_options.date_format
    if numbers is None:
        dated, clocked = share(DATE) > 0.5, share(CLOCK) > 0.5
        if dated and clocked and share("^.{0,45}$") > MOSTLY:
            return True  # If it cannot be read, the error asks for its format.
        if not (dated or stated or (clocked and len(present) > FEW)):
            return False
    elif not (numbers > times.SPREADSHEET_1970).any():
        return False
    seconds = _mostly(column, times.time_readings(column), present)
    if seconds is None or numbers is None:
        return seconds is not None
    periodic = max(evidence.of_groups(column, k("").part(seconds)) for k in (Hour, Weekday))
    small = np.nanmax(numbers) < times.EARLIEST
    if small and evidence.of_order(column, numbers) > max(periodic, CONVINCING):
        return False  # As large as day numbers or dates, and yet amounts.
    if periodic > CONVINCING:
        return True
    recurring = column.counts.sum() >= 5 * len(numbers) and (seconds % 60 > 0).any()
    if recurring and evidence.of_identity(column, numbers) > CONVINCING:
        return False
    words = _words(column.name)
    return bool(TIME_NAME.search(words)) and not names_an_id(words)


def _for_numbers(column: Column, numbers: np.ndarray, evidence: Evidence, as_id: Fields) -> Fields:
    """An amount, an id, or both. The name and the shape decide unless the labels say otherwise."""
    name, finite = column.name, np.isfinite(numbers)
    as_amount: Fields = {name: _bucketed(column)}
    if (numbers[finite] % 1).any():
        return as_amount
    if not finite.any():
        return as_id
    both = as_amount | {f"{name}_id": field for field in as_id.values()}
    ordered = evidence.of_order(column, numbers) > CONVINCING
    distinct = evidence.of_identity(column, numbers) > CONVINCING
    if _looks_like_amounts(column, numbers, unique=not as_id):
        if not distinct or len(numbers) <= Bucketed.buckets:
            return as_amount
        mostly_rare = column.counts[column.counts < 4].sum() > column.counts.sum() / 2
        return both if ordered or mostly_rare or AMOUNT_NAME.search(_words(name)) else as_id
    if not as_id:  # A row's number would tell where in a sorted file the clicks are.
        serial = np.ptp(numbers[finite]) < 2 * len(numbers) or _words(name).endswith("id")
        in_order = abs(np.sign(np.diff(numbers[column.codes])).mean()) > 0.9
        return as_amount if ordered and not (serial or in_order) else {}
    rows_each = np.median(column.counts)
    if distinct or not ordered or len(numbers) <= FEW or rows_each >= 100:
        return as_id
    return both if rows_each >= 3 else as_amount


def _looks_like_amounts(column: Column, numbers: np.ndarray, unique: bool) -> bool:
    """Whether whole numbers look like amounts, and not like ids."""
    finite = np.isfinite(numbers)
    numbers = numbers[finite]
    if names_an_id(column.name):
        return False
    if AMOUNT_NAME.search(_words(column.name)):
        return True
    padded = pc.any(pc.match_substring_regex(as_ids(column.values), r"^0\d")).as_py()
    if unique or padded or len(numbers) <= FEW or np.median(numbers) > 2**53:
        return False
    # Ids repeat, and lie evenly over their range or far from zero. Amounts thin out to a tail.
    repeats = column.counts[finite].sum() / len(numbers)
    low, first, third, high = np.quantile(numbers, [0.02, 0.25, 0.75, 1])
    even = third - first >= 0.4 * (high - low)
    return not ((repeats >= 2 and even) or (repeats >= 10 and low >= 100 and 0 not in numbers))
