"""Keeping what has trained out of the held-out rows: copies, earlier fits and counted rows."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fm_lightning.data.fingerprints import EVIDENCE, Fingerprint, FirstRows, HashedRows
from fm_lightning.data.splits import TRAIN, VAL
from fm_lightning.errors import InputError

FEWEST_FRESH_ROWS = 25
TOLERATED_OVERLAP = 0.02
"""Exports of neighbouring periods often share a few rows, which hardly move a metric."""


def split_around(
    earlier: Iterable[tuple[Fingerprint | FirstRows, HashedRows]],
    assign: Callable[[np.ndarray | None], np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's split, and whether an earlier fit may have trained on it.

    The usual split stands unless it holds out such a row. Fits are taken in their order, so on
    the data of one of them, this comes to the split that it had.

    Args:
        earlier: Each fit, and these rows as hashed by its fields.
        assign: It gives each row's split, given the rows that must train.
    """
    splits = assign(None)
    seen = np.zeros(len(splits), bool)
    for fit, data in earlier:
        if same := [last for last in (TRAIN, VAL) if fit.matches(data, splits <= last)]:
            seen |= splits <= same[0]
            continue
        seen |= (found := fit.find(data))
        if (found & (splits != TRAIN)).any():
            try:
                splits = assign(seen)
            except InputError:  # Too few rows are fresh, which matters only if they are measured.
                continue
    return splits, seen


def refuse_copies(data: HashedRows, given: Sequence[slice]) -> None:
    """Raise if a file repeats the rows of another.

    Args:
        given: The rows that are held out as whole files. Those are compared with all rows before
            them. Any other file is compared with the one before it, and as a whole with all.
    """
    sums: dict[int, str] = {}
    for at, (name, rows) in enumerate(data.files):
        if rows.stop - rows.start < EVIDENCE:
            continue
        original = sums.get(key := int(data.file_sums[at]))
        sums[key] = name
        held_out = any(each.start <= rows.start < each.stop for each in given)
        if at and not original:
            before = data.files[0 if held_out else at - 1 : at]
            if _repeats(data, rows, slice(before[0][1].start, rows.start)):
                found = (title for title, each in before if _repeats(data, rows, each))
                original = next(found, "the files before it")
        if original:
            harm = "rows that train would be held out too"
            raise InputError(f"{name} repeats the rows of {original}, so {harm}. Give each once.")


def _repeats(data: HashedRows, rows: slice, others: slice) -> bool:
    theirs = data.span(others)
    found = Fingerprint.of(theirs, np.ones(len(theirs), bool)).find(data.span(rows))
    return bool(found.mean() > TOLERATED_OVERLAP)


def counted_pairs(cells: np.ndarray, clicked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """If rows are counts, the click rows and the non-click row of each one's cell.

    A cell is a combination of values. In a plain log, two rows of one cell agree in their label at
    least as often as not. In a table of counts they differ, since each label has one row.
    """
    _, cells = np.unique(cells, return_inverse=True)
    rows, clicks = np.bincount(cells).astype(float), np.bincount(cells, clicked)
    differing_less_agreeing = (rows - (2 * clicks - rows) ** 2).sum() / 2
    if differing_less_agreeing <= 3 * np.sqrt((rows * (rows - 1)).sum() / 2):
        return np.zeros(0, int), np.zeros(0, int)
    # In this order a cell has its non-clicks, then its clicks. The nth of each belong together.
    order = np.lexsort([clicked, cells])
    others, starts = (rows - clicks).astype(int), (rows.cumsum() - rows).astype(int)
    at = np.flatnonzero(clicked[order])
    partners = at - others[cells[order[at]]]
    paired = (partners < at) & (partners < (starts + others)[cells[order[at]]])
    return order[at[paired]], order[partners[paired]]
