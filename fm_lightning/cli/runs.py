"""A run's folder: <root>/<name>/version_N."""

import os
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Self

from fm_lightning.errors import InputError


@dataclass(frozen=True)
class Run:
    folder: Path

    @classmethod
    def versions(cls, parent: Path) -> dict[int, Self]:
        numbers = (each.name.removeprefix("version_") for each in parent.glob("version_*"))
        ordered = sorted(int(number) for number in numbers if number.isdecimal())
        return {number: cls(parent / f"version_{number}") for number in ordered}

    @classmethod
    def create(cls, parent: Path) -> Self:
        """A new folder, which no run that starts at the same moment can also get."""
        parent.mkdir(parents=True, exist_ok=True)
        for number in count(max(cls.versions(parent), default=-1) + 1):
            try:
                (parent / f"version_{number}").mkdir()
            except FileExistsError:
                continue
            break
        return cls(parent / f"version_{number}")

    @classmethod
    def holding(cls, checkpoint: Path) -> Self | None:
        run = cls(Path(os.path.normpath(checkpoint / ".." / "..")))
        inside = checkpoint.absolute().parent.name == "checkpoints" and run.config.exists()
        return run if inside else None

    @classmethod
    def configured_by(cls, files: list[Path]) -> Self | None:
        runs = (cls(file.parent) for file in files if file == cls(file.parent).config)
        return next((run for run in runs if run.checkpoint("last").exists()), None)

    @property
    def config(self) -> Path:
        return self.folder / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.folder / "metrics.json"

    def checkpoint(self, which: str) -> Path:
        return self.folder / "checkpoints" / f"{which}.ckpt"


def find_checkpoint(given: str, parent: Path, own: Run | None = None) -> Path:
    """A path as it is; `best` or `last` as that file of one's own run, or the newest with one."""
    if given not in ("best", "last"):
        return Path(given).expanduser()
    if own:
        return own.checkpoint(given)
    for run in reversed(Run.versions(parent).values()):
        if run.checkpoint(given).exists():
            return run.checkpoint(given)
    raise InputError(
        f"No run in {parent} has a {given}.ckpt. Run `fit`, or give --ckpt_path a file."
    )
