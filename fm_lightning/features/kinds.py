"""The kinds of field by name, and fields as a config writes them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from fm_lightning.errors import InputError, require, suggest
from fm_lightning.features.categories import Categorical, Cross, Hashed
from fm_lightning.features.field import Field
from fm_lightning.features.label_counts import CrossCounts, LabelCounts
from fm_lightning.features.lists import List
from fm_lightning.features.numbers import Bucketed, Number
from fm_lightning.features.sparse import OneHot, Sparse
from fm_lightning.features.text import Text
from fm_lightning.features.times import Day, Hour, Weekday
from fm_lightning.features.vectors import Vector
from fm_lightning.features.weighted import Weighted

KINDS: dict[str, type[Field]] = {
    each.kind: each
    for each in (
        *(Categorical, Hashed, Cross, Bucketed, Number, Hour, Weekday, Day),
        *(LabelCounts, CrossCounts, List, Weighted, Text, Vector, Sparse, OneHot),
    )
}
ID_KINDS = Categorical.kind, Hashed.kind, LabelCounts.kind

Spec = str | dict[str, str | int | float | bool | list[str] | None]
"""A kind, or a mapping with `kind` and its settings. `column` is the field's name by default."""


def from_spec(name: str, spec: Spec) -> Field:
    try:
        return _from_settings(name, dict(spec) if isinstance(spec, dict) else {"kind": spec})
    except InputError as error:
        raise InputError(f"`data.fields`, {name!r}: {error}") from None


def _from_settings(name: str, settings: dict[str, Any]) -> Field:
    kind = str(settings.pop("kind", None))
    if kind not in KINDS:
        raise InputError(f"there is no kind {kind!r}. {suggest(kind, KINDS)}")
    if issubclass(KINDS[kind], Cross):
        columns = settings.pop("columns", None)
        require(isinstance(columns, list) and len(columns) == 2, "columns", columns, "two names")
        require("default" not in settings, "default", settings.get("default"), "a column's own")
        settings["column"], settings["other"] = map(str, columns)
    settings["column"] = str(settings.get("column", name))
    types: dict[str, Any] = {f.name: f.type for f in dataclasses.fields(KINDS[kind]) if f.init}
    for key, value in settings.items():
        if key not in types:
            raise InputError(f"{kind} has no setting {key!r}. {suggest(key, types)}")
        expected = {int: "a whole number", bool: "true or false"}.get(types[key], "text")
        require(isinstance(value, types[key]), key, value, expected)
    return KINDS[kind](**settings)


def to_specs(fields: Mapping[str, Field]) -> dict[str, Spec]:
    """The shortest specs that give these fields."""
    return {name: _to_spec(name, field) for name, field in fields.items()}


def _to_spec(name: str, field: Field) -> Spec:
    settings = {
        each.name: getattr(field, each.name)
        for each in dataclasses.fields(field)
        if each.init and getattr(field, each.name) != each.default
    }
    if isinstance(field, Cross):
        settings["columns"] = [settings.pop("column"), settings.pop("other")]
    elif field.column == name:
        del settings["column"]
    return {"kind": field.kind} | settings if settings else field.kind
