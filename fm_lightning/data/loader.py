"""Batches, sliced whole from encoded rows."""

from collections.abc import Iterator

import numpy as np
import torch

from fm_lightning.batch import Batch, Cursor, Rows


class Loader:
    """The chosen rows in order or, given a cursor, shuffled for its epoch and from its row on.

    The order depends on nothing but the cursor's seed and epoch, so a resumed run sees what
    an unbroken one would.
    """

    def __init__(
        self, rows: Rows, chosen: np.ndarray, batch_size: int, cursor: Cursor | None = None
    ) -> None:
        self.rows, self.chosen, self.cursor = rows, chosen, cursor
        self.stride = batch_size * (cursor.group if cursor else 1)

    def __len__(self) -> int:
        return -(-len(self.chosen) // self.stride)

    def __iter__(self) -> Iterator[Batch]:
        # A generator, so that the cursor is read at the first batch: Lightning calls `iter`
        # before the epoch begins.
        order, start = self.chosen, 0
        if self.cursor:
            generator = np.random.default_rng([self.cursor.seed, self.cursor.epoch])
            order, start = generator.permutation(order), self.cursor.row
        while start < len(order):
            stop = (start // self.stride + 1) * self.stride
            yield self.rows.take(torch.from_numpy(order[start:stop])).as_batch()
            start = stop
