"""The peers' side of the benchmarks. It runs in their environment, and prints one JSON line.

They get input that is already encoded, and only their training loop is timed.
"""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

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
    printed = subprocess.check_output(command, env=os.environ | {"USER": "bench"}, text=True)
    lines = [re.sub(r"\x1b\[\d+m", "", line) for line in printed.splitlines() if "%" in line]
    rows = [[float(word) for word in line.split()[-2:]] for line in lines]
    scores = np.loadtxt(f"{work}/xlearn.out")
    return {
        "val": [auroc for auroc, _ in rows],
        "seconds": [seconds for _, seconds in rows],
        "auroc": roc_auc_score(np.load(f"{work}/encoded.npz")["test_y"], scores),
    }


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


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
