"""Anyone's own log."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fm_lightning.data.labels import Classes, as_targets, as_weights
from fm_lightning.data.module import DataModule, Task
from fm_lightning.data.reading import Sheet, Source, find_sheets
from fm_lightning.data.review import describe_fields, describe_left_out, warn_of_leaks
from fm_lightning.data.splits import TEST, TRAIN, VAL, Split, group_keys
from fm_lightning.errors import InputError, require
from fm_lightning.features.categories import Cross
from fm_lightning.features.encoder import MOST_FIELDS, Encoder
from fm_lightning.features.field import Field
from fm_lightning.features.inferring import complete_fields
from fm_lightning.features.kinds import Spec, from_spec, to_specs
from fm_lightning.features.records import SOURCE, Records, Spelling, plain, position

ROLES = {TRAIN: "", VAL: "validation ", TEST: "test "}


class Table(DataModule):
    """Your own table: CSV or TSV, gzipped or not, Parquet, a glob of them, or a DataFrame.

    Args:
        path: The file or the glob.
        label: The column to predict: 0/1, -1/1, true/false, yes/no, or any two values.
        positive: The label's value that is a click, if it is none of those.
        task: `regression` predicts a number.
        fields: Kinds of field by name, such as {age: bucketed}. All others are inferred.
        ignore: Columns, or fields, to leave out.
        weight: A column of row weights, for the loss and every metric.
        val_path: Validation rows, in place of a tenth of the training rows.
        test_path: Test rows, in place of a fifth of all rows.
        negative_rate: The share of its non-clicks that the log kept. Scores and metrics are
            brought back to the true scale.
        group_by: A column, such as the user, within whose groups the test AUROC is also given.
        batch_size: Rows in a training step.
        split: Which rows are held out: `random` ones, the latest by `time`, whole `group`s,
            or the file's `tail`.
        split_by: The column for a split by time or group.
        decimal: The decimal mark. Needed only where 1,234 could be either.
        date_format: Such as %d/%m/%Y. Needed only where the dates leave it open.
    """

    def __init__(
        self,
        path: Source,
        label: str,
        positive: str | int | bool | None = None,
        task: Task = "binary",
        fields: dict[str, Spec] | None = None,
        ignore: str | list[str] | None = None,
        weight: str | None = None,
        val_path: Source | None = None,
        test_path: Source | None = None,
        negative_rate: float = 1.0,
        group_by: str | None = None,
        batch_size: int = 1024,
        split: Split = "random",
        split_by: str | None = None,
        decimal: Literal[".", ","] | None = None,
        date_format: str | None = None,
    ) -> None:
        super().__init__(batch_size, split, split_by)
        require(0 < negative_rate <= 1, "--data.negative_rate", negative_rate, "above 0, up to 1")
        require(decimal in (None, ".", ","), "--data.decimal", decimal, ". or ,")
        require(task in get_args(Task), "--data.task", task, "binary or regression")
        require(isinstance(fields, dict | None), "--data.fields", fields, "such as {age: bucketed}")
        if task == "regression" and (positive is not None or group_by or negative_rate < 1):
            raise InputError("--data.positive, negative_rate and group_by are only for clicks.")
        self.task = task
        self.paths = {TRAIN: path, VAL: val_path, TEST: test_path}
        self.label, self.positive, self.weight = str(label), positive, weight
        self.negative_rate, self.group_by = float(negative_rate), group_by
        self.named = {
            str(name): from_spec(str(name), spec) for name, spec in (fields or {}).items()
        }
        self.ignore = list(map(str, [ignore] if isinstance(ignore, str | int) else ignore or []))
        self.spelling = Spelling(decimal, date_format)
        self.left_out: list[str] = []

    @property
    def title(self) -> str:
        return self.part_title(TRAIN)

    def part_title(self, part: int) -> str:
        path = self.paths[TRAIN] if self.paths[part] is None else self.paths[part]
        return str(path) if isinstance(path, str | Path) else "the DataFrame"

    # Reading

    @cached_property
    def sheets(self) -> dict[int, list[Sheet]]:
        wanted = [self.label, *(name for field in self.named.values() for name in field.columns)]
        given = {part: path for part, path in self.paths.items() if path is not None}
        sheets = {part: find_sheets(path, wanted, ROLES[part]) for part, path in given.items()}
        seen: set[Path] = set()
        for sheet in (sheet for some in sheets.values() for sheet in some):
            if isinstance(sheet.source, Path):
                if sheet.source.resolve() in seen:
                    raise InputError(
                        f"{sheet.title} is given twice: a row cannot train and be held out."
                    )
                seen.add(sheet.source.resolve())
        return sheets

    def _own_name(self, name: str, option: str) -> str:
        """As the first file spells it."""
        first = self.sheets[TRAIN][0]
        return first.names[position(first.names, name, first.title, f"Set --data.{option}.")]

    @cached_property
    def roles(self) -> dict[str, str]:
        """The columns that options name."""
        options = ("label", "weight", "group_by", "split_by")
        given = {option: getattr(self, option) for option in options}
        return {option: self._own_name(name, option) for option, name in given.items() if name}

    @cached_property
    def candidates(self) -> list[str]:
        """The columns that get a field unless they are given one."""
        skipped = {"", *map(plain, [self.label, self.weight or "", *self.ignore])}
        return [name for name in self.sheets[TRAIN][0].names if plain(name) not in skipped]

    @cached_property
    def columns(self) -> list[str]:
        for field in self.named.values():
            field.column = self._own_name(field.column, "fields")
            if isinstance(field, Cross):
                field.other = self._own_name(field.other, "fields")
            if self.roles["label"] in field.columns:
                raise InputError(f"--data.fields cannot use the label, {self.roles['label']!r}.")
        for name in self.ignore:
            if plain(name) not in map(plain, [*self.sheets[TRAIN][0].names, *self.named]):
                self._own_name(re.sub("_(hour|weekday)$", "", name), "ignore")
        named = [name for field in self.named.values() for name in field.columns]
        return list(dict.fromkeys([*self.roles.values(), *self.candidates, *named]))

    def sources(self) -> tuple[list[Path] | None, object]:
        sheets = [sheet for some in self.sheets.values() for sheet in some]
        files = [file for sheet in sheets for file in sheet.files]
        counts = {part: len(some) for part, some in self.sheets.items()}
        return files if len(files) == len(sheets) else None, (self.columns, counts)

    def read(self) -> Iterator[Records]:
        for sheets in self.sheets.values():
            rows = 0
            for sheet in sheets:
                for records in sheet.read(self.columns):
                    rows += len(records)
                    yield records
            if not rows:
                raise InputError(f"{sheets[0].title} has no rows.")

    def given_parts(self) -> dict[int, slice]:
        spans, stop = {}, sum(map(len, self.chunks))
        for part in (each for each in (TEST, VAL) if each in self.sheets):
            places = pa.array([sheet.place for sheet in self.sheets[part]])
            rows = sum(pc.sum(pc.is_in(each.table[SOURCE], places)).as_py() for each in self.chunks)
            spans[part], stop = slice(stop - rows, stop), stop - rows
        return spans

    # Targets

    @cached_property
    def classes(self) -> Classes:
        return Classes.of((chunk[self.roles["label"]] for chunk in self.chunks), self.positive)

    def class_names(self) -> tuple[str, str]:
        return self.classes if self.task == "binary" else super().class_names()

    def target_settings(self) -> object:
        return self.roles, self.positive, self.negative_rate

    def _labels(self, records: Records) -> np.ndarray:
        column = records[self.roles["label"]]
        return as_targets(column) if self.task == "regression" else self.classes.read(column)

    def targets(self, records: Records, parts: np.ndarray) -> dict[str, np.ndarray]:
        targets = {"labels": self._labels(records)}
        if self.weight:
            targets["weights"] = as_weights(records[self.roles["weight"]])
        if self.negative_rate < 1:
            restored = np.where(targets["labels"] | (parts == TRAIN), 1, 1 / self.negative_rate)
            targets["weights"] = restored * targets.get("weights", 1)
        if self.group_by:
            targets["groups"] = group_keys(records[self.roles["group_by"]]).astype(np.int64)
        return targets

    # Fields

    def choose_fields(self, sample: Records) -> dict[str, Field]:
        if len(self.candidates) > MOST_FIELDS:
            raise InputError(f"{self.title} has over {MOST_FIELDS:,} columns. Use --data.ignore.")
        fields, self.left_out = complete_fields(self.named, self.candidates, sample)
        if not (fields := self._unless_ignored(fields)):
            raise InputError(f"{self.title} has no column to learn from.")
        # By name, so that the order of the file's columns makes no difference.
        return dict(sorted(fields.items(), key=lambda item: plain(item[0])))

    def asked_fields(self, encoder: Encoder) -> dict[str, Field]:
        """What would be inferred gives way to the model's own."""
        _ = self.columns  # It spells the named fields' columns as the file does.
        return self._unless_ignored(encoder.fields | self.named)

    def _unless_ignored(self, fields: dict[str, Field]) -> dict[str, Field]:
        ignored = set(map(plain, self.ignore))
        return {k: f for k, f in fields.items() if ignored.isdisjoint(map(plain, [k, *f.columns]))}

    def explain_fields(self) -> str:
        labels = self._labels(self.sample)
        high = labels > np.median(labels) if self.task == "regression" else labels
        warn_of_leaks(self.encoder, self.sample, high)
        headers = [sheet.names for some in self.sheets.values() for sheet in some]
        left_out = describe_left_out(self.left_out, headers)
        return "\n".join([describe_fields(self.encoder, self.sample), *left_out])

    def settled_options(self) -> dict[str, Any]:
        return {"fields": to_specs(self.fields), "ignore": self.ignore + self.left_out}
