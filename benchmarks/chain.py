"""`make chain`: a month of daily warm starts on generated days, against one fit on all of them.

python benchmarks/chain.py [MODEL ...]
"""

import contextlib
import io
import os
import sys
import warnings
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from harness import header, row
from scipy.special import expit
from sklearn.metrics import log_loss

import fm_lightning
from fm_lightning import Table, fit

DAYS, FORGET_AFTER, NEW_ADS, LIFE = 30, 5, 40, 8
SHAPES = {"Few rows for each user": (5000, 4000, 0.0), "With pairs": (10_000, 500, 0.4)}
SHAPES["With pairs that no one day shows"] = 3000, 1000, 0.6
"""Rows in a day, users, and the spread of the vectors of users and of the ads' topics."""


def days(rows, users, spread, seed):
    """Each day brings new ads, which run for up to LIFE days."""
    rng, ads = np.random.default_rng(seed), NEW_ADS * (DAYS + 1 + LIFE)
    of_user, of_ad, of_slot = (rng.normal(0, *it) for it in ((0.8, users), (0.7, ads), (0.4, 6)))
    topic, tastes, topics = (
        rng.integers(0, 12, ads),
        *(rng.normal(0, 1, (n, 2)) for n in (users, 12)),
    )
    for day in range(DAYS + 1):
        ad = rng.integers(day * NEW_ADS, (day + LIFE) * NEW_ADS, rows)
        user, slot = rng.integers(0, users, rows), rng.integers(0, 6, rows)
        pairs = spread * (tastes[user] * topics[topic[ad]]).sum(1)
        clicked = rng.random(rows) < expit(of_user[user] + of_ad[ad] + of_slot[slot] + pairs - 1.5)
        ids = {"user_id": user, "ad_id": ad, "slot_id": slot, "topic_id": topic[ad]}
        yield pd.DataFrame(ids | {"y": clicked})


def trained(model, frame):
    with TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        return fit(model, Table(frame, "y"), default_root_dir=folder, logger=False).predictor


def measure(kind, shape, seed):
    *month, last = days(*shape, seed)
    chain, sizes = trained(kind(), month[0]), []
    for day in month[1:]:
        chain = trained(chain.warm_start(forget_after=FORGET_AFTER), day)
        sizes.append(chain.model.encoder.fields["ad_id"].size)
    afresh = trained(kind(), pd.concat(month))
    losses = (f"{log_loss(last.y, each.predict(last)):.4f}" for each in (chain, afresh))
    return *losses, sizes[13], sizes[-1], afresh.model.encoder.fields["ad_id"].size


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    header("Generated days", "Model", "Chain", "Afresh", "Ads, day 15", "Day 30", "Afresh")
    for name in sys.argv[1:] or ["FM", "DeepFM"]:
        for title, shape in SHAPES.items():
            seed = int(os.environ.get("SEED", "0"))
            row(title, name, *measure(getattr(fm_lightning, name), shape, seed))
