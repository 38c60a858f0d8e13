"""A column's distinct values as ids or numbers, however the file spells them."""

import contextlib
import re
import unicodedata
import zlib
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fm_lightning.features.records import Column

BLANKS = pa.array(["", "?", "na", "n/a", "#n/a", "nan", "nat", "null", "none"])
CAPITAL_TRUTHS = pa.array(["True", "TRUE", "False", "FALSE"])
NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"

Reading = tuple[np.ndarray, np.ndarray]
"""One way to read a column: its values, and which of them could not be read."""


def as_ids(values: pa.Array) -> pa.Array:
    """Values as text that is the same in a CSV, a Parquet file and a frame.

    "007" stays apart from "7", but "7.0" does not: one blank makes pandas hold and write
    integer ids as floats. A decimal comma becomes a point. A missing value is the empty text.
    """
    text = values.cast(pa.string())
    if pa.types.is_floating(values.type):
        whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**63))
        integers = pc.if_else(whole, values, 0).cast(pa.int64(), safe=False).cast(pa.string())
        text = pc.if_else(whole, integers, pc.if_else(pc.is_nan(values), "", text))
    text = pc.utf8_trim_whitespace(text.fill_null(""))
    if (foreign := pc.invert(pc.string_is_ascii(text))).true_count:
        # Arrow's own NFC takes accents apart, up to version 25.
        composed = [unicodedata.normalize("NFC", each) for each in text.filter(foreign).to_pylist()]
        text = pc.replace_with_mask(text, foreign, pa.array(composed, pa.string()))
    if _has_marks(text):
        text = pc.replace_substring_regex(text, r"^(-?\d+)[.,]00?$", r"\1")
        text = pc.replace_substring_regex(text, r"^(-?\d+),(\d\d?)$", r"\1.\2")
    truth = pc.is_in(text, CAPITAL_TRUTHS)
    return pc.if_else(truth, pc.ascii_lower(text), text) if truth.true_count else text


def checksums(ids: pa.Array) -> np.ndarray:
    """The CRC-32 of each."""
    texts = ids.cast(pa.binary()).to_numpy(zero_copy_only=False)
    return np.fromiter(map(zlib.crc32, texts), np.uint32, len(texts))


def _has_marks(text: pa.Array) -> bool:
    """A quick look for a point or a comma, which spares most ids the regular expressions."""
    return bool((np.frombuffer(text.buffers()[2] or b"", np.uint8) | 2 == ord(".")).any())


def as_numbers(column: Column, usual_mark: str | None = None, remedy: str = "") -> np.ndarray:
    """The distinct values as doubles, with NaN for the missing ones.

    Args:
        usual_mark: The decimal mark to go by if the values fit it, and none is stated.
    """
    if usual_mark and not column.records.parse_options.decimal:
        ((numbers, failed),) = number_readings(column, usual_mark)
        if not failed.any():
            return numbers
    ambiguous = "whose mark may be for decimals or thousands. Set the option `decimal` to , or ."
    return agreed(column, number_readings(column), f"which is not a number.{remedy}", ambiguous)


def evident_mark(column: Column) -> str | None:
    """The decimal mark, if it is stated or a comma among the numbers shows it."""
    stated = column.records.parse_options.decimal
    if stated or len(readings := number_readings(column)) < 2:
        return stated
    fitting = [mark for mark, (_, failed) in zip(".,", readings, strict=True) if not failed.any()]
    return fitting[0] if len(fitting) == 1 else None


def without_unit(column: Column, unit: str | None) -> Column:
    """The column with a unit, such as $ or EUR, taken off either end of its values."""
    if not unit or column.values.type != pa.string():
        return column
    pattern = rf"^\s*([+-]?)\Q{unit}\E\s*|[\s\x{{a0}}]*\Q{unit}\E\s*$"
    return replace(column, values=pc.replace_substring_regex(column.values, pattern, r"\1"))


def is_numeric(values: pa.Array) -> bool:
    return pa.types.is_integer(values.type) or pa.types.is_floating(values.type)


def number_readings(column: Column, mark: str | None = None) -> list[Reading]:
    """The values read with each decimal mark that the file may be using."""
    values, stated = column.values, mark or column.records.parse_options.decimal
    if is_numeric(values):
        return [doubles_of(values)]
    text = pc.utf8_lower(without_blanks(values))
    if stated == "." or not (stated or _may_group_with_points(text)):
        with contextlib.suppress(pa.ArrowInvalid):
            return [doubles_of(text)]
    return [_read_with_mark(text, each) for each in stated or ".,"]


def _may_group_with_points(text: pa.Array) -> bool:
    """Such as 870 and 1.297: small whole numbers, and otherwise three digits after a point."""
    pointed = pc.match_substring(text, ".")
    if not 0 < pointed.true_count < len(text) - text.null_count:
        return False
    return pc.all(pc.match_substring_regex(text, r"^[+-]?(0|[1-9]\d{0,2}(\.\d{3})*)$")).as_py()


def without_blanks(values: pa.Array) -> pa.Array:
    """Trimmed text, with null for whatever stands for a missing number or time."""
    text = pc.utf8_trim_whitespace(values.cast(pa.string()))
    return pc.if_else(pc.is_in(pc.utf8_lower(text), BLANKS), None, text)


def doubles_of(values: pa.Array) -> Reading:
    doubles = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return doubles, np.zeros(len(values), bool)


def _read_with_mark(text: pa.Array, mark: str) -> Reading:
    group = "," if mark == "." else "."
    between = f"[{group} \u00a0\u202f]"
    grouped = rf"^[+-]?[1-9]\d{{0,2}}({between}\d{{3}})+({re.escape(mark)}\d*)?$"
    ungrouped = pc.replace_substring_regex(text, between, "")
    text = pc.if_else(pc.match_substring_regex(text, grouped), ungrouped, text)
    plain = pc.replace_substring(pc.replace_substring(text, group, "?"), mark, ".")
    readable = pc.match_substring_regex(plain, NUMBER).fill_null(True)
    doubles, _ = doubles_of(pc.if_else(readable, plain, None))
    return doubles, ~readable.to_numpy(zero_copy_only=False)


def agreed(column: Column, readings: list[Reading], unreadable: str, ambiguous: str) -> np.ndarray:
    """The one result of all readings that fit the whole column. Never a guess between two."""
    fitting = [values for values, failed in readings if not failed.any()]
    if not fitting:
        column.refuse(min((failed for _, failed in readings), key=np.sum), unreadable)
    for other in fitting[1:]:
        if (differ := (other != fitting[0]) & ~np.isnan(other)).any():
            column.refuse(differ, ambiguous)
    return fitting[0]
