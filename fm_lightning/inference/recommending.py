"""The best items for each query."""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from fm_lightning.batch import Rows
from fm_lightning.data.chunks import as_scalars, join
from fm_lightning.data.loader import in_order
from fm_lightning.data.reading import SourceLike, find_sheets, with_defaults
from fm_lightning.data.sources import Source
from fm_lightning.errors import InputError, require, require_whole
from fm_lightning.features.inferring import names_an_id
from fm_lightning.features.kinds import ID_KINDS
from fm_lightning.features.parsing import as_ids
from fm_lightning.features.records import ParseOptions, Records, by_value, plain, position
from fm_lightning.inference.pair_encoding import Side, encode_pairs
from fm_lightning.inference.scoring import outputs_of, present, read_chunks, refuse_missing
from fm_lightning.models.base import Model
from fm_lightning.nn.interactions import pairwise

SCORES_AT_A_TIME = 2**23
PAIRS_AT_A_TIME = 2**18
ITEM_NAME = re.compile("(item|product|article|movie|film|video|track|song|book|ad|offer|sku)(id)?")
REMEDY = "`command.exclude_on` takes a column of the queries, and then one of the items."


class Recommender:
    """The items are held in memory, and the queries are streamed. See `Predictor.recommend`."""

    def __init__(
        self,
        model: Model,
        parse_options: ParseOptions,
        queries: SourceLike,
        items: SourceLike,
        k: int,
        exclude: SourceLike | None = None,
        exclude_on: Sequence[str] | None = None,
    ) -> None:
        require_whole(k, "command.k", 1)
        self.model, self.parse_options, self.k = model, parse_options, k
        columns = model.encoder.columns
        self.queries = find_sheets(queries, columns, options=parse_options)
        listed = find_sheets(items, columns, "items' ", parse_options)
        self.query_names = list(filter(None, self.queries[0].names))
        item_names = list(filter(None, listed[0].names))
        self.names = [*self.query_names, *item_names, "rank", "score"]
        titles = f"{self.queries[0].title} with {listed[0].title}"
        defaults = {k: v for k, v in model.encoder.defaults.items() if not present(listed[0], [k])}
        refuse_missing(
            titles, [*with_defaults(self.queries, defaults)[0].names, *item_names], columns
        )
        keys = list(map(plain, self.names))
        if doubled := [name for name in self.names if keys.count(plain(name)) > 1]:
            raise InputError(f"{titles} would have two columns {doubled[0]!r}. Rename or drop one.")
        self.item_columns = [name for name in columns if plain(name) in map(plain, item_names)]
        self.query_columns = [name for name in columns if name not in self.item_columns]
        if not self.item_columns:
            raise InputError(f"{listed[0].title} has none of the columns {', '.join(columns)}.")
        records, self.items_as_given = self._whole(listed, self.item_columns, item_names)
        if not len(self.items_as_given):
            raise InputError(f"{listed[0].title} has no items.")
        self.items = Side.of(model.encoder, records)
        self.same_item = self._same_item(exclude_on)
        self.sources = [*self.queries, *listed]
        self.seen = None
        if exclude is not None:
            self.sources += (
                past := find_sheets(exclude, self.names, "past pairs' ", parse_options)
            )
            sides = self.query_columns, self.item_columns
            names = list(exclude_on or [self._id(past[0], each) for each in sides])
            require(len(names) == 2, "command.exclude_on", names, "a user's and an item's column")
            self.seen = SeenItems(names, self._whole(past, names, ())[0].table, self.items_as_given)

    def _same_item(self, exclude_on: Sequence[str] | None) -> Tensor | None:
        """If an item has several rows, a number for each row's item."""
        ids = [name for name in self.item_columns if ITEM_NAME.fullmatch(plain(name))]
        items, names = self.items_as_given, list(exclude_on or ())[1:2] or ids
        flat = [each.name for each in items.schema if not pa.types.is_nested(each.type)]
        names = names or list(dict.fromkeys([*self.item_columns, *flat]))
        cells = (_ids(items, name).dictionary_encode().indices for name in names)
        distinct, same = np.unique(np.stack(list(cells)), axis=1, return_inverse=True)
        return torch.from_numpy(same.ravel()) if distinct.shape[1] < len(items) else None

    def _whole(
        self, sources: list[Source], needed: Sequence[str], kept: Sequence[str]
    ) -> tuple[Records, pa.Table]:
        chunks = list(read_chunks(sources, needed, kept, self.parse_options))
        if not chunks:
            return Records(pa.table({})), pa.table({})
        records, as_given = zip(*chunks, strict=True)
        return join(records), pa.concat_tables(as_given, promote_options="permissive")

    def _id(self, past: Source, columns: Collection[str]) -> str:
        """Of these columns, the one in the file that is named like an id and has most features."""
        shared = [name for name in columns if plain(name) in map(plain, past.names)]
        fields = self.model.encoder.fields.values()
        ids = [f for f in fields if f.kind in ID_KINDS and f.column in shared]
        if not ids:
            among = ", ".join(columns)
            raise InputError(f"{past.title} has no id among {among}. Set `command.exclude_on`.")
        return max(ids, key=lambda field: (names_an_id(field.column), field.size)).column

    def tables(self, counts: np.ndarray) -> Iterator[pa.Table]:
        """The result. It fills `counts` with each field's unknown values and all its values."""
        encoder, everything = self.model.encoder, np.arange(len(self.items_as_given))
        chunks = read_chunks(self.queries, self.query_columns, self.query_names, self.parse_options)
        first, of_items, items_half, counts[:] = np.zeros(1, int), self.items.owns(encoder), None, 0
        for records, as_given in chunks:
            queries, everyone = Side.of(encoder, records), np.arange(len(records))
            pairs = partial(encode_pairs, encoder, queries, items=self.items)
            each_query = pairs(everyone, places=first)
            counts += encoder.count_unknown(each_query) * ~of_items[:, None]
            if not counts[of_items].any():
                each_item = pairs(first, places=everything)
                counts += encoder.count_unknown(each_item) * ~queries.owns(encoder)[:, None]
            if halved := self._splits(queries):
                items_half = items_half or self._half(each_item, self.items)
                own, vectors = self._half(each_query, queries)
            step = max(1, (SCORES_AT_A_TIME if halved else PAIRS_AT_A_TIME) // len(everything))
            for start in range(0, len(records), step):
                rows = everyone[start : start + step]
                if items_half:
                    outputs = torch.addmm(items_half[0], vectors[rows], items_half[1].T)
                    outputs += (own[rows] - self.model.table.bias.item())[:, None]
                else:
                    some = np.array_split(everything, len(everything) // PAIRS_AT_A_TIME + 1)
                    scored = (outputs_of(self.model, pairs(rows, places=each)) for each in some)
                    outputs = torch.cat([each.view(len(rows), -1) for each in scored], 1)
                yield self._best(outputs, as_given[start : start + step], raw=halved)

    def _splits(self, queries: Side) -> bool:
        """Whether a score is the query's own, the item's own, and the product of their vectors."""
        one_sided = len(queries.features) + len(self.items.features)
        return self.model.interaction == "fm" and one_sided == len(self.model.encoder.fields)

    @torch.no_grad()
    def _half(self, pairs: Rows, side: Side) -> tuple[Tensor, Tensor]:
        """The raw outputs and the summed vectors of pairs, from only that side's fields.

        The members' mean is one FM, with their vectors side by side.
        """
        table, outputs, vectors = self.model.table, [], []
        mine = torch.from_numpy(side.owns(self.model.encoder)).to(self.model.device)
        for batch in in_order(pairs):
            sums = table.sum_fields(batch.to(self.model.device).for_members(table.members))
            own = sums.vectors[:, mine[table.linear_only :]]
            alone = (sums.weights + sums.pairs)[:, mine].sum(1)
            outputs.append(
                (table.bias + alone + pairwise(own)).view(-1, table.members).mean(1).cpu()
            )
            vectors.append(own.sum(1).view(len(batch.labels), -1).cpu() / table.members**0.5)
        return torch.cat(outputs), torch.cat(vectors)

    def _best(self, outputs: Tensor, queries: pa.Table, raw: bool) -> pa.Table:
        if self.seen:
            outputs[self.seen.pairs(queries)] = -torch.inf
        if self.same_item is not None:
            outputs = _only_best_rows(outputs, self.same_item)
        best, items = outputs.topk(min(self.k, outputs.shape[1]))
        row, rank = (best > -torch.inf).nonzero().T
        best = self.model.task.output(best[row, rank]) if raw else best[row, rank]
        sides = queries.take(row.numpy()), self.items_as_given.take(items[row, rank].numpy())
        added = rank.numpy() + 1, self.model.task.score(best).numpy()
        return pa.table([*sides[0].columns, *sides[1].columns, *added], self.names)


def _only_best_rows(outputs: Tensor, items: Tensor) -> Tensor:
    """Leave each item, for each query, only the first of its rows with the highest output."""
    items, rows = items.expand_as(outputs), torch.arange(outputs.shape[1]).expand_as(outputs)
    highest = outputs.scatter_reduce(1, items, outputs, "amax", include_self=False).gather(1, items)
    rows_of_highest = torch.where(outputs == highest, rows, outputs.shape[1])
    first = rows.scatter_reduce(1, items, rows_of_highest, "amin", include_self=False)
    return torch.where(rows == first.gather(1, items), outputs, -torch.inf)


class SeenItems:
    """Pairs of a user and an item that are not to be recommended."""

    def __init__(self, names: list[str], pairs: pa.Table, items: pa.Table) -> None:
        self.names = names
        listed = pa.table({"item": _ids(items, names[1]), "at": np.arange(len(items))})
        users, seen = (_ids(pairs, n) if len(pairs) else pa.array([], pa.string()) for n in names)
        known = pa.table({"user": users, "item": seen}).join(listed, "item", join_type="inner")
        grouped = known.group_by("user").aggregate([("at", "list")])
        self.items = dict(zip(*(grouped[n].to_numpy() for n in ("user", "at_list")), strict=True))

    def pairs(self, queries: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        """The positions of queries and of items."""
        none = np.zeros(0, int)
        seen = [self.items.get(user, none) for user in _ids(queries, self.names[0]).to_pylist()]
        return np.arange(len(seen)).repeat(list(map(len, seen))), np.concatenate(seen)


def _ids(table: pa.Table, name: str) -> pa.Array:
    at = position(table.column_names, name, "A table", REMEDY)
    cells = by_value(pa.chunked_array(map(as_scalars, table.column(at).chunks)))
    return as_ids(cells.dictionary).take(cells.indices)
