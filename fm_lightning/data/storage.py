"""Raw rows as Arrow files that are mapped into memory, not read."""

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

from fm_lightning.features.records import Records, Spelling


def save_records(chunks: Iterable[Records], folder: Path) -> None:
    for number, chunk in enumerate(chunks):
        with pa.ipc.new_file(str(folder / f"{number:08}.arrow"), chunk.table.schema) as file:
            file.write(chunk.table)


def open_records(folder: Path, spelling: Spelling) -> list[Records]:
    files = (pa.ipc.open_file(pa.memory_map(str(path))) for path in sorted(folder.glob("*.arrow")))
    return [Records(file.read_all(), spelling) for file in files]
