"""Times however a file spells them, and the fields for their parts. All are in UTC."""

import contextlib
import re
import warnings
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fm_lightning.errors import InputError
from fm_lightning.features import parsing
from fm_lightning.features.categories import Categorical
from fm_lightning.features.parsing import Reading, as_ids, doubles_of, without_blanks
from fm_lightning.features.records import Column, Records

EARLIEST, LATEST = 3e8, 4.2e9
"""A number is an epoch time if some unit puts it in here: from 1979 to 2103."""
SPREADSHEET_1970 = 25569
"""The number that spreadsheets give to 1 January 1970. They count days."""
NO_DATE = -25567
"""The day that a time with no date is read as: 1 January 1900."""
OFFSET = r"\d:\d\d(:\d\d(\.\d+)?)? ?(Z|[+-]\d\d(:?\d\d)?)$"
UNGUESSED = ("%d/%b/%Y:%H:%M:%S %z", "[%d/%b/%Y:%H:%M:%S %z]", "%d/%b/%Y:%H:%M:%S")
"""Web servers' formats, which pandas does not guess."""
CLOCKS = ("%H:%M:%S", "%H:%M:%S.%f", "%H:%M", "%I:%M %p", "%I:%M:%S %p")
SHORT_YEAR = r"^(\d\d?/\d\d?/|\d\d[.-]\d\d[.-]|\d\d?[ -][A-Za-z]{3,9}[ -])(\d\d)\b"


def as_times(column: Column, date_format: str | None = None) -> np.ndarray:
    """The distinct values as seconds since 1970, with NaN for the missing ones."""
    remedy = "Set the option `date_format`, such as %d/%m/%Y or '%m/%d/%Y %H:%M'."
    unreadable = f"which is not a time, or not spelt as the others are. {remedy}"
    ambiguous = f"which may have the day or the month first. {remedy}"
    return parsing.agreed(column, time_readings(column, date_format), unreadable, ambiguous)


def time_readings(column: Column, date_format: str | None = None) -> list[Reading]:
    """The values read in each format that the file may be using."""
    if pa.types.is_timestamp(column.values.type) or pa.types.is_date(column.values.type):
        seconds = column.values.cast(pa.timestamp("s"), safe=False).cast(pa.int64())
        return [doubles_of(seconds)]
    text = without_blanks(as_ids(column.values))
    stated = column.records.parse_options.date_format or date_format
    readings = [_read(text, stated)] if stated else []
    if readings and not readings[0][1].any():
        return readings
    if compact := _compact(text):
        return [compact]
    numbers, failed = parsing.number_readings(column)[0]
    if failed.sum() <= len(failed) // 2:
        return [*readings, _from_epoch(numbers, failed)]
    iso = _read(text, "ISO8601")
    if not iso[1].any():
        return [iso]
    return [*readings, iso, *(_read(text, each) for each in _likely_formats(text))]


def _compact(text: pa.Array) -> Reading | None:
    """Digits that are all dates, such as 2024020620, are not epoch times of the 2030s."""
    if pc.all(pc.match_substring_regex(text, r"^(19|20)\d\d[01]\d[0-3]\d(\d\d){0,3}$")).as_py():
        digits = pc.max(pc.binary_length(text)).as_py()
        reading = _read(text, "%Y%m%d%H%M%S"[: digits - 2])
        return None if reading[1].any() else reading
    return None


def _from_epoch(numbers: np.ndarray, failed: np.ndarray) -> Reading:
    seconds = np.full(len(numbers), np.nan)
    days = ((numbers.clip(0, 1e6) - SPREADSHEET_1970) * 86400).round()
    for each in (*(numbers / unit for unit in (1, 1e3, 1e6, 1e9)), days):
        seconds = np.where((each >= EARLIEST) & (each < LATEST), each, seconds)
    return seconds, failed | (np.isnan(seconds) & ~np.isnan(numbers))


def evident_format(column: Column) -> str | None:
    """The format, if it is stated or the dates show it. It then settles later files' dates too."""
    stated = column.records.parse_options.date_format
    if stated or column.values.type != pa.string():
        return stated
    text = without_blanks(column.values)
    if not _read(text, "ISO8601")[1].any():
        return None
    fitting = [each for each in _likely_formats(text) if not _read(text, each)[1].any()]
    return fitting[0] if len(fitting) == 1 and re.match("%[dm]", fitting[0]) else None


