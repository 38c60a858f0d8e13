"""Finding the sources behind what a user gives: paths, globs, folders, or rows in memory."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from fm_lightning.data.sources import JSONLines, Source, in_memory, open_file
from fm_lightning.errors import InputError
from fm_lightning.features.records import ParseOptions, plain
from fm_lightning.threads import in_parallel

if TYPE_CHECKING:
    type SourceLike = Any
else:  # All that the command line may see: it would build any class that is named.
    SourceLike = str | list[str]


def find_sheets(
    data: SourceLike, wanted: Collection[str], role: str = "", options: ParseOptions | None = None
) -> list[Source]:
    """Open the rows. Messages name those in memory by their role, such as "test ".

    Args:
        wanted: The header of a text file is the line that names most of these columns.
    """
    if not (given := as_paths(data)):
        return [in_memory(data, wanted, role)]
    paths = [(file, path) for path in given for file in _files(path)]
    sources = in_parallel(lambda it: open_file(it[0], wanted, options or ParseOptions()), paths)
    if len(given) > 1 or given[0].is_dir():
        _match_columns(sources)
    partitions = [_partitions(file.parent) for file, _ in paths]
    differing = {pair[0] for own in partitions for pair in own.items() ^ partitions[0].items()}
    for source, own, (_, path) in zip(sources, partitions, paths, strict=True):
        # A folder that all the files lie in is a column only for someone who asks for it.
        around = _partitions(path).keys() if path.is_dir() else own.keys()
        for name, value in own.items():
            if name in differing or name not in around or plain(name) in map(plain, wanted):
                source.add_constant(name, value)
    return sources


def with_defaults(sources: list[Source], defaults: Mapping[str, str]) -> list[Source]:
    """The sources, each of which now has those columns."""
    for source in sources:
        for name, value in defaults.items():
            source.add_default(name, value)
    return sources


def as_paths(data: SourceLike) -> list[Path]:
    """There are none for rows in memory."""
    items = data if isinstance(data, list | tuple) else [data]
    named = all(isinstance(each, str | os.PathLike) for each in items)
    return [Path(each).expanduser() for each in items] if named else []


def title_of(data: SourceLike) -> str:
    if not (paths := as_paths(data)):
        return "the DataFrame"
    return f"{paths[0]} and {len(paths) - 1:,} more" if paths[1:] else str(paths[0])


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        return _parts(path)
    matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    found = [path] if path.exists() else _in_counting_order(matches)
    if not found:
        raise InputError(f"{path} {'matches no file' if '*' in str(path) else 'does not exist'}.")
    files = (
        _parts(each) if each.is_dir() else [each]
        for each in found
        if each == path or not _is_marker(each.name)
    )
    return list(dict.fromkeys(file for some in files for file in some)) or found


def _parts(folder: Path) -> list[Path]:
    """The files of a table that Spark, Hive or the like has written in parts."""
    if (folder / "_delta_log").exists():
        problem = f"{folder} is a Delta table, whose files hold deleted rows too."
        raise InputError(f"{problem} Export it as Parquet, or give a frame of it in Python.")
    inside = (each.relative_to(folder) for each in folder.rglob("*") if each.is_file())
    parts = [folder / each for each in inside if not any(map(_is_marker, each.parts))]
    if not (parts := [each for each in parts if each.stat().st_size]):
        raise InputError(f"The folder {folder} has no file with rows.")
    return _in_counting_order(parts)


def _is_marker(name: str) -> bool:
    """Such as _SUCCESS, _temporary or .part-0.crc."""
    return (name.startswith(("_", ".")) and "=" not in name) or name.endswith("$folder$")


def _in_counting_order(paths: Iterable[Path]) -> list[Path]:
    """As people count: day9 comes before day10."""
    return sorted(paths, key=lambda it: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(it)))


def _partitions(folder: Path) -> dict[str, str]:
    """The name and value of each folder such as day=3 on the way to this one."""
    pairs = (name.partition("=") for name in folder.parts)
    return {
        name: "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for name, equals, value in pairs
        if name and equals
    }


def _match_columns(parts: Sequence[Source]) -> None:
    """Raise if the parts' columns differ. JSON may leave out a key that has no value."""
    if all(part.names == parts[0].names for part in parts):
        return
    names = {plain(name): name for part in parts for name in part.names if name}
    for part in parts:
        for key in sorted(names.keys() - map(plain, part.names)):
            if not isinstance(part, JSONLines):
                other = next(each for each in parts if key in map(plain, each.names))
                problem = f"there is no column {names[key]!r}, which {other.title} has"
                raise InputError(f"{part.place} 1: {problem}. All parts need the same columns.")
            part.add_constant(names[key], None)
