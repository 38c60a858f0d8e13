"""Writing checkpoints whole or not at all, with little wait."""

import os
import shutil
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from fm_lightning.errors import DivergedError
from fm_lightning.files import replacing

LARGE = 2**20
"""From this many bytes on, waiting for the disk takes longer than writing does."""


class InPassing(NamedTuple):
    """The `storage_options` of a save after which training goes on at once."""

    copies: Sequence[Path] = ()
    """More names for the same checkpoint. They are replaced after the first."""


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own save can leave an empty file, and passes over a PermissionError.

    A checkpoint is written beside its place, and replaces the old one once it is on the disk.
    A save in passing leaves that wait to a thread, and writes one file for all its names.
    """

    def __init__(self) -> None:
        super().__init__()
        self._flushing: Future[None] | None = None
        self._linked: dict[Path, Path] = {}
        """For each name that may still share a file with another, that other."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        if not all(each.sum().isfinite() for each in checkpoint["state_dict"].values()):
            raise DivergedError("Training diverged to infinity. Lower `model.learning_rate`.")
        self._wait()
        path, in_passing = Path(path), isinstance(storage_options, InPassing)
        copies = storage_options.copies if in_passing else ()
        for stale in path.parent.glob(".*.partial.*"):  # Left by a run that was killed.
            stale.unlink(missing_ok=True)
        with ExitStack() as moves:
            *others, partial = (moves.enter_context(replacing(each)) for each in (*copies, path))
            _write(checkpoint, partial)
            for other in others:
                _link(partial, other)
            self._linked |= dict.fromkeys(copies, path)
            if in_passing and partial.stat().st_size >= LARGE:
                self._flushing = (pool := ThreadPoolExecutor(1)).submit(moves.pop_all().close)
                pool.shutdown(wait=False)

    def teardown(self) -> None:
        """Finish all saves. Each name gets a file of its own, so that an edit changes only one."""
        self._wait()
        while self._linked:
            copy, path = self._linked.popitem()
            if copy.exists() and path.exists() and copy.samefile(path):
                with replacing(copy) as partial:
                    shutil.copyfile(path, partial)

    def _wait(self) -> None:
        flushing, self._flushing = self._flushing, None
        if flushing:
            flushing.result()


def _write(checkpoint: Any, path: Path) -> None:
    with path.open("wb") as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # PyTorch's own complaint hides a full disk.
            raise error.__context__ or error from None


def _link(path: Path, other: Path) -> None:
    try:
        other.unlink(missing_ok=True)
        os.link(path, other)
    except OSError:  # The file system has no hard links.
        shutil.copy(path, other)
