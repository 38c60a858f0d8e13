"""Fields for a sparse matrix, as libsvm files and scikit-learn have. Each takes some columns."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from fm_lightning.errors import InputError
from fm_lightning.features.field import Features, Field, Tally
from fm_lightning.features.matrices import FIELD_BITS, LIBFFM, Grid, as_grid, as_matrix
from fm_lightning.features.records import Records

END = 2**62
_MAKING_GRID = threading.Lock()
SPARSEST = 16
"""Indices go into an array if their range is at most so many times their number, and otherwise
into a hash table. Hashed indices lie far apart, and an array of them would dwarf the model."""
MOST_RUNS, MOST_LISTS, PARTS = 100, 2_000_000, 4
"""A matrix gets a field for each one-hot run of columns, up to so many, and to so many in all
its rows. Beyond, it gets PARTS fields, since threads share an update by fields."""


@dataclass
class Sparse(Field):
    """A feature for each index from `low` up to `high` that a training row has.

    Its value is the row's, held within the training rows' largest, over the root of their mean
    square. So one-hot cells keep their 1. An index with no feature counts for nothing.
    """

    kind, has_categories, has_items = "sparse", False, True

    low: int = 0
    high: int = END
    indices: list[int] = field(default_factory=list, init=False, repr=False)
    """Counted from `low`."""
    scales: list[float] = field(default_factory=list, init=False, repr=False)
    largest: list[float] = field(default_factory=list, init=False, repr=False)
    """For each of those. If all are 1 they are held as integers, which JSON writes far faster."""
    cells: float = field(default=1.0, init=False)
    """How many a training row has, on average."""

    @property
    def multi_valued(self) -> bool:
        return True

    @property
    def size(self) -> int:
        return 1 + len(self.indices)

    @property
    def breadth(self) -> float:
        return max(1.0, self.cells)

    def labels(self) -> list[str]:
        return list(map(str, ((self.low + self._arrays[0]) % 2**FIELD_BITS).tolist()))

    def own(self, records: Records) -> sparse.csr_array:
        matrix = as_matrix(records.table[self.column])
        return matrix[:, min(self.low, matrix.shape[1]) : min(self.high, matrix.shape[1])]

    def tally(self, records: Records) -> Tally:
        """Its counts are each index's rows, squares and largest size. The index -1 has all rows."""
        own = self.own(records)
        sizes = np.abs(own.data)
        ones = np.ones(len(sizes), np.float32)
        found = _summed(own.indices, ones, np.square(sizes, dtype=float), sizes)
        return self.merge([found, Tally(pa.array([-1]), np.array([[len(records), 0, 0]]))])

    def merge(self, tallies: Sequence[Tally]) -> Tally:
        indices = np.concatenate([each.values for each in tallies])
        indices, counts = _summed(indices + 1, *np.concatenate([it.counts for it in tallies]).T)
        return Tally(pc.subtract(indices, 1), counts)

    def learn(self, tally: Tally) -> None:
        self.indices, self.scales, self.largest = [], [], []
        self.cells = float(tally.counts[1:, 0].sum() / tally.counts[0, 0])
        self.extend(tally)

    def extend(self, tally: Tally) -> None:
        indices = tally.values.to_numpy()
        new = np.flatnonzero(~np.isin(indices, [-1, *self.indices]))
        new = new[(-tally.counts[new, 0]).argsort(kind="stable")]  # The common ones lie together.
        rows, squares, largest = tally.counts[new].T
        self.indices = self.indices + indices[new].tolist()
        self.scales = self.scales + _listed(np.sqrt(squares / rows))
        self.largest = self.largest + _listed(largest)
        for cached in ("_arrays", "_places"):
            vars(self).pop(cached, None)

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The indices, and each feature's factor and largest size."""
        factors, largest = np.append(0, 1 / np.array(self.scales)), np.append(0, self.largest)
        return np.array(self.indices, int), factors.astype("f"), largest.astype("f")

    @cached_property
    def _places(self) -> np.ndarray | None:
        known = self._arrays[0]
        if (end := known.max(initial=0) + 3) > SPARSEST * self.size:
            return None
        places = np.zeros(end, np.int32)
        places[known + 1] = np.arange(1, self.size)
        return places

    def find(self, indices: np.ndarray) -> np.ndarray:
        """The features of indices from -1 on."""
        if self._places is not None:
            return self._places.take(indices + 1, mode="clip")
        known = pa.array(self._arrays[0])
        return pc.index_in(indices.astype(int), known).fill_null(-1).to_numpy() + 1

    def encode(self, records: Records) -> Features:
        own, (_, factors, largest) = self.own(records), self._arrays
        found = self.find(own.indices)
        limits = largest.take(found)
        values = np.maximum(np.minimum(own.data, limits), -limits) * factors.take(found)
        return Features.of(sparse.csr_array((values, found, own.indptr), (len(records), self.size)))


