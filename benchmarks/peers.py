"""The peers' side of the benchmarks. It runs in their environment, and prints one JSON line.

They get input that is already encoded, and only their training loop is timed.
"""

import json
import os
import pickle
import re
import subprocess
import sys
import time
import timeit
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score

THREADS = int(os.environ["OMP_NUM_THREADS"])
RANK, BATCH, HIDDEN, DROPOUT = 16, 4096, (400, 400, 400), 0.1
COUNTS, CATEGORIES = [f"I{i}" for i in range(1, 14)], [f"C{i}" for i in range(1, 27)]


def xlearn_once(work, rate, penalty, epochs):
    """In a process of its own, since it prints its times from C++."""
    import xlearn

    model = xlearn.create_fm()
    model.setTrain(f"{work}/train.svm")
    model.setValidate(f"{work}/val.svm")
    model.setTest(f"{work}/test.svm")
    model.disableNorm()
    model.disableEarlyStop()
    settings = {"task": "binary", "metric": "auc", "k": RANK, "nthread": THREADS}
    settings |= {"lr": float(rate), "lambda": float(penalty), "epoch": int(epochs)}
    model.fit(settings, f"{work}/xlearn.model")
    model.predict(f"{work}/xlearn.model", f"{work}/xlearn.out")


def xlearn_fm(work, rate, penalty, epochs):
    """Its own figures for each epoch: the training time, which leaves validation out, and AUC."""
    command = [sys.executable, __file__, "xlearn_once", work, rate, penalty, epochs]
    printed = subprocess.check_output(command, text=True)
    lines = [re.sub(r"\x1b\[\d+m", "", line) for line in printed.splitlines() if "%" in line]
    rows = [[float(word) for word in line.split()[-2:]] for line in lines]
    scores = np.loadtxt(f"{work}/xlearn.out")
    return {
        "val": [auroc for auroc, _ in rows],
        "seconds": [seconds for _, seconds in rows],
        "auroc": roc_auc_score(np.load(f"{work}/encoded.npz")["test_y"], scores),
    }


def xlearn_whole(work, rate, penalty, epochs):
    """From the text files to trained weights. With 0 epochs, it stops early by itself."""
    import xlearn

    for name in ("train", "val"):
        Path(f"{work}/{name}.svm.bin").unlink(missing_ok=True)  # Cached by an earlier run.
    start, model = time.perf_counter(), xlearn.create_fm()
    model.setTrain(f"{work}/train.svm")
    model.setValidate(f"{work}/val.svm")
    model.disableNorm()
    settings = {"task": "binary", "metric": "auc", "k": RANK, "nthread": THREADS}
    settings |= {"lr": float(rate), "lambda": float(penalty), "epoch": int(epochs) or 10}
    model.fit(settings, f"{work}/xlearn.model")
    seconds = time.perf_counter() - start
    model.setTest(f"{work}/test.svm")
    model.predict(f"{work}/xlearn.model", f"{work}/xlearn.out")
    labels, scores = np.load(f"{work}/encoded.npz")["test_y"], np.loadtxt(f"{work}/xlearn.out")
    return {"seconds": seconds, "auroc": roc_auc_score(labels, scores)}


def deep_model(name, sizes):
    """The model, and a function from a batch of indices to scores."""
    import torch

    names = [f"f{i}" for i in range(len(sizes))]
    if name == "torchfm":
        np.long = np.int64
        from torchfm.model.dfm import DeepFactorizationMachineModel

        model = DeepFactorizationMachineModel(sizes, RANK, HIDDEN, DROPOUT)
        torch.nn.init.zeros_(model.linear.fc.weight)
        return model, model
    if name == "DeepCTR-Torch":
        with mock.patch("requests.get"), mock.patch("threading.Thread.start"):  # It calls out.
            from deepctr_torch.inputs import SparseFeat
            from deepctr_torch.models import DeepFM

        columns = [SparseFeat(n, size, RANK) for n, size in zip(names, sizes, strict=True)]
        model = DeepFM(columns, columns, dnn_hidden_units=HIDDEN, dnn_dropout=DROPOUT)
        return model, lambda x: model(x.float())[:, 0]
    from torch_rechub.basic.features import SparseFeature
    from torch_rechub.models.ranking import DeepFM

    columns = [SparseFeature(n, size, RANK) for n, size in zip(names, sizes, strict=True)]
    model = DeepFM(columns, columns, {"dims": HIDDEN, "dropout": DROPOUT, "activation": "relu"})
    return model, lambda x: model(dict(zip(names, x.T, strict=True)))


def deepfm(work, name):
    """One epoch in a bare loop over slices, which is faster than the peers' own loops."""
    import torch

    data = {key: torch.from_numpy(value) for key, value in np.load(f"{work}/encoded.npz").items()}
    x, test_x = ((data[f"{part}_x"] - data["offsets"]).long() for part in ("train", "test"))
    model, score = deep_model(name, data["sizes"].tolist())
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    start = time.perf_counter()
    for rows in torch.randperm(len(x)).split(BATCH):
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy(score(x[rows]), data["train_y"][rows]).backward()
        optimizer.step()
    seconds = time.perf_counter() - start
    model.eval()
    with torch.no_grad():
        scores = torch.cat([score(rows) for rows in test_x.split(BATCH)])
    return {"seconds": seconds, "auroc": roc_auc_score(data["test_y"], scores)}


