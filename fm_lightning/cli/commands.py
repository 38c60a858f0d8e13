"""The commands that need no Trainer. A function's signature is its options."""

import logging
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from fm_lightning.cli.parser import Parser, with_names_as_text
from fm_lightning.data.reading import SourceLike
from fm_lightning.datasets.movielens import MovieLens
from fm_lightning.errors import InputError
from fm_lightning.experiment.report import say
from fm_lightning.inference.embedding import Embedder, SimilarItems
from fm_lightning.inference.evaluation import OPTIONS
from fm_lightning.inference.explaining import NO_INTERACTIONS, Explainer
from fm_lightning.inference.predictor import Predictor
from fm_lightning.inference.reports import as_text
from fm_lightning.inference.scoring import open_rows
from fm_lightning.inference.top_items import TopItems
from fm_lightning.inference.writing import write_table
from fm_lightning.progress import counted

logger = logging.getLogger(__name__)

BY_RATING = (
    "These are the films that the user would rate highest if they watched them, which is much the "
    "same for all users. For what they will watch next, train configs/fm_ranking.yaml."
)


def load(
    ckpt_path: str,
    decimal: Literal[".", ","] | None = None,
    date_format: str | None = None,
    device: str = "cpu",
    encoding: str | None = None,
    columns: list[str] | None = None,
) -> Predictor:
    """The model, and how to read its rows.

    Args:
        ckpt_path: A checkpoint, such as runs/fm_table/version_0/checkpoints/final.ckpt.
        decimal: The decimal mark. Needed only where 1,234 could be either.
        date_format: Such as %d/%m/%Y. Needed only where the dates leave it open.
        device: Where to score: cpu, cuda or such as cuda:1. A GPU pays only for a large MLP.
        encoding: That of the text files, if it is not UTF-8, such as cp1252.
        columns: The names of all columns, for text files with no header. By default, training's.
    """
    return Predictor.load(
        ckpt_path,
        decimal=decimal,
        date_format=date_format,
        device=device,
        encoding=encoding,
        columns=columns,
    )


def predict(
    predictor: Predictor, input: SourceLike, output: str, keep: list[str] | None = None
) -> None:
    """Score raw rows, in order, with a checkpoint and nothing else.

    Args:
        input: A file, a glob, a folder of parts, or a list of them. It needs no label.
        output: A .csv or .parquet file for the kept columns and `score`.
        keep: Columns to copy to the output, such as [request_id].
    """
    rows = predictor.write_scores(input, output, keep or ())
    _show_unknown(predictor, predictor.drift)
    say(f"\nWrote {rows:,} scores to {output}.")
    _show_moved(predictor)


def evaluate(
    predictor: Predictor,
    input: SourceLike,
    output: str | None = None,
    against: str | None = None,
    against_column: str | None = None,
    by: list[str] | None = None,
    label: str | None = None,
    positive: str | int | bool | None = None,
    threshold: float | None = None,
    trials: str | None = None,
    weight: str | None = None,
    negative_rate: float | None = None,
    group_by: str | None = None,
) -> None:
    """Judge a checkpoint on labelled rows or later events: its metrics, with 95% intervals.

    Args:
        input: The rows.
        output: A .html or .json file for the report.
        against: Another checkpoint, to compare with on the same rows.
        against_column: A column of someone else's scores, likewise.
        by: Columns for whose values the metrics are given too, such as [country, device].
        label: The label's column. This and the options below are by default those of training.
        positive: The label's value that is a click.
        threshold: The lowest label that is a click.
        trials: The column of impressions, if the label is a count of clicks or a rate.
        weight: A column of row weights. '' is none.
        negative_rate: The share of its non-clicks that the file kept.
        group_by: A column, such as the user, whose groups the intervals treat as the units.
    """
    options = {name: value for name, value in locals().items() if name in OPTIONS}
    evaluation = predictor.evaluation(input, against, against_column, by, output, options)
    say(as_text(evaluation) + f"\nWrote {output}." * bool(output))
    _show_moved(predictor)


def _show_moved(predictor: Predictor) -> None:
    if moved := predictor.moved:
        say(f"These fields have moved since training: {', '.join(moved)}.")


def _show_unknown(predictor: Predictor, drift: dict[str, float] | None = None) -> None:
    width = max(5, *map(len, predictor.unknown))
    say(f"{'field':{width}}  unknown" + "    drift" * bool(drift))
    for name, share in predictor.unknown.items():
        say(f"{name:{width}}  {share:7.1%}" + (f"{drift[name]:9.3f}" if drift else ""))


