"""Which rows train, which validate and which test."""

import math
from typing import Literal

import numpy as np
import pyarrow.compute as pc

from fm_lightning.errors import InputError
from fm_lightning.features.categories import hashes
from fm_lightning.features.parsing import as_ids, number_readings
from fm_lightning.features.records import Column
from fm_lightning.features.times import as_times

TRAIN, VAL, TEST = range(3)
SHARES = {TEST: 0.2, VAL: 0.1}
"""The shares to hold out. Each is taken in turn from the rows that are left."""
SEED = 42

SplitMethod = Literal["random", "time", "group", "tail"]


def hold_out(
    count: int, splits: list[int], method: SplitMethod, keys: np.ndarray | None
) -> np.ndarray:
    """For each of `count` rows, TRAIN or one of these splits.

    Args:
        keys: For a split by time or group, each row's. The highest are held out, and rows with
            the same key stay together.
    """
    assigned = np.full(count, TRAIN, np.uint8)
    rows = np.arange(count, dtype=np.uint32)
    for split in splits:
        held = math.ceil(SHARES[split] * len(rows))
        if method == "random":
            # The rows of scikit-learn's `train_test_split`, in a quarter of its memory.
            np.random.RandomState(SEED).shuffle(rows)
            assigned[rows[:held]], rows = split, rows[held:]
        elif keys is None:
            assigned[rows[-held:]], rows = split, rows[:-held]
        else:
            high = keys[rows] >= _nearest_cut(keys[rows], held, method)
            assigned[rows[high]], rows = split, rows[~high]
    return assigned


def _nearest_cut(keys: np.ndarray, held: int, method: SplitMethod) -> float:
    distinct, counts = np.unique(keys, return_counts=True)
    if len(distinct) < 2:
        raise InputError(f"`data.split` {method} needs more distinct values in `data.split_by`.")
    above = len(keys) - counts.cumsum()[:-1]
    return distinct[1 + np.abs(above - held).argmin()]


def time_keys(column: Column) -> np.ndarray:
    """Any number that grows with time will do, such as a day's index."""
    numbers, failed = number_readings(column)[0]
    year_last = pc.match_substring_regex(as_ids(column.values), r"^[0-3]?\d[0-3]\d20[1-3]\d$")
    if pc.all(year_last).as_py() and not column.records.parse_options.date_format:
        column.refuse(numbers > 0, "which looks like a date. Set `data.date_format`.")
    keys = as_times(column) if failed.any() or column.records.parse_options.date_format else numbers
    if (missing := np.isnan(keys)).any():
        column.refuse(missing, "but a split by time needs every row's.")
    return keys[column.codes]


def group_keys(column: Column) -> np.ndarray:
    return hashes(as_ids(column.values).to_numpy(zero_copy_only=False))[column.codes]
