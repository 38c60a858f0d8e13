"""Events with no label: who has had which item."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from fm_lightning.data.chunks import join
from fm_lightning.data.events import EventColumns
from fm_lightning.data.labels import as_weights
from fm_lightning.data.module import DataModule
from fm_lightning.data.reading import SourceLike, find_sheets, title_of
from fm_lightning.data.sources import Source
from fm_lightning.errors import InputError, require
from fm_lightning.features.field import Field
from fm_lightning.features.kinds import Spec, from_spec
from fm_lightning.features.records import ParseOptions, Records, plain, position

ROLES = "user", "item", "time", "weight"


class Interactions(DataModule):
    """Events such as views or purchases, for an FM that ranks the items for each user.

    Each table is what `Table` takes. With a trained model, an option that is not set is the one
    that the model was trained with. The paths are not remembered.

    Args:
        path: The events, one in each row. Any columns besides those named here are its context.
        user: The column of the user's id, here and in `users`.
        item: The column of the item's id, here and in `items`.
        time: The column of the event's time, or of any number that grows with it.
        users: A table with a row of attributes for each user.
        items: A table with a row of attributes for each item. It may have items with no event.
        weight: A column that says how much each event counts in training. '' is none.
        fields: Kinds of field by name, such as {age: bucketed}. All others are inferred.
        ignore: Columns to leave out.
        batch_size: Events in a training step. By default from 32 to 1,024, to suit their number.
        decimal: The decimal mark. Needed only where 1,234 could be either.
        date_format: Such as %d/%m/%Y. Needed only where the dates leave it open.
        encoding: That of the text files, if it is not UTF-8, such as cp1252.
        columns: The names of all columns of the events, for text files with no header.
    """

    task = "ranking"
    defaults: ClassVar[dict[str, Any]] = dict.fromkeys(
        [*ROLES, "ignore", "batch_size", "decimal", "date_format"]
    )

    def __init__(
        self,
        path: SourceLike,
        user: str | None = None,
        item: str | None = None,
        time: str | None = None,
        users: SourceLike | None = None,
        items: SourceLike | None = None,
        weight: str | None = None,
        fields: dict[str, Spec] | None = None,
        ignore: str | list[str] | None = None,
        batch_size: int | None = None,
        decimal: Literal[".", ","] | None = None,
        date_format: str | None = None,
        encoding: str | None = None,
        columns: list[str] | None = None,
    ) -> None:
        super().__init__(batch_size, "random")
        require(isinstance(fields, dict | None), "data.fields", fields, "such as {age: bucketed}")
        self.path, self.side_paths = path, {"user": users, "item": items}
        self.named = {str(k): from_spec(str(k), spec) for k, spec in (fields or {}).items()}
        self.parse_options = ParseOptions(encoding=encoding, columns=columns or ()).checked("data.")
        self.use_options(self.options)

    def use_options(self, options: dict[str, Any]) -> None:
        self.set_split(options["batch_size"], "random", None)
        spelling = {name: options[name] for name in ("decimal", "date_format")}
        self.parse_options = self.parse_options._replace(**spelling).checked("data.")
        ignore = options["ignore"] or []
        self.ignore = list(map(str, ignore if isinstance(ignore, list | tuple) else [ignore]))

    @property
    def title(self) -> str:
        return title_of(self.path)

    @cached_property
    def inputs(self) -> list[Source]:
        for role in ("user", "item"):
            require(self.options[role] is not None, f"data.{role}", None, f"the {role}'s column")
        ids = [str(self.options[each]) for each in ("user", "item")]
        return find_sheets(self.path, ids, options=self.parse_options)

    @cached_property
    def roles(self) -> dict[str, str]:
        """The columns that options name, as the first file spells them."""
        first, given = self.inputs[0], {k: str(v) for k in ROLES if (v := self.options[k])}
        roles = {role: first.own_name(name, role) for role, name in given.items()}
        if len(set(roles.values())) < len(roles):
            raise InputError("`data.user`, `data.item`, `data.time` and `data.weight` must differ.")
        return roles

    def _others(self, source: Source, taken: list[str]) -> list[str]:
        skipped = {"", *map(plain, [*taken, *self.ignore])}
        return [name for name in source.names if plain(name) not in skipped]

    @cached_property
    def wanted(self) -> list[str]:
        return [*self.roles.values(), *self._others(self.inputs[0], list(self.roles.values()))]

    def sources(self) -> tuple[list[Path] | None, object]:
        files = [file for source in self.inputs for file in source.files]
        return files or None, (self.wanted, self.parse_options)

    def read(self) -> Iterator[Records]:
        return (records for source in self.inputs for records in source.read(self.wanted))

    @cached_property
    def event_columns(self) -> EventColumns:
        names = list(self.inputs[0].names)
        sides: list[Records | None] = []
        for role, path in self.side_paths.items():
            if path is None:
                sides.append(None)
                continue
            options = self.parse_options._replace(columns=())
            sources = find_sheets(path, [key := self.roles[role]], f"{role}s' ", options)
            columns, names = [key, *self._others(sources[0], [key])], names + sources[0].names
            if not (blocks := [it for each in sources for it in each.read(columns) if len(it)]):
                raise InputError(f"{sources[0].title} has no rows.")
            sides.append(replace(join(blocks), parse_options=self.parse_options))
        for name in self.ignore if "ignore" in self.given else ():
            position(list(dict.fromkeys(names)), name, "The data", "Set `data.ignore`.")
        roles, context = self.roles, self.wanted[len(self.roles) :]
        return EventColumns(
            roles["user"], roles["item"], roles.get("time"), context, sides[0], sides[1], self.named
        )

    def choose_fields(self, sample: Records) -> dict[str, Field]:
        raise NotImplementedError("`ranking.fields` chooses them, table by table.")

    def targets(self, records: Records, splits: np.ndarray) -> dict[str, np.ndarray]:
        return (
            {"weights": as_weights(records[self.roles["weight"]])} if "weight" in self.roles else {}
        )
