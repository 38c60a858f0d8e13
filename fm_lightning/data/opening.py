"""A file's bytes, however it is packed or encoded, and its readers' errors in plain words."""

import csv
import io
import re
import zipfile
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path, PurePath

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fm_lightning.errors import InputError

NOT_UTF8 = "not UTF-8 text. Set the option `encoding`, such as cp1252 or utf-16."
PACKED = ".gz", ".bz2", ".zst", ".lz4"


def open_bytes(path: Path, encoding: str | None = None) -> pa.NativeFile:
    """Unpacked and, given their encoding, in UTF-8."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            stream = pa.PythonFile(archive.open(_only_member(archive)), "r")
    else:
        stream = pa.input_stream(path, "gzip" if path.suffix.lower() == ".gz" else "detect")
    return pa.transcoding_input_stream(stream, encoding, "utf-8") if encoding else stream


def inner_name(path: Path) -> PurePath:
    """The name that the file has when it is unpacked."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            return PurePath(_only_member(archive))
    return path.with_suffix("") if path.suffix.lower() in PACKED else path


def _only_member(archive: zipfile.ZipFile) -> str:
    """macOS adds hidden files to a zip."""
    names = [name for name in archive.namelist() if not re.search(r"(^|/)(\.|__MACOSX)|/$", name)]
    if len(names) != 1:
        problem = f"{archive.filename} holds {len(names):,} files, and not one table"
        raise InputError(f"{problem}. Unzip it, and give the file or the folder.")
    return names[0]


def whole_lines(path: Path, encoding: str | None, size: int) -> Iterator[tuple[bytes, int]]:
    """Blocks of about that size that each end in a line feed, and each one's first line."""
    with open_bytes(path, encoding) as raw:
        stream, line = io.BufferedReader(raw), 1
        while block := stream.read(size) + stream.readline():
            block = block.removeprefix(b"\xef\xbb\xbf") if line == 1 else block
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block
            yield (block := block if block.endswith(b"\n") else block + b"\n"), line
            line += count_lines(block)


def count_lines(block: bytes) -> int:
    """`bytes.count` takes five times as long, and holds the GIL."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))


def first_faulty_line(block: bytes, parse: Callable[[bytes], object]) -> int:
    """Of a block that `parse` refuses with a ValueError, counted from 0."""

    def fails(count: int) -> bool:
        try:
            parse(b"".join(lines[: count + 1]))
        except ValueError:
            return True
        return False

    lines = block.splitlines(keepends=True)
    return bisect_left(range(len(lines) - 1), True, key=fails)


@contextmanager
def reading(path: Path, ragged: Sequence[pyarrow.csv.InvalidRow] = ()) -> Iterator[None]:
    """Word a reader's errors for a user, and raise if the file changes meanwhile."""
    version = attrgetter("st_size", "st_mtime_ns")
    try:
        before = version(path.stat())
        yield
        if version(path.stat()) != before:
            raise InputError(f"{path} changed while it was being read.")
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except UnicodeError as error:
        raise InputError(f"{path} does not fit the option `encoding`: {error}.") from None
    except (OSError, pa.ArrowInvalid, csv.Error, zipfile.BadZipFile, zlib.error) as error:
        if ragged:
            row = ragged[0]
            problem = f"{row.actual_columns} columns where {row.expected_columns} are expected"
            hint = "Is the file cut off, or is there a stray separator or quote?"
            raise InputError(f"{path}, line {row.number}: {problem}. {hint}") from None
        # Arrow cannot hand over a ragged row that is not UTF-8, and reports it itself.
        if line := re.search(r"Row #(\d+): (.*invalid UTF8|Expected \d+ columns)", str(error)):
            raise InputError(f"{path}, line {line[1]}: {NOT_UTF8}") from None
        if "Empty CSV" in str(error) or "Could not skip initial" in str(error):
            return
        if "straddl" in str(error) or "field limit" in str(error):
            problem = "a row of over 2 MB, or a quote that is never closed"
            raise InputError(f"{path} has {problem}.") from None
        raise InputError(f"{path} cannot be read: {error}.") from None
