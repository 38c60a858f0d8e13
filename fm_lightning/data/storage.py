"""Raw rows and their hashes, as files that are mapped into memory, not read."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa

from fm_lightning.data.fingerprints import HashedRows
from fm_lightning.data.hashing import FormerFields, hash_records
from fm_lightning.data.provenance import checksum
from fm_lightning.features.encoder import Encoder
from fm_lightning.features.matrices import is_matrix
from fm_lightning.features.parsing import as_ids
from fm_lightning.features.records import SOURCE, ParseOptions, Records

HASHES = {"features": np.uint64, "rows": np.uint64, "labels": np.float32}
HEAD_ROWS = 100


def save_records(chunks: Iterable[Records], folder: Path) -> None:
    for number, chunk in enumerate(chunks):
        with pa.ipc.new_file(str(folder / f"{number:08}.arrow"), chunk.table.schema) as file:
            file.write(chunk.table)


def open_records(folder: Path, parse_options: ParseOptions) -> list[Records]:
    files = (pa.ipc.open_file(pa.memory_map(str(path))) for path in sorted(folder.glob("*.arrow")))
    return [Records(file.read_all(), parse_options) for file in files]


def save_hashes(
    chunks: Iterable[tuple[Records, np.ndarray]], encoder: Encoder | FormerFields, folder: Path
) -> None:
    """Each chunk is some rows and their labels."""
    starts: list[tuple[str, int]] = []
    done = head = 0
    for records, labels in chunks:
        arrays = *hash_records(encoder, records, labels), labels
        for (name, dtype), array in zip(HASHES.items(), arrays, strict=True):
            with (folder / name).open("ab") as file:
                file.write(array.astype(dtype).data)
        sources = records[SOURCE]
        for row in np.flatnonzero(np.diff(sources.codes, prepend=-1)).tolist():
            name = sources.values[sources.codes[row]].as_py().rpartition(",")[0]
            starts += [(name, done + row)] if not starts or starts[-1][0] != name else []
        head, done = head if done else _head(records), done + len(records)
    (folder / "about.json").write_text(json.dumps([starts, head]))


def _head(records: Records) -> int:
    first = records.take(np.arange(min(HEAD_ROWS, len(records))))
    columns = (first[name] for name in first.names if not is_matrix(first.table[name].type))
    return checksum(*(as_ids(each.values).take(each.codes).to_pylist() for each in columns))


def open_hashes(folder: Path) -> HashedRows:
    features, rows, labels = (np.asarray(np.memmap(folder / n, t, "r")) for n, t in HASHES.items())
    starts, head = json.loads((folder / "about.json").read_text())
    stops = [start for _, start in starts[1:]] + [len(rows)]
    files = [(name, slice(start, stop)) for (name, start), stop in zip(starts, stops, strict=True)]
    return HashedRows(features, rows, labels, files, head)
