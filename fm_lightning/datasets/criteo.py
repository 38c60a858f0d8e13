"""The click log of Criteo's Display Advertising Challenge (Criteo Labs 2014)."""

import hashlib
import logging
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from fm_lightning.data.delimited import find_header, read_delimited, refuse_cut_off, without_header
from fm_lightning.data.labels import Classes
from fm_lightning.data.module import DataModule
from fm_lightning.datasets.downloads import UnavailableError, fetch
from fm_lightning.datasets.generated import write_click_log
from fm_lightning.errors import InputError
from fm_lightning.features.categories import Categorical
from fm_lightning.features.field import Field
from fm_lightning.features.numbers import Bucketed, Number
from fm_lightning.features.records import Records
from fm_lightning.files import replacing

logger = logging.getLogger(__name__)

COUNTS = [f"I{i}" for i in range(1, 14)]
CATEGORIES = [f"C{i}" for i in range(1, 27)]
COLUMNS = ["label", *COUNTS, *CATEGORIES]

SAMPLE_URL = "https://huggingface.co/datasets/Recommenders/criteo/resolve/main/dac_sample.tar.gz"
SAMPLE_BLOB = "071beac319f1a836b0eb2d961e4fc5f5a1e5603e"
"""The archive's git blob id. No other checksum of it is published."""
GENERATED_ROWS = 50_000


class Criteo(DataModule):
    """Will this ad be clicked? 13 counts and 26 hashed categories.

    Args:
        path: A file in the original tab-separated layout, or a CSV with the columns label,
            I1 to I13 and C1 to C26; gzipped or not. Without it, the real sample of 100,000 rows
            is downloaded.
        generated: Use a small generated log in Criteo's layout, to try things offline.
        root: The folder for the downloaded or the generated sample.
        counts: `bucketed` makes the counts categories. `log` is the classic set-up: their
            logarithms, in the linear block only.
        min_count: Categories with fewer training rows share their field's unknown feature.
        batch_size: Rows in a training step. By default from 32 to 1,024, to suit the rows.
        split: How rows are held out: at `random`, or from the file's `tail`, which is the latest.
        smooth: Whether neighbouring buckets of a number share what they learn. By default they
            do, unless the log is large.
    """

    headerless = COLUMNS

    def __init__(
        self,
        path: str | None = None,
        generated: bool = False,
        root: str = "data",
        counts: Literal["bucketed", "log"] = "bucketed",
        min_count: int = 2,
        batch_size: int | None = None,
        split: Literal["random", "tail"] = "random",
        smooth: bool | None = None,
    ) -> None:
        super().__init__(batch_size, split)
        if path and generated:
            raise InputError("Give either `data.path` or `data.generated` true, not both.")
        sample = Path(root, "criteo", "generated.txt" if generated else "dac_sample.txt")
        self.path, self.own_copy = Path(path or sample).expanduser(), bool(path)
        self.generated, self.counts, self.min_count = generated, counts, min_count
        self.smooth = smooth

    @property
    def title(self) -> str:
        real = f"Criteo ({self.path.name})"
        return "generated data in Criteo's layout" if self.generated else real

    def sources(self) -> tuple[list[Path], None]:
        if not self.path.exists():
            if self.own_copy:
                raise InputError(f"{self.path} does not exist.")
            if self.generated:
                write_click_log(self.path, GENERATED_ROWS)
            else:
                _download(self.path)
        return [self.path], None

    def read(self) -> Iterator[Records]:
        layout = without_header(self.path, find_header(self.path, COLUMNS), COLUMNS)
        for block in refuse_cut_off(self.path, read_delimited(self.path, layout)):
            yield block.select(COLUMNS, self.path)

    def targets(self, records: Records, splits: np.ndarray) -> dict[str, np.ndarray]:
        return {"labels": Classes("0", "1").read(records["label"])}

    def choose_fields(self, sample: Records) -> dict[str, Field]:
        fields: dict[str, Field] = {name: Bucketed(name, 16) for name in COUNTS}
        if self.counts == "log":
            fields = {name: Number(name, "log", linear_only=True) for name in COUNTS}
        return fields | {name: Categorical(name, self.min_count) for name in CATEGORIES}


def _download(target: Path) -> None:
    logger.info(
        "Downloading Criteo's sample of 100,000 rows. Its terms of use are Criteo's, for "
        "non-commercial use; they are saved beside it."
    )
    with tempfile.TemporaryDirectory() as scratch:
        try:
            path = fetch(SAMPLE_URL, None, Path(scratch))
            content = path.read_bytes()
            if hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest() != SAMPLE_BLOB:
                raise UnavailableError(f"{SAMPLE_URL}: the file has the wrong checksum")
        except UnavailableError as reason:
            raise InputError(
                f"Criteo's sample cannot be downloaded:\n  {reason}\nGive your own copy with "
                "`data.path` FILE, or try the config on generated data with `data.generated` true."
            ) from None
        with tarfile.open(path) as archive:
            for member in archive:
                name = Path(member.name).name
                if name in (target.name, "license.txt") and (file := archive.extractfile(member)):
                    with replacing(target.with_name(name)) as partial:
                        partial.write_bytes(file.read())
