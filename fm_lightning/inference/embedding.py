"""A plain FM's vectors for queries and for items, and the items that are most alike."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import normalize

from fm_lightning.data.reading import SourceLike, find_sheets
from fm_lightning.data.side_tables import find, ids_of, own_ids
from fm_lightning.errors import InputError, require_whole
from fm_lightning.features.categories import Categorical
from fm_lightning.features.inferring import names_an_id
from fm_lightning.features.kinds import ID_KINDS
from fm_lightning.features.records import ParseOptions, Records
from fm_lightning.inference.scoring import as_shown, present, read_chunks, read_whole
from fm_lightning.models.base import Model
from fm_lightning.ranking.catalogue import Ragged
from fm_lightning.ranking.given import Items, Queries, query_columns
from fm_lightning.ranking.ranker import Ranker, all_sums, best_unseen, in_turns
from fm_lightning.ranking.scores import embed_items, embed_queries
from fm_lightning.ranking.sides import Side


class Embedder:
    """Rows with the columns of one side. A query's vector times an item's gives their order.

    For a model of labels it gives the raw output, and any split of the fields makes two sides.
    """

    def __init__(self, model: Model, parse_options: ParseOptions, rows: SourceLike) -> None:
        if model.interaction != "fm":
            name = type(model).__name__
            raise InputError(f"{name}'s score is no product of two vectors. Use FM or BayesianFM.")
        self.model, self.parse_options, encoder = model, parse_options, model.encoder
        self.ranker = model.catalogue and Ranker(model.catalogue, encoder)
        self.sources = find_sheets(rows, encoder.columns, options=parse_options)
        first = self.sources[0]
        self.kept = list(filter(None, first.names))
        self.names, self.columns = [*self.kept, "vector"], present(first, encoder.columns)
        self.of_queries = False
        if self.ranker:
            of_items = self.ranker.catalogue.items.column_names
            of_queries = query_columns(self.ranker)
            if len(ids := present(first, [of_queries[0], of_items[0]])) != 1:
                raise InputError(
                    f"{first.title} must have one of {of_queries[0]!r} and {of_items[0]!r}."
                )
            self.of_queries = ids == of_queries[:1]
            self.columns = present(first, of_queries if self.of_queries else of_items)
        elif not self.columns:
            raise InputError(f"{first.title} has none of the columns {', '.join(encoder.columns)}.")

    def sums(self, records: Records) -> tuple[Tensor, Tensor]:
        """The rows' own terms, and their Σ x v."""
        encoder, table, has = self.model.encoder, self.model.table, set(records.names)
        if self.ranker:
            return all_sums(table, Items.of(self.ranker, records).side)
        names = [name for name, field in encoder.fields.items() if has.intersection(field.columns)]
        for name in names:
            if not has.issuperset(columns := encoder.fields[name].columns):
                raise InputError(f"The field {name!r} needs {' and '.join(columns)} on one side.")
        return all_sums(table, Side.of(encoder, names, records))

    def vectors(self, records: Records) -> Tensor:
        ranker, table = self.ranker, self.model.table
        if ranker and self.of_queries:
            queries, turns = Queries(ranker, records), in_turns(len(records), 1)
            return torch.cat([embed_queries(ranker, table, *queries.take(rows)) for rows in turns])
        if ranker:
            return embed_items(ranker, table, Items.of(ranker, records).side)
        own, vectors = self.sums(records)
        one = torch.ones_like(own)
        # The two sides differ in where they have the 1.
        has_first = self.model.encoder.columns[0] in self.columns
        ends = [own + table.bias.item(), one] if has_first else [one, own]
        return torch.column_stack([vectors, *ends])

    def tables(self) -> Iterator[pa.Table]:
        if "vector" in self.kept:
            raise InputError(f"{self.sources[0].title} has a column 'vector' already. Rename it.")
        for records, kept in read_chunks(self.sources, self.columns, self.kept, self.parse_options):
            flat = self.vectors(records).float().cpu().numpy()
            cells = pa.FixedSizeListArray.from_arrays(flat.ravel(), flat.shape[1])
            yield kept.append_column("vector", cells)


class SimilarItems:
    """For each given item, the others whose vectors have the highest cosine with its own."""

    def __init__(
        self,
        model: Model,
        parse_options: ParseOptions,
        rows: SourceLike,
        items: SourceLike | None,
        k: int,
    ) -> None:
        require_whole(k, "command.k", 1)
        self.given = given = Embedder(model, parse_options, rows)
        self.k, self.sources, self.key = k, list(given.sources), _id_column(given)
        self.names = [self.key, f"similar_{self.key}", "rank", "score"]
        if items is not None:
            self.sources += (others := Embedder(model, parse_options, items)).sources
            records = read_whole(others.sources, given.columns, parse_options)
        elif given.ranker:
            records = given.ranker.catalogue.side("item")
        else:  # A model of labels knows its ids, but not which attributes go with them.
            fields = [it for it in model.encoder.fields.values() if it.column == self.key]
            known = next((it.vocabulary for it in fields if type(it) is Categorical), None)
            if not known:
                raise InputError(
                    f"The model keeps no values of {self.key!r}. Give `command.items`."
                )
            given.columns = [self.key]
            records = Records.located(pa.table({self.key: known}), "id", np.arange(len(known)))
        self.ids, self.vectors = own_ids(records, self.key), normalize(given.sums(records)[1])

    def tables(self) -> Iterator[pa.Table]:
        given, shown = self.given, as_shown(self.ids)
        for records, kept in read_chunks(
            given.sources, given.columns, [self.key], given.parse_options
        ):
            column, vectors = records[self.key], normalize(given.sums(records)[1])
            itself = find(ids_of(column), self.ids)[column.codes]
            if (blind := ~vectors.any(1).cpu().numpy()).any():
                column.refuse(
                    np.bincount(column.codes, blind) > 0, "of which the model knows nothing."
                )
            left_out = Ragged(itself, np.arange(len(itself) + 1)).where(itself >= 0)
            for rows in in_turns(len(records), len(self.ids)):
                best, found = best_unseen(
                    vectors[rows] @ self.vectors.T, left_out.take(rows), self.k
                )
                row, rank = (found >= 0).nonzero()
                added = shown.take(found[row, rank]), rank + 1, best[row, rank].astype(float)
                yield pa.table([kept[self.key].take(rows[row]), *added], self.names)


def _id_column(given: Embedder) -> str:
    fields = [it for it in given.model.encoder.fields.values() if it.column in given.columns]
    ids = [it for it in fields if it.kind in ID_KINDS]
    if given.of_queries or not ids:
        raise InputError(f"{given.sources[0].title} has no column with the id of an item.")
    if given.ranker:
        return given.ranker.catalogue.id_column("item")
    return max(ids, key=lambda field: (names_an_id(field.column), field.size)).column
