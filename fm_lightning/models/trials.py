"""Short fits of a plain FM on the kernels, to see how well some settings do."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import torch

from fm_lightning.batch import Batch, Cursor, Rows
from fm_lightning.data.encoded import Encoded
from fm_lightning.data.loader import EVALUATION_BATCH, ROWS_IN_A_GROUP, Loader, in_order
from fm_lightning.features.encoder import Encoder
from fm_lightning.kernels.table import KernelTable
from fm_lightning.nn.link import Link
from fm_lightning.nn.table import EmbeddingTable

FOLDS = 5
MOST_TRIAL_ROWS = 2_000_000
MOST_VALIDATION_ROWS = 200_000

Settings = dict[str, float]


@dataclass
class Trials:
    encoded: Encoded
    encoder: Encoder
    link: Link
    rank: int
    batch_size: int

    def on_validation(self, settings: Settings, longest: int) -> tuple[float, int]:
        """The lowest validation loss, and the epochs that it took."""
        train, val, _ = self.encoded.parts
        losses = [math.inf]
        for table in self._train(settings, (self._epoch(train, at) for at in range(longest))):
            losses.append(validation_loss(table, self.link, val))
            if min(losses[:-2], default=math.inf) <= min(losses[-2:]):
                break
        return min(losses), len(losses) - 1

    def on_folds(self, settings: Settings, folds: int, epochs: int) -> float:
        """The loss summed over the rows of some folds, each held out in turn.

        It is the mean over the epochs, since a fit with few validation rows may stop at any.
        """
        total, link = 0.0, self.link._replace(offset=self.link.offset * self.link.regression)
        checked = {epochs, *(2**power for power in range(epochs.bit_length()))}
        for fold, held in islice(self._folds, folds):
            batches = list(self._epoch(self.encoded.parts[0].take(fold), 0))
            for epoch, table in enumerate(self._train(settings, [batches] * epochs), 1):
                if epoch in checked:
                    total += len(held) * validation_loss(table, link, held) / len(checked)
        return total

    @cached_property
    def _folds(self) -> list[tuple[torch.Tensor, Rows]]:
        return split_into_folds(self.encoded.parts[0])

    def _epoch(self, rows: Rows, number: int) -> Iterator[Batch]:
        cursor = Cursor(0, number, group=max(1, ROWS_IN_A_GROUP // self.batch_size))
        loader = Loader(rows, self.batch_size, cursor)
        return islice(loader, MOST_TRIAL_ROWS // loader.stride + 1)

    def _train(
        self, settings: Settings, epochs: Iterable[Iterable[Batch]]
    ) -> Iterator[KernelTable]:
        """The table after each epoch."""
        encoder, generator = self.encoder, torch.Generator().manual_seed(0)
        table = KernelTable(encoder.sizes, self.rank, encoder.linear_only, generator=generator)
        table.float().eval().requires_grad_(False)
        table.l2_linear, table.l2_factors = settings["l2_linear"], settings["l2_factors"]
        table.set_frequencies(self.encoded.frequencies)
        table.start_from(self.encoded.raw_constant(self.link.regression))
        squares = [torch.zeros_like(each) for each in table.parameters()]
        for batches in epochs:
            for batch in batches:
                table.train_fm(
                    batch, self.link, self.batch_size, squares, settings["learning_rate"]
                )
            yield table


def split_into_folds(train: Rows) -> list[tuple[torch.Tensor, Rows]]:
    """For each fold, the numbers of the rows that train, and the rows that are held out."""
    assert train.labels is not None
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(0))
    order = order[:MOST_TRIAL_ROWS]
    order = order[train.labels[order].argsort(stable=True)]  # Each fold gets as many clicks.
    fold = torch.arange(len(order)) % FOLDS
    return [
        (order[fold != each].sort().values, train.take(order[fold == each].sort().values))
        for each in range(min(FOLDS, len(order)))
    ]


def validation_loss(table: EmbeddingTable, link: Link, rows: Rows) -> float:
    """That of the table as a plain FM. Infinite if it has diverged."""
    total = weight = 0.0
    for batch in islice(in_order(rows), MOST_VALIDATION_ROWS // EVALUATION_BATCH):
        lookup = table(batch)
        share = len(batch.labels) if batch.weights is None else batch.weights.sum().item()
        raw = lookup.linear + lookup.pairs + (0 if link.regression else link.offset)
        total, weight = total + link.loss(raw, batch).item() * share, weight + share
    return total / weight if weight and math.isfinite(total) else math.inf
