"""Writing a file whole or not at all."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fm_lightning.errors import InputError


def refuse_url(path: Path) -> None:
    """Raise if the path is a URL, which would otherwise become a folder named like its scheme."""
    if re.match(r"\w[\w+.-]+:(:\w+:)*(/|$)", path.as_posix()):
        raise InputError(
            f"{path.as_posix().replace(':/', '://', 1)} is a URL, and only local paths can be "
            "written to. Mount the storage, or copy the result there afterwards."
        )


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a place to write to, beside `path`, and move the result there if all went well."""
    refuse_url(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.getpid()}.partial.{path.name}")
    try:
        if replaces := path.is_file():
            partial.touch(0o600)  # It gets the old file's mode once it is written.
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())  # Or a machine that loses power may keep only the new name.
        if replaces:
            shutil.copymode(path, partial)
        partial.replace(path)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(partial)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)
