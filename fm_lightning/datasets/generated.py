"""A generated click log in Criteo's layout, for trying things offline and for benchmarks.

The 26 categorical fields have the cardinalities of the Kaggle Criteo set and
long-tailed frequencies; the 13 counts are heavy-tailed, with blanks. Labels come
from a planted model (linear, pairwise and a few three-way terms), so a faster
trainer can be held to equal accuracy. Accuracy here says nothing about real traffic.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fm_lightning.files import replacing

CARDINALITIES = [
    1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194,
    27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572,
]  # fmt: skip
COUNTS = 13
RANK = 4
CHUNK = 200_000
HEX = np.frombuffer(b"0123456789abcdef", dtype="S1")


def scramble(keys: np.ndarray, salt: int) -> np.ndarray:
    x = (keys.astype(np.uint64) + np.uint64(salt << 32)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return x ^ (x >> np.uint64(29))


def planted(keys: np.ndarray, salt: int) -> np.ndarray:
    """A fixed weight with mean 0 and variance 1 for each key, without a table."""
    return ((scramble(keys, salt) >> np.uint64(40)) / 2**24 - 0.5) * 12**0.5


def long_tail(rng: np.random.Generator, size: int, rows: int) -> np.ndarray:
    top = (size + 1) ** -0.15
    return np.minimum(((1 - rng.random(rows) * (1 - top)) ** (-1 / 0.15)).astype(np.int64), size)


def as_hex(keys: np.ndarray, blank: np.ndarray) -> pa.Array:
    digits = HEX[(keys[:, None] >> np.arange(28, -1, -4, dtype=np.uint64)) & np.uint64(15)]
    return pa.array(digits.view("S8").ravel(), mask=blank).cast(pa.string())


def chunk(rng: np.random.Generator, rows: int, world: int) -> pa.Table:
    columns, keys = {}, []
    for i in range(COUNTS):
        count = np.floor(rng.lognormal(1 + i % 4, 1.5, rows)).astype(np.int64) - (i == 1)
        blank = rng.random(rows) < 0.15 * (i % 4)
        columns[f"I{i + 1}"] = pa.array(count, mask=blank)
        keys.append(np.where(blank, 99, np.log2(count + 2).astype(np.int64)))
    for i, size in enumerate(CARDINALITIES):
        blank = rng.random(rows) < (0.4 if i in (18, 19, 24, 25) else 0.0)
        key = np.where(blank, 0, long_tail(rng, size, rows))
        columns[f"C{i + 1}"] = as_hex(scramble(key, i + 1) >> np.uint64(32), blank)
        keys.append(key)

    salt = 1000 * (world + 1)
    logit = -1.5 + 0.13 * sum(planted(key, salt + i) for i, key in enumerate(keys))
    for r in range(RANK):
        v = np.stack([planted(key, salt + 50 * (r + 1) + i) for i, key in enumerate(keys)])
        logit += 0.018 * 0.5 * (v.sum(0) ** 2 - (v**2).sum(0))
        logit += 0.2 * v[r] * v[18 + r] * v[29 + r]
    chance = 1 / (1 + np.exp(-logit))
    return pa.table({"label": (rng.random(rows) < chance).astype(np.int8), **columns})


def write_click_log(
    path: Path, rows: int = 1_000_000, seed: int = 0, world: int = 0, header: Sequence[str] = ()
) -> None:
    """Write a generated click log. Memory stays flat for any number of rows.

    Args:
        path: The file to write.
        rows: How many rows.
        seed: Which rows are drawn.
        world: Which model is planted.
        header: Names for a first line. The original layout has none.
    """
    rng = np.random.default_rng(seed)
    layout = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(("\t".join(header) + "\n").encode() if header else b"")
        for start in range(0, rows, CHUNK):
            pyarrow.csv.write_csv(chunk(rng, min(CHUNK, rows - start), world), file, layout)
