"""Our side of the top ten: one job in a fresh process, which prints one JSON line."""

import json
import sys
import time

import numpy as np
import pandas as pd
from events import hold_out, judged, read_events
from ours import EPOCHS, Clock

from fm_lightning import FM, Interactions, Predictor, fit


def warm_up(work, events, films):
    """Load the kernels, which is start-up, like the imports."""
    fit(FM(), with_times(events[:2000], films), default_root_dir=work, max_epochs=1, final=False)


def with_times(events, films):
    return Interactions(events, "user", "item", "time", items=films)


def measure(work, folder, case, seed):
    """At the defaults. With times, our own split is the protocol's, and the best weights rank."""
    events, films = read_events(folder)
    known, wanted, ranked = hold_out(events, films, case)
    data = {
        "latest": with_times(events, films),
        "no time": Interactions(known[["user", "item"]], "user", "item", items=films),
        "new items": with_times(known, films.drop(ranked.index)),
    }[case.rstrip(" 01234")]
    warm_up(work, events, films)
    start = time.process_time()
    run = fit(FM(), data, default_root_dir=work, seed_everything=int(seed), final=case != "latest")
    cpu = time.process_time() - start
    predictor = Predictor.load(run.best) if case == "latest" else run.predictor
    top = predictor.recommend(events[["user"]].drop_duplicates(), ranked)
    return judged(top, wanted) | {"cpu": cpu}


def one_epoch(work, folder, seed):
    """With the settings given. As for LightFM, only the training is timed."""
    events, films = read_events(folder)
    warm_up(work, events, films)
    data = Interactions(events, "user", "item", "time", items=films, batch_size=1024)
    options = {"default_root_dir": work, "max_epochs": 1, "val_check_interval": 1.0}
    model = FM(rank=32, learning_rate=0.1)
    run = fit(model, data, seed_everything=int(seed), final=False, callbacks=Clock(), **options)
    return {"seconds": sum(EPOCHS), "ndcg": run.metrics["test/ndcg@10"]}


def generate(path, count):
    """50 events for each user, half of them near the user's own place among 1M items."""
    rng, count, items = np.random.default_rng(0), int(count), 10**6
    users = rng.integers(0, count // 50, count)
    popular = (items * rng.random(count) ** 3).astype(int)
    near = (users % 1000 * 1000 + 1000 * rng.random(count) ** 4).astype(int)
    chosen = np.where(rng.random(count) < 0.5, popular, near)
    pd.DataFrame({"user": users, "item": chosen, "time": np.arange(count)}).to_parquet(path)


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
