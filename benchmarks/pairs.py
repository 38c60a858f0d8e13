"""The generated table of the accuracy benchmark."""

import numpy as np
import pyarrow as pa

RANK = 4


def interacting_table(rows: int = 60_000, seed: int = 0) -> pa.Table:
    """A generated table of six ids in which most of the signal lies in the pairs."""
    rng = np.random.default_rng(seed)
    sizes = {"user": 600, "item": 300, "site": 50, "hour": 24, "device": 8, "slot": 4}
    ids = {name: rng.integers(0, size, rows) for name, size in sizes.items()}
    weights = [rng.normal(0, 0.3, size)[ids[name]] for name, size in sizes.items()]
    vectors = np.stack(
        [rng.normal(0, 0.45, (size, RANK))[ids[name]] for name, size in sizes.items()]
    )
    logit = sum(weights) + 0.5 * (vectors.sum(0) ** 2 - (vectors**2).sum(0)).sum(1) - 1
    return pa.table(ids | {"clicked": (rng.random(rows) < 1 / (1 + np.exp(-logit))).astype(int)})
