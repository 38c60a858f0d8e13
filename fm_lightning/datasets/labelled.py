"""What a Table predicts: its labels, weights and counts, and any down-sampling."""

from abc import abstractmethod
from functools import cached_property

import numpy as np

from fm_lightning.data import leaks
from fm_lightning.data.encoded import Encoded
from fm_lightning.data.hashing import combine, hash_ids
from fm_lightning.data.labels import (
    Classes,
    as_targets,
    as_weights,
    contradicting_rate,
    read_labels,
)
from fm_lightning.data.module import DataModule
from fm_lightning.data.reading import SourceLike
from fm_lightning.data.splits import TEST, TRAIN, VAL, group_keys
from fm_lightning.data.trials import DEALT
from fm_lightning.errors import InputError
from fm_lightning.features.inferring import is_unique
from fm_lightning.features.records import SOURCE, Records


class LabelledRows(DataModule):
    """The attributes are the options of `Table`."""

    paths: dict[int, SourceLike]
    positive: str | int | None
    threshold: float | None
    trials: str | None
    weight: str | None
    group_by: str | None

    @property
    @abstractmethod
    def roles(self) -> dict[str, str]:
        """The columns that options name."""

    @property
    @abstractmethod
    def candidates(self) -> list[str]:
        """The columns that get a field unless they are given one."""

    @cached_property
    def classes(self) -> Classes | None:
        if self.task == "regression" or self.threshold is not None:
            return None
        return Classes.of((chunk[self.roles["label"]] for chunk in self.chunks), self.positive)

    def class_names(self) -> tuple[str, str]:
        return self.classes or super().class_names()

    def target_settings(self) -> object:
        return self.roles, self.positive, self.threshold, self.negative_rates

    def labels_of(self, records: Records) -> np.ndarray:
        return read_labels(records[self.roles["label"]], self.classes, self.threshold)

    def targets(self, records: Records, splits: np.ndarray) -> dict[str, np.ndarray]:
        targets = {"labels": self.labels_of(records)}
        if self.threshold is not None:
            targets["grades"] = as_targets(records[self.roles["label"]])
        if "weight" in self.roles:
            targets["weights"] = as_weights(records[self.roles["weight"]])
        if min(self.negative_rates) < 1:
            rates = np.take(self.negative_rates, splits)
            restored = np.where(targets["labels"] | (splits == TRAIN), 1, 1 / rates)
            targets["weights"] = restored * targets.get("weights", 1)
        if self.group_by:
            targets["groups"] = group_keys(records[self.roles["group_by"]]).astype(np.int64)
        return targets

    @cached_property
    def counted_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        if not self.weight or self.task == "regression":
            return np.zeros(0, int), np.zeros(0, int)
        first = self.chunks[0]
        names = [SOURCE, *(name for name in self.candidates if not is_unique(first[name].counts))]
        cells = [combine((hash_ids(c[name]) for name in names), len(c)) for c in self.chunks]
        labels = np.concatenate(list(map(self.labels_of, self.chunks)))
        return leaks.counted_pairs(np.concatenate(cells), labels)

    @property
    def is_counted(self) -> bool:
        return bool(self.trials) or super().is_counted

    def repeats(self, records: Records) -> np.ndarray | None:
        return as_weights(records[self.roles["trials"]]) if self.trials else None

    def dealt_splits(self) -> np.ndarray | None:
        if not self.trials or self.split_method != "random":
            return None
        return np.concatenate([as_targets(chunk[DEALT]) for chunk in self.chunks])

    def check(self, encoded: Encoded) -> None:
        if (rate := self.negative_rate) == 1:
            return
        remedies = {
            TRAIN: "That is the old model's. Set `data.negative_rate`, to 1 for a whole log.",
            VAL: "Sample it as the training rows were.",
            TEST: "Set `data.test_negative_rate`, to 1 for a file that was not sampled.",
        }
        expected = {split: encoded.mean for split in (VAL, TEST) if self.paths[split] is not None}
        if self.test_negative_rate:
            del expected[TEST]
        if "negative_rate" not in self.given and self.earlier.click_rate:
            expected = {TRAIN: self.earlier.click_rate} | expected
        for split, usual in expected.items():
            found = contradicting_rate(encoded.splits[split], usual, rate, restored=split != TRAIN)
            if found is not None:
                raise InputError(
                    f"{self.split_title(split)} has a click rate of {found:.2%}, where the "
                    f"training rows had {usual:.2%} with negative_rate {rate:g}. {remedies[split]}"
                )
