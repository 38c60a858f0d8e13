"""Free text, such as a search query or a title, as the set of its words."""

from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from fm_lightning.features.lists import List, share_of
from fm_lightning.features.parsing import as_ids
from fm_lightning.features.records import Column

LETTER = r"\pL\pN\pM"
"""A word is a run of letters, digits and accents."""
RARE_CELLS, RECURRING_WORDS = 0.2, 0.5


@dataclass
class Text(List):
    """A list whose items are the cell's words, in lower case."""

    kind = "text"

    separator: str = field(default=" ", init=False, repr=False)

    def as_lists(self, cells: pa.Array) -> pa.ListArray:
        spaced = pc.replace_substring_regex(pc.utf8_lower(as_ids(cells)), f"[^{LETTER}]+", " ")
        return pc.split_pattern(spaced, " ")


def is_text(column: Column) -> bool:
    """Whether many cells have several words and occur once, while their words recur."""
    several = pc.match_substring_regex(column.values, rf"\pL\S*\s+\S*[{LETTER}]")
    filled = share_of(column, pc.match_substring_regex(column.values, r"\S"))
    single = (column.counts == 1).sum() / len(column.codes)
    if share_of(column, several) < filled / 4 or single < RARE_CELLS * filled:
        return False
    words = Text(column.name).as_lists(column.values).flatten()
    counts = pc.value_counts(words.filter(pc.not_equal(words, ""))).field("counts").to_numpy()
    return bool(counts[counts > 2].sum() >= RECURRING_WORDS * counts.sum())
