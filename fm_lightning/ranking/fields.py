"""A ranking model's fields: the ids, the recent items, the attributes and the context."""

from collections.abc import Iterable
from copy import deepcopy

import numpy as np

from fm_lightning.data.module import DataModule
from fm_lightning.data.splits import TRAIN
from fm_lightning.errors import InputError, suggest
from fm_lightning.features.categories import Categorical
from fm_lightning.features.encoder import Encoder
from fm_lightning.features.evidence import Evidence
from fm_lightning.features.field import Field, Tally
from fm_lightning.features.inferring import are_years, complete_fields, spelt_like, with_spelling
from fm_lightning.features.kinds import to_specs
from fm_lightning.features.numbers import Bucketed
from fm_lightning.features.records import Records, plain

RECENT = "recent"
"""The name of the field of a user's latest items, and of a query's column that brings more."""


def choose_fields(data: DataModule) -> tuple[dict[str, Field], dict[str, str]]:
    """The fields, and their roles as in `Catalogue.roles`. The ids' fields come first."""
    columns = data.event_columns
    if RECENT in map(plain, [columns.user, columns.item, *columns.context]):
        raise InputError(f"{data.title} has a column {RECENT!r}, as a query does. Rename it.")
    ids = {columns.user: "user", columns.item: "item", RECENT: RECENT}
    fields: dict[str, Field] = {k: Categorical(k if k != RECENT else columns.item, 1) for k in ids}
    context = data.sample.select(columns.context, data.title) if columns.context else None
    roles, unused = dict(ids), dict(columns.named)
    for role, table in (("user", columns.users), ("item", columns.items), ("context", context)):
        if table is None:
            continue
        names = [name for name in table.names if name not in ids]
        named = {k: f for k, f in columns.named.items() if set(f.columns) <= set(names)}
        no_labels = Evidence(np.zeros(len(table)))
        own, _ = complete_fields(named, names, table, no_labels, lambda _: True)
        for name, field in sorted(own.items()):
            unused.pop(name, None)
            if name not in named and type(field) is Categorical and are_years(table[field.column]):
                field = with_spelling(Bucketed(field.column), table[field.column])
            key = f"{role} {name}" if name in fields else name
            fields[key], roles[key] = deepcopy(field), role
    for name, field in unused.items():
        known = [
            column for key, each in fields.items() if key not in ids for column in each.columns
        ]
        problem = (
            f"`data.fields`, {name!r}: no table has {' and '.join(field.columns)} as an attribute."
        )
        raise InputError(f"{problem} {suggest(field.column, known)}")
    for name, field in fields.items():
        if not field.interacts:
            raise InputError(f"`data.fields`, {name!r}: ranking takes no field without vectors.")
        if isinstance(field, Bucketed):
            field.smooth = True
    return fields, roles


def refuse_other_fields(data: DataModule, encoder: Encoder) -> None:
    """Raise if an option names a field that the trained model does not have."""
    named = {k: spelt_like(f, encoder.fields.get(k)) for k, f in data.event_columns.named.items()}
    has = to_specs(encoder.fields)
    if differing := [name for name, spec in to_specs(named).items() if has.get(name) != spec]:
        other = f"other fields than the options ask for: {', '.join(differing)}"
        raise InputError(f"The checkpoint's model has {other}. Its fields cannot be changed.")


def fit_encoder(
    data: DataModule, fields: dict[str, Field], roles: dict[str, str], extend: bool
) -> Encoder:
    """Ids and context are learned from the training events, and attributes from their tables.

    The user's id learns no values, so all users share its one feature. A user is their items and
    attributes: a vector of their own did harm on validation events, and a new user would lack it.
    """
    columns, events, trains = data.event_columns, data.events, data.splits == TRAIN
    fitted = deepcopy(dict(list(fields.items())[:3]))
    for field in list(fitted.values())[1:]:
        field.extend(Tally(*events.items.among(trains)))
    tables: dict[str, Iterable[Records]] = {
        "user": [columns.users] if columns.users else [],
        "item": [columns.items] if columns.items else [],
        "context": data.training_rows("counting"),
    }
    for role, chunks in tables.items():
        own = {k: f for k, f in fields.items() if roles[k] == role and k not in fitted}
        if own and chunks:
            needed, title = (
                Encoder(own).columns,
                data.title if role == "context" else f"`data.{role}s`",
            )
            fitted |= Encoder.fit(own, (it.select(needed, title) for it in chunks), extend).fields
    return Encoder(fields | fitted)
