"""What a data set has to say about itself. `DataModule` does all the rest."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np

from fm_lightning.data.encoded import Encoded
from fm_lightning.data.events import EventColumns
from fm_lightning.data.reading import as_paths
from fm_lightning.features.field import Field
from fm_lightning.features.records import ParseOptions, Records

LabelledTask = Literal["binary", "regression"]
TaskName = Literal["binary", "regression", "ranking"]
TABLES = "path", "val_path", "test_path", "users", "items"


class DataSet(ABC):
    """A reader, a list of fields and the labels. All else has a default."""

    parse_options = ParseOptions()
    task: TaskName = "binary"
    variant = ""
    """Which of several data sets, whose ids mean different things, this is."""
    negative_rate = 1.0
    """The share of its non-clicks that the log kept."""
    test_negative_rate: float | None = None
    clip = True
    """Whether predicted numbers stay within the range of the training labels."""
    fields_shown = False
    changes_fields = False
    """Whether a warm start may add or drop fields."""
    smooth: bool | None = None
    """Whether neighbouring buckets share features. None is: unless the log is large."""
    defaults: ClassVar[dict[str, Any]] = {}
    """The options that a model remembers, and their values when there is no model to ask."""
    headerless: Sequence[str] = ()
    """The label and the other columns of a file with no header, if the data set has such files."""
    arguments: dict[str, Any]
    """The arguments that it was made with."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        data = super().__new__(cls)
        names = list(inspect.signature(cls.__init__).parameters)[1:]
        data.arguments = dict(zip(names, args, strict=False)) | kwargs
        return data

    @property
    def negative_rates(self) -> list[float]:
        """The share of non-clicks that each split kept, indexed by TRAIN, VAL and TEST."""
        return [self.negative_rate] * 2 + [self.test_negative_rate or self.negative_rate]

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
        """Choose the fields, given a sample of the training rows."""

    @abstractmethod
    def targets(self, records: Records, splits: np.ndarray) -> dict[str, np.ndarray]:
        """Each row's `labels` and, if any, `weights` and `groups`."""

    @cached_property
    def event_columns(self) -> EventColumns:
        """If its task is ranking: what its columns mean. `targets` then gives only any weights."""
        raise NotImplementedError

    def target_settings(self) -> object:
        """Whatever decides what `targets` gives."""
        return None

    def class_names(self) -> tuple[str, str]:
        """What the data calls a row with no click, and one with."""
        return "0", "1"

    def split_title(self, split: int) -> str:
        return self.title

    def given_splits(self) -> dict[int, slice]:
        """The rows that are VAL or TEST whatever the split."""
        return {}

    @cached_property
    def counted_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """If rows are counts: the click rows, and the non-click row that each stays with."""
        return np.zeros(0, int), np.zeros(0, int)

    @property
    def is_counted(self) -> bool:
        """Whether a row's weight is the number of events that it stands for."""
        return len(self.counted_pairs[0]) > 0

    def repeats(self, records: Records) -> np.ndarray | None:
        """How many times each row's values count towards a feature, if not once."""
        return None

    def dealt_splits(self) -> np.ndarray | None:
        """Each row's split, if it was drawn as the rows were read."""
        return None

    @property
    def plain_arguments(self) -> dict[str, Any]:
        """As a config may hold them: without any rows that are in memory."""
        tables = {k: v for k, v in self.arguments.items() if k in TABLES and v is not None}
        return self.arguments | {k: "a DataFrame" for k, v in tables.items() if not as_paths(v)}

    def check(self, encoded: Encoded) -> None:  # noqa: B027
        """Raise if the encoded rows contradict the options."""

    def use_options(self, options: dict[str, Any]) -> None:
        """Check and take the remembered options."""
        vars(self).update(options)

    def show_fields(self) -> None:  # noqa: B027
        """Print what the user should know about fields that were chosen for them."""
