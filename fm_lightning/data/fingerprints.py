"""Recognizing the rows that a model has trained on, when they come again in other data.

Equal rows prove nothing, since a log with few columns has many. So a fingerprint matches rows
only in bulk: as whole files, as stretches of a file, and as a sample whose labels all recur.
"""

import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from fm_lightning.data.hashing import mix

MOST_BLOCKS, NARROWEST_BLOCK = 1024, 16
SAMPLE_ROWS = 1024
EVIDENCE = 20
"""It takes this many rows, or changes of the label, to rule out that a match is chance."""


@dataclass
class HashedRows:
    """Some rows of a data set, in file order."""

    features: np.ndarray
    """Each row's hash without its label."""
    rows: np.ndarray
    """Each row's hash with its label."""
    labels: np.ndarray
    files: list[tuple[str, slice]]
    """Each file's name and rows."""
    head: int = 0
    """The checksum of the first rows that `FirstRows` has."""

    def __len__(self) -> int:
        return len(self.rows)

    def span(self, rows: slice) -> "HashedRows":
        """As one file."""
        arrays = self.features[rows], self.rows[rows], self.labels[rows]
        return HashedRows(*arrays, [("", slice(0, len(arrays[0])))])

    def checksum(self, chosen: np.ndarray) -> int:
        """The same for the same rows in any order."""
        return int(self.rows.sum(where=chosen))

    def find_blocks(self, blocks: np.ndarray, width: int) -> np.ndarray:
        """Where each block of `width` rows first starts, or -1."""
        if width not in self._windows:
            hashes, half = self.rows, 1
            while half < width:
                hashes, half = mix(hashes[:-half]) + hashes[half:], 2 * half
            self._windows[width] = hashes
        met = _places_of(blocks, self._windows[width])
        if not len(met):
            return np.full(len(blocks), -1)
        hashes, firsts = np.unique(self._windows[width][met], return_index=True)
        at = hashes.searchsorted(blocks).clip(max=len(hashes) - 1)
        return np.where(hashes[at] == blocks, met[firsts[at]], -1)

    @cached_property
    def _windows(self) -> dict[int, np.ndarray]:
        return {}

    @cached_property
    def file_sums(self) -> np.ndarray:
        return np.array([self.rows[rows].sum() for _, rows in self.files], np.uint64)

    @cached_property
    def label_changes(self) -> np.ndarray:
        """How often the label has changed, up to each row."""
        return np.append(0, (self.labels[1:] != self.labels[:-1]).cumsum())


