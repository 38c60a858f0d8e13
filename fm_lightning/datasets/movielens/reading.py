"""MovieLens files as one row for each rating, with its user's and its film's columns."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fm_lightning.data.chunks import join
from fm_lightning.data.delimited import Layout, find_header, read_delimited, refuse_cut_off
from fm_lightning.data.side_tables import find, own_ids
from fm_lightning.datasets.movielens.layouts import GENRES, File, Variant
from fm_lightning.errors import InputError
from fm_lightning.features.parsing import as_ids, as_numbers
from fm_lightning.features.records import LINE, SOURCE, Records, plain

HEADERS = {"user": "userId", "movie": "movieId"}


def read_ratings(variant: Variant, folder: Path, context: bool) -> Iterator[Records]:
    sides = read_sides(variant, folder) if context else {}
    for ratings in refuse_cut_off(folder / variant.ratings.name, _read(folder, variant.ratings)):
        for name in ("user", "movie", "timestamp"):
            column = ratings[name]
            if (missing := np.isnan(as_numbers(column))).any():
                column.refuse(missing, "where a number is needed.")
        yield reduce(_add, sides.items(), ratings)


def read_sides(variant: Variant, folder: Path) -> dict[str, Records]:
    """The films and any users, by the names of their ids."""
    movies = _read_whole(folder, variant.movies)
    columns = {"movie": _text(movies, "movie"), **_describe(movies)}
    places = {name: movies.table[name] for name in (SOURCE, LINE)}
    sides = {"movie": replace(movies, table=pa.table(columns | places))}
    if variant.users:
        users = _read_whole(folder, variant.users)
        as_numbers(users["age"])  # While an error can still name this file's line.
        sides["user"] = users.select(["user", "age", "gender", "occupation"], folder)
    return sides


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


def _add(ratings: Records, side: tuple[str, Records]) -> Records:
    (key, others), table = side, ratings.table
    found = find(as_ids((ids := ratings[key]).values), own_ids(others, key))
    if (found < 0).any():
        path = others.place(0).rpartition(",")[0]
        ids.refuse(found < 0, f"which is not in {path}. Is that file cut off?")
    for name in others.names[1:]:
        table = table.add_column(
            table.num_columns - 2, name, _text(others, name).take(found[ids.codes])
        )
    return replace(ratings, table=table)
