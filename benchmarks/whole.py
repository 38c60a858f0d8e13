"""The peers' whole way from the raw log to a saved, tested model. It prints one JSON line.

Each gets the preparation that it needs, our split of the rows, and early stopping on the
validation rows. The caller times the process, imports and all.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from peers import CATEGORIES, COUNTS, RANK, THREADS
from sklearn.metrics import log_loss, roc_auc_score

NAMES = ["label", *COUNTS, *CATEGORIES]


def read(path, work):
    frame = pd.read_csv(path, sep="\t", names=NAMES, engine="pyarrow")
    splits = np.load(f"{work}/splits.npy")
    return frame, [splits == each for each in range(3)]


def as_codes(column, train):
    """From 1 up for the values that two training rows have, and 0 for the others."""
    codes, _ = pd.factorize(column, use_na_sentinel=False)
    kept = np.bincount(codes[train], minlength=codes.max() + 1) > 1
    return (kept.cumsum() * kept)[codes]


def as_indices(frame, train):
    """One index for each field, with counts in octaves."""
    columns = [np.floor(np.log2(frame[name] + 2)) for name in COUNTS]
    codes = np.stack([as_codes(each, train) for each in (*columns, *map(frame.get, CATEGORIES))], 1)
    sizes = codes.max(0) + 1
    return codes + sizes.cumsum() - sizes


def write_lines(path, heads, indices, suffix):
    """With Arrow, which is many times as fast as NumPy or pandas at this."""
    import pyarrow as pa
    import pyarrow.compute as pc

    cells = [pa.array(each).cast(pa.string()) for each in indices.T.copy()]
    features = pc.binary_join_element_wise(*cells, f"{suffix} ")
    lines = pc.binary_join_element_wise(pa.array(heads), " ", features, f"{suffix}\n", "")
    ends = np.frombuffer(lines.buffers()[1], np.int32)
    Path(path).write_bytes(lines.buffers()[2][: ends[len(lines)]])


def with_xlearn(path, work, rate, penalty):
    """With the settings that did best on the validation rows, whose search is not timed."""
    import xlearn

    frame, parts = read(path, work)
    indices, labels = as_indices(frame, parts[0]), frame.label.to_numpy()
    files = [f"{work}/whole-{name}.svm" for name in ("train", "val", "test")]
    for file, rows in zip(files, parts, strict=True):
        Path(f"{file}.bin").unlink(missing_ok=True)  # What xLearn has cached of an earlier run.
        write_lines(file, np.where(labels[rows], "1", "0"), indices[rows], ":1")
    model = xlearn.create_fm()
    model.setTrain(files[0])
    model.setValidate(files[1])
    model.setTest(files[2])
    model.disableNorm()
    settings = {"task": "binary", "metric": "auc", "k": RANK, "nthread": THREADS}
    model.fit(settings | {"lr": float(rate), "lambda": float(penalty)}, f"{work}/whole.model")
    model.predict(f"{work}/whole.model", f"{work}/whole.out")
    return labels[parts[2]], np.loadtxt(f"{work}/whole.out")


def with_lightgbm(path, work):
    """At its defaults, with its own handling of categories."""
    import lightgbm

    frame, (train, val, test) = read(path, work)
    columns = [frame[name] for name in COUNTS] + [as_codes(frame[n], train) for n in CATEGORIES]
    x, y = np.stack(columns, 1, dtype=np.float32), frame.label.to_numpy()
    rows = lightgbm.Dataset(x[train], y[train], categorical_feature=list(range(13, 39)))
    model = lightgbm.train(
        {"objective": "binary", "num_threads": THREADS, "verbose": -1},
        rows,
        valid_sets=[rows.create_valid(x[val], y[val])],
        callbacks=[lightgbm.early_stopping(10, verbose=False)],
    )
    model.save_model(f"{work}/whole.model")
    return y[test], model.predict(x[test])


def with_vowpal_wabbit(path, work):
    """Logistic regression in one pass, at the best of three rates on the validation rows."""
    frame, parts = read(path, work)
    indices, labels = as_indices(frame, parts[0]), frame.label.to_numpy()
    for name, rows in zip(("train", "val", "test"), parts, strict=True):
        write_lines(f"{work}/{name}.vw", np.where(labels[rows], "1 |", "-1 |"), indices[rows], "")

    def run(options):
        subprocess.run(
            [sys.executable, "-m", "vowpalwabbit", "--quiet", *options.split()],
            check=True,
            cwd=work,
        )

    def scores(name, rate):
        run(f"-t -i {rate}.vwm -d {name}.vw -p whole.out")
        return np.loadtxt(f"{work}/whole.out")

    def loss(rate):
        run(f"-d train.vw -f {rate}.vwm -l {rate} --loss_function logistic --link logistic")
        return log_loss(labels[parts[1]], scores("val", rate))

    return labels[parts[2]], scores("test", min((0.5, 0.15, 0.05), key=loss))


if __name__ == "__main__":
    print("\n" + json.dumps({"auroc": roc_auc_score(*globals()[sys.argv[1]](*sys.argv[2:]))}))
