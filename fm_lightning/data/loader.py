"""Batches, sliced whole from encoded rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fm_lightning.batch import NARROW, Batch, Cursor, Rows
from fm_lightning.memory import memory_limit
from fm_lightning.threads import one_ahead

BLOCK = 2**10
WINDOW = 2**20
SMALL = 2**17
"""Up to this many rows are shuffled one by one. For more, that takes as long as the steps do."""
EVALUATION_BATCH = 8192
ROWS_PER_CALL = 2**16
"""The most that a model usually asks for at once, to take many steps in one call."""
LONG_CALL, LONG_CALL_CELLS = 2**18, 2**23
"""A long log gets calls of up to this size, which outweigh Lightning's work."""
GPU_SHARE = 0.25
"""A split stays on a GPU if it takes no more than this share of the free memory."""


def steps_in_a_call(
    batch_size: int, interval: int = ROWS_PER_CALL, rows: int = 0, fields: int = 1
) -> int:
    """Those of one logging interval at most or, for a long log, of several."""
    steps = max(1, min(ROWS_PER_CALL // batch_size, interval))
    room = min(LONG_CALL, LONG_CALL_CELLS // fields, rows // 4) if rows > LONG_CALL else 0
    return steps * max(1, room // (steps * batch_size))


def in_order(rows: Rows, size: int = EVALUATION_BATCH) -> Iterable[Batch]:
    return [rows.as_batch()] if len(rows) <= size else Loader(rows, size)


@dataclass(eq=False)
class Loader:
    """Rows in order or, given a cursor, shuffled for its epoch and from its row on.

    Blocks of rows are shuffled, and then the rows within each window of blocks, so a log that
    is larger than memory is read from disk in long runs. The order depends on nothing but the
    cursor's seed and epoch, so a resumed run sees what an unbroken one would.

    Args:
        shard: This process's number, and how many share each batch.
        device: Where they go. A GPU keeps all the rows if it can. If not, a thread makes the
            next batch meanwhile, in pinned memory.
        dealt: Each member's rows, as `Rows.deal` takes them. `size` is then for each member.
    """

    rows: Rows
    size: int
    cursor: Cursor | None = None
    shard: tuple[int, int] = (0, 1)
    device: str = "cpu"
    dealt: Tensor | None = None

    @property
    def count(self) -> int:
        return len(self.rows if self.dealt is None else self.dealt)

    @property
    def stride(self) -> int:
        return self.size * (self.cursor.steps_per_call if self.cursor else 1)

    def __len__(self) -> int:
        return -(-self.count // self.stride)

    def __iter__(self) -> Iterator[Batch]:
        # A generator, so that the cursor is read at the first batch: Lightning calls `iter`
        # before the epoch begins.
        batches = self._batches(replace(self.cursor) if self.cursor else None)
        if self.device != "cpu" and self._source.indices.is_cpu:
            batches = one_ahead(map(self._pinned, batches))
        elif self.device == "cpu" and self._narrow and self.cursor and self.stride > ROWS_PER_CALL:
            batches = one_ahead(batches)  # Steps on so few fields leave a core idle.
        yield from batches

    @cached_property
    def _source(self) -> Rows:
        """The rows on the device, unless the host must pack their lists or share them out."""
        if self.device == "cpu" or self.rows.lists or self.shard[1] > 1:
            return self.rows
        fits = self.rows.bytes <= GPU_SHARE * memory_limit(self.device)
        return self.rows.to(self.device) if fits else self.rows

    def _numbers(self, places: np.ndarray) -> Tensor:
        """The numbers of the rows at those places of an epoch, on the device that has the rows."""
        rows = torch.from_numpy(places) if self.dealt is None else self.dealt[places]
        if self._source.indices.is_cpu:
            return rows
        return rows.pin_memory().to(self.device, non_blocking=True)

    @property
    def _narrow(self) -> bool:
        return self.rows.indices.shape[1] <= NARROW

    def _pinned(self, batch: Batch) -> Batch:
        with torch.cuda.device(self.device):  # A new thread would take the first GPU.
            return batch.packed(self.size * batch.members).apply(Tensor.pin_memory)

    def _batches(self, cursor: Cursor | None) -> Iterator[Batch]:
        start, ready = cursor.row if cursor else 0, np.zeros(0, int)
        rows, windows = self._source, self._windows(cursor) if cursor else None
        while start < self.count:
            size = min(self.stride - start % self.stride, self.count - start)
            while windows and len(ready) < size:
                ready = np.concatenate([ready, next(windows)]) if len(ready) else next(windows)
            if cursor is None:
                batch = rows.take(slice(start, start + size)).as_batch()
            elif self.dealt is not None:
                batch = rows.deal(self._numbers(ready[:size])).as_batch()
            elif cursor.gathers and not self._narrow:
                batch = rows.lend(self._numbers(ready[:size]))
            else:
                batch = rows.take(self._numbers(ready[:size])).as_batch()
            batch = batch._replace(fullness=size / self.stride)
            yield batch.shard(*self.shard) if self.shard[1] > 1 else batch
            ready, start = ready[size:], start + size

    def _windows(self, cursor: Cursor) -> Iterator[np.ndarray]:
        """The epoch's row numbers, from the cursor's row on."""
        key, skip = [cursor.seed, cursor.epoch], cursor.row
        blocks = np.random.default_rng(key).permutation(np.arange(0, self.count, BLOCK))
        for number, some in enumerate(np.array_split(blocks, -(-self.count // WINDOW)), 1):
            size = np.minimum(BLOCK, self.count - some).sum()
            if skip < size:
                yield from _after(skip, self._mixed(some, np.random.default_rng([*key, number])))
            skip = max(0, skip - size)

    def _mixed(self, blocks: np.ndarray, generator: np.random.Generator) -> Iterator[np.ndarray]:
        """The rows of the blocks that start there, in rounds that take one row from each block.

        Within a round, each block has its own random offset from the round's random place.
        """
        if self.count <= SMALL:
            yield generator.permutation(self.count)
            return
        offsets = generator.integers(BLOCK, size=len(blocks))
        for places in generator.permutation(BLOCK).reshape(-1, min(BLOCK, 64)):
            rows = places[:, None] + offsets
            rows &= BLOCK - 1
            rows += blocks
            whole = blocks.max() + BLOCK <= self.count
            yield rows.ravel() if whole else rows[rows < self.count]


def _after(skip: int, pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    for piece in pieces:
        yield piece[skip:]
        skip = max(0, skip - len(piece))


@dataclass
class Sweeps:
    """A sampler's loader. Each sweep takes all rows, so it yields only how many to make."""

    count: int
    batch_size: int
    cursor: Cursor

    def __len__(self) -> int:
        return -(-self.count // self.cursor.steps_per_call)

    def __iter__(self) -> Iterator[int]:
        done, most = self.cursor.row // self.batch_size, self.cursor.steps_per_call
        while done < self.count:
            yield (sweeps := min(most - done % most, self.count - done))
            done += sweeps
