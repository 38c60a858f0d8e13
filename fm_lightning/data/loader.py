"""Batches, sliced whole from encoded rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fm_lightning.batch import Batch, Cursor, Rows
from fm_lightning.threads import one_ahead

BLOCK = 2**10
WINDOW = 2**20
EVALUATION_BATCH = 8192
ROWS_PER_CALL = 2**16
"""The most that a model asks for at once, to take many steps in one call."""


def steps_in_a_call(batch_size: int, most: int = ROWS_PER_CALL) -> int:
    return max(1, min(ROWS_PER_CALL // batch_size, most))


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
        device: Where they go. For a GPU, a thread makes the next one meanwhile, in pinned memory.
    """

    rows: Rows
    size: int
    cursor: Cursor | None = None
    shard: tuple[int, int] = (0, 1)
    device: str = "cpu"

    @property
    def stride(self) -> int:
        return self.size * (self.cursor.steps_per_call if self.cursor else 1)

    def __len__(self) -> int:
        return -(-len(self.rows) // self.stride)

    def __iter__(self) -> Iterator[Batch]:
        # A generator, so that the cursor is read at the first batch: Lightning calls `iter`
        # before the epoch begins.
        batches = self._batches(replace(self.cursor) if self.cursor else None)
        yield from batches if self.device == "cpu" else one_ahead(map(self._pinned, batches))

    def _pinned(self, batch: Batch) -> Batch:
        with torch.cuda.device(self.device):  # A new thread would take the first GPU.
            return batch.packed(self.size).apply(Tensor.pin_memory)

    def _batches(self, cursor: Cursor | None) -> Iterator[Batch]:
        start, ready = cursor.row if cursor else 0, np.zeros(0, np.int32)
        windows = one_ahead(self._windows(cursor)) if cursor else None
        while start < len(self.rows):
            size = min(self.stride - start % self.stride, len(self.rows) - start)
            while windows and len(ready) < size:
                ready = np.concatenate([ready, next(windows)])
            rows = torch.from_numpy(ready[:size]) if windows else slice(start, start + size)
            batch = self.rows.take(rows).as_batch()._replace(fullness=size / self.stride)
            yield batch.shard(*self.shard) if self.shard[1] > 1 else batch
            ready, start = ready[size:], start + size

    def _windows(self, cursor: Cursor) -> Iterator[np.ndarray]:
        """The epoch's row numbers, from the cursor's row on."""
        key, skip = [cursor.seed, cursor.epoch], cursor.row
        blocks = np.random.default_rng(key).permutation(np.arange(0, len(self.rows), BLOCK))
        for number, some in enumerate(np.array_split(blocks, -(-len(self.rows) // WINDOW)), 1):
            rows = (np.sort(some)[:, None] + np.arange(BLOCK)).ravel()
            rows = rows[: rows.searchsorted(len(self.rows))]
            if skip < len(rows):
                np.random.default_rng([*key, number]).shuffle(rows)
            yield rows[skip:]
            skip = max(0, skip - len(rows))


@dataclass
class Sweeps:
    """A sampler's loader. Each sweep takes all rows, so it yields only the sweeps' numbers."""

    count: int
    batch_size: int
    cursor: Cursor

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[int]:
        yield from range(self.cursor.row // self.batch_size, self.count)
