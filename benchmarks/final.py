"""`make final`: final.ckpt against best.ckpt, on a quarter of the rows, kept out of the file.

python benchmarks/final.py [WORD ...]

The data sets are those of accuracy.py, each as a `Table`. With words, only those that have one.
"""

import contextlib
import io
import sys
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from accuracy import FOLDER, SEEDS
from harness import header, row, spread
from pairs import interacting_table
from sklearn.metrics import log_loss, roc_auc_score

from fm_lightning import FM, BayesianFM, DeepFM, MovieLens, Predictor, Table, fit
from fm_lightning.datasets.criteo import COLUMNS


def movielens(context):
    (chunk,) = MovieLens(str(FOLDER), context=context).chunks
    frame = chunk.table.select(chunk.names).to_pandas().astype(str)
    left_out = ["title"] if context else ["timestamp"]
    return frame.drop(columns=[*left_out, "rating"]), frame.rating.astype(int) >= 3


def file(name, label, click, **options):
    frame = pd.read_csv(FOLDER / name, dtype=str, **options)
    return frame.drop(columns=label), frame[label] == click


def generated():
    frame = interacting_table().to_pandas()
    return frame.drop(columns="clicked"), frame.clicked == 1


DATA = {
    "MovieLens, ids": lambda: movielens(context=False),
    "MovieLens, context": lambda: movielens(context=True),
    "Criteo, 28k rows": lambda: file(
        "criteo/criteo-28k.txt", "label", "1", sep="\t", names=COLUMNS
    ),
    "Adult": lambda: file("tables/adult.csv", "income", ">50K"),
    "Avazu, 10k rows": lambda: file("tables/avazu.csv", "click", "1"),
    "Generated pairs": generated,
}


def gains(model, data, fresh, labels, seed):
    """How much higher the final weights' AUROC is, and how much lower their log loss."""
    with TemporaryDirectory() as root, contextlib.redirect_stdout(io.StringIO()):
        run = fit(model, data, seed_everything=seed, default_root_dir=root, logger=False)
        best, final = (Predictor.load(path).predict(fresh) for path in (run.best, run.final))
    auroc = roc_auc_score(labels, final) - roc_auc_score(labels, best)
    return auroc, log_loss(labels, best) - log_loss(labels, final)


if __name__ == "__main__":
    header("Data", "Model", "Gain in AUROC", "Fall in log loss")
    for name, read in DATA.items():
        if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
            continue
        try:
            frame, labels = read()
        except FileNotFoundError:
            continue
        out = np.random.default_rng(1).random(len(frame)) < 0.25
        for kind in (FM, DeepFM, BayesianFM):
            data = Table(frame.assign(clicked=labels)[~out], "clicked")
            results = [gains(kind(), data, frame[out], labels[out], seed) for seed in range(SEEDS)]
            row(
                name,
                kind.__name__,
                *(spread(each, "{:.4f}") for each in zip(*results, strict=True)),
            )