def _likely_formats(text: pa.Array) -> list[str]:
    present = text.drop_null()
    samples = present[:: max(1, len(present) // 8)].to_pylist()
    guesses = [_guess(each, day_first) for each in samples for day_first in (True, False)]
    # Nobody writes year, day, month.
    formats = [each for each in dict.fromkeys(guesses) if each and each[:2] + each[3:5] != "%Y%d"]
    if short := next((each for each in formats if re.match("%d.%m.%y", each)), None):
        days, years = (len(pc.utf8_slice_codeunits(present, at, at + 2).unique()) for at in (0, 6))
        if days < years:  # Then what stands first may well be the year.
            formats.append(f"%y{short[2:6]}%d{short[8:]}")
    if samples and re.match(r"\d\d?:\d\d[\d:. APMapm]*$", samples[0]):
        return list(CLOCKS)
    return [*formats, *UNGUESSED] if re.search(r"/\d{4}:", "".join(samples)) else formats


def _guess(time: str, day_first: bool) -> str | None:
    """pandas guesses no year of two digits, so it is shown one of four."""
    from pandas.tseries.api import guess_datetime_format

    lengthened, short = re.subn(SHORT_YEAR, r"\g<1>20\2", time)
    with warnings.catch_warnings(action="ignore"):
        guess = guess_datetime_format(lengthened, day_first)
    return guess.replace("%Y", "%y") if guess and short else guess


def _read(text: pa.Array, date_format: str) -> Reading:
    import pandas as pd

    if date_format == "ISO8601":
        with contextlib.suppress(pa.ArrowInvalid):  # It is faster, and pandas 2 ends in 2262.
            micros, failed = doubles_of(text.cast(pa.timestamp("us")).cast(pa.int64()))
            return micros / 1e6, failed
    cells, seconds = text.to_pandas(), np.full(len(text), np.nan)
    # Read together, pandas 2 would give a time with no offset that of the one before it.
    offset = pc.match_substring_regex(text, OFFSET).fill_null(False).to_numpy(zero_copy_only=False)
    for some in (offset, ~offset):
        try:
            times = pd.to_datetime(cells[some], format=date_format, errors="coerce", utc=True)
        except ValueError as error:
            problem = f"The option `date_format` cannot be {date_format!r}: {error}."
            raise InputError(problem) from None
        if some.any():
            moments = times.dt.tz_localize(None).to_numpy("datetime64[us]")
            seconds[some] = (moments - np.datetime64(0, "us")) / np.timedelta64(1, "s")
    return seconds, np.isnan(seconds) & cells.notna().to_numpy()


@dataclass
class TimePart(Categorical):
    """A category taken from a time. `date_format` is needed only where the spelling is unclear."""

    date_format: str | None = None

    unit: ClassVar[int]
    shift: ClassVar[int] = 0
    period: ClassVar[int] = 0

    def part(self, seconds: np.ndarray) -> np.ndarray:
        units = seconds // self.unit + self.shift
        return units % self.period if self.period else units

    def forget(self, after: int) -> None:
        """An hour or a weekday comes back."""
        if not self.period:
            super().forget(after)

    def keys(self, records: Records) -> Column:
        column = records[self.column]
        parts = pa.array(self.part(as_times(column, self.date_format)), from_pandas=True)
        distinct = parts.cast(pa.int64()).dictionary_encode(null_encoding="encode")
        codes = distinct.indices.to_numpy()
        counts = np.bincount(codes, column.counts).astype(np.int64)
        values = as_ids(distinct.dictionary)
        return replace(column, values=values, counts=counts, codes=codes.take(column.codes))


class Hour(TimePart):
    """The hour of the day, from 0 to 23."""

    kind, unit, period = "hour", 3600, 24


class Weekday(TimePart):
    """The day of the week, from 0 for Monday."""

    kind, unit, shift, period = "weekday", 86400, 3, 7


class Day(TimePart):
    """The date, as days since 1970. Every day after the training rows is unknown."""

    kind, unit = "day", 86400
