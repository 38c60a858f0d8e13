"""What all DataModules share. A data set adds only a reader and a list of fields."""

import zlib
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor

from fm_lightning.batch import Cursor, Rows
from fm_lightning.data.loader import Loader
from fm_lightning.data.splits import Parts, Split, split_rows
from fm_lightning.errors import InputError, require
from fm_lightning.features.encoder import Encoder
from fm_lightning.features.field import Field
from fm_lightning.features.records import Records

EVALUATION_BATCH = 8192


class Statistics(NamedTuple):
    """Of the training rows."""

    frequencies: Tensor
    """For each feature, how often it occurs in a row, on average."""
    base_rate: float
    digest: str
    """It changes when the rows or the batch size do."""


class DataModule(LightningDataModule, ABC):
    """Raw rows, split, and served as batches of table indices.

    Rows are encoded when a loader is asked for, with the model's Encoder. By then a checkpoint
    has been restored, so any data can be scored by any model that it has the columns for.
    """

    generated = False
    """Whether the rows are made up."""

    def __init__(self, batch_size: int, split: Split) -> None:
        super().__init__()
        require(batch_size >= 1, "--data.batch_size", batch_size, "at least 1")
        require(split in get_args(Split), "--data.split", split, " or ".join(get_args(Split)))
        self.batch_size, self.split = batch_size, split
        self._fitted: Encoder | None = None
        self._encoded: tuple[Encoder, Rows] | None = None
        self._statistics: Statistics | None = None

    @property
    @abstractmethod
    def title(self) -> str:
        """What to call the data in reports."""

    @abstractmethod
    def read(self) -> Records:
        """All raw rows, in file order."""

    @abstractmethod
    def read_labels(self, records: Records) -> np.ndarray:
        """Whether each row is positive."""

    @abstractmethod
    def choose_fields(self, training_rows: Records) -> dict[str, Field]: ...

    @cached_property
    def records(self) -> Records:
        return self.read()

    @cached_property
    def labels(self) -> Tensor:
        return torch.from_numpy(self.read_labels(self.records).astype(np.float32))

    @cached_property
    def parts(self) -> Parts:
        return split_rows(self.records, self.split)

    def setup(self, stage: str | None = None) -> None:
        labels = self.labels[self.parts.train]
        if stage == "fit" and labels.min() == labels.max():
            kind = "positive" if labels[0] else "negative"
            raise InputError(f"All training rows of {self.title} are {kind}: nothing to learn.")

    def fit_encoder(self) -> Encoder:
        """An Encoder that has seen the training rows and no others."""
        if self._fitted is None:
            rows = self.records.take(np.sort(self.parts.train))
            self._fitted = Encoder.fit(self.choose_fields(rows), rows)
        return self._fitted

    def encoded(self, encoder: Encoder) -> Rows:
        """All rows, in file order."""
        if self._encoded is None or self._encoded[0] is not encoder:
            for name in encoder.columns:
                if name not in self.records.names:
                    raise InputError(
                        f"The model needs the column {name!r}, which {self.title} lacks."
                    )
            rows = replace(encoder.encode(self.records), labels=self.labels)
            self._encoded, self._statistics = (encoder, rows), None
        return self._encoded[1]

    def statistics(self, encoder: Encoder) -> Statistics:
        rows = self.encoded(encoder)
        if self._statistics is None:
            train = torch.from_numpy(np.sort(self.parts.train))
            frequencies = rows.frequencies(train, encoder.size)
            labels = self.labels[train]
            digest = zlib.crc32(labels.numpy().data, zlib.crc32(frequencies.numpy().data))
            rate = labels.double().mean().item()
            self._statistics = Statistics(frequencies, rate, f"{digest:08x}/{self.batch_size}")
        return self._statistics

    def _model(self) -> Any:
        return self.trainer.lightning_module if self.trainer else None

    def _rows(self) -> Rows:
        model = self._model()
        if model is not None and not hasattr(model, "encoder"):
            raise InputError("The model has no weights yet. Fit it, or give a `ckpt_path`.")
        return self.encoded(self.fit_encoder() if model is None else model.encoder)

    def train_dataloader(self) -> Loader:
        cursor = self._model().cursor if self.trainer else Cursor(seed=0)
        return Loader(self._rows(), self.parts.train, self.batch_size, cursor)

    def val_dataloader(self) -> Loader:
        return Loader(self._rows(), self.parts.val, max(self.batch_size, EVALUATION_BATCH))

    def test_dataloader(self) -> Loader:
        return Loader(self._rows(), self.parts.test, max(self.batch_size, EVALUATION_BATCH))
