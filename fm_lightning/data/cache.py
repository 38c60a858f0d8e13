"""Prepared data on disk: one folder for each data set, one entry for each result."""

import errno
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock
from platformdirs import user_cache_path

from fm_lightning.errors import InputError

VARIABLE = "FM_LIGHTNING_CACHE"
KEPT_DAYS = 7
PREFIX = "data-"
END_BYTES = 2**20
PREPARING = "data", "datasets", "features"
"""The folders whose code decides what is cached. A change to it makes a new cache."""


def cache_root() -> Path:
    return Path(os.environ.get(VARIABLE) or user_cache_path("fm-lightning")).expanduser()


def cached_folders() -> list[Path]:
    return sorted(cache_root().glob(PREFIX + "[0-9a-f]" * 24))


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


class Cache:
    """The entries of one data set. Without files to key it on, it lasts only as long as itself."""

    def __init__(self, files: Iterable[Path] | None, settings: object) -> None:
        self.files = [] if files is None else list(files)
        if files is None:
            self._temporary = TemporaryDirectory(prefix="fm-lightning-", ignore_cleanup_errors=True)
            self.folder = Path(self._temporary.name)
            return
        package = Path(__file__).parent.parent
        files = (path for name in PREPARING for path in sorted((package / name).rglob("*.py")))
        code = [path.read_bytes() for path in (package / "batch.py", *files)]
        with ThreadPoolExecutor() as pool:
            stamps = list(pool.map(_stamp, self.files))
        self.folder = cache_root() / (PREFIX + digest(stamps, settings, code))
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            (self.folder / "about").write_text(f"{self.files[0].absolute()}\n", "utf-8")
            os.utime(self.folder)
        except OSError as error:
            raise _unwritable(error) from None
        for folder in cached_folders():
            if os.path.exists(folder) and folder.stat().st_mtime < time.time() - KEPT_DAYS * 86400:  # noqa: PTH110
                shutil.rmtree(folder, ignore_errors=True)

    def entry(self, name: str, key: object, build: Callable[[Path], object]) -> Path:
        """A folder that `build` has filled: now, or earlier for the same key.

        It appears whole or not at all. A second run that wants it meanwhile waits for the first.
        """
        folder = self.folder / f"{name}-{digest(key)}"
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                partial = folder.with_suffix(".partial")
                shutil.rmtree(partial, ignore_errors=True)  # Left by a run that was killed.
                partial.mkdir()
                try:
                    build(partial)
                    partial.rename(folder)
                except OSError as error:
                    raise (_unwritable(error) if error.errno == errno.ENOSPC else error) from None
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
        return folder


def _unwritable(error: OSError) -> InputError:
    reason = os.strerror(error.errno) if error.errno else error
    return InputError(f"The cache in {cache_root()} cannot be written: {reason}. Set {VARIABLE}.")


def _stamp(path: Path) -> tuple[object, ...]:
    """It changes with any write: unlike the modification time, `ctime` cannot be set back.

    The bytes at each end cover file systems whose clock is coarse, and all of a small file.
    """
    status = path.stat()
    with path.open("rb") as file:
        ends = hashlib.sha256(file.read(END_BYTES))
        file.seek(max(END_BYTES, status.st_size - END_BYTES))
        ends.update(file.read())
    times = status.st_mtime_ns, status.st_ctime_ns
    return str(path), status.st_ino, status.st_size, times, ends.hexdigest()
