"""`make accuracy`: our models at their defaults beside the peers, over three seeds.

python benchmarks/accuracy.py [WORD ...]

With words, only the rows whose data set or model has one of them. MovieLens is downloaded. The
other files are not ours to pass on: each is used if it is there, at its path in DATA from the
folder that FM_LIGHTNING_TEST_DATA names.
"""

import hashlib
import json
import os
import sys
from pathlib import Path
from statistics import median

import pyarrow.parquet
from harness import HERE, WORK, header, ours, peer, row, spread
from pairs import interacting_table

SEEDS = int(os.environ.get("SEEDS", "3"))
FOLDER = Path(os.environ.get("FM_LIGHTNING_TEST_DATA", HERE.parent / "data"))
GENERATED = WORK / "generated-pairs.parquet"
HISTORY = json.dumps({"user": "movie", "movie": "user"})

DATA = {
    "MovieLens, ids": ("MovieLens", {"root": FOLDER}),
    "MovieLens, context": ("MovieLens", {"root": FOLDER, "context": True}),
    "Criteo, 28k rows": ("Criteo", {"path": FOLDER / "criteo/criteo-28k.txt"}),
    "Adult": (
        "Table",
        {"path": FOLDER / "tables/adult.csv", "label": "income", "positive": ">50K"},
    ),
    "Avazu, 10k rows": ("Table", {"path": FOLDER / "tables/avazu.csv", "label": "click"}),
    "Coupons": ("Table", {"path": FOLDER / "tables/coupons.csv", "label": "Y"}),
    "Generated, 500 × 80": ("Table", {"path": FOLDER / "../cases/wide500.csv", "label": "y"}),
    "Generated, one pair": ("Table", {"path": FOLDER / "../cases/pair_noise.csv", "label": "y"}),
    "Generated pairs": ("Table", {"path": GENERATED, "label": "clicked"}),
}
PEERS = {"CatBoost": "catboost_trees", "LightGBM": "lightgbm_trees"}
PEERS |= {"Logistic regression": "logistic", "myFM": "myfm_gibbs"}
CONFIGS = {
    "MovieLens, context": ["bayesian_fm_context"],
    "Criteo, 28k rows": ["deepfm_criteo_classic"],
}
"""The other shipped configs are a model's defaults."""


def report(data, model, run, *words):
    if len(sys.argv) == 1 or any(word in f"{data} {model}" for word in sys.argv[1:]):
        results = run(*words)
        first, second = ("rmse", "mae") if "rmse" in results[0] else ("auroc", "bce")
        figures = (spread([each[name] for each in results], "{:.4f}") for name in (first, second))
        row(data, model, *figures, f"{median(each['cpu'] for each in results):.1f}")


def with_our_features(name, kind, settings, history="{}"):
    ours("hand_over_table", WORK, kind, json.dumps(settings, default=str), history)
    return peer(name, WORK, SEEDS)


def tuned(*options):
    """With the settings that 30 trials of `tune` find."""
    places = f"--trainer.default_root_dir={WORK}/runs", f"--output={WORK}/tuned.yaml"
    ours("watched", "tune", *options, *places)
    return ours("measure_whole", WORK, SEEDS, "--config", WORK / "tuned.yaml")


def config(name):
    return "--config", HERE.parent / f"configs/{name}.yaml"


if __name__ == "__main__":
    WORK.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(interacting_table(), GENERATED)
    measure = "measure_whole", WORK, SEEDS
    header("Data", "File", "SHA-256")
    for data, (_, settings) in DATA.items():
        if (path := settings.get("path", FOLDER / "ml-100k/u.data")).exists():
            row(data, path.name, hashlib.sha256(path.read_bytes()).hexdigest()[:16])
    header("Data", "Model", "Test AUROC", "Log loss", "CPU seconds")
    for data, (kind, settings) in DATA.items():
        if not settings.get("path", HERE).exists():
            continue
        options = [f"--data.{name}={value}" for name, value in settings.items()]
        for model in ("FM", "DeepFM", "BayesianFM"):
            report(data, model, ours, *measure, "--model", model, "--data", kind, *options)
        for name in CONFIGS.get(data, ()):
            report(data, f"{name}.yaml", ours, *measure, *config(name), *options)
        for model, name in PEERS.items():
            report(data, model, with_our_features, name, kind, settings)
        if data == "Generated pairs":
            report(data, "FM after `tune`", tuned, "--model", "FM", "--data", kind, *options)
        if data == "MovieLens, context":
            chosen = "--model", "BayesianFM", "--model.history", HISTORY, "--data", kind, *options
            report(data, "BayesianFM, history", ours, *measure, *chosen)
            report(data, "myFM, history", with_our_features, "myfm_gibbs", kind, settings, HISTORY)
    options = f"--data.root={FOLDER}", "--data.split=time", "--data=MovieLens"
    for context in ("ids", "context"):
        chosen = "--model=FM", *options[::-1], f"--data.context={str(context == 'context').lower()}"
        report(f"MovieLens, {context}, split by time", "FM", ours, *measure, *chosen)
    header("Data", "Model", "Test RMSE", "MAE", "CPU seconds")
    options = f"--data.root={FOLDER}", "--data.task=regression", "--data.fold=1"
    name = "bayesian_fm_context"
    report("MovieLens, fold 1", f"{name}.yaml", ours, *measure, *config(name), *options)
