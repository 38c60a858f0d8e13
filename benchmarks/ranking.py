"""The top ten from events, beside the peers. `make accuracy` and `make bench` each run a part.

python benchmarks/ranking.py [accuracy] [new_items] [speed] [scale]
"""

import os
import sys
from statistics import median

from harness import HERE, WORK, header, job, ours, peer, row, spread

from fm_lightning import MovieLens

SEEDS = range(int(os.environ.get("SEEDS", "3")))
FOLDER = os.environ.get("FM_LIGHTNING_TEST_DATA", str(HERE.parent / "data"))
PEERS = {"Popularity": "popularity", "implicit, ALS": "als", "implicit, BPR": "bpr"}
PEERS |= {"LightFM, WARP": "lightfm", "EASE": "ease", "EASE, recent items first": "ease_recent"}
CASES = [
    ("100K", "100k", "latest", list(PEERS)),
    ("latest-small", "latest-small", "latest", list(PEERS)),
    ("100K, with no time", "100k", "no time", []),
    ("100K, only new items", "100k", "new items", ["LightFM, WARP"]),
]


def folder_of(variant):
    (data := MovieLens(FOLDER, variant, context=True)).prepare_data()
    return data.folder


def mine(*words):
    return job(sys.executable, "ranking_ours.py", *words)


def theirs(*words):
    return peer(*words, script="ranking_peers.py")


def accuracy():
    header("Events", "Model", "NDCG@10", "Recall@10", "CPU seconds")
    for title, variant, case, peers in CASES:
        folder = folder_of(variant)
        results = {"FM": [mine("measure", WORK / "runs", folder, case, seed) for seed in SEEDS]}
        for name in peers:
            seeds = [0] if name.startswith(("Popularity", "EASE")) else SEEDS
            results[name] = [theirs(PEERS[name], folder, case, seed) for seed in seeds]
        for name, runs in results.items():
            figures = (spread([run[key] for run in runs], "{:.3f}") for key in ("ndcg", "recall"))
            row(title, name, *figures, f"{median(run['cpu'] for run in runs):.1f}")


def new_items():
    """Which films are new moves the figures more than the model does, so each fifth has a turn."""
    header("New films, from place", "FM", "LightFM, WARP")
    for case in (f"new items {first}" for first in range(5)):
        given = folder_of("100k"), case, 0
        results = mine("measure", WORK / "runs", *given), theirs("lightfm", *given)
        row(case[-1], *(f"{each['ndcg']:.3f}" for each in results))


def speed():
    header("Training on MovieLens 100K", "Seconds", "NDCG@10")
    folder, results = folder_of("100k"), {}
    for seed in SEEDS:
        runs = {"FM, one epoch": mine("one_epoch", WORK / "runs", folder, seed)}
        runs |= {name: theirs(PEERS[name], folder, "latest", seed) for name in list(PEERS)[1:]}
        results = {name: [*results.get(name, []), run] for name, run in runs.items()}
    for name, runs in results.items():
        row(
            name,
            spread([it["seconds"] for it in runs]),
            spread([it["ndcg"] for it in runs], "{:.3f}"),
        )


def scale():
    """One epoch with its validations and the test, from the raw file, with nothing cached."""
    header("Generated events over 1M items", "Seconds", "Peak MB")
    for millions in (1, 10):
        if not (path := WORK / f"generated-events-{millions}m.parquet").exists():
            mine("generate", path, millions * 10**6)
        data = f"--data.path={path}", "--data.user=user", "--data.item=item", "--data.time=time"
        run = "--trainer.max_epochs=1", f"--trainer.default_root_dir={WORK}/runs", "--final=false"
        result = ours("watched", "fit", "--model=FM", "--data=Interactions", *data, *run, cold=True)
        row(f"{millions}M", f"{result['seconds']:.0f}", f"{result['megabytes']:,.0f}")


if __name__ == "__main__":
    WORK.mkdir(exist_ok=True)
    for section in (accuracy, new_items, speed, scale):
        if section.__name__ in sys.argv or len(sys.argv) == 1:
            section()
