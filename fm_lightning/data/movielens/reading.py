"""MovieLens files as one row for each rating, with its user's and its film's columns."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fm_lightning.data.delimited import Layout, find_header, read_delimited, refuse_cut_off
from fm_lightning.data.movielens.layouts import GENRES, File, Variant
from fm_lightning.data.reading import gather, select
from fm_lightning.features.parsing import as_ids, as_numbers
from fm_lightning.features.records import Records

HEADERS = {"user": "userId", "movie": "movieId"}


def read_ratings(variant: Variant, folder: Path, context: bool) -> Records:
    ratings = _read(folder, variant.ratings)
    refuse_cut_off(folder / variant.ratings.name, ratings)
    for name in ("user", "movie", "timestamp"):
        if (missing := np.isnan(as_numbers(ratings[name]))).any():
            ratings[name].refuse(missing, "where a number is needed.")
    if context:
        movies = _read(folder, variant.movies)
        ratings = _join(ratings, "movie", movies, _describe(movies), folder / variant.movies.name)
    if context and variant.users:
        users = _read(folder, variant.users)
        as_numbers(users["age"])  # While an error can still name this file's line.
        columns = {name: _text(users, name) for name in ("age", "gender", "occupation")}
        ratings = _join(ratings, "user", users, columns, folder / variant.users.name)
    return ratings


def _read(folder: Path, file: File) -> Records:
    path = folder / file.name
    if file.separator == ",":
        wanted = [HEADERS.get(name, name) for name in file.columns]
        parts = read_delimited(path, find_header(path, wanted))
        records = select(gather(parts, path), wanted, path)
        names = {theirs: ours for ours, theirs in HEADERS.items() if theirs in wanted}
        return replace(records, table=records.table.rename_columns(names))
    # These are Latin-1, and Arrow takes only one character as a separator.
    text = path.read_bytes().removeprefix(b"\xef\xbb\xbf").decode("latin-1")
    content = text.replace(file.separator, "\x1f").encode()
    return gather(read_delimited(path, Layout("\x1f", file.columns, quoted=False), content), path)


def _text(records: Records, name: str) -> pa.Array:
    return as_ids(records.table[name].cast(pa.string()).combine_chunks())


def _describe(movies: Records) -> dict[str, pa.Array]:
    """Each film's title, genres and year."""
    title = _text(movies, "title")
    if "genres" in movies.names:
        genres, dated, pattern = _text(movies, "genres"), title, r"\((?P<year>\d{4})\)$"
    else:
        flags = np.stack([as_numbers(movies[name])[movies[name].codes] for name in GENRES], 1)
        genres = pa.array(["|".join(np.array(GENRES)[row == 1]) for row in flags])
        dated, pattern = _text(movies, "release"), r"(?P<year>\d{4})$"
    year = pc.struct_field(pc.extract_regex(dated, pattern), "year").fill_null("")
    return {"title": title, "genres": genres, "year": year}


def _join(
    ratings: Records, key: str, others: Records, columns: dict[str, pa.Array], path: Path
) -> Records:
    ids = ratings[key]
    found = pc.index_in(as_ids(ids.values), _text(others, key))
    if found.null_count:
        missing = found.is_null().to_numpy(zero_copy_only=False)
        ids.refuse(missing, f"which is not in {path}. Is that file cut off?")
    table, rows = ratings.table, found.take(ids.codes)
    for name, cells in columns.items():
        table = table.append_column(name, cells.dictionary_encode().take(rows))
    return replace(ratings, table=table)