def deepctr_row(size):
    """Seconds for DeepCTR-Torch's `predict` on one row that is already encoded."""
    model, _ = deep_model("DeepCTR-Torch", [int(size)] * 39)
    row = {f"f{i}": np.array([1]) for i in range(39)}
    return {
        "seconds": float(np.median(timeit.repeat(lambda: model.predict(row), number=1, repeat=200)))
    }


def read_log(path):
    frame = pd.read_csv(path, sep="\t", names=["label", *COUNTS, *CATEGORIES])
    frame[CATEGORIES] = frame[CATEGORIES].fillna("")
    frame[COUNTS] = np.floor(np.log2(frame[COUNTS] + 2)).fillna(-1)
    return frame


def encode(path):
    from sklearn.preprocessing import LabelEncoder

    start = time.perf_counter()
    frame = read_log(path)
    np.stack([LabelEncoder().fit_transform(frame[name]) for name in COUNTS + CATEGORIES], 1)
    return {"seconds": time.perf_counter() - start}


def predict(path, output):
    import torch

    np.long = np.int64
    from torchfm.model.fm import FactorizationMachineModel

    frame = read_log(path)
    seen = {name: frame[name].value_counts() for name in COUNTS + CATEGORIES}
    known = {
        name: {value: i for i, value in enumerate(n.index[n > 1], 1)} for name, n in seen.items()
    }
    model = FactorizationMachineModel([len(each) + 1 for each in known.values()], RANK).eval()
    start = time.perf_counter()
    frame = read_log(path)
    columns = [frame[name].map(each).fillna(0).to_numpy(np.int64) for name, each in known.items()]
    with torch.no_grad():
        scores = torch.cat([model(x) for x in torch.from_numpy(np.stack(columns, 1)).split(BATCH)])
    pd.DataFrame({"score": scores}).to_csv(Path(output), index=False)
    return {"seconds": time.perf_counter() - start}


def table(work):
    """What was handed over. The peers train on the training and the validation rows."""
    handed = pickle.loads(Path(work, "table.pickle").read_bytes())
    train, val, _ = handed["sizes"]
    return handed, handed["labels"], slice(0, train + val), slice(train + val, None)


def judged(labels, scores, start):
    figures = {"auroc": roc_auc_score(labels, scores), "bce": log_loss(labels, scores)}
    return figures | {"cpu": time.process_time() - start}


def logistic(work, _seeds):
    from scipy import sparse
    from sklearn.linear_model import LogisticRegression

    handed, y, both, test = table(work)
    x = sparse.hstack([matrix[rows] for rows, matrix, _ in handed["blocks"]], "csr")
    train, start = slice(0, handed["sizes"][0]), time.process_time()
    val = slice(train.stop, both.stop)

    def scores(c, fit, scored):
        return (
            LogisticRegression(C=c, max_iter=500).fit(x[fit], y[fit]).predict_proba(x[scored])[:, 1]
        )

    best = min((0.03, 0.1, 0.3, 1, 3), key=lambda c: log_loss(y[val], scores(c, train, val)))
    return [judged(y[test], scores(best, both, test), start)]


def myfm_gibbs(work, seeds):
    """Rank 10, 200 sweeps, a prior for each field, and relation blocks, which are its fast path."""
    import myfm

    handed, y, both, test = table(work)
    groups = np.concatenate([groups for _, _, groups in handed["blocks"]]).tolist()

    def blocks(part):
        return [
            myfm.RelationBlock(rows[part].tolist(), x.astype(float))
            for rows, x, _ in handed["blocks"]
        ]

    results = []
    for seed in range(int(seeds)):
        start, cpu, model = (
            time.perf_counter(),
            time.process_time(),
            myfm.MyFMClassifier(rank=10, random_seed=seed),
        )
        model.fit(None, y[both], blocks(both), n_iter=200, n_kept_samples=185, grouping=groups)
        seconds = time.perf_counter() - start
        results.append(
            judged(y[test], model.predict_proba(None, blocks(test)), cpu) | {"seconds": seconds}
        )
    return results


def catboost_trees(work, _seeds):
    """At its defaults, and with one seed, since it takes longer than all the others."""
    from catboost import CatBoostClassifier

    handed, y, both, test = table(work)
    x = pd.DataFrame(handed["raw"])
    settings = {
        "cat_features": list(x.select_dtypes(object)),
        "thread_count": THREADS,
        "verbose": 0,
    }
    start, model = time.process_time(), CatBoostClassifier(allow_writing_files=False, **settings)
    return [judged(y[test], model.fit(x[both], y[both]).predict_proba(x[test])[:, 1], start)]


def lightgbm_trees(work, _seeds):
    """Rate 0.03 and 70% of the columns. It stops early on the validation rows, then takes all."""
    import lightgbm

    handed, y, both, test = table(work)
    x = pd.DataFrame(handed["raw"]).set_axis(map(str, range(len(handed["raw"]))), axis=1)
    x = x.astype(dict.fromkeys(x.select_dtypes(object), "category"))
    train, start = slice(0, handed["sizes"][0]), time.process_time()
    val = slice(train.stop, both.stop)
    settings = {"learning_rate": 0.03, "colsample_bytree": 0.7, "n_jobs": THREADS, "verbose": -1}
    stopping = {"eval_set": [(x[val], y[val])], "callbacks": [lightgbm.early_stopping(100)]}
    first = lightgbm.LGBMClassifier(n_estimators=5000, **settings).fit(
        x[train], y[train], **stopping
    )
    model = lightgbm.LGBMClassifier(n_estimators=first.best_iteration_, **settings)
    return [judged(y[test], model.fit(x[both], y[both]).predict_proba(x[test])[:, 1], start)]


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
