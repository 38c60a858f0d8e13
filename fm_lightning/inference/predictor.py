"""A checkpoint, put to work on raw rows."""

import os
from collections.abc import Iterator, Sequence
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import torch

from fm_lightning.batch import Rows
from fm_lightning.data.reading import SourceLike
from fm_lightning.data.sources import Source
from fm_lightning.errors import InputError, needs_extra, require
from fm_lightning.features.matrices import LIBFFM, LIBSVM
from fm_lightning.features.records import ParseOptions
from fm_lightning.inference.embedding import Embedder, SimilarItems
from fm_lightning.inference.evaluating_labels import LabelledEvaluation
from fm_lightning.inference.evaluating_ranking import RankingEvaluation
from fm_lightning.inference.evaluation import Evaluation, Rival
from fm_lightning.inference.explaining import Explainer
from fm_lightning.inference.recommending import Recommender
from fm_lightning.inference.reports import report_path, write_report
from fm_lightning.inference.scoring import (
    Watch,
    in_eval_mode,
    load_kernels,
    open_rows,
    outputs_of,
    read_chunks,
)
from fm_lightning.inference.small_batch import encode_small, is_small
from fm_lightning.inference.top_items import TopItems
from fm_lightning.inference.writing import write_table
from fm_lightning.models.base import Model
from fm_lightning.progress import counted
from fm_lightning.threads import prepare_for_forks

if TYPE_CHECKING:
    from pandas import DataFrame

PathLike = str | os.PathLike[str]


