"""The Encoder: the one place that knows which table row stands for which raw value."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from copy import deepcopy
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from fm_lightning.batch import Lists, Rows
from fm_lightning.errors import InputError
from fm_lightning.features.field import Features, Field, Tally
from fm_lightning.features.kinds import KINDS
from fm_lightning.features.records import Records
from fm_lightning.threads import in_parallel

MOST_FIELDS, MOST_FEATURES = 1000, 2**31 - 2**16
STRIP = 2000


class Encoder:
    """Fitted fields, each with its own stretch of the table.

    They are ordered as in a batch: first those that take no part in
    interactions, then the other single-valued ones, then the lists.
    """

    def __init__(self, fields: Mapping[str, Field]) -> None:
        if len(fields) > MOST_FIELDS:
            problem = f"{len(fields):,} fields are over the limit of {MOST_FIELDS:,}."
            raise InputError(f"{problem} Ignore some, or make them one list.")
        ordered = sorted(fields.items(), key=lambda item: (item[1].interacts, item[1].multi_valued))
        self.fields, self.as_given = dict(ordered), dict(fields)
        self.sizes = [field.size for field in self.fields.values()]
        *self.offsets, self.size = accumulate(self.sizes, initial=0)
        if self.size > MOST_FEATURES:
            problem = f"{self.size:,} features are over the limit of {MOST_FEATURES:,}."
            raise InputError(f"{problem} Use fewer `buckets`.")
        self.linear_only = sum(not field.interacts for field in self.fields.values())

    @classmethod
    def fit(
        cls, fields: Mapping[str, Field], training_rows: Iterable[Records], extend: bool = False
    ) -> Self:
        """Learn from the training rows, which come some at a time.

        With `extend`, the fields are fitted ones, which keep what they know and take in new values.
        """
        tallied: list[tuple[Field, list[Tally]]] = [(deepcopy(f), []) for f in fields.values()]

        def count(records: Records, field: Field, tallies: list[Tally]) -> None:
            if extend and type(field).extend is Field.extend:
                return
            tallies.append(field.tally(records))
            # Merging only when the tallies have doubled keeps the whole pass linear.
            if sum(len(each.counts) for each in tallies) > 2 * len(tallies[0].counts) + 2**16:
                tallies[:] = [field.merge(tallies)]

        for records in training_rows:
            rows = _work_on(records, fields.values())
            in_parallel(partial(count, records), *zip(*tallied, strict=True), rows=rows)

        def settle(field: Field, tallies: list[Tally]) -> None:
            if tallies:
                (field.extend if extend else field.learn)(field.merge(tallies))

        in_parallel(settle, *zip(*tallied, strict=True))
        for field, _ in tallied:
            if field.default is not None:  # It raises now, and not when it is first needed.
                cell = pa.table({field.column: [str(field.default)]})
                field.encode(Records.located(cell, "`data.fields`, default", np.ones(1, int)))
        return cls({name: field for name, (field, _) in zip(fields, tallied, strict=True)})

    @cached_property
    def columns(self) -> list[str]:
        """The raw columns that a row must have."""
        fields = sorted(self.as_given.values(), key=lambda it: (it.interacts, it.kind == "list"))
        return list(dict.fromkeys(name for field in fields for name in field.columns))

    @cached_property
    def defaults(self) -> dict[str, str]:
        """Those of the columns that rows may lack, and the value that they then have."""
        given = (each for each in self.as_given.values() if each.default is not None)
        return {each.column: str(each.default) for each in given}

    @cached_property
    def breadth(self) -> float:
        """Its number of fields, where a sparse row's many cells count as one each."""
        return sum(each.breadth for each in self.fields.values())

    @cached_property
    def levels(self) -> list[tuple[str, str]]:
        """The runs of features that get penalties of their own: their field's name, and theirs."""
        return [(name, level) for name, field in self.fields.items() for level in field.levels]

    @cached_property
    def level_sizes(self) -> list[int]:
        return [size for field in self.fields.values() for size in field.levels.values()]

    def sources_in(self, old: "Encoder") -> tuple[Tensor, Tensor]:
        """For each feature, the earlier encoder's that it starts from, and whether that is itself.

        A new value was unknown before, so it starts from that feature. A new field's have -1.
        """
        offsets, sources, own = dict(zip(old.fields, old.offsets, strict=True)), [], []
        for name, field in self.fields.items():
            known = name in old.fields
            places = field.places_in(old.fields[name]) if known else np.full(field.size, -1)
            sources.append(offsets[name] + places.clip(min=0) if known else places)
            own.append(places >= 0)
        return torch.from_numpy(np.concatenate(sources)), torch.from_numpy(np.concatenate(own))

    def encode(self, records: Records) -> Rows:
        fields = self.fields.values()
        encoded = in_parallel(lambda it: it.encode(records), fields, rows=_work_on(records, fields))
        return self.assemble(encoded, len(records))

    def assemble(self, encoded: list[Features], rows: int) -> Rows:
        """From each field's own features to the table's rows."""
        singles = encoded[: sum(not field.multi_valued for field in self.fields.values())]
        listed = dict(list(zip(self.fields, encoded, strict=True))[len(singles) :])
        lists = self.as_lists(listed) if listed else None
        indices = _side_by_side([each.indices for each in singles], rows, np.int32)
        indices = _placed(indices, self.sizes[: len(singles)], self.offsets[: len(singles)])
        if all(each.values is None for each in singles):
            return Rows(indices, None, lists)
        ones = np.ones(rows, np.float32)
        columns = [ones if each.values is None else each.values for each in singles]
        return Rows(indices, _side_by_side(columns, rows, np.float32), lists)

    def as_lists(self, features: dict[str, Features]) -> Lists:
        """Those fields' items, in one array. A single value is a list of one."""
        places = dict(zip(self.fields, zip(self.sizes, self.offsets, strict=True), strict=True))
        encoded: list[Any] = [each.as_list() for each in features.values()]
        indices = [_placed(torch.tensor(it.indices), *places[k]) for k, it in features.items()]
        earlier = accumulate(map(len, indices), initial=0)
        spans = np.stack([each.spans.T + next(earlier) for each in encoded], 2)
        values = torch.from_numpy(np.concatenate([each.values for each in encoded]))
        return Lists(torch.cat(indices), values, *torch.from_numpy(spans).contiguous())

    def count_unknown(self, rows: Rows) -> list[tuple[int, int]]:
        """For each field, how many of its values in these rows are unknown, and how many it has."""
        singles = rows.indices.shape[1]
        is_unknown = rows.indices.numpy() == np.array(self.offsets[:singles], np.int32)
        counts = [(count, len(rows)) for count in is_unknown.sum(0, np.int32).tolist()]
        if rows.lists:
            indices, _, starts, stops, _ = rows.lists
            at = torch.from_numpy(np.flatnonzero(np.isin(indices, self.offsets[singles:])))
            before, after = (torch.searchsorted(at, it.contiguous()) for it in (starts, stops))
            unknown, items = (after - before).sum(0), (stops - starts).sum(0)
            listed = [field.has_items for field in self.fields.values()][singles:]
            values = np.where(listed, items, len(rows))  # A smooth number's items are one value.
            counts += zip(unknown.tolist(), values.tolist(), strict=True)
        return counts

    @cached_property
    def json(self) -> str:
        """All that `from_json` needs. A million ids would unpickle slowly, one by one."""
        fields = {
            name: {"kind": field.kind}
            | {each.name: getattr(field, each.name) for each in dataclasses.fields(field)}
            for name, field in self.as_given.items()
        }
        return json.dumps(fields)

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = {}
        for name, stored in json.loads(text).items():
            kind = KINDS[stored.pop("kind")]
            own = (each for each in dataclasses.fields(kind) if each.name in stored)
            settings = {each.name: stored[each.name] for each in own if each.init}
            fields[name] = kind(**settings)
            learned = (each.name for each in dataclasses.fields(kind) if not each.init)
            vars(fields[name]).update({key: stored[key] for key in learned if key in stored})
        return cls(fields)


def _work_on(records: Records, fields: Iterable[Field]) -> int:
    """The rows, as `in_parallel` takes them."""
    return 0 if all(each.is_quick for each in fields) else len(records)


def _placed(indices: Tensor, sizes: list[int] | int, offsets: list[int] | int) -> Tensor:
    """The kernels check no bounds, so this is where indices are checked."""
    array = indices.numpy()
    if (array.view(np.uint32).max(0, initial=0) >= sizes).any():
        raise IndexError("A field gave an index beyond its features.")
    array += np.array(offsets, np.int32)
    return indices


def _side_by_side(columns: list[Any], rows: int, dtype: type) -> Tensor:
    """It goes a strip of rows at a time, so that turning the columns over stays in the cache."""
    whole: np.ndarray = np.empty((rows, len(columns)), dtype)
    for start in range(0, rows if columns else 0, STRIP):
        whole[start : start + STRIP] = np.array([each[start : start + STRIP] for each in columns]).T
    return torch.from_numpy(whole)
