"""What all DataModules share. A data set adds only a reader and a list of fields."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args

import numpy as np
import torch
from lightning import LightningDataModule

from fm_lightning.batch import Cursor, Rows
from fm_lightning.data import leaks, splits, storage
from fm_lightning.data.cache import Cache
from fm_lightning.data.encoded import Encoded, open_encoded, save_encoded
from fm_lightning.data.fingerprints import Fingerprint, HashedRows
from fm_lightning.data.loader import EVALUATION_BATCH, Loader
from fm_lightning.data.provenance import Provenance, checksum
from fm_lightning.data.reading import in_chunks, join
from fm_lightning.data.splits import TEST, TRAIN, VAL, Split
from fm_lightning.errors import InputError, require, require_whole
from fm_lightning.features.encoder import Encoder
from fm_lightning.features.field import Field
from fm_lightning.features.kinds import to_specs
from fm_lightning.features.records import Records, Spelling
from fm_lightning.progress import counted

SAMPLE_ROWS = 50_000
HASHED_FIELDS = 16
"""That many tell rows apart well enough. Checkpoints depend on it."""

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
    defaults: ClassVar[dict[str, Any]] = {}
    """The options that a model remembers, and their values when there is no model to ask."""

    def __init__(self, batch_size: int, split: Split, split_by: str | None = None) -> None:
        super().__init__()
        self.given: dict[str, Any] = {}
        """Those of the remembered options that the user has set."""
        self.earlier, self._earlier_encoder = Provenance(), Encoder({})
        self._encoded: tuple[Encoder, Encoded] | None = None
        self.set_split(batch_size, split, split_by)

    def set_split(self, batch_size: int, split: Split, split_by: str | None) -> None:
        require_whole(batch_size, "--data.batch_size", 1)
        require(split in get_args(Split), "--data.split", split, "random, time, group or tail")
        if (split in ("time", "group")) != (split_by is not None):
            raise InputError(
                "--data.split time or group, and no other, needs --data.split_by COLUMN."
            )
        self.batch_size, self.split, self.split_by = batch_size, split, split_by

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

    @cached_property
    def counted_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """If rows are counts: the click rows, and the non-click row that each stays with."""
        return np.zeros(0, int), np.zeros(0, int)

    def check(self, encoded: Encoded) -> None:
        """Raise if the encoded rows contradict the options."""

    def use_options(self, options: dict[str, Any]) -> None:
        """Check and take the remembered options."""
        vars(self).update(options)

    def explain_fields(self) -> str:
        """What the user should know about fields that were chosen for them."""
        return ""

    def settled_options(self) -> dict[str, Any]:
        """Arguments that pin down whatever was inferred, for the run's config."""
        return self.options

    # Data for a model that has been trained before

    @property
    def options(self) -> dict[str, Any]:
        """The remembered options as they are in force: given, or the model's, or the defaults."""
        remembered = {name: v for name, v in self.earlier.options.items() if name in self.defaults}
        return self.defaults | remembered | self.given

    def follow(self, earlier: Provenance, encoder: Encoder) -> None:
        """Mean what that model's data meant, and hold out none of the rows that it trained on."""
        options, fits, parts = self.options, self._earlier_fits, vars(self).get("_parts_key")
        self.earlier, self._earlier_encoder = earlier, encoder
        if self.options != options:
            self.use_options(self.options)
            self._forget(*vars(self))
        elif self._earlier_fits != fits:
            self._forget("_split", "_parts_key")
            if parts != (parts and self._parts_key):
                self._forget("sizes", "sample", "fields", "encoder")

    def _forget(self, *names: str) -> None:
        """Have these cached properties worked out again."""
        for name in names:
            if isinstance(getattr(type(self), name, None), cached_property):
                vars(self).pop(name, None)
        self._encoded = None

    @property
    def _earlier_fits(self) -> list[int]:
        return [each[0] for each in self.earlier.fingerprints]

    def provenance(self, encoder: Encoder, with_validation: bool) -> Provenance:
        """What a model is to remember once it has trained on this data."""
        hashed, encoded = self.hashed(encoder), self.encoded(encoder)
        trained, fits = self.parts <= (VAL if with_validation else TRAIN), self.earlier.fingerprints
        if not any(each.matches(hashed, trained) for each in fits):
            fits = [*fits, Fingerprint.of(hashed, trained)]
        classes = checksum(*self.class_names())
        return Provenance(
            self.options,
            fits,
            encoded.checksum,
            self.batch_size,
            classes,
            self.variant,
            encoded.mean,
        )

    def refuse_measuring(self, part: int) -> None:
        """Raise if the model has trained on rows of this part, or with its classes swapped."""
        self.earlier.refuse_swapped(*self.class_names())
        seen = self.seen[self.parts == part]
        if part == VAL and seen.all() and not self.seen[self.parts == TEST].any():
            raise InputError("The model has trained on the validation rows too. Use `test`.")
        if seen.any():
            raise InputError(
                f"The model has trained on {self.part_title(part)}, or on a copy, so the rows held "
                "out now include training rows. Give the split of its run's config.yaml, or new "
                "rows."
            )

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

    @property
    def parts(self) -> np.ndarray:
        """For each row, TRAIN, VAL or TEST."""
        return self._split[0]

    @property
    def seen(self) -> np.ndarray:
        """For each row, whether the model that this data follows may have trained on it."""
        return self._split[1].view(bool)

    @cached_property
    def _split(self) -> np.ndarray:
        def build(folder: Path) -> None:
            if fits := self.earlier.fingerprints:
                split = leaks.split_around(
                    fits, self.hashed(self._earlier_encoder), self.assign_parts
                )
            else:
                split = (parts := self.assign_parts(None)), np.zeros(len(parts), bool)
            np.save(folder / "parts", np.stack(split))

        own = self.split, self.split_by, self.spelling, self.given_parts(), self.target_settings()
        return np.load(
            self.cache.entry("split", (own, self._earlier_fits), build) / "parts.npy", "r"
        )

    def assign_parts(self, seen: np.ndarray | None) -> np.ndarray:
        """Rows that have been `seen` by an earlier fit are not held out."""
        given = self.given_parts()
        count, keys = sum(map(len, self.chunks)), None
        parts = np.full(count, TRAIN, np.uint8)
        for part, rows in given.items():
            parts[rows] = part
        free = parts == TRAIN if seen is None else (parts == TRAIN) & ~seen
        followers, leaders = self.counted_pairs
        free[followers] = False
        if self.split_by:
            read = splits.time_keys if self.split == "time" else splits.group_keys
            columns = (chunk.select([self.split_by], self.title) for chunk in self.chunks)
            keys = np.concatenate([read(each[self.split_by]) for each in columns])[free]
        wanted = [part for part in (TEST, VAL) if part not in given]
        fewest = len(wanted) + 1 if seen is None else leaks.FEWEST_FRESH_ROWS
        if (left := int(np.count_nonzero(free))) < fewest:
            raise InputError(f"{self.title} has too few rows to train, validate and test on.")
        parts[free] = splits.hold_out(left, wanted, self.split, keys)
        parts[followers] = parts[leaders]
        return parts

    @cached_property
    def _parts_key(self) -> object:
        return hashlib.sha256(self.parts.data).hexdigest(), self.spelling

    def hashed(self, encoder: Encoder) -> HashedRows:
        """The rows' hashes, by the encoder's fields."""
        fields = dict(list(encoder.fields.items())[:HASHED_FIELDS])

        def chunks() -> Iterator[tuple[Records, np.ndarray]]:
            for chunk in self.chunks:
                labels = self.targets(chunk, np.full(len(chunk), TRAIN))["labels"]
                yield chunk.select(encoder.columns, self.title), labels

        key = fields, encoder.columns, self.spelling, self.task, self.target_settings()
        build = partial(storage.save_hashes, chunks(), fields.values())
        return storage.open_hashes(self.cache.entry("hashes", key, build))

    @cached_property
    def sizes(self) -> list[int]:
        """The numbers of training, validation and test rows."""
        return [int(np.count_nonzero(self.parts == part)) for part in (TRAIN, VAL, TEST)]

    def _with_parts(self, what: str) -> Iterator[tuple[Records, np.ndarray]]:
        start = 0
        for chunk in counted(self.chunks, what, len(self.parts)):
            yield chunk, self.parts[start : start + len(chunk)]
            start += len(chunk)

    def training_rows(self, what: str) -> Iterator[Records]:
        for chunk, parts in self._with_parts(what):
            if len(rows := np.flatnonzero(parts == TRAIN)):
                yield chunk.take(rows)

    @cached_property
    def sample(self) -> Records:
        """About SAMPLE_ROWS training rows, drawn evenly from all, in file order."""
        generator, share = np.random.default_rng(0), SAMPLE_ROWS / self.sizes[TRAIN]
        drawn = [
            chunk.take(np.flatnonzero((parts == TRAIN) & (generator.random(len(parts)) < share)))
            for chunk, parts in self._with_parts("sampling")
        ]
        return join(list(filter(len, drawn)))

    @cached_property
    def fields(self) -> dict[str, Field]:
        return self.choose_fields(self.sample)

    @cached_property
    def encoder(self) -> Encoder:
        """Fitted on the training rows, and no others."""
        fitted: list[Encoder] = []

        def build(folder: Path) -> None:
            fitted.append(Encoder.fit(self.fields, self.training_rows("counting")))
            (folder / "state.json").write_text(json.dumps(fitted[0].state))

        folder = self.cache.entry("encoder", (self._parts_key, self.fields), build)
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
            each.select(encoder.columns, self.title) for each in self.training_rows("counting")
        )
        return Encoder.fit(encoder.fields, chunks, extend=True)

    def encoded(self, encoder: Encoder) -> Encoded:
        if self._encoded is None or self._encoded[0].state != encoder.state:
            key = self._parts_key, self.task, self.target_settings(), encoder.state

            def build(folder: Path) -> None:
                save_encoded(self._encoded_chunks(encoder), encoder.size, folder)
                leaks.refuse_copies(self.hashed(encoder), list(self.given_parts().values()))

            folder = self.cache.entry("encoded", key, build)
            encoded = open_encoded(folder, encoder.size, counted=len(self.counted_pairs[0]) > 0)
            self.check(encoded)
            self._encoded = encoder, encoded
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
        if self.trainer is None:  # A Trainer's model has yet to say what it remembers.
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
