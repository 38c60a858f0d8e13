"""A trained model's fields on new data: as they are, or as a warm start changes them."""

from copy import copy

from fm_lightning.data.prepared import PreparedData
from fm_lightning.errors import InputError
from fm_lightning.features.encoder import Encoder
from fm_lightning.features.field import Field
from fm_lightning.features.inferring import with_spelling
from fm_lightning.features.kinds import to_specs
from fm_lightning.features.numbers import Bucketed


def adopt_fields(data: PreparedData, encoder: Encoder, warm: bool = False) -> None:
    """Take a trained model's fields. A warm start may add or drop some, but changes none."""
    asked = data.asked_fields(encoder)
    theirs, ours = to_specs(encoder.fields), to_specs(asked)
    names = theirs.keys() & ours if warm and data.changes_fields else theirs | ours
    differing = sorted(name for name in names if theirs.get(name) != ours.get(name))
    smooth = {name: f.smooth for name, f in encoder.fields.items() if isinstance(f, Bucketed)}
    if differing := differing or [k for k, v in smooth.items() if data.smooth not in (None, v)]:
        other = f"other fields than the options ask for: {', '.join(differing[:10])}"
        remedy = "A warm start of a Table can add a field or drop one, but not change it."
        raise InputError(f"The checkpoint's model has {other}. {remedy}")
    if not asked:
        raise InputError(f"{data.title} has no column to learn from.")
    added = {
        k: with_spelling(f, data.sample[f.column]) for k, f in asked.items() if k not in theirs
    }
    kept = {name: field for name, field in encoder.as_given.items() if name in asked}
    data.fields = kept | data.smoothed(added, len(asked))


def extended_encoder(
    data: PreparedData, encoder: Encoder, ages: bool, forget_after: int | None
) -> Encoder:
    """That Encoder for a warm start: with these rows' new values, and any new fields.

    Args:
        ages: Whether it counts as one more warm start.
    """

    def fitted(fields: dict[str, Field], extend: bool) -> dict[str, Field]:
        old = data.seen if data.counted_before is None else data.counted_before
        chunks = data.training_rows("counting", old if extend else None)
        selected = (each.select(Encoder(fields).columns, data.title) for each in chunks)
        return Encoder.fit(fields, selected, extend).fields if fields else {}

    adopt_fields(data, encoder, warm=True)
    kept = {name: copy(field) for name, field in data.fields.items() if name in encoder.fields}
    for field in kept.values() if ages else ():
        field.age()
    kept = fitted(kept, extend=True)
    for field in kept.values() if forget_after else ():
        field.forget(forget_after or 0)
    added = fitted({k: f for k, f in data.fields.items() if k not in kept}, extend=False)
    return Encoder(data.fields | kept | added)
