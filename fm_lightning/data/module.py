"""The base of all DataModules: prepared rows as batches for a Trainer."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from lightning import LightningDataModule

from fm_lightning.batch import Batch, Cursor, Rows
from fm_lightning.data.folds import Folds, with_non_clicks_scaled
from fm_lightning.data.loader import EVALUATION_BATCH, Loader, Sweeps, in_order
from fm_lightning.data.prepared import PreparedData
from fm_lightning.data.splits import TEST, TRAIN, VAL
from fm_lightning.errors import InputError
from fm_lightning.features.encoder import Encoder


class Feed(NamedTuple):
    """How a model wants its batches. It is all that the data knows of a model under a Trainer."""

    encoder: Encoder
    cursor: Cursor
    validates: bool = True
    sweeps: int = 0
    """The Gibbs sweeps in an epoch, or 0 for a model that trains on batches."""
    folds: Folds | None = None
    """Those that train, if the model has several members."""
    cross_validates: bool = False
    """Whether they hold the validation rows too, and each member is validated on its own fold."""
    events: Callable[[int], Iterable[Any]] | None = None
    """For ranking, whose batches depend on what the model knows: each split's loader."""


class DataModule(PreparedData, LightningDataModule):
    """The data set."""

    feed: Feed | None = None

    def validation_rows(self) -> Rows:
        feed = self._feed()
        if feed.folds and feed.cross_validates:
            return with_non_clicks_scaled(feed.folds.out_of_fold(), 1 / self.negative_rate)
        return self.encoded(feed.encoder).splits[VAL]

    def setup(self, stage: str | None = None) -> None:
        if self.trainer is None:  # A Trainer's model has yet to say what it remembers.
            _ = self.splits

    def _feed(self) -> Feed:
        if self.trainer is None:
            if self.task == "ranking":
                raise InputError("Batches of events come only through a Trainer, with a model.")
            return Feed(self.encoder, Cursor(seed=0))
        if self.feed is None:
            raise InputError("The model has no weights yet. Fit it, or give a `ckpt_path`.")
        return self.feed

    def _loader(self, rows: Rows, cursor: Cursor | None = None) -> Loader:
        size = self.batch_size if cursor else EVALUATION_BATCH // rows.members * rows.members
        if (trainer := self.trainer) is None:
            return Loader(rows, size, cursor)
        shard = trainer.global_rank, trainer.world_size
        return Loader(rows, size, cursor, shard, str(trainer.strategy.root_device))

    def train_dataloader(self) -> Iterable[Any]:
        if (feed := self._feed()).events:
            return feed.events(TRAIN)
        if feed.sweeps:
            return Sweeps(feed.sweeps, self.batch_size, feed.cursor)
        if feed.folds:
            return replace(self._loader(feed.folds.rows, feed.cursor), dealt=feed.folds.training)
        return self._loader(self.encoded(feed.encoder).splits[TRAIN], feed.cursor)

    def val_dataloader(self) -> Iterable[Any]:
        if not ((feed := self._feed()).validates and self.holds_out):
            return []
        return feed.events(VAL) if feed.events else self._loader(self.validation_rows())

    def test_dataloader(self) -> Iterable[Any]:
        if (feed := self._feed()).events:
            return feed.events(TEST)
        return self._loader(self.encoded(feed.encoder).splits[TEST])

    def predict_dataloader(self) -> Iterator[Batch]:
        """All rows, in file order."""
        if self.task == "ranking":
            raise InputError("A model of events gives no score for a row. Use `recommend`.")
        encoder = self._feed().encoder
        chunks = map(encoder.encode, self.rows_to_score(encoder))
        return (batch for rows in chunks for batch in in_order(rows))
