"""Evaluating a model of events on later ones: how many new items are in a user's top ten."""

import numpy as np
import pandas as pd
import pyarrow as pa

from fm_lightning.data.reading import SourceLike, find_sheets
from fm_lightning.data.side_tables import find, ids_of
from fm_lightning.data.sources import Source
from fm_lightning.errors import InputError
from fm_lightning.features.parsing import as_ids
from fm_lightning.inference.evaluation import Evaluation
from fm_lightning.inference.scoring import present, read_chunks, refuse_missing
from fm_lightning.inference.spool import MOST_SLICES, Cells
from fm_lightning.inference.top_items import TopItems
from fm_lightning.models.base import Model
from fm_lightning.nn.intervals import Measured, Scored, measure
from fm_lightning.nn.metrics import TOP, discounts, ideal_gains
from fm_lightning.ranking.catalogue import pair_keys


class RankingEvaluation(Evaluation):
    """It holds the distinct events in memory. Its intervals are over users."""

    def open(self, rows: SourceLike) -> list[Source]:
        assert self.model.catalogue
        if unused := [*self.given, *["against_column"] * bool(self.rival.column)]:
            raise InputError(f"`command.{unused[0]}` is not for a model of events.")
        self.ids = [self.model.catalogue.id_column(role) for role in ("user", "item")]
        sources = find_sheets(rows, [*self.ids, *self.by], options=self.parse_options)
        attributes = self.model.catalogue.users.column_names
        self.of_users = [it for it in self.by if it in attributes and not present(sources[0], [it])]
        self.of_events = [name for name in self.by if name not in self.of_users]
        for source in sources:
            refuse_missing(source.title, source.names, [*self.ids, *self.of_events])
        return sources

    def run(self, in_full: bool) -> None:
        events, models = self._events(), [self.model, *filter(None, [self.rival.model])]
        for model in models:
            events = events[~_has_had(model, events)]
        if events.empty:
            raise InputError(f"No event of {self.title} has an item that is new to its user.")
        tops = [self._top_ten(model, events.user.unique()) for model in models]
        for at, top in enumerate(tops):
            events = events.merge(top.rename(columns={"rank": at}), "left", ["user", "item"])
        self.put(*_measured(events, len(models)))
        assert self.model.catalogue
        coverage = tops[0].item.nunique() / len(self.model.catalogue.items)
        self.report["metrics"][f"coverage@{TOP}"] = {"value": coverage}
        for name in self.by:
            sizes = events.drop_duplicates(["user", f" {name}"])[f" {name}"].value_counts()
            own = {
                value: events[events[f" {name}"] == value] for value in sizes.index[:MOST_SLICES]
            }
            slices = {value: _measured(some, len(models)) for value, some in own.items()}
            self.put_slices(name, slices, len(sizes) == len(own))

    def _events(self) -> pd.DataFrame:
        """`user`, `item` and, each after a space, the columns to slice by."""
        assert self.model.catalogue
        frames, needed = [], list(dict.fromkeys([*self.ids, *self.of_events]))
        for records, _ in read_chunks(self.sources, needed, (), self.parse_options):
            user, item = (ids_of(ids := records[name]).take(ids.codes) for name in self.ids)
            cells = {
                f" {name}": (it := Cells.of(records[name])).values.take(it.codes)
                for name in self.of_events
            }
            rows = find(user, self.model.catalogue.ids("user"))
            for name in self.of_users:
                known = as_ids(self.model.catalogue.users[name].combine_chunks())
                cells[f" {name}"] = known.take(pa.array(rows, mask=rows < 0)).fill_null("")
            frames.append(
                pa.table({"user": user, "item": item} | cells).to_pandas().drop_duplicates()
            )
        if not frames:
            raise InputError(f"{self.title} has no rows.")
        return pd.concat(frames).drop_duplicates()

    def _top_ten(self, model: Model, users: np.ndarray) -> pd.DataFrame:
        assert model.catalogue
        queries = pd.DataFrame({model.catalogue.id_column("user"): users})
        best = TopItems(model, self.parse_options, queries, None, TOP)
        table = pa.concat_tables(best.tables(np.zeros((len(model.encoder.fields), 2))))
        user, item = (table.column(at).cast(pa.string()) for at in (0, -3))
        return pa.table({"user": user, "item": item, "rank": table["rank"]}).to_pandas()


def _has_had(model: Model, events: pd.DataFrame) -> np.ndarray:
    assert model.catalogue
    ids = (pa.array(events[role].to_numpy(object), pa.string()) for role in ("user", "item"))
    users, items = map(find, ids, map(model.catalogue.ids, ("user", "item")))
    return np.isin(pair_keys(users, items), model.catalogue.history.pairs())


def _measured(events: pd.DataFrame, models: int) -> tuple[int, Measured]:
    """The number of users, and their metrics. The columns 0 and 1 have each item's ranks."""
    events = events.drop_duplicates(["user", "item"])
    users, ranks = pd.factorize(events.user)[0], events[list(range(models))].to_numpy(float).T
    relevant = np.bincount(users)
    gains = np.array([np.bincount(users, np.nan_to_num(discounts(it))) for it in ranks])
    hits = np.array([np.bincount(users, ~np.isnan(each)) for each in ranks])
    return len(relevant), measure_users(gains / ideal_gains(relevant), hits / relevant)


def measure_users(ndcgs: np.ndarray, recalls: np.ndarray) -> Measured:
    """Each is (models, users)."""
    ones, both = np.ones(ndcgs.shape[1]), Measured({}, {})
    for name, values in ((f"ndcg@{TOP}", ndcgs), (f"recall@{TOP}", recalls)):
        measured = measure([Scored(values, ones, ones)].__iter__, name)
        both = Measured(both.metrics | measured.metrics, both.differences | measured.differences)
    return both
