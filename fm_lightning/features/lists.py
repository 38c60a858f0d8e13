"""Several values in one cell, however a file writes them."""

import contextlib
import json
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fm_lightning.errors import require
from fm_lightning.features.categories import Categorical
from fm_lightning.features.field import Features, Tally
from fm_lightning.features.parsing import as_ids
from fm_lightning.features.records import ITEM, Column, Records

MOST_ITEMS = 2000
SEPARATORS = ",;^"
"""Besides the bar. These also stand in names and sentences, so splitting at one takes evidence."""
LITERAL_ITEM = r""""((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([-+]?\d[\d.e+-]*)|(?:null|None)"""
LITERAL = rf"^\s*\[[\s,]*(?:(?:{LITERAL_ITEM})[\s,]*)*\]\s*$"
"""A list as JSON, Python or NumPy writes it."""


@dataclass
class List(Categorical):
    """Several values in one cell, such as "Comedy|Drama", a JSON array or a Parquet list.

    A list is a set of features. Each of a row's n has the value 1/√n, so that a long list weighs
    about as much as one category. An empty list is one blank item.
    """

    kind, has_items = "list", True

    separator: str = "|"
    brackets: bool = field(default=True, init=False, repr=False)
    """Whether brackets around a cell enclose its items. In format 1 they are part of them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.separator != "", "separator", self.separator, "at least one character")

    @property
    def multi_valued(self) -> bool:
        return True

    def tally(self, records: Records) -> Tally:
        column = records[self.column]
        items, lengths = self.split(column)
        return Tally(items, column.counts.repeat(lengths))

    def encode(self, records: Records) -> Features:
        column = records[self.column]
        items, lengths = self.split(column)
        cells = np.arange(len(lengths)).repeat(lengths)
        found = self.find(items).indices
        cells, found = np.divmod(np.unique(cells * self.size + found), self.size)
        lengths = np.bincount(cells)
        spans = np.stack([lengths.cumsum() - lengths, lengths.cumsum()], 1)
        values = (lengths**-0.5).astype(np.float32)[cells]
        return Features(found.astype(np.int32), values, spans).take(column.codes)

    def split(self, column: Column) -> tuple[pa.Array, np.ndarray]:
        """The items of all distinct cells, and how many each has. Blank items do not count."""
        lists = self.as_lists(column.values)
        items, owners = as_ids(lists.flatten()), lists.value_parent_indices().to_numpy()
        present = pc.not_equal(items, "").to_numpy(zero_copy_only=False)
        lengths = np.bincount(owners[present], minlength=len(lists))
        if (long := lengths > MOST_ITEMS).any():
            column.refuse(long, f"a list of over {MOST_ITEMS:,} items. Keep only the latest ones.")
        present[lists.offsets.to_numpy()[:-1][lengths == 0]] = True
        return items.filter(present), lengths.clip(min=1)

    def as_lists(self, cells: pa.Array) -> pa.ListArray:
        """Each cell's items as they are written. Each has at least one, which may be blank."""
        text = cells.cast(pa.string()).fill_null("")
        text = _from_literals(text) if self.brackets else text
        listed = pc.starts_with(text, ITEM)
        if self.brackets and self.separator == ",":  # As Spark and PostgreSQL write lists.
            text = pc.replace_substring_regex(text, r"^\s*[\[{(](.*)[\]})]\s*$", r"\1")
        typed = pc.replace_substring(
            text if cells.type == pa.string() else as_ids(cells), self.separator, ITEM
        )
        return pc.split_pattern(pc.if_else(listed, pc.utf8_slice_codeunits(text, 1), typed), ITEM)


def _from_literals(text: pa.Array) -> pa.Array:
    """Cells such as ["a", "b"] in the form of a Parquet list, and all others as they are."""
    if not pc.any(pc.match_substring(text, "[")).as_py():
        return text
    literal = pc.match_substring_regex(text, LITERAL)
    inside = pc.utf8_trim(text, "[] \t\r\n")
    items = pc.replace_substring_regex(inside, rf"(?:{LITERAL_ITEM})[\s,]*", ITEM + r"\1\2\3")
    cells = pc.if_else(literal, items, text)
    escaped = pc.and_(literal, pc.match_substring(text, "\\"))
    if not escaped.true_count:
        return cells
    pairs = zip(text.filter(escaped).to_pylist(), items.filter(escaped).to_pylist(), strict=True)
    return pc.replace_with_mask(cells, escaped, pa.array([_unescaped(*each) for each in pairs]))


def _unescaped(cell: str, otherwise: str) -> str:
    """JSON writes an accent as an escape."""
    with contextlib.suppress(ValueError):
        items = "".join(f"{ITEM}{item}" for item in json.loads(cell) if item is not None)
        return items.encode(errors="replace").decode()
    return otherwise


def is_list(column: Column) -> bool:
    """Whether it is a Parquet list, or a twentieth of its rows have a bar or are list literals."""
    if column.values.type != pa.string():
        return False
    marked = pc.match_substring_regex(column.values, rf"\||{LITERAL}")
    return pc.any(pc.starts_with(column.values, ITEM)).as_py() or share_of(column, marked) >= 0.05


def evident_separator(column: Column) -> str | None:
    """The mark, if any, that splits the cells into items which recur in other cells."""
    if column.values.type != pa.string():
        return None
    numbers = share_of(column, pc.match_substring_regex(column.values, r"^[\d ]*$")) >= 0.9
    for separator in SEPARATORS + " " * numbers:
        if share_of(column, pc.match_substring(column.values, separator)) >= 0.05:
            items, lengths = List(column.name, separator=separator).split(column)
            counts = pc.value_counts(items).field("counts").to_numpy()
            varied = np.ptp(lengths) or len(lengths) > 64  # "Paris, France" among few is one value.
            if varied and counts[counts > 1].sum() >= 0.2 * len(items):
                return separator
    return None


def share_of(column: Column, marked: pa.Array) -> float:
    """The share of the rows whose distinct value is marked."""
    rows = column.counts[marked.fill_null(False).to_numpy(zero_copy_only=False)]
    return float(rows.sum() / len(column.codes))