def recommend(
    predictor: Predictor,
    input: SourceLike | None = None,
    items: SourceLike | None = None,
    output: str | None = None,
    k: int = 10,
    exclude: SourceLike | None = None,
    exclude_on: list[str] | None = None,
    user: str | None = None,
    root: str = "data",
) -> None:
    """Find the best k items for each query or, with --user, show a MovieLens user's best films.

    Args:
        input: The queries: a user and any context in each row.
        items: The items, with the other columns that the model needs. A model of events ranks its
            own catalogue without them.
        output: A .csv or .parquet file for the query's and the item's columns, `rank` and `score`.
        k: How many items for each query.
        exclude: A file of past pairs of a user and an item, to leave out.
        exclude_on: The user's and the item's column in it. By default, the likeliest ids.
        user: A MovieLens user's id, in place of all the files. Films they have rated are left out.
        root: With --user, the folder that holds the MovieLens files.
    """
    if user is not None and not (input or items or output or exclude):
        variant: Any = predictor.model.provenance.variant
        if not variant:
            raise InputError("--user is for a model of MovieLens. Give --input and --items.")
        query, films, rated = MovieLens(root, variant, context=True).films_for(user)
        if predictor.model.catalogue:
            top = (
                predictor.recommend(query, k=k).astype({"movie": str}).merge(films, "left", "movie")
            )
        else:
            top = predictor.recommend(query, films, k, rated)
            logger.info(BY_RATING)
        for film in top.itertuples():
            say(f"{film.rank:3}  {film.score:.3f}  {film.title}")
        return
    if user is not None or not (input and output):
        raise InputError("Give --input and --output; or, for MovieLens, only --user.")
    best = predictor.recommender(input, items, k, exclude, exclude_on)
    tables = counted(best.tables(predictor.counts), "ranking")
    rows = write_table(tables, best.names, Path(output), best.sources)
    _show_unknown(predictor)
    say("")
    if best.seen:
        say(f"Left out the pairs of {' and '.join(best.seen.names)} in {exclude}.")
    if isinstance(best, TopItems) and best.strangers:
        say(f"{best.strangers:,} queries had nothing known, and got the popular items.")
    say(f"Wrote {rows:,} recommendations to {output}.")


def similar(
    predictor: Predictor, input: SourceLike, output: str, k: int = 10, items: str | None = None
) -> None:
    """Find the k items that are most like each given one, by the cosine of their vectors.

    Args:
        input: The items.
        output: A .csv or .parquet file for the two ids, `rank` and `score`.
        k: How many for each.
        items: Those to choose from. By default, all that the model knows.
    """
    near = SimilarItems(predictor.model, predictor.parse_options, input, items, k)
    rows = write_table(counted(near.tables(), "comparing"), near.names, Path(output), near.sources)
    say(f"Wrote {rows:,} pairs to {output}.")


def embed(predictor: Predictor, input: SourceLike, output: str) -> None:
    """Give each query, or each item, a vector. A query's times an item's gives their order.

    Args:
        input: Queries or items.
        output: A .parquet or .csv file for their columns and `vector`.
    """
    embedder = Embedder(predictor.model, predictor.parse_options, input)
    tables = counted(embedder.tables(), "embedding")
    rows = write_table(tables, embedder.names, Path(output), embedder.sources)
    say(f"Wrote {rows:,} vectors to {output}.")


def explain(predictor: Predictor, input: SourceLike, output: str) -> None:
    """Split each row's logit into the bias, its fields and their pairs.

    Args:
        input: The rows.
        output: A .csv or .parquet file for `row`, `term` and `contribution`.
    """
    explainer, sources = (
        Explainer(predictor.model),
        open_rows(input, predictor.model, predictor.parse_options),
    )
    tables = counted(explainer.tables(sources, predictor.parse_options), "explaining")
    rows = write_table(tables, explainer.NAMES, Path(output), sources) // len(explainer.terms)
    say("spread   share  term")
    for term, spread in islice(explainer.importance().items(), 15):
        say(f"{spread:6.3f}  {explainer.share(spread):6.1%}  {term}")
    whole = "logit" if predictor.model.task.logistic else "prediction"
    say(f"\nThe spread is a term's standard deviation, and the share is that over the {whole}'s.")
    if not explainer.has_interactions:
        say(NO_INTERACTIONS)
    say(f"Wrote {rows:,} rows' terms to {output}.")


def export(predictor: Predictor, output: str) -> None:
    """Write one ONNX file that takes the raw columns and gives the score.

    Args:
        output: The .onnx file.
    """
    difference = predictor.export(output)
    from fm_lightning.inference.exporting import input_forms
    from fm_lightning.inference.onnx_fields import FORMS

    forms = input_forms(predictor.model.encoder)
    for form, wording in FORMS.items():
        if names := [name for name in forms if forms[name] == form]:
            say(f"{', '.join(names)}\n  {wording}")
    say(f"\nWrote {output}. On test cases it is within {difference:.0e} of the checkpoint.")


def run(command: str, options: Sequence[str]) -> None:
    function: Any = {
        f.__name__: f for f in (predict, evaluate, recommend, similar, embed, explain, export)
    }[command]
    parser = Parser(prog=f"fm-lightning {command}", description="")
    unused: Any = (
        {"decimal", "date_format", "device", "encoding", "columns"} if function is export else None
    )
    loading = parser.add_function_arguments(load, skip=unused)
    parser.add_function_arguments(function, skip={"predictor"})
    given = parser.parse_args(with_names_as_text(options)).as_dict()
    checkpoint, output = Path(given["ckpt_path"]).expanduser(), given["output"]
    predictor = load(**{name: given.pop(name) for name in loading})
    if output and Path(output).exists() and checkpoint.samefile(output):
        raise InputError(f"--output {output} is the checkpoint, and would be overwritten.")
    function(predictor, **given)
