"""What all DataModules share. A data set adds only a reader and a list of fields."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
from lightning import LightningDataModule

from fm_lightning.batch import Cursor, Rows
from fm_lightning.data import splits, storage
from fm_lightning.data.cache import Cache
from fm_lightning.data.encoded import Encoded, open_encoded, save_encoded
from fm_lightning.data.loader import EVALUATION_BATCH, Loader
from fm_lightning.data.reading import in_chunks, join
from fm_lightning.data.splits import TEST, TRAIN, VAL, Split
from fm_lightning.errors import InputError, require, require_whole
from fm_lightning.features.encoder import Encoder
from fm_lightning.features.field import Field
from fm_lightning.features.kinds import to_specs
from fm_lightning.features.records import Records, Spelling
from fm_lightning.progress import counted

SAMPLE_ROWS = 50_000

Task = Literal["binary", "regression"]


class DataModule(LightningDataModule, ABC):
    """The data: MovieLens, Criteo or Table.

    Every size takes one path. The files are read once, in chunks, into a cache; the rows are
    split; the training rows are counted; and all are encoded into arrays that are mapped into
    memory. Encoding waits until a loader is asked for, and uses the model's Encoder. By then a
    checkpoint has been restored, so any data can be scored by any model it has the columns for.
    """

    spelling = Spelling()
    task: Task = "binary"
    variant = ""
    """Which of several data sets, whose ids mean different things, this is."""
    negative_rate = 1.0
    """The share of its non-clicks that the log kept."""

    def __init__(self, batch_size: int, split: Split, split_by: str | None = None) -> None:
        super().__init__()
        require_whole(batch_size, "--data.batch_size", 1)
        require(split in get_args(Split), "--data.split", split, "random, time, group or tail")
        if (split in ("time", "group")) != (split_by is not None):
            raise InputError(
                "--data.split time or group, and no other, needs --data.split_by COLUMN."
            )
        self.batch_size, self.split, self.split_by = batch_size, split, split_by
        self._encoded: tuple[Encoder, Encoded] | None = None

    # What a data set says

    @property
    @abstractmethod
    def title(self) -> str:
        """What to call the data in reports."""

    @abstractmethod
    def sources(self) -> tuple[list[Path] | None, object]:
        """The files, fetched if need be, and whatever else decides what `read` yields."""

    @abstractmethod
    def read(self) -> Iterable[Records]:
        """All raw rows, in file order, some at a time."""

    @abstractmethod
    def choose_fields(self, sample: Records) -> dict[str, Field]:
        """Given some of the training rows."""

    @abstractmethod
    def targets(self, records: Records, parts: np.ndarray) -> dict[str, np.ndarray]:
        """Each row's `labels` and, if any, `weights` and `groups`."""

    def target_settings(self) -> object:
        """Whatever decides what `targets` gives."""
        return None

    def class_names(self) -> tuple[str, str]:
        """What the data calls a row with no click, and one with."""
        return "0", "1"

    def part_title(self, part: int) -> str:
        return self.title

    def given_parts(self) -> dict[int, slice]:
        """The rows that are VAL or TEST whatever the split."""
        return {}

    def explain_fields(self) -> str:
        """What the user should know about fields that were chosen for them."""
        return ""

    def settled_options(self) -> dict[str, Any]:
        """Arguments that pin down whatever was inferred, for the run's config."""
        return {}

    # The path from files to arrays

    @cached_property
    def cache(self) -> Cache:
        files, settings = self.sources()
        # Nothing would tell the cache that the code of someone else's subclass has changed.
        ours = type(self).__module__.startswith("fm_lightning.")
        return Cache(files if ours else None, (type(self).__name__, settings))

    @cached_property
    def chunks(self) -> list[Records]:
        def build(folder: Path) -> None:
            storage.save_records(counted(in_chunks(self.read()), "reading"), folder)
            self.cache.refuse_changes()

        chunks = storage.open_records(self.cache.entry("raw", None, build), self.spelling)
        if not chunks:
            raise InputError(f"{next(iter(self.cache.files), self.title)} has no rows.")
        return chunks

    @cached_property
    def parts(self) -> np.ndarray:
        """For each row, TRAIN, VAL or TEST."""

        def build(folder: Path) -> None:
            np.save(folder / "parts", self.assign_parts())

        return np.load(self.cache.entry("split", self._split_key, build) / "parts.npy", "r")

    def assign_parts(self) -> np.ndarray:
        given = self.given_parts()
        count, keys = sum(map(len, self.chunks)), None
        parts = np.full(count, TRAIN, np.uint8)
        for part, rows in given.items():
            parts[rows] = part
        free = parts == TRAIN
        if self.split_by:
            read = splits.time_keys if self.split == "time" else splits.group_keys
            columns = (chunk.select([self.split_by], self.title) for chunk in self.chunks)
            keys = np.concatenate([read(each[self.split_by]) for each in columns])[free]
        wanted = [part for part in (TEST, VAL) if part not in given]
        if (left := int(np.count_nonzero(free))) <= len(wanted):
            raise InputError(f"{self.title} has too few rows to train, validate and test on.")
        parts[free] = splits.hold_out(left, wanted, self.split, keys)
        return parts

    @property
    def _split_key(self) -> object:
        return self.split, self.split_by, self.spelling, self.given_parts()

    @cached_property
    def sizes(self) -> list[int]:
        """The numbers of training, validation and test rows."""
        return [int(np.count_nonzero(self.parts == part)) for part in (TRAIN, VAL, TEST)]

    def _with_parts(self, what: str) -> Iterator[tuple[Records, np.ndarray]]:
        start = 0
        for chunk in counted(self.chunks, what, len(self.parts)):
            yield chunk, self.parts[start : start + len(chunk)]
            start += len(chunk)

    def _training_rows(self, what: str, most: int | None = None) -> Iterator[Records]:
        for chunk, parts in self._with_parts(what):
            if len(rows := np.flatnonzero(parts == TRAIN)[:most]):
                yield chunk.take(rows)

    @cached_property
    def sample(self) -> Records:
        """Some training rows: a run of them from each chunk."""
        return join(list(self._training_rows("sampling", SAMPLE_ROWS // len(self.chunks) + 1)))

    @cached_property
    def fields(self) -> dict[str, Field]:
        return self.choose_fields(self.sample)

    @cached_property
    def encoder(self) -> Encoder:
        """Fitted on the training rows, and no others."""
        fitted: list[Encoder] = []

        def build(folder: Path) -> None:
            fitted.append(Encoder.fit(self.fields, self._training_rows("counting")))
            (folder / "state.json").write_text(json.dumps(fitted[0].state))

        folder = self.cache.entry("encoder", (self._split_key, self.fields), build)
        return (
            fitted[0]
            if fitted
            else Encoder.from_state(json.loads((folder / "state.json").read_text()))
        )

    def adopt_fields(self, encoder: Encoder) -> None:
        """Take a trained model's fields, and refuse them if an option asks for others."""
        asked, has = to_specs(self.asked_fields(encoder)), to_specs(encoder.fields)
        if differing := [name for name in asked | has if asked.get(name) != has.get(name)]:
            raise InputError(
                f"The checkpoint's model has other fields than the --data options ask for: "
                f"{', '.join(differing[:10])}. A model's fields cannot be changed."
            )
        self.fields = encoder.fields

    def asked_fields(self, encoder: Encoder) -> dict[str, Field]:
        return self.fields

    def extended(self, encoder: Encoder) -> Encoder:
        """That Encoder, with features for the new values of these training rows."""
        chunks = (
            each.select(encoder.columns, self.title) for each in self._training_rows("counting")
        )
        return Encoder.fit(encoder.fields, chunks, extend=True)

    def encoded(self, encoder: Encoder) -> Encoded:
        if self._encoded is None or self._encoded[0].state != encoder.state:
            key = self._split_key, self.task, self.target_settings(), encoder.state
            build = partial(save_encoded, self._encoded_chunks(encoder), encoder.size)
            folder = self.cache.entry("encoded", key, build)
            self._encoded = encoder, open_encoded(folder, encoder.size)
        return self._encoded[1]

    def _encoded_chunks(self, encoder: Encoder) -> Iterator[tuple[Rows, np.ndarray]]:
        for chunk, parts in self._with_parts("encoding"):
            rows = encoder.encode(chunk.select(encoder.columns, self.title))
            targets: dict[str, Any] = {
                name: torch.from_numpy(each if name == "groups" else each.astype(np.float32))
                for name, each in self.targets(chunk, parts).items()
            }
            yield replace(rows, **targets), parts

    # Lightning's hooks

    def setup(self, stage: str | None = None) -> None:
        _ = self.parts

    def _loader(self, part: int, batch_size: int) -> Loader:
        if self.trainer is None:
            cursor = Cursor(seed=0) if part == TRAIN else None
            return Loader(self.encoded(self.encoder).parts[part], batch_size, cursor)
        model: Any = self.trainer.lightning_module
        if not hasattr(model, "encoder"):
            raise InputError("The model has no weights yet. Fit it, or give a `ckpt_path`.")
        cursor = model.cursor if part == TRAIN else None
        shard = self.trainer.global_rank, self.trainer.world_size
        return Loader(self.encoded(model.encoder).parts[part], batch_size, cursor, shard)

    def train_dataloader(self) -> Iterable[Any]:
        loader = self._loader(TRAIN, self.batch_size)
        model: Any = self.trainer and self.trainer.lightning_module
        return model.training_batches(loader) if model else loader

    def val_dataloader(self) -> Loader | list[Loader]:
        trainer = self.trainer
        if trainer and trainer.state.fn == "fit" and trainer.lightning_module.trains_on_validation:
            return []
        return self._loader(VAL, EVALUATION_BATCH)

    def test_dataloader(self) -> Loader:
        return self._loader(TEST, EVALUATION_BATCH)
