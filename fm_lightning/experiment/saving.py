"""Writing checkpoints whole or not at all, with little wait."""

import math
import os
import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning_utilities import apply_to_collection
from torch import Tensor

from fm_lightning.errors import DivergedError
from fm_lightning.files import replacing

LARGE = 2**20
"""From this many bytes on, a thread pays for itself."""
SOON = 1.0
"""A checkpoint may wait if it comes so many seconds after a write."""
MOST_HELD = 2**28
"""The bytes up to which a checkpoint is copied, so that it can be written later."""


class InPassing(NamedTuple):
    """The `storage_options` of a save after which training goes on at once."""

    copies: Sequence[Path] = ()
    """More names for the same checkpoint. They are replaced after the first."""
    may_wait: bool = False
    """Whether it may stay in memory until the next write, which is likely to replace it."""


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own save can leave an empty file, and passes over a PermissionError.

    A checkpoint is written beside its place, and replaces the old one once it is on the disk.
    A save in passing leaves that to a thread, and writes one file for all its names. If it is too
    large to copy, only the wait for the disk is left to the thread.
    Files are always replaced in the order of the saves, so a kill leaves a state that once held.
    """

    def __init__(self) -> None:
        super().__init__()
        self._writing: Future[None] | None = None
        self._held: list[tuple[Any, list[Path]]] = []
        self._written_at = -math.inf
        self._linked: dict[Path, Path] = {}
        """For each name that may still share a file with another, that other."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        weights = checkpoint["state_dict"].values()
        if not all(each.sum().isfinite() for each in weights):
            raise DivergedError("Training diverged to infinity. Lower `model.learning_rate`.")
        in_passing = isinstance(storage_options, InPassing)
        copies, may_wait = storage_options if in_passing else InPassing()
        paths = [Path(path), *copies]
        self._held = [(old, [it for it in names if it not in paths]) for old, names in self._held]
        self._held = [each for each in self._held if each[1]]
        size = 2 * sum(each.nbytes for each in weights)  # Adagrad doubles them.
        if in_passing and size <= MOST_HELD:
            copy = apply_to_collection(checkpoint, Tensor, Tensor.to, "cpu", copy=True)
            self._held.append((copy, paths))
            if not (may_wait and time.monotonic() < self._written_at + SOON):
                self._write_held(in_background=size >= LARGE)
        else:
            self._write_held()
            self._run(self._write_beside(checkpoint, paths).close, in_background=in_passing)

    def teardown(self) -> None:
        """Finish all saves. Each name gets a file of its own, so that an edit changes only one."""
        self._write_held()
        while self._linked:
            copy, path = self._linked.popitem()
            if copy.exists() and path.exists() and copy.samefile(path):
                with replacing(copy) as unfinished:
                    shutil.copyfile(path, unfinished)

    def _write_held(self, in_background: bool = False) -> None:
        held, self._held = self._held, []
        self._run(partial(self._write, held), in_background)

    def _write(self, saves: list[tuple[Any, list[Path]]]) -> None:
        for checkpoint, paths in saves:
            self._write_beside(checkpoint, paths).close()

    def _write_beside(self, checkpoint: Any, paths: list[Path]) -> ExitStack:
        """Closing the result waits for the disk, and moves the files into their places."""
        for stale in paths[0].parent.glob(".*.partial.*"):  # Left by a run that was killed.
            stale.unlink(missing_ok=True)
        with ExitStack() as moves:  # It leaves the last first.
            *others, first = (moves.enter_context(replacing(each)) for each in paths[::-1])
            _dump(checkpoint, first)
            for other in others:
                _link(first, other)
            self._linked |= dict.fromkeys(paths[1:], paths[0])
            return moves.pop_all()

    def _run(self, work: Callable[[], None], in_background: bool) -> None:
        """It begins once the work before it is done, and raises that work's error."""
        earlier, self._writing = self._writing, None
        if earlier:
            earlier.result()
        if in_background:
            self._writing = (pool := ThreadPoolExecutor(1)).submit(work)
            pool.shutdown(wait=False)
        else:
            work()
        self._written_at = time.monotonic()


def _dump(checkpoint: Any, path: Path) -> None:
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
