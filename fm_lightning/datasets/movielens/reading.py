"""MovieLens files as one row for each rating, with its user's and its film's columns."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fm_lightning.data.delimited import Layout, find_header, read_delimited, refuse_cut_off
from fm_lightning.data.reading import join
from fm_lightning.datasets.movielens.layouts import GENRES, File, Variant
from fm_lightning.errors import InputError
from fm_lightning.features.parsing import as_ids, as_numbers
from fm_lightning.features.records import Records, plain

HEADERS = {"user": "userId", "movie": "movieId"}


class Side(NamedTuple):
    """The films or the users."""

    key: str
    ids: pa.Array
    columns: dict[str, pa.Array]
    path: Path


def read_ratings(variant: Variant, folder: Path, context: bool) -> Iterator[Records]:
    sides = []
    if context:
        movies = _read_whole(folder, variant.movies)
        ids = _text(movies, "movie")
        sides.append(Side("movie", ids, _describe(movies), folder / variant.movies.name))
    if context and variant.users:
        users = _read_whole(folder, variant.users)
        as_numbers(users["age"])  # While an error can still name this file's line.
        columns = {name: _text(users, name) for name in ("age", "gender", "occupation")}
        sides.append(Side("user", _text(users, "user"), columns, folder / variant.users.name))
    for ratings in refuse_cut_off(folder / variant.ratings.name, _read(folder, variant.ratings)):
        for name in ("user", "movie", "timestamp"):
            column = ratings[name]
            if (missing := np.isnan(as_numbers(column))).any():
                column.refuse(missing, "where a number is needed.")
        yield reduce(_add, sides, ratings)


def _read(folder: Path, file: File) -> Iterator[Records]:
    path = folder / file.name
    if file.separator == ",":
        layout = find_header(path, [HEADERS.get(name, name) for name in file.columns])
        ours = {plain(theirs): name for name, theirs in HEADERS.items()}
        layout = layout._replace(names=[ours.get(plain(name), name) for name in layout.names])
        return (block.select(file.columns, path) for block in read_delimited(path, layout))
    # These are Latin-1, and Arrow takes only one character as a separator.
    text = path.read_bytes().removeprefix(b"\xef\xbb\xbf").decode("latin-1")
    content = text.replace(file.separator, "\x1f").encode()
    return read_delimited(path, Layout("\x1f", file.columns, quoted=False), content)


def _read_whole(folder: Path, file: File) -> Records:
    if not (blocks := list(filter(len, _read(folder, file)))):
        raise InputError(f"{folder / file.name} has no rows.")
    return join(blocks)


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


def _add(ratings: Records, side: Side) -> Records:
    ids = ratings[side.key]
    found = pc.index_in(as_ids(ids.values), side.ids)
    if found.null_count:
        missing = found.is_null().to_numpy(zero_copy_only=False)
        ids.refuse(missing, f"which is not in {side.path}. Is that file cut off?")
    table, rows = ratings.table, found.take(ids.codes)
    for name, cells in side.columns.items():
        table = table.add_column(table.num_columns - 2, name, cells.take(rows))
    return replace(ratings, table=table)
