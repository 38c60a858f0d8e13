"""The best items for each user, from a model of events. The checkpoint has all the rest."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import torch

from fm_lightning.data.reading import SourceLike, find_sheets, with_defaults
from fm_lightning.data.side_tables import find, own_ids
from fm_lightning.errors import require, require_whole
from fm_lightning.features.records import ParseOptions
from fm_lightning.inference.recommending import SeenItems
from fm_lightning.inference.scoring import (
    as_shown,
    present,
    read_chunks,
    read_whole,
    refuse_missing,
)
from fm_lightning.models.base import Model
from fm_lightning.ranking.catalogue import Ragged
from fm_lightning.ranking.given import Items, Queries, query_columns
from fm_lightning.ranking.ranker import Ranker, best_unseen, in_turns
from fm_lightning.ranking.scores import Scorer


class TopItems:
    """It has the arguments of a Recommender. Without `items`, all of the catalogue are ranked."""

    def __init__(
        self,
        model: Model,
        parse_options: ParseOptions,
        queries: SourceLike,
        items: SourceLike | None,
        k: int,
        exclude: SourceLike | None = None,
        exclude_on: Sequence[str] | None = None,
    ) -> None:
        require_whole(k, "command.k", 1)
        catalogue = model.catalogue
        assert catalogue
        self.model, self.parse_options, self.k = model, parse_options, k
        self.ranker = ranker = Ranker(catalogue, model.encoder)
        pair = user, item = catalogue.id_column("user"), catalogue.id_column("item")
        self.queries = find_sheets(queries, query_columns(ranker), options=parse_options)
        self.sources, first = list(self.queries), self.queries[0]
        refuse_missing(first.title, first.names, [user])
        context = (
            c for name in ranker.names("context") for c in model.encoder.fields[name].columns
        )
        self.kept = present(first, list(dict.fromkeys([user, *context])))
        self.columns = present(
            with_defaults(self.queries, model.encoder.defaults)[0], query_columns(ranker)
        )
        self.names = [*self.kept, item, "rank", "score"]

        self.items = Items.of(ranker)
        if items is not None:
            self.sources += (
                listed := find_sheets(items, catalogue.items.column_names, "items' ", parse_options)
            )
            refuse_missing(listed[0].title, listed[0].names, [item])
            records = read_whole(
                listed, present(listed[0], catalogue.items.column_names), parse_options
            )
            own_ids(records, item)
            self.items = Items.of(ranker, records)
        self.seen = None
        if exclude is not None:
            require(
                list(exclude_on or pair) == list(pair),
                "command.exclude_on",
                exclude_on,
                str(list(pair)),
            )
            self.sources += (past := find_sheets(exclude, pair, "past pairs' ", parse_options))
            pairs = [records.table for records, _ in read_chunks(past, pair, (), parse_options)]
            known = pa.concat_tables(pairs, promote_options="permissive") if pairs else pa.table({})
            self.seen = SeenItems(list(pair), known, pa.table({item: self.items.ids}))
        self.strangers = 0
        """How many queries so far have got the popular items, since nothing was known of them."""

    def tables(self, counts: np.ndarray) -> Iterator[pa.Table]:
        """The result. It fills `counts` with each field's unknown values and all its values."""
        table, catalogue, items = self.model.table, self.ranker.catalogue, self.items
        scorer, shown = Scorer(self.ranker, table, items.side), as_shown(items.ids)
        events = np.append(np.bincount(catalogue.history.items, minlength=len(catalogue.items)), 0)
        popularity = torch.from_numpy(np.log((events[items.rows] + 0.5) / events.sum())).to(
            scorer.own
        )
        places = find(catalogue.ids("item"), items.ids)
        counts[:], unknown = 0, items.side.count_unknown(self.model.encoder)
        counts[items.side.fields] = np.sum(unknown, 1).T
        for records, kept in read_chunks(self.queries, self.columns, self.kept, self.parse_options):
            queries = Queries(self.ranker, records)
            counts += queries.counts
            self.strangers += int((~queries.informed).sum())
            seen = self._seen(queries, places, kept)
            for rows in in_turns(len(records), len(items.ids)):
                scores = scorer.scores(*queries.take(rows))
                scores[~queries.informed[rows]] = popularity
                best, found = best_unseen(scores, seen.take(rows), self.k)
                row, rank = (found >= 0).nonzero()
                added = shown.take(found[row, rank]), rank + 1, best[row, rank].astype(float)
                yield pa.table([*kept.take(rows[row]).columns, *added], self.names)

    def _seen(self, queries: Queries, places: np.ndarray, kept: pa.Table) -> Ragged:
        """For each query, the places among the ranked items of those that its user has had."""
        brought = find(queries.brought_ids, self.items.ids)[queries.brought.items]
        pairs = [
            (queries.history.rows, places[queries.history.items]),
            (queries.brought.rows, brought),
        ]
        pairs += [self.seen.pairs(kept)] if self.seen else []
        rows, items = map(np.concatenate, zip(*pairs, strict=True))
        return Ragged.of(rows[items >= 0], items[items >= 0], len(kept))
