"""The best items for each query."""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from fm_lightning.batch import Rows
from fm_lightning.data.loader import in_order
from fm_lightning.data.reading import Source, SourceLike, as_scalars, find_sheets, join
from fm_lightning.errors import InputError, require, require_whole
from fm_lightning.features.encoder import Encoder
from fm_lightning.features.inferring import names_an_id
from fm_lightning.features.parsing import as_ids
from fm_lightning.features.records import ParseOptions, Records, by_value, plain, position
from fm_lightning.inference.pair_encoding import Side, encode_pairs
from fm_lightning.inference.scoring import outputs_of, read_chunks, refuse_missing
from fm_lightning.models.base import Model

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
        self.queries, listed = find_sheets(queries, columns), find_sheets(items, columns, "items' ")
        self.query_names, item_names = (
            [n for n in each[0].names if n] for each in (self.queries, listed)
        )
        self.names = [*self.query_names, *item_names, "rank", "score"]
        titles = f"{self.queries[0].title} with {listed[0].title}"
        refuse_missing(titles, self.names[:-2], columns)
        keys = list(map(plain, self.names))
        if doubled := [name for name in self.names if keys.count(plain(name)) > 1]:
            raise InputError(f"{titles} would have two columns {doubled[0]!r}. Rename or drop one.")
        self.item_columns = [name for name in columns if plain(name) in map(plain, item_names)]
        self.query_columns = [name for name in columns if name not in self.item_columns]
        if not self.item_columns:
            raise InputError(
                f"{listed[0].title} has none of the model's columns: {', '.join(columns)}."
            )
        records, self.items_as_given = self._whole(listed, self.item_columns, item_names)
        if not len(self.items_as_given):
            raise InputError(f"{listed[0].title} has no items.")
        self.items = Side.of(model.encoder, records)
        self.counts = np.zeros((len(model.encoder.fields), 2))
        """For each field, its unknown values and all its values, among the queries or the items."""
        self.same_item = self._same_item(exclude_on)
        self.sources = [*self.queries, *listed]
        self.past = None
        if exclude is not None:
            self.sources += (past := find_sheets(exclude, self.names, "past pairs' "))
            sides = self.query_columns, self.item_columns
            names = list(exclude_on or [self._id(past[0], each) for each in sides])
            require(
                len(names) == 2, "command.exclude_on", names, "the user's column and the item's"
            )
            self.past = SeenItems(names, self._whole(past, names, ())[0].table, self.items_as_given)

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
        has = set(map(plain, past.names))
        sizes = {
            field.column: (names_an_id(field.column), field.size)
            for field in self.model.encoder.fields.values()
            if field.kind in ("categorical", "hashed")
            and field.column in columns
            and plain(field.column) in has
        }
        if not sizes:
            raise InputError(
                f"{past.title} has no id among {', '.join(columns)}. Set `command.exclude_on`."
            )
        return max(sizes, key=sizes.__getitem__)

    def tables(self) -> Iterator[pa.Table]:
        encoder, everything = self.model.encoder, np.arange(len(self.items_as_given))
        chunks = read_chunks(self.queries, self.query_columns, self.query_names, self.parse_options)
        first, parts = np.zeros(1, int), None
        for records, as_given in chunks:
            queries, everyone = Side.of(encoder, records), np.arange(len(records))
            pairs = partial(encode_pairs, encoder, queries, items=self.items)
            each_query, own_fields = pairs(everyone, places=first), _marked(encoder, queries)
            self.counts += (
                encoder.count_unknown(each_query) * ~_marked(encoder, self.items)[:, None]
            )
            if not self.counts[_marked(encoder, self.items)].any():
                each_item = pairs(first, places=everything)
                self.counts += encoder.count_unknown(each_item) * ~own_fields[:, None]
            if self._splits(queries):
                parts = parts or self._part(each_item, self.items)
                own, vectors = self._part(each_query, queries)
            step = max(1, (SCORES_AT_A_TIME if parts else PAIRS_AT_A_TIME) // len(everything))
            for start in range(0, len(records), step):
                rows = everyone[start : start + step]
                if parts:
                    outputs = torch.addmm(parts[0], vectors[rows], parts[1].T)
                    outputs += (own[rows] - self.model.table.bias.item())[:, None]
                else:
                    some = np.array_split(everything, len(everything) // PAIRS_AT_A_TIME + 1)
                    scored = (outputs_of(self.model, pairs(rows, places=each)) for each in some)
                    outputs = torch.cat([each.view(len(rows), -1) for each in scored], 1)
                yield self._best(outputs, as_given[start : start + step], raw=bool(parts))

    def _splits(self, queries: Side) -> bool:
        """Whether a score is a query's part, plus an item's, plus the product of their vectors."""
        one_sided = len(queries.features) + len(self.items.features)
        return self.model.interaction == "fm" and one_sided == len(self.model.encoder.fields)

    @torch.no_grad()
    def _part(self, pairs: Rows, side: Side) -> tuple[Tensor, Tensor]:
        """The raw outputs and the summed vectors of pairs, with the other side's values at 0."""
        model, outputs, vectors = self.model, [], []
        mine = torch.from_numpy(_marked(model.encoder, side)).float()
        for batch in in_order(pairs):
            values = mine.repeat_interleave(torch.tensor(batch.bounds).diff())
            values = values.expand(batch.indices.shape)
            values = values if batch.values is None else values * batch.values
            batch = batch._replace(values=values).to(model.device)
            lookup, (_, own) = model.table(batch), model.table.gather(batch.indices, batch.values)
            outputs.append((lookup.linear + lookup.pairs).cpu())
            vectors.append(own.sum(1).cpu())
        return torch.cat(outputs), torch.cat(vectors)

    def _best(self, outputs: Tensor, queries: pa.Table, raw: bool) -> pa.Table:
        if self.past:
            outputs[self.past.pairs(queries)] = -torch.inf
        if self.same_item is not None:
            outputs = _only_best_rows(outputs, self.same_item)
        best, items = outputs.topk(min(self.k, outputs.shape[1]))
        row, rank = (best > -torch.inf).nonzero().T
        best = self.model.task.output(best[row, rank]) if raw else best[row, rank]
        sides = queries.take(row.numpy()), self.items_as_given.take(items[row, rank].numpy())
        added = rank.numpy() + 1, self.model.task.score(best).numpy()
        return pa.table([*sides[0].columns, *sides[1].columns, *added], self.names)


def _marked(encoder: Encoder, side: Side) -> np.ndarray:
    """For each field, whether it is that side's own."""
    return np.array([name in side.features for name in encoder.fields])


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
        users, seen = (
            _ids(pairs, name) if len(pairs) else pa.array([], pa.string()) for name in names
        )
        known = pa.table({"user": users, "item": seen}).join(listed, "item", join_type="inner")
        grouped = known.group_by("user").aggregate([("at", "list")])
        self.items = dict(
            zip(grouped["user"].to_pylist(), grouped["at_list"].to_numpy(), strict=True)
        )

    def pairs(self, queries: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        """The positions of queries and of items."""
        none = np.zeros(0, int)
        seen = [self.items.get(user, none) for user in _ids(queries, self.names[0]).to_pylist()]
        return np.arange(len(seen)).repeat(list(map(len, seen))), np.concatenate(seen)


def _ids(table: pa.Table, name: str) -> pa.Array:
    at = position(table.column_names, name, "A table", REMEDY)
    cells = by_value(pa.chunked_array(map(as_scalars, table.column(at).chunks)))
    return as_ids(cells.dictionary).take(cells.indices)