class Fingerprint(NamedTuple):
    """The rows of one fit, in at most about 24 KB."""

    trained: int
    """The checksum of the rows that trained."""
    files: np.ndarray
    """The checksum of each file that has any."""
    width: int
    blocks: np.ndarray
    """A hash of each `width` rows, up to the last row that trained."""
    end: int
    sample: np.ndarray
    """(2, rows): hashes without and with the label, of rows that have not the commonest label."""

    @classmethod
    def of(cls, data: HashedRows, trained: np.ndarray) -> Self:
        end = len(trained) - int(trained[::-1].argmax())
        width = max(NARROWEST_BLOCK, 1 << (end // MOST_BLOCKS).bit_length())
        blocks = data.rows[: end - end % width]
        while len(blocks) > end // width:
            blocks = mix(blocks[::2]) + blocks[1::2]
        used = [bool(trained[at].any()) and len(trained[at]) >= EVIDENCE for _, at in data.files]
        usual = np.quantile(data.labels[:: len(data) // 10_000 + 1], 0.5, method="lower")
        rare = np.flatnonzero(trained & (data.labels != usual))
        if len(rare) > SAMPLE_ROWS:
            rare = rare[data.features[rare].argpartition(SAMPLE_ROWS)[:SAMPLE_ROWS]]
        sample = np.stack([data.features[rare], data.rows[rare]])
        return cls(data.checksum(trained), data.file_sums[used], width, blocks, end, sample)

    @classmethod
    def of_only(cls, data: HashedRows, trained: np.ndarray) -> Self:
        """The same, where the other rows of their files were no part of that fit."""
        whole = [bool(trained[at].all()) for _, at in data.files]
        return cls.of(data, trained)._replace(files=data.file_sums[whole])

    def matches(self, data: HashedRows, chosen: np.ndarray) -> bool:
        """Whether the chosen rows are exactly those that trained."""
        return data.checksum(chosen) == self.trained

    def find(self, data: HashedRows) -> np.ndarray:
        """For each row, whether it may have trained."""
        found = np.zeros(len(data), bool)
        for at in np.flatnonzero(np.isin(data.file_sums, self.files, kind="sort")):
            found[data.files[at][1]] = True
        if len(data) >= self.width:
            self._mark_stretches(data, found)
        return found | self._recurs(data, ~found)

    def _mark_stretches(self, data: HashedRows, found: np.ndarray) -> None:
        """A stretch is a run of blocks that have all moved by the same number of rows."""
        width, starts = self.width, data.find_blocks(self.blocks, self.width)
        _, same, repeats = np.unique(self.blocks, return_inverse=True, return_counts=True)
        telling, shifts = repeats[same] == 1, starts - width * np.arange(len(starts))
        for shift in np.unique(shifts[telling & (starts >= 0)]):
            run = np.flatnonzero(telling & (starts >= 0) & (shifts == shift))
            changes = data.label_changes[starts[run] + width - 1] - data.label_changes[starts[run]]
            if changes.sum() < EVIDENCE or len(run) < 0.5 * telling[run[0] : run[-1] + 1].sum():
                continue
            # The block on either side may be there in part.
            first, last = starts[run[0]], starts[run[-1]] + width
            start, stop = max(shift, first - width), min(shift + self.end, last + width)
            for _, rows in data.files:
                if rows.start < last and first < rows.stop:
                    found[max(start, rows.start) : min(stop, rows.stop)] = True

    def _recurs(self, data: HashedRows, among: np.ndarray) -> bool:
        """Whether rows are there in another order: more than by chance, and with their labels."""
        features, rows = self.sample
        met = _places_of(features, data.features)
        met = met[among[met]]
        twins = len(rows) - len(np.unique(rows))
        by_chance = (1 + 2 * twins) * max(1, len(data) / self.end)
        many = len(np.unique(data.rows[met])) >= max(EVIDENCE, 5 * by_chance)
        agreeing = 0.98 if twins else 0.9  # A later export may have corrected some labels.
        return bool(many and np.isin(data.rows[met], rows, kind="sort").mean() >= agreeing)

    def state(self) -> list[Any]:
        return [torch.tensor(v.view(np.int64)) if isinstance(v, np.ndarray) else v for v in self]


class FirstRows(NamedTuple):
    """All that format 1 has of a fit's rows. It finds them only at the start of a log."""

    head: int
    """A checksum of the first rows."""
    end: int
    """No row from this one on has trained."""
    split: int
    """A checksum of which rows before that did."""

    def matches(self, data: HashedRows, chosen: np.ndarray) -> bool:
        return data.head == self.head and zlib.crc32(chosen[: self.end].data) == self.split

    def find(self, data: HashedRows) -> np.ndarray:
        return np.arange(len(data)) < self.end * (data.head == self.head)

    def state(self) -> list[Any]:
        return list(self)


def _places_of(few: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Where the hashes are among those few. Their last 16 bits rule out most, with no sorting."""
    possible = np.zeros(2**16, bool)
    possible[few.astype(np.uint16)] = True
    places = np.flatnonzero(possible.take(hashes.astype(np.uint16)))
    return places[np.isin(hashes[places], few, kind="sort")]


def fingerprint_from(state: list[Any]) -> Fingerprint | FirstRows:
    kind = FirstRows if len(state) == len(FirstRows._fields) else Fingerprint
    return kind._make(v.numpy().astype(np.uint64) if torch.is_tensor(v) else int(v) for v in state)