@dataclass
class OneHot(Sparse):
    """The same where a row has at most one index, with the value 1. That is far faster."""

    kind, has_categories, is_quick = "one_hot", True, True

    @property
    def multi_valued(self) -> bool:
        return False

    def chosen(self, records: Records) -> np.ndarray:
        """Each row's index, counted from `low`, or -1."""
        if (grid := _grid(records, self.column)) is not None:
            lows, highs = grid.ranges
            (places,) = np.nonzero((lows < self.high) & (highs >= self.low))
            if len(places) == 1 and self.low <= lows[places[0]] and highs[places[0]] < self.high:
                return grid.by_place[places[0]] - self.low
        own, found = self.own(records), np.full(len(records), -1)
        counts = np.diff(own.indptr)
        if (bad := (counts > 1) | (own.sum(1) != counts)).any():
            raise InputError(
                f"{records.place(int(bad.argmax()))}: of the indices from {self.low} up to the "
                "next field, each training row had just one, with the value 1. This has not."
            )
        found[counts > 0] = own.indices
        return found

    def tally(self, records: Records) -> Tally:
        """The rows with each index. Its values are 1 more than the indices, and 0 is none."""
        return Tally(*_counted(self.chosen(records) + 1, None))

    def merge(self, tallies: Sequence[Tally]) -> Tally:
        return Tally(*_counted(*(np.concatenate(each) for each in zip(*tallies, strict=True))))

    def learn(self, tally: Tally) -> None:
        self.indices, self.scales, self.largest = [], [], []
        self.extend(tally)

    def extend(self, tally: Tally) -> None:
        sums = np.column_stack([tally.counts, tally.counts, np.ones(len(tally.counts))])
        super().extend(Tally(pc.subtract(tally.values, 1), sums))

    def encode(self, records: Records) -> Features:
        return Features(self.find(self.chosen(records)))


def _grid(records: Records, column: str) -> Grid | None:
    """All of a matrix's fields ask for it, each on its own thread."""
    with _MAKING_GRID:
        if column not in records.derived:
            records.derived[column] = as_grid(records.table[column])
    return records.derived[column]


def _listed(numbers: np.ndarray) -> list[float]:
    return [1] * len(numbers) if (numbers == 1).all() else numbers.tolist()


def _counted(indices: np.ndarray, rows: np.ndarray | None) -> tuple[pa.Array, np.ndarray]:
    """The distinct indices in ascending order, and the rows of each."""
    distinct, places = _numbered(indices)
    counts = np.bincount(places, rows)
    used = np.flatnonzero(counts)
    return pa.array(distinct[used].astype(int)), counts[used]


def _numbered(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Ascending numbers that include the indices, and each index's place among them."""
    if (end := indices.max(initial=0) + 1) < min(2**24, SPARSEST * len(indices)):
        return np.arange(end), indices
    return np.unique(indices, return_inverse=True)


def _summed(indices: np.ndarray, rows: np.ndarray, squares: np.ndarray, sizes: np.ndarray) -> Tally:
    """For each distinct index, in ascending order: its rows, its squares and its largest size."""
    distinct, indices = _numbered(indices)
    largest = np.zeros(len(distinct), sizes.dtype)
    np.maximum.at(largest, indices, sizes)
    sums = [np.bincount(indices, each, len(distinct)) for each in (rows, squares)]
    used = sums[0] > 0
    return Tally(pa.array(distinct[used].astype(int)), np.stack([*sums, largest], 1)[used])


def sparse_fields(column: str, sample: Records, chunks: Sequence[Records]) -> dict[str, Field]:
    """The fields of a matrix, given some training rows and all rows. They take every index."""
    matrix, rows = as_matrix(sample.table[column]), sum(map(len, chunks))
    if column == LIBFFM:
        numbers = np.unique(matrix.indices.astype(int) >> FIELD_BITS).tolist()
        starts = [0, *(number << FIELD_BITS for number in numbers[1:]), END]
        ranges = zip(numbers, pairwise(starts), strict=False)
        return {f"field {number}": Sparse(column, *ends) for number, ends in ranges}
    most = min(MOST_RUNS, MOST_LISTS // rows)
    cuts = None if np.diff(matrix.indptr).max() > most else _one_hot_runs(matrix, most)
    kind = Sparse
    if cuts is None and (cuts := _strictly_one_hot(column, chunks)):
        kind = OneHot
    elif cuts is None:
        shares = np.arange(1, PARTS) / PARTS
        cuts = np.unique(np.quantile(matrix.indices[::7], shares).astype(int) + 1).tolist()
    return {f"from {low}": kind(column, low, high) for low, high in pairwise([0, *cuts, END])}


def _strictly_one_hot(column: str, chunks: Sequence[Records]) -> list[int] | None:
    """Where the runs after the first begin, if every row has a 1 in each and nothing else."""
    ranges = []
    for chunk in chunks:
        if (grid := as_grid(chunk.table[column])) is None or grid.by_row.shape[1] > MOST_RUNS:
            return None
        ranges.append(grid.ranges)
    if len({each.shape for each in ranges}) > 1:
        return None
    lows, highs = np.min(ranges, 0)[0], np.max(ranges, 0)[1]
    return lows[1:].tolist() if (highs[:-1] < lows[1:]).all() and len(lows) > 1 else None


def _one_hot_runs(matrix: sparse.csr_array, most: int) -> list[int] | None:
    """Where runs of columns begin of which no row has two, as one-hot encoders write them."""
    follows = np.ones(matrix.nnz + 1, bool)
    follows[matrix.indptr] = False
    at = np.flatnonzero(follows)
    before, after = matrix.indices[at - 1], matrix.indices[at]
    cuts: list[int] = []
    while len(after):
        if len(cuts) + 1 >= most:
            return None
        cuts.append(int(after.min()))
        before, after = before[before >= cuts[-1]], after[before >= cuts[-1]]
    return cuts
