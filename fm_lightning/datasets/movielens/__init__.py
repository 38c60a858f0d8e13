"""MovieLens (Harper and Konstan 2015), from GroupLens."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args

import numpy as np

from fm_lightning.data.dataset import TaskName
from fm_lightning.data.events import EventColumns
from fm_lightning.data.module import DataModule
from fm_lightning.data.splits import TEST, SplitMethod
from fm_lightning.datasets.movielens.layouts import VARIANTS
from fm_lightning.datasets.movielens.reading import read_ratings, read_sides
from fm_lightning.datasets.movielens.sources import provide
from fm_lightning.errors import InputError, require
from fm_lightning.features.categories import Categorical
from fm_lightning.features.field import Field
from fm_lightning.features.lists import List
from fm_lightning.features.numbers import Bucketed
from fm_lightning.features.parsing import as_numbers
from fm_lightning.features.records import Records
from fm_lightning.features.times import Day


class MovieLens(DataModule):
    """Will this user like this film? Missing files are downloaded.

    Args:
        root: The folder that holds ml-100k/ and its like.
        variant: Which of the data sets.
        context: Whether to add the film's genres and year, the rating's day and, in 100k and
            1m, the user's age, gender and occupation.
        threshold: A rating of this or more is positive. By default 3, or a checkpoint's.
        task: `regression` predicts the rating itself. `ranking` takes each rating as an event,
            and holds out each user's latest.
        fold: From 1 to 5, for 100k: test on GroupLens's u1.test, and so on.
        batch_size: Rows in a training step. By default from 32 to 1,024, to suit the rows.
        split: Which rows are held out: `random` ones, the latest by `time`, whole users
            (`group`), or the file's `tail`.
        smooth: Whether neighbouring buckets of a number share what they learn. By default they
            do, unless the log is large.
        clip: Whether predicted numbers stay within the training labels' range. True by default.
    """

    defaults: ClassVar[dict[str, Any]] = {"threshold": 3.0, "clip": True}

    def __init__(
        self,
        root: str = "data",
        variant: Literal["100k", "1m", "latest-small", "25m", "32m"] = "100k",
        context: bool = False,
        threshold: float | None = None,
        task: TaskName = "binary",
        fold: int | None = None,
        batch_size: int | None = None,
        split: SplitMethod = "random",
        smooth: bool | None = None,
        clip: bool | None = None,
    ) -> None:
        super().__init__(batch_size, split, {"time": "timestamp", "group": "user"}.get(split))
        require(variant in VARIANTS, "data.variant", variant, f"one of {', '.join(VARIANTS)}")
        require(task in get_args(TaskName), "data.task", task, "binary, regression or ranking")
        folds = (None, *range(1, 6)) if variant == "100k" else (None,)
        require(fold in folds, "data.fold", fold, "from 1 to 5, and is only for 100k")
        if task == "ranking" and (fold or split != "random"):
            raise InputError(
                "Ranking has a split of its own: leave out `data.split` and `data.fold`."
            )
        self.task, self.fold, self.smooth = task, fold, smooth
        self.folder = Path(root).expanduser() / f"ml-{variant}"
        self.variant, self.context = variant, context
        self.use_options(self.options)

    def use_options(self, options: dict[str, Any]) -> None:
        self.threshold = threshold = options["threshold"]
        self.clip = options["clip"]
        require(0.5 < threshold <= 5, "data.threshold", threshold, "above 0.5 and at most 5")

    @property
    def title(self) -> str:
        return f"MovieLens {self.variant}"

    def sources(self) -> tuple[list[Path], object]:
        provide(self.variant, self.folder, self.context)
        files = VARIANTS[self.variant].files(self.context)
        return [self.folder / file.name for file in files], None

    def read(self) -> Iterator[Records]:
        return read_ratings(VARIANTS[self.variant], self.folder, self.context)

    def given_splits(self) -> dict[int, slice]:
        """GroupLens's folds are the fifths of the ratings file."""
        fifth = sum(map(len, self.chunks)) // 5
        return {TEST: slice((self.fold - 1) * fifth, self.fold * fifth)} if self.fold else {}

    @cached_property
    def event_columns(self) -> EventColumns:
        sides = read_sides(VARIANTS[self.variant], self.folder) if self.context else {}
        films = sides["movie"].select(["movie", "genres", "year"], self.title) if sides else None
        return EventColumns("user", "movie", "timestamp", [], sides.get("user"), films, {})

    def target_settings(self) -> float:
        return self.threshold

    def targets(self, records: Records, splits: np.ndarray) -> dict[str, np.ndarray]:
        column = records["rating"]
        stars = as_numbers(column)
        if (bad := ~((stars >= 0.5) & (stars <= 5))).any():
            column.refuse(bad, "which is not a rating from 0.5 to 5.")
        stars = stars[column.codes]
        if self.task == "regression":
            return {"labels": stars}
        return {"labels": stars >= self.threshold, "grades": stars}

    def choose_fields(self, sample: Records) -> dict[str, Field]:
        fields: dict[str, Field] = {
            "user": Categorical("user", min_count=1),
            "movie": Categorical("movie", min_count=2),
            "age": Bucketed("age", buckets=8),
            "gender": Categorical("gender"),
            "occupation": Categorical("occupation"),
            "genres": List("genres"),
            "year": Categorical("year"),
            "day": Day("timestamp"),
        }
        columns = sample.names if self.context else ["user", "movie"]
        return {name: field for name, field in fields.items() if field.column in columns}

    def films_for(self, user: str) -> tuple[Any, Any, Any]:
        """As frames: the user at their last rating, all rated films, and those they have rated."""
        import pandas as pd

        names = self.chunks[0].names
        about_films = ["movie", "title", "genres", "year"]
        frames = (chunk.table.select(names).to_pandas() for chunk in self.chunks)
        found = [(f[f.user == user], f.drop_duplicates("movie")[about_films]) for f in frames]
        own, films = (pd.concat(each).astype(str) for each in zip(*found, strict=True))
        if own.empty:
            raise InputError(f"{self.title} has no user {user!r}.")
        last = own.sort_values("timestamp", key=pd.to_numeric)[-1:]
        query = last.drop(columns=[*about_films, "rating"])
        return query, films.drop_duplicates("movie"), own[["user", "movie"]]
