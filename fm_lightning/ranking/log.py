"""A data set's events, joined to those that a model has known before."""

import zlib
from functools import cached_property, reduce

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from fm_lightning.batch import Lists
from fm_lightning.data.fingerprints import FirstRows
from fm_lightning.data.module import DataModule
from fm_lightning.data.provenance import Provenance
from fm_lightning.data.side_tables import find
from fm_lightning.data.splits import TEST, TRAIN, VAL
from fm_lightning.errors import InputError, printable
from fm_lightning.features.encoder import Encoder
from fm_lightning.ranking.catalogue import Catalogue, Ragged, pair_keys, updated
from fm_lightning.ranking.fields import RECENT
from fm_lightning.ranking.ranker import Ranker
from fm_lightning.ranking.recent import LENGTH
from fm_lightning.ranking.sides import Side


class EventLog:
    """Joining a model's own data to its catalogue again changes nothing, so a run can resume.

    Args:
        roles: As in a Catalogue.
        old: That of the model, if it has been trained.
    """

    def __init__(
        self, data: DataModule, encoder: Encoder, roles: dict[str, str], old: Catalogue | None
    ) -> None:
        self.data, events, splits, timed = (
            data,
            data.events,
            data.splits,
            bool(data.event_columns.time),
        )
        if old and old.timed != timed:
            raise InputError(
                f"The model was trained {'with' if old.timed else 'without'} `data.time`."
            )
        users, items = (_side_table(data, encoder, roles, role, old) for role in ("user", "item"))
        self.users, self.items = (
            find(ids.distinct, table.column(0).combine_chunks())[ids.codes]
            for ids, table in ((events.users, users), (events.items, items))
        )
        """For each event, its rows in the catalogue. An item of only test events has -1."""

        known = events.order[splits[events.order] != TEST]
        earlier = (
            self._earlier(old, known) if old else Ragged(np.zeros(0, np.int32), np.zeros(1, int))
        )
        # For each of a user's events, its number in the data, or -1 if only the model has it.
        numbers = np.concatenate([np.full(len(earlier.items), -1), known])
        owners = np.concatenate([earlier.rows, self.users[known]])
        order, starts = Ragged.of(owners, np.arange(len(owners)), len(users))
        history, numbers = (
            Ragged(np.concatenate([earlier.items, self.items[known]])[order], starts),
            numbers[order],
        )
        held = (numbers >= 0) & (splits[numbers] == VAL)
        self.ranker = Ranker(Catalogue(users, items, history, held, timed, roles), encoder)

        self.past = history.where(~held)
        """What training and validation know of each user."""
        self.places = np.flatnonzero(numbers[~held] >= 0)
        self.training = numbers[~held][self.places]
        """The training events, and their `places` in that past."""

    def _earlier(self, old: Catalogue, known: np.ndarray) -> Ragged:
        """The old events, less those that come again. What has trained is never validated on."""
        pairs, new = old.history.pairs(), pair_keys(self.users[known], self.items[known])
        again = np.isin(pairs, new[self.data.splits[known] == TRAIN], kind="sort")
        again[old.held] |= np.isin(pairs[old.held], new, kind="sort")
        return old.history.where(~again)

    @cached_property
    def weights(self) -> np.ndarray:
        """Those of the training events."""
        targets = [
            self.data.targets(chunk, np.full(len(chunk), TRAIN)) for chunk in self.data.chunks
        ]
        if "weights" not in targets[0]:
            return np.ones(len(self.training), np.float32)
        weights = np.concatenate([each["weights"] for each in targets])[self.training]
        if not weights.any():
            raise InputError(f"The training events of {self.data.title} all have the weight 0.")
        return (weights / weights.mean()).astype(np.float32)

    @cached_property
    def context(self) -> Side | None:
        """That of the training events."""
        if not (names := self.ranker.names("context")):
            return None
        needed = Encoder({name: self.ranker.encoder.fields[name] for name in names}).columns
        chunks = (
            each.select(needed, self.data.title) for each in self.data.training_rows("encoding")
        )
        sides = [Side.of(self.ranker.encoder, names, each) for each in chunks]
        lists = reduce(Lists.joined, (each.lists for each in sides))
        in_file = self.training.argsort().argsort()
        return sides[0]._replace(lists=lists.take(torch.from_numpy(in_file)))

    def counts(self, role: str) -> np.ndarray:
        """The weight of each user's or item's training events."""
        rows, side = (
            (self.users, self.ranker.users) if role == "user" else (self.items, self.ranker.items)
        )
        return np.bincount(rows[self.training], self.weights, side.rows)

    def frequencies(self) -> Tensor:
        """About how often each feature occurs in a training event."""
        ranker, size, items = self.ranker, self.ranker.encoder.size, self.counts("item")
        rows = [ranker.users.as_rows(self.counts("user")), ranker.items.as_rows(items)]
        rows += [self.context.as_rows(self.weights)] if self.context else []
        recents = ranker.as_recent.as_rows(items).frequencies(size) * LENGTH
        return sum((each.frequencies(size) for each in rows), recents)

    def describe(self) -> str:
        """A table of the fields, and what became of ids and columns that got none."""
        ranker, columns = self.ranker, self.data.event_columns
        fields, roles = ranker.encoder.as_given, ranker.catalogue.roles
        width = max(map(len, fields))
        lines = ["", f"{'field':{width}}  {'of':9}{'kind':12}{'features':>10}"]
        for name, field in fields.items():
            role, kind = ("user", "list") if name == RECENT else (roles[name], field.kind)
            kind = "shared" if name == ranker.names("user")[0] else kind
            lines.append(f"{name:{width}}  {role:9}{kind:12}{field.size:10,}")
        names = list(columns.context)
        for role, given in (("user", columns.users), ("item", columns.items)):
            names += given.names if given else []
            if given and (missing := ranker.catalogue.ids(role)[len(given) :].to_pylist()):
                some = f"{len(missing):,} {role}s of the events, such as {missing[0]!r},"
                lines.append(f"{some} have no row in their table. Their attributes are blank.")
        unused = [name for name in names if name not in ranker.encoder.columns]
        lines += [f"Left out {name!r}: it is unique for each row." for name in unused]
        return printable("\n".join(lines))

    def provenance(self) -> Provenance:
        """The catalogue knows which events have trained, so a checksum is fingerprint enough."""
        arrays = self.users[self.training], self.items[self.training], self.weights
        rows, data = reduce(lambda crc, array: zlib.crc32(array.data, crc), arrays, 0), self.data
        fits, own = data.earlier.fingerprints, FirstRows(rows, 0, 0)
        return Provenance(
            data.options,
            fits + [own] * (own not in fits),
            rows,
            data.batch_size,
            variant=data.variant,
        )


def _side_table(
    data: DataModule, encoder: Encoder, roles: dict[str, str], role: str, old: Catalogue | None
) -> pa.Table:
    """Ids of training events come before those of validation events, so that those move no row."""
    columns, events = data.event_columns, data.events
    ids, given = (events.users, columns.users) if role == "user" else (events.items, columns.items)
    if old:
        table = old.users if role == "user" else old.items
    else:
        needed = Encoder({k: f for k, f in encoder.as_given.items() if roles[k] == role}).columns
        table = pa.table({name: pa.array([], pa.string()) for name in needed})
    return updated(table, given, [ids.among(data.splits == split)[0] for split in (TRAIN, VAL)])
