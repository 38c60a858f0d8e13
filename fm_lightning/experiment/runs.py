"""A run and its folder: <root>/<name>/version_N."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, Self

import yaml

from fm_lightning.errors import InputError
from fm_lightning.files import refuse_url, replacing
from fm_lightning.inference.predictor import Predictor
from fm_lightning.training.checkpoint import FORMAT


@dataclass
class Run:
    """What `fit` returns. `metrics` has the contents of the folder's metrics.json."""

    folder: Path
    metrics: dict[str, float] = field(default_factory=dict)
    has_final: bool = False
    verdict: str | None = None
    """After a warm start: better, worse or unclear, against the old model on the test rows."""

    def checkpoint(self, name: str) -> Path:
        return self.folder / "checkpoints" / f"{name}.ckpt"

    @property
    def best(self) -> Path:
        """The weights that were tested."""
        return self.checkpoint("best")

    @property
    def final(self) -> Path:
        """The weights that have learned from every row: those to ship and to warm-start from."""
        return self.checkpoint("final")

    @property
    def config(self) -> Path:
        return self.folder / "config.yaml"

    @cached_property
    def predictor(self) -> Predictor:
        """That of the final weights, or of the best if there are none."""
        return Predictor.load(self.final if self.has_final else self.best)

    @classmethod
    def versions(cls, parent: Path) -> dict[int, Self]:
        numbers = (each.name.removeprefix("version_") for each in parent.glob("version_*"))
        ordered = sorted(int(number) for number in numbers if number.isdecimal())
        return {number: cls(parent / f"version_{number}") for number in ordered}

    @classmethod
    def create(cls, parent: Path) -> Self:
        """Make a new folder, which no run that starts at the same moment can also get."""
        for number in count(max(cls.versions(parent), default=-1) + 1):
            with suppress(FileExistsError):
                (folder := parent / f"version_{number}").mkdir(parents=True)
                break
        return cls(folder)

    @classmethod
    def holding(cls, checkpoint: Path) -> Self | None:
        run = cls(Path(os.path.normpath(checkpoint / ".." / "..")))
        inside = checkpoint.absolute().parent.name == "checkpoints" and run.config.exists()
        return run if inside else None


def runs_folder(root: str | Path | None, name: str) -> Path:
    """The folder that holds the runs of this name."""
    refuse_url(folder := Path(root or "runs"))
    return (folder / name).expanduser()


def find_checkpoint(given: str | Path, parent: Path, own: Run | None = None) -> Path:
    """A path stays as it is. `best`, `last` and `final` are the `own` run's, or the newest."""
    if given not in ("best", "last", "final"):
        return Path(given).expanduser()
    for run in [own] if own else reversed(Run.versions(parent).values()):
        if (path := run.checkpoint(str(given))).exists():
            return path
    raise InputError(f"No run in {parent} has a {given}.ckpt. Run `fit`, or give a file's path.")


class _Dumper(yaml.SafeDumper):
    """It quotes a name such as 1e3, which PyYAML takes for text and jsonargparse for a number."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d[\d_.]*[eE][-+]?\d+$"), list("-+0123456789")
)


def write_config(config: dict[str, Any], path: Path) -> None:
    text = yaml.dump(config, Dumper=_Dumper, allow_unicode=True, sort_keys=False)
    with replacing(path) as partial:
        partial.write_text(f"# fm-lightning run config, format {FORMAT}\n{text}", "utf-8")
