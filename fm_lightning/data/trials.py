"""Rows that stand for many impressions: their label is a count of clicks, or a rate.

Each becomes a click row and a non-click row, whose weights are those counts. For a random split
the single impressions are dealt out, so a row may have such a pair in each split.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fm_lightning.data.hashing import hash_ids, mix
from fm_lightning.data.splits import SHARES, TRAIN
from fm_lightning.features.parsing import as_ids, as_numbers, without_unit
from fm_lightning.features.records import Column, Records

DEALT = " split"
"""The column that says which split a row was dealt to."""


def are_rates(labels: Iterable[Column], otherwise: bool) -> bool:
    """A fraction shows rates, and a number over 1 counts. Only zeros and ones show neither."""
    for numbers in map(_numbers, labels):
        if (numbers > 1).any() or (numbers % 1 > 0).any():
            return bool(((numbers > 0) & (numbers < 1)).any())
    return otherwise


def _numbers(label: Column) -> np.ndarray:
    percent = pc.match_substring(as_ids(label.values), "%").to_numpy(zero_copy_only=False)
    return as_numbers(without_unit(label, "%")) / np.where(percent, 100, 1)


def count_clicks(label: Column, trials: Column, rates: bool) -> np.ndarray:
    """(rows, 2): each one's non-clicks and clicks."""
    shown = as_numbers(trials)
    if (bad := ~((shown >= 0) & (shown < 2**53) & (shown == np.floor(shown)))).any():
        trials.refuse(bad, "but impressions are a whole number, 0 or more.")
    shown, given = shown[trials.codes], _numbers(label)[label.codes]
    given = np.where(np.isnan(given) & (shown == 0), 0, given)  # The rate of 0 in 0.
    by_row = replace(label, values=label.values.take(label.codes), codes=np.arange(len(shown)))
    if rates and (bad := ~((given >= 0) & (given <= 1))).any():
        by_row.refuse(bad, "but a rate is from 0 to 1.")
    if not rates and (bad := ~((given >= 0) & (given == np.floor(given)))).any():
        by_row.refuse(bad, "but the label is a whole number of clicks, or a rate from 0 to 1.")
    clicks = np.round(given * shown) if rates else given
    if (bad := clicks > shown).any():
        by_row.refuse(bad, f"which is more than its {shown[bad][0]:,.0f} impressions.")
    return np.stack([shown - clicks, clicks], 1)


def as_impressions(
    records: Records, label: str, trials: str, rates: bool, held_out: Sequence[int] = ()
) -> Records:
    """Rows with a label of 0 or 1, their number of impressions under `trials`, and a DEALT.

    Args:
        held_out: The splits that take their share of the impressions, in turn.
    """
    counts = np.zeros((len(records), 3, 2))
    counts[:, TRAIN] = count_clicks(records[label], records[trials], rates)
    if held_out:
        _deal(counts, _keys(records), held_out)
    rows, splits, labels = counts.nonzero()
    table = records.table.take(rows).add_column(0, DEALT, pa.array(splits.astype(np.uint8)))
    for name, cells in ((label, labels), (trials, counts[rows, splits, labels])):
        table = table.set_column(table.column_names.index(name), name, pa.array(cells))
    return replace(records, table=table)


def _keys(records: Records) -> np.ndarray:
    """From a row's own cells, so that it is dealt out alike, and recognized, in any later file."""
    keys = mix(np.sum([hash_ids(records[name]) for name in records.names], 0))
    return mix(keys + pd.Series(keys).groupby(keys).cumcount().to_numpy(np.uint64))


def _deal(counts: np.ndarray, keys: np.ndarray, held_out: Sequence[int]) -> None:
    from scipy.stats import binom

    for split in held_out:
        draws = mix(keys[:, None] + np.arange(2 * split, 2 * split + 2, dtype=np.uint64))
        chances = ((draws >> np.uint64(12)) + 0.5) / 2**52
        counts[:, split] = binom.ppf(chances, counts[:, TRAIN], SHARES[split])
        counts[:, TRAIN] -= counts[:, split]
