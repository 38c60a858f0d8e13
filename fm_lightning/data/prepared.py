"""The path from a data set's files to encoded rows, around what a model has trained on."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
import torch

from fm_lightning.batch import Rows
from fm_lightning.data import leaks, storage
from fm_lightning.data.cache import Cache
from fm_lightning.data.chunks import in_chunks, join
from fm_lightning.data.dataset import DataSet
from fm_lightning.data.encoded import Encoded, open_encoded, save_encoded
from fm_lightning.data.events import Events
from fm_lightning.data.fingerprints import Fingerprint, FirstRows, HashedRows
from fm_lightning.data.folds import Folds, with_non_clicks_scaled
from fm_lightning.data.hashing import FormerFields, hashed_fields
from fm_lightning.data.provenance import Provenance, checksum
from fm_lightning.data.splits import TEST, TRAIN, VAL, SplitMethod, group_keys, hold_out, time_keys
from fm_lightning.errors import InputError, require, require_whole
from fm_lightning.features.encoder import Encoder
from fm_lightning.features.field import Field
from fm_lightning.features.numbers import Bucketed
from fm_lightning.features.records import Records
from fm_lightning.progress import counted
from fm_lightning.threads import one_ahead

SAMPLE_ROWS = 50_000
LARGE_ROWS, LARGE_CELLS = 200_000, 6_000_000
"""Beyond either, a log is large: smooth numbers and members would take long and add little."""
SMALLEST_BATCH, LARGEST_BATCH = 32, 1024


class PreparedData(DataSet):
    """Every size takes one path.

    The files are read once, in chunks, into a cache; the rows are
    split; the training rows are counted; and all are encoded into arrays that are mapped into
    memory. Encoding waits until a loader is asked for, and uses the model's Encoder. By then a
    checkpoint has been restored, so any data can be scored by any model it has the columns for.
    """

    def __init__(
        self, batch_size: int | None, split: SplitMethod, split_by: str | None = None
    ) -> None:
        super().__init__()
        self.given = {k: v for k in self.defaults if (v := self.arguments.get(k)) is not None}
        """Those of the remembered options that the user has set."""
        self.earlier, self._earlier_encoder = Provenance(), Encoder({})
        self.holds_out, self.steps_in_epoch = True, 50
        self.counted_before: np.ndarray | None = None
        """The rows whose values the model has counted, if they are not those that it has `seen`."""
        self._encoded: tuple[Encoder, Encoded] | None = None
        self.set_split(batch_size, split, split_by)

    def set_split(self, batch_size: int | None, split: SplitMethod, split_by: str | None) -> None:
        if batch_size is not None:
            require_whole(batch_size, "data.batch_size", 1)
        require(split in get_args(SplitMethod), "data.split", split, "random, time, group or tail")
        if (split in ("time", "group")) != (split_by is not None):
            raise InputError("`data.split` time or group, and no other, needs `data.split_by`.")
        self._batch_size, self.split_method, self.split_by = batch_size, split, split_by

    @property
    def batch_size(self) -> int:
        """Unless given, one for about `steps_in_epoch` steps, or an earlier fit's if larger."""
        if self._batch_size:
            return self._batch_size
        suited = (
            math.ceil(self.sizes[TRAIN] / self.steps_in_epoch / SMALLEST_BATCH) * SMALLEST_BATCH
        )
        return max(min(suited, LARGEST_BATCH), self.earlier.batch_size)

    def is_large(self, cells: float) -> bool:
        """Given how many features a row has."""
        rows = self.sizes[TRAIN] + self.sizes[VAL]
        return rows > LARGE_ROWS or rows * cells > LARGE_CELLS

    def rows_to_score(self, encoder: Encoder) -> Iterable[Records]:
        """The raw rows for `Trainer.predict`, with the encoder's columns."""
        return (chunk.select(encoder.columns, self.title) for chunk in self.chunks)

    def settled_options(self) -> dict[str, Any]:
        """Arguments that pin down whatever was inferred, for the run's config."""
        return self.options

    # Data for a model that has been trained before

    @property
    def options(self) -> dict[str, Any]:
        """The remembered options as they are in force: given, or the model's, or the defaults."""
        remembered = {name: v for name, v in self.earlier.options.items() if name in self.defaults}
        return self.defaults | remembered | self.given

    def remembered(self) -> dict[str, Any]:
        """What a model is to keep of them."""
        return self.options

    def follow(self, earlier: Provenance, encoder: Encoder) -> None:
        """Inherit an earlier model's data options, and hold out no row that it trained on."""
        options, fits, splits = self.options, self._earlier_fits, vars(self).get("_splits_key")
        self.earlier, self._earlier_encoder = earlier, encoder
        if self.options != options:
            self.use_options(self.options)
            self._forget(*vars(self))
        elif self._earlier_fits != fits:
            self._forget("_assignment", "_splits_key")
            if splits != (splits and self._splits_key):
                self._forget("sizes", "sample", "fields", "encoder")

    def with_all_rows(self) -> Self:
        """The same data and fields, in which every row trains that was not given for testing."""
        whole = copy(self)
        whole.holds_out, whole._batch_size = False, self.batch_size
        whole._forget("_assignment", "_splits_key", "sizes", "sample", "encoder")
        return whole

    def _forget(self, *names: str) -> None:
        """Have these cached properties worked out again."""
        for name in names:
            if isinstance(getattr(type(self), name, None), cached_property):
                vars(self).pop(name, None)
        self._encoded = None

    @property
    def _earlier_fits(self) -> list[int]:
        return [each[0] for each in self.earlier.fingerprints]

    def provenance(self, encoder: Encoder, with_validation: bool, crosses: bool) -> Provenance:
        """What a model is to remember once it has trained on this data."""
        hashed, encoded = self.hashed(encoder), self.encoded(encoder)
        trained = self.splits <= (VAL if with_validation else TRAIN)
        fits, former = self.earlier.fingerprints, list(self.earlier.former_fields)
        if fits and list(encoder.fields) != list(self._earlier_encoder.fields):
            former.append(FormerFields.of(self._earlier_encoder, len(fits)))
            if self.seen.any():  # So that these are still recognized once a dropped column is gone.
                fits = [*fits, Fingerprint.of_only(hashed, self.seen)]
        if not any(each.matches(hashed, trained) for each in fits):
            fits = [*fits, Fingerprint.of(hashed, trained)]
        rows = fits, encoded.checksum, self.batch_size, checksum(*self.class_names())
        folded = sorted({*self.earlier.folded, hashed.checksum(trained)}) if crosses else []
        return Provenance(
            self.remembered(), *rows, self.variant, encoded.mean, self.headerless, folded, former
        )

    def may_cross_validate(self, encoder: Encoder) -> bool:
        """Whether any row may validate: the split is random, and no row's own member has had it."""
        if self.split_method != "random" or VAL in self.given_splits() or not self.holds_out:
            return False
        pooled = self.splits <= VAL
        return not self.seen.any() or self.hashed(encoder).checksum(pooled) in self.earlier.folded

    def refuse_evaluating(self, split: int) -> None:
        """Raise if the model has trained on rows of this split, or with its classes swapped."""
        self.earlier.refuse_swapped(*self.class_names())
        seen = self.seen[self.splits == split]
        if split == VAL and seen.any() and not self.seen[self.splits == TEST].any():
            raise InputError("The model has trained on the validation rows too. Use `test`.")
        if seen.any():
            raise InputError(
                f"The model has trained on {self.split_title(split)}, or on a copy, so the rows "
                "held out now include training rows. Give new rows or, for best.ckpt, the split "
                "of its run's config.yaml."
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

        chunks = storage.open_records(self.cache.entry("raw", None, build), self.parse_options)
        if not chunks:
            raise InputError(f"{next(iter(self.cache.files), self.title)} has no rows.")
        return chunks

    @property
    def splits(self) -> np.ndarray:
        """For each row, TRAIN, VAL or TEST."""
        return self._assignment[0]

    @property
    def seen(self) -> np.ndarray:
        """For each row, whether the model that this data follows may have trained on it."""
        return self._assignment[1].view(bool)

    @cached_property
    def events(self) -> Events:
        return Events.read(self.chunks, self.event_columns)

    @cached_property
    def _assignment(self) -> np.ndarray:
        if self.task == "ranking":  # Its model knows what each user has had, so nothing can leak.
            splits = self.events.hold_out() * np.uint8(self.holds_out)
            return np.stack([splits, np.zeros_like(splits)])

        def build(folder: Path) -> None:
            fits = self._fits_with_hashes() if self.holds_out else ()
            np.save(folder / "splits", leaks.split_around(fits, self.assign_splits))

        method = self.split_method, self.split_by, self.holds_out, self.given_splits()
        key = method, self.parse_options, self.target_settings(), self._earlier_fits
        return np.load(self.cache.entry("split", key, build) / "splits.npy", "r")

    def _fits_with_hashes(self) -> Iterator[tuple[Fingerprint | FirstRows, HashedRows]]:
        for encoder, fits in self.earlier.by_fields(self._earlier_encoder):
            try:
                hashed = self.hashed(encoder)
            except InputError:
                if encoder is self._earlier_encoder:
                    raise
                continue  # A column that was dropped since may hold anything by now.
            yield from ((each, hashed) for each in fits)

    def assign_splits(self, seen: np.ndarray | None) -> np.ndarray:
        """Rows that have been `seen` by an earlier fit are not held out."""
        given = self.given_splits()
        count, keys = sum(map(len, self.chunks)), None
        splits = np.full(count, TRAIN, np.uint8)
        for split, rows in given.items():
            splits[rows] = split
        if not self.holds_out:
            return np.where(splits == TEST, splits, TRAIN)
        free = splits == TRAIN if seen is None else (splits == TRAIN) & ~seen
        followers, leaders = self.counted_pairs
        free[followers] = False
        if self.split_by:
            read = time_keys if self.split_method == "time" else group_keys
            columns = (chunk.select([self.split_by], self.title) for chunk in self.chunks)
            keys = np.concatenate([read(each[self.split_by]) for each in columns])[free]
        wanted = [split for split in (TEST, VAL) if split not in given]
        fewest = len(wanted) + 1 if seen is None else leaks.FEWEST_FRESH_ROWS
        if (left := int(np.count_nonzero(free))) < fewest:
            raise InputError(f"{self.title} has too few rows to train, validate and test on.")
        dealt = self.dealt_splits()
        splits[free] = (
            hold_out(left, wanted, self.split_method, keys) if dealt is None else dealt[free]
        )
        splits[followers] = splits[leaders]
        if dealt is not None and np.bincount(splits, minlength=3).min() == 0:
            raise InputError(
                f"{self.title} has too few impressions to train, validate and test on."
            )
        return splits

    @cached_property
    def _splits_key(self) -> object:
        return hashlib.sha256(self.splits.data).hexdigest(), self.parse_options

    def hashed(self, encoder: Encoder | FormerFields) -> HashedRows:
        """The rows' hashes, by the encoder's fields."""

        def chunks() -> Iterator[tuple[Records, np.ndarray]]:
            for chunk in self.chunks:
                labels = (targets := self.targets(chunk, np.full(len(chunk), TRAIN)))["labels"]
                if self.is_counted:  # The same cell with another count is a new row.
                    labels = np.where(labels, 1, -1) * targets["weights"]
                yield chunk.select(encoder.columns, self.title), labels

        key = (
            hashed_fields(encoder),
            encoder.columns,
            self.parse_options,
            self.task,
            self.target_settings(),
        )
        build = partial(storage.save_hashes, chunks(), encoder)
        return storage.open_hashes(self.cache.entry("hashes", key, build))

    @cached_property
    def sizes(self) -> list[int]:
        """The numbers of training, validation and test rows."""
        return [int(np.count_nonzero(self.splits == split)) for split in (TRAIN, VAL, TEST)]

    def _with_splits(self, what: str) -> Iterator[tuple[Records, np.ndarray]]:
        start = 0
        for chunk in counted(self.chunks, what, len(self.splits)):
            yield chunk, self.splits[start : start + len(chunk)]
            start += len(chunk)

    def training_rows(self, what: str, uncounted: np.ndarray | None = None) -> Iterator[Records]:
        """The values of the `uncounted` rows are there, but count 0 times."""
        start = 0
        for chunk, splits in self._with_splits(what):
            if len(rows := np.flatnonzero(splits == TRAIN)):
                repeats = self.repeats(
                    taken := chunk if len(rows) == len(chunk) else chunk.take(rows)
                )
                if uncounted is not None and (old := uncounted[start + rows]).any():
                    repeats = ~old * (1 if repeats is None else repeats)
                labels = self._own_labels(self.targets(taken, splits[rows]), splits[rows])
                yield replace(taken, repeats=repeats, labels=labels)
            start += len(chunk)

    def _own_labels(self, targets: dict[str, np.ndarray], splits: np.ndarray) -> np.ndarray | None:
        """As `Records.labels` has them, if each row is one click or non-click."""
        if self.task != "binary" or self.is_counted:
            return None
        return np.where(splits == TRAIN, targets["labels"], -1)

    @cached_property
    def sample(self) -> Records:
        """About SAMPLE_ROWS training rows, drawn evenly from all, in file order."""
        generator, share = np.random.default_rng(0), SAMPLE_ROWS / self.sizes[TRAIN]
        drawn = [
            chunk.take(np.flatnonzero((splits == TRAIN) & (generator.random(len(splits)) < share)))
            for chunk, splits in self._with_splits("sampling")
        ]
        return join(list(filter(len, drawn)))

    @cached_property
    def fields(self) -> dict[str, Field]:
        fields = self.choose_fields(self.sample)
        return self.smoothed(fields, len(fields))

    def smoothed(self, fields: dict[str, Field], count: int) -> dict[str, Field]:
        """Settle whether those are smooth, in a model of so many fields."""
        for each in fields.values():
            if isinstance(each, Bucketed):
                each.smooth = not self.is_large(count) if self.smooth is None else self.smooth
        return fields

    @cached_property
    def encoder(self) -> Encoder:
        """Fitted on the training rows, and no others."""
        fitted: list[Encoder] = []

        def build(folder: Path) -> None:
            fitted.append(Encoder.fit(self.fields, self.training_rows("counting")))
            (folder / "fields.json").write_text(fitted[0].json)

        key = self._splits_key, self.fields, self.target_settings()
        folder = self.cache.entry("encoder", key, build)
        return fitted[0] if fitted else Encoder.from_json((folder / "fields.json").read_text())

    def asked_fields(self, encoder: Encoder) -> dict[str, Field]:
        return self.fields

    def encoded(self, encoder: Encoder) -> Encoded:
        if self._encoded is None or self._encoded[0].json != encoder.json:
            key = self._splits_key, self.task, self.target_settings(), encoder.json

            def build(folder: Path) -> None:
                save_encoded(one_ahead(self._encoded_chunks(encoder)), encoder.size, folder)
                leaks.refuse_copies(self.hashed(encoder), list(self.given_splits().values()))

            folder = self.cache.entry("encoded", key, build)
            encoded = open_encoded(folder, encoder.size, self.is_counted)
            self.check(encoded)
            self._encoded = encoder, encoded
        return self._encoded[1]

    def _encoded_chunks(self, encoder: Encoder) -> Iterator[tuple[Rows, np.ndarray]]:
        for chunk, splits in self._with_splits("encoding"):
            selected = chunk.select(encoder.columns, self.title)
            targets = self.targets(chunk, splits)
            rows = encoder.encode(replace(selected, labels=self._own_labels(targets, splits)))
            tensors: dict[str, Any] = {
                name: torch.from_numpy(each if name == "groups" else each.astype(np.float32))
                for name, each in targets.items()
            }
            yield replace(rows, **tensors), splits

    def as_logged(self, encoder: Encoder, split: int) -> Rows:
        """Training or validation rows, without the weights that undo any down-sampling."""
        rows = self.encoded(encoder).splits[split]
        return with_non_clicks_scaled(rows, self.negative_rate if split == VAL else 1)

    def folds(self, encoder: Encoder, members: int, with_validation: bool) -> Folds | None:
        if members == 1:
            return None
        rows = self.as_logged(encoder, TRAIN)
        return Folds(
            rows.joined(self.as_logged(encoder, VAL)) if with_validation else rows, members
        )
