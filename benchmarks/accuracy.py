"""`make accuracy`: our models at their defaults beside the peers, over three seeds.

python benchmarks/accuracy.py [WORD ...]

With words, only the rows whose data set or model has one of them. MovieLens is downloaded. The
Criteo, Adult and Avazu samples may not be redistributed: they are used if FM_LIGHTNING_TEST_DATA
names a folder with criteo/criteo-28k.txt, tables/adult.csv and tables/avazu.csv.
"""

import json
import os
import sys
from pathlib import Path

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
    "Generated pairs": ("Table", {"path": GENERATED, "label": "clicked"}),
}
PEERS = {"Logistic regression": "logistic", "myFM": "myfm_gibbs", "CatBoost": "catboost_trees"}
CONFIGS = {
    "MovieLens, ids": ["fm"],
    "MovieLens, context": ["fm_context", "deepfm_context", "bayesian_fm_context"],
    "Criteo, 28k rows": ["deepfm_criteo", "deepfm_criteo_classic"],
}


def report(data, model, run, *words):
    if len(sys.argv) == 1 or any(word in f"{data} {model}" for word in sys.argv[1:]):
        results = run(*words)
        first, second = ("rmse", "mae") if "rmse" in results[0] else ("auroc", "bce")
        figures = (spread([each[name] for each in results], "{:.4f}") for name in (first, second))
        row(data, model, *figures)


def with_our_features(name, kind, settings, history="{}"):
    ours("hand_over_table", WORK, kind, json.dumps(settings, default=str), history)
    return peer(name, WORK, SEEDS)


def tuned(*options):
    """With the settings that 30 trials of `tune` find."""
    places = f"--trainer.default_root_dir={WORK}/runs", f"--output={WORK}/tuned.yaml"
    ours("watched", "tune", *options, *places)
    return ours("measure", WORK, SEEDS, "--config", WORK / "tuned.yaml")


def config(name):
    return "--config", HERE.parent / f"configs/{name}.yaml"


if __name__ == "__main__":
    WORK.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(interacting_table(), GENERATED)
    measure = "measure", WORK, SEEDS
    header("Data", "Model", "Test AUROC", "Log loss")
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
    header("Data", "Model", "Test RMSE", "MAE")
    options = f"--data.root={FOLDER}", "--data.task=regression", "--data.fold=1"
    name = "bayesian_fm_context"
    report("MovieLens, fold 1", f"{name}.yaml", ours, *measure, *config(name), *options)