class Predictor:
    """A trained model with its Encoder. It needs no label, config or training data.

    Rows are whatever `Table` takes or, for a model of `LibSVM`, its files or a sparse matrix.
    The options are those of `Table`, and are needed only where a file is ambiguous.
    """

    def __init__(
        self,
        model: Model,
        *,
        decimal: str | None = None,
        date_format: str | None = None,
        encoding: str | None = None,
        columns: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise InputError("Predictor takes a model. For a checkpoint, use Predictor.load(path).")
        if not model.trained:
            raise InputError("The model has not been trained yet.")
        given = ParseOptions(decimal, date_format, encoding, columns or ()).checked("")
        prepare_for_forks()
        self.model, self.parse_options = in_eval_mode(model), _completed(given, model)
        self.counts = np.zeros((len(model.encoder.fields), 2))
        """For each field, its unknown values and all its values in the rows last scored."""
        self._last: Rows | np.ndarray = np.zeros(1)
        """Those rows, if they were few, or their counts in the bins of the model's Reference."""

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        decimal: str | None = None,
        date_format: str | None = None,
        device: str = "cpu",
        encoding: str | None = None,
        columns: Sequence[str] | None = None,
    ) -> Self:
        """Load a checkpoint of `fit` or of any Trainer, onto "cpu", "cuda" or such as "cuda:1"."""
        gpus = [f"cuda:{at}" for at in range(torch.cuda.device_count() if device != "cpu" else 0)]
        known = ["cpu", *["cuda"] * bool(gpus), *gpus]
        require(
            str(device) in known, "command.device", device, f"{' or '.join(known)} on this machine"
        )
        model = Model.load_from_checkpoint(path, backend="auto").to(device)
        return cls(
            model, decimal=decimal, date_format=date_format, encoding=encoding, columns=columns
        )

    @property
    def columns(self) -> list[str]:
        """The columns that rows must have. Their order, letter case and spaces do not matter."""
        return list(self.model.encoder.columns)

    @property
    def unknown(self) -> dict[str, float]:
        """For each field, the share of its values that were unknown in the rows last scored."""
        unknown, values = self.counts.T
        shares = unknown / values.clip(min=1)
        return dict(zip(self.model.encoder.fields, shares.tolist(), strict=True))

    @property
    def drift(self) -> dict[str, float]:
        """For each field, the population stability index of those rows against the training rows.

        A checkpoint of version 0.1.0 has none.
        """
        return {name: index for name, index, _ in self._compared()}

    @property
    def moved(self) -> list[str]:
        """The fields whose drift is over 0.2, and more than chance explains. The worst first."""
        return [name for name, _, moved in sorted(self._compared(), key=lambda it: -it[1]) if moved]

    def _compared(self) -> list[tuple[str, float, bool]]:
        if not (reference := self.model.reference):
            return []
        last = self._last
        counts = reference.count(last) if isinstance(last, Rows) else last
        index, moved = reference.compare(counts + np.zeros(reference.expected.shape))
        return list(zip(self.model.encoder.fields, index.tolist(), moved.tolist(), strict=True))

    def predict(self, rows: SourceLike) -> np.ndarray:
        """Each row's chance of a click or, for regression, its number."""
        sources = open_rows(rows, self.model, self.parse_options)
        if is_small(first := sources[0]):
            encoded = encode_small(self.model.encoder, first, self.parse_options)
            self.counts, self._last = np.array(self.model.encoder.count_unknown(encoded)), encoded
            return self._scores(encoded)
        tables = self._tables(sources, [])
        return np.concatenate([np.zeros(0), *(table["score"].to_numpy() for table in tables)])

    def write_scores(self, rows: SourceLike, output: PathLike, keep: Sequence[str] = ()) -> int:
        """Stream `keep` and `score` to a .csv or .parquet file. Return the rows' count."""
        keep = [keep] if isinstance(keep, str) else list(dict.fromkeys(keep or ()))
        if "score" in keep:
            raise InputError("`command.keep` cannot have 'score': it is the output's own column.")
        sources = open_rows(rows, self.model, self.parse_options, keep)
        scored = counted(self._tables(sources, keep), "scoring")
        return write_table(scored, [*keep, "score"], Path(output), sources)

    def _tables(self, sources: list[Source], keep: list[str]) -> Iterator[pa.Table]:
        watch = Watch(self.model)
        chunks = read_chunks(sources, self.columns, keep, self.parse_options)
        load_kernels(self.model)  # While the first chunk is read.
        for records, kept in chunks:
            watch.add(rows := self.model.encoder.encode(records))
            yield pa.table([*kept.columns, self._scores(rows)], [*keep, "score"])
        self.counts, self._last = watch.unknown, watch.bins

    def _scores(self, rows: Rows) -> np.ndarray:
        return self.model.task.score(outputs_of(self.model, rows)).numpy()

    def evaluate(
        self,
        rows: SourceLike,
        against: "Predictor | PathLike | None" = None,
        against_column: str | None = None,
        by: str | Sequence[str] = (),
        output: PathLike | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Measure it on labelled rows or, for ranking, on later events. Intervals are 95%.

        Args:
            against: Another model, or its checkpoint, to compare with on the same rows.
            against_column: A column of someone else's scores, likewise.
            by: Columns for whose values the metrics are given too.
            output: A .html or .json file for the report.
            options: Any of `label`, `positive`, `threshold`, `trials`, `weight`, `negative_rate`
                and `group_by`, as for `Table`. By default they are those of training.
        """
        return self.evaluation(rows, against, against_column, by, output, options).report

    def evaluation(
        self, rows: SourceLike, against: Any, column: str | None, by: Any, output: Any, options: Any
    ) -> Evaluation:
        """What `evaluate` takes its result from, given its arguments."""
        if against is not None and column is not None:
            raise InputError("Give `command.against` or `command.against_column`, not both.")
        name = (
            str(against) if isinstance(against, str | os.PathLike) else column or "the other model"
        )
        if isinstance(against, str | os.PathLike):
            against = Predictor.load(against, device=str(self.model.device))
        rival = Rival(name, against and against.model, column)
        slices = list(dict.fromkeys([by] if isinstance(by, str) else by or ()))
        kind = RankingEvaluation if self.model.catalogue else LabelledEvaluation
        evaluation = kind(self.model, self.parse_options, rows, rival, slices, options)
        path = output and report_path(output, evaluation.sources)
        evaluation.run(in_full=bool(path) and path.suffix.lower() == ".html")
        self.counts, self._last = evaluation.watch.unknown, evaluation.watch.bins
        drift = {name: {"psi": index, "moved": moved} for name, index, moved in self._compared()}
        evaluation.report["drift"] = {
            k: it | {"unknown": self.unknown[k]} for k, it in drift.items()
        }
        if path:
            write_report(evaluation, path)
        return evaluation

    def recommend(
        self,
        queries: SourceLike,
        items: SourceLike | None = None,
        k: int = 10,
        exclude: SourceLike | None = None,
        exclude_on: Sequence[str] | None = None,
    ) -> "DataFrame":
        """For each query, its columns, those of its best `k` items, `rank` and `score`.

        Args:
            queries: A user and any context in each row.
            items: The other columns that the model needs. A model of events has its own items,
                and leaves out those that the user has had.
            exclude: Past pairs of a user and an item, to leave out.
            exclude_on: The user's and the item's column in it. By default, the likeliest ids.
        """
        best = self.recommender(queries, items, k, exclude, exclude_on)
        return _as_frame(best.tables(self.counts), best.names)

    def recommender(
        self, queries: SourceLike, items: SourceLike | None, *rest: Any
    ) -> Recommender | TopItems:
        """What streams the result of `recommend`, given its arguments."""
        if self.model.catalogue:
            return TopItems(self.model, self.parse_options, queries, items, *rest)
        if items is None:
            raise InputError("Give `command.items`: only a model of events knows its items.")
        return Recommender(self.model, self.parse_options, queries, items, *rest)

    def similar(
        self, rows: SourceLike, k: int = 10, items: SourceLike | None = None
    ) -> "DataFrame":
        """For each item in the rows, its id, those of the `k` most alike, `rank` and `score`.

        Args:
            items: Those to choose from. By default, all that the model knows.
        """
        near = SimilarItems(self.model, self.parse_options, rows, items, k)
        return _as_frame(near.tables(), near.names)

    def embed(self, rows: SourceLike) -> "DataFrame":
        """Queries or items, with a `vector`. A query's times an item's gives their order."""
        embedder = Embedder(self.model, self.parse_options, rows)
        return _as_frame(embedder.tables(), embedder.names)

    def explain(self, rows: SourceLike) -> "DataFrame":
        """`row`, `term` and `contribution`. A row's terms sum to its logit, or its number."""
        sources = open_rows(rows, self.model, self.parse_options)
        tables = Explainer(self.model).tables(sources, self.parse_options)
        return _as_frame(tables, Explainer.NAMES)

    def export(self, path: PathLike) -> float:
        """Write one ONNX file from raw columns to score. Return its largest error on test cases."""
        with needs_extra("export"):
            from fm_lightning.inference.exporting import export

        return export(self.model, Path(path).expanduser(), self.predict)

    def warm_start(self, forget_after: int | None = None) -> Model:
        """A copy of the model that `fit` trains on from here, taking in new values.

        Args:
            forget_after: Drop the values that so many warm starts in a row have not seen.
        """
        return deepcopy(self.model).forgetting(forget_after)


def _completed(options: ParseOptions, model: Model) -> ParseOptions:
    """Files with no header have the columns of those that it trained on, with or without label."""
    needed, known = model.encoder.columns, model.provenance.headerless
    options = options._replace(libsvm=needed in ([LIBSVM], [LIBFFM]))
    if known and set(needed) <= set(known) and not options.columns:
        options = options._replace(columns=known)
    return options._replace(label=model.provenance.label)


def _as_frame(tables: Iterator[pa.Table], names: Sequence[str]) -> "DataFrame":
    found = list(tables) or [pa.table({name: [] for name in names})]
    return pa.concat_tables(found, promote_options="permissive").to_pandas()
