"""Fields that give each value a feature of its own."""

import base64
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress, repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fm_lightning.errors import require
from fm_lightning.features.field import UNKNOWN, Features, Field, Reads, Tally
from fm_lightning.features.parsing import as_ids, checksums
from fm_lightning.features.records import ITEM, Column, Records

MOST_RARE = 2**17
"""A field remembers so many rows of values that have no feature yet."""


@dataclass
class Categorical(Field):
    """A feature for each value that `min_count` training rows have; a blank is a value too.

    Rarer values share the unknown feature, which is how it gets trained.
    """

    kind = "categorical"

    min_count: int = 2
    vocabulary: list[str] = field(default_factory=list, init=False, repr=False)
    rare: str = field(default="", init=False, repr=False)
    """Packed: the checksum of each rarer value, once for each of its rows. The latest are last."""
    idle: str = field(default="", init=False, repr=False)
    """Packed: for each value, how many warm starts in a row have not seen it. Empty is 0."""

    def __post_init__(self) -> None:
        require(self.min_count >= 1, "min_count", self.min_count, "at least 1")

    @property
    def size(self) -> int:
        return 1 + len(self.vocabulary)

    @property
    def reads(self) -> Reads:
        return "ids" if type(self).keys is Categorical.keys and not self.multi_valued else None

    def keys(self, records: Records) -> Column:
        """What is looked up for each row, as text."""
        column = records[self.column]
        return replace(column, values=as_ids(column.values))

    def tally(self, records: Records) -> Tally:
        keys = self.keys(records)
        return Tally(keys.values, keys.counts)

    def encode(self, records: Records) -> Features:
        keys = self.keys(records)
        return self.find(keys.values).take(keys.codes)

    def find(self, ids: pa.Array) -> Features:
        """Arrow is faster than a dict, but hashes the whole vocabulary anew for each call."""
        if len(ids) < max(1000, self.size / 4):
            return self._look_up(ids.to_numpy(zero_copy_only=False))
        found = pc.index_in(ids.cast(pa.large_string()), self._as_array).fill_null(UNKNOWN - 1)
        return Features(found.to_numpy() + 1)

    def encode_parsed(self, values: np.ndarray) -> Features:
        return self._look_up(values)

    def _look_up(self, values: np.ndarray) -> Features:
        found = map(self._positions.get, values, repeat(UNKNOWN))
        return Features(np.fromiter(found, np.int32, len(values)))

    def learn(self, tally: Tally) -> None:
        self.rare = self.idle = ""
        self._set_vocabulary([])
        self.extend(tally)

    def extend(self, tally: Tally) -> None:
        """A value's rows in earlier fits count too, so one that comes once a day gets a feature."""
        idle, rare = unpacked(self.idle, self.size), unpacked(self.rare)
        values, counts = tally.values, tally.counts.astype(int)
        if self.vocabulary:
            idle[found := self.find(values).indices] = 0
            values, counts = values.filter(found == UNKNOWN), counts[found == UNKNOWN]
        if len(rare):
            codes, ordered = checksums(values), np.sort(rare)
            counts = counts + ordered.searchsorted(codes, "right") - ordered.searchsorted(codes)
            rare = rare[~np.isin(rare, codes, kind="sort")]
        few = np.flatnonzero(counts < self.min_count)[-MOST_RARE:]
        rare = np.append(rare, np.sort(checksums(values.take(few)).repeat(counts[few])))
        self.rare, self.idle = packed(rare[-MOST_RARE:]), packed(idle)
        kept = pa.table({"values": values, "counts": counts}).filter(counts >= self.min_count)
        # Common values first, so that the rows a batch touches lie close together.
        kept = kept.sort_by([("counts", "descending"), ("values", "ascending")])
        self._set_vocabulary(list(dict.fromkeys([*self.vocabulary, *kept["values"].to_numpy()])))

    def age(self) -> None:
        self.idle = packed(unpacked(self.idle, self.size) + 1)

    def forget(self, after: int) -> None:
        idle = unpacked(self.idle, self.size)[1:]
        self._set_vocabulary(list(compress(self.vocabulary, idle < after)))
        self.idle = packed(np.append(0, idle[idle < after]))

    def places_in(self, old: Field) -> np.ndarray:
        assert isinstance(old, Categorical)
        found = old.find(self._as_array).indices
        return np.append(UNKNOWN, np.where(found == UNKNOWN, -1, found))

    def _set_vocabulary(self, values: list[str]) -> None:
        self.vocabulary = values
        for cached in ("_positions", "_as_array"):
            vars(self).pop(cached, None)

    def labels(self) -> list[str]:
        return [value.replace(ITEM, " × ") for value in self.vocabulary]

    @cached_property
    def _as_array(self) -> pa.Array:
        return pa.array(self.vocabulary, pa.large_string())

    @cached_property
    def _positions(self) -> dict[str, int]:
        return dict(zip(self.vocabulary, range(1, self.size), strict=True))


@dataclass
class Cross(Categorical):
    """A feature for each pair of values that two columns take together."""

    kind = "cross"

    other: str = field(kw_only=True)

    @property
    def columns(self) -> list[str]:
        return [self.column, self.other]

    def keys(self, records: Records) -> Column:
        first, second = records[self.column], records[self.other]
        width = len(second.values)
        pairs = pa.array(first.codes.astype(np.int64) * width + second.codes).dictionary_encode()
        left, right = np.divmod(pairs.dictionary.to_numpy(), width)
        texts = as_ids(first.values).take(left), as_ids(second.values).take(right)
        codes = pairs.indices.to_numpy()
        joined = pc.binary_join_element_wise(*texts, ITEM)
        return replace(
            first,
            values=joined,
            counts=np.bincount(codes, records.repeats).astype(int),
            codes=codes,
        )


@dataclass
class Hashed(Field):
    """Values spread over a set number of features, so that none has to be counted or stored.

    A value's feature is 1 + its unsigned MurmurHash3 (32 bits, seed 0) modulo `buckets`.
    A blank is the unknown feature.
    """

    kind = "hashed"

    buckets: int = 2**16

    def __post_init__(self) -> None:
        require(self.buckets >= 1, "buckets", self.buckets, "at least 1")

    @property
    def size(self) -> int:
        return 1 + self.buckets

    @property
    def reads(self) -> Reads:
        return "ids"

    def tally(self, records: Records) -> Tally:
        return Tally(pa.array([], pa.string()), np.zeros(0, np.int64))

    def learn(self, tally: Tally) -> None:
        pass

    def encode_parsed(self, values: np.ndarray) -> Features:
        found = np.where(values == "", UNKNOWN, 1 + hashes(values) % self.buckets)
        return Features(found.astype(np.int32))


def packed(numbers: np.ndarray) -> str:
    """JSON would take far longer over a list."""
    return base64.b64encode(numbers.astype("<u4").data).decode() if numbers.any() else ""


def unpacked(text: str, length: int = 0) -> np.ndarray:
    """With zeros up to that length."""
    numbers = np.frombuffer(base64.b64decode(text), "<u4")
    return np.pad(numbers, (0, max(0, length - len(numbers))))


def hashes(texts: np.ndarray) -> np.ndarray:
    from sklearn.utils import murmurhash3_32

    return np.fromiter(map(murmurhash3_32, texts), np.int32, len(texts)).view(np.uint32)
