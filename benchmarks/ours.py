"""Our side of the benchmarks: one job in a fresh process, which prints one JSON line.

Training goes through the real command line, with its TensorBoard logging and checkpoints.
"""

import json
import math
import pickle
import shutil
import sys
import threading
import time
import timeit
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from lightning import Callback, Trainer
from scipy import sparse
from sklearn.metrics import roc_auc_score

import fm_lightning
from fm_lightning import FM, Criteo, DeepFM, Predictor, Table
from fm_lightning.bayes import design as designs
from fm_lightning.cli.main import main
from fm_lightning.data.cache import cache_root
from fm_lightning.datasets.criteo import CATEGORIES, COLUMNS
from fm_lightning.features.parsing import as_ids, as_numbers
from fm_lightning.training.sampling import prior_runs
from fm_lightning.training.steppers import Step, Stepper

EPOCHS = []


class Clock(Callback):
    """Each epoch's seconds, up to its validation. Logging its last steps waits for any GPU."""

    def on_train_epoch_start(self, *_):
        EPOCHS.append(0.0)
        self.start = time.perf_counter()

    def on_validation_start(self, trainer, _):
        if trainer.state.fn == "fit":
            EPOCHS[-1] += time.perf_counter() - self.start


class WithSaving(Clock):
    """Each epoch's seconds with its saving, which follows a validation's last callback."""

    def on_validation_end(self, *_):
        self.start = time.perf_counter()

    def on_train_epoch_start(self, *_):
        WithSaving.on_fit_end(self)
        super().on_train_epoch_start()

    def on_fit_end(self, *_):
        if EPOCHS:
            EPOCHS[-1] += time.perf_counter() - self.start


class Saved(Callback):
    """When training has ended and its checkpoints are on the disk."""

    def on_fit_end(self, *_):
        Saved.at = time.perf_counter()


class Idle(Stepper):
    """A step that does nothing, which leaves the loop around it."""

    def __init__(self, _table, _task, batch_size, *_):
        self.batch_size = batch_size

    def step(self, batch):
        raw = torch.from_numpy(
            batch.indices.numpy()[:, 0].astype("f") / 1000
        )  # Outputs that vary, for the metrics.
        batches = len(raw) / self.batch_size
        return Step(raw, batch.labels, None, torch.zeros(math.ceil(batches)), None, batches)


class Whole(Callback):
    def on_fit_start(self, *_):
        self.start = time.perf_counter()

    def on_fit_end(self, *_):
        EPOCHS.append(time.perf_counter() - self.start)


def fit(
    work,
    *options,
    clock=(f"--trainer.callbacks={__name__}.Clock", "--trainer.val_check_interval=1.0"),
):
    """After one step that loads the kernels, which is start-up, like the imports."""
    root, options = Path(work, "runs", str(time.time_ns())), ["--final=false", *options]
    warm_up = ["--trainer.limit_train_batches", "1", "--trainer.max_epochs", "1"]
    main(["fit", "--name", "warm-up", "--trainer.default_root_dir", str(root), *options, *warm_up])
    main(["fit", "--name", "run", "--trainer.default_root_dir", str(root), *clock, *options])
    figures = json.loads((root / "run/version_0/metrics.json").read_text())
    best = str(root / "run/version_0/checkpoints/best.ckpt")
    return {
        "seconds": EPOCHS,
        "auroc": figures["test/auroc"],
        "val": figures["val/auroc"],
        "best": best,
    }


def fit_and_save(work, *options):
    """It validates, and so saves, as often as a user's run does."""
    return fit(work, *options, clock=[f"--trainer.callbacks={__name__}.WithSaving"])


def empty_loop(work):
    """Rows a second of shuffling, gathering, Lightning, the metrics and TensorBoard."""
    rng, rows = np.random.default_rng(0), 4_000_000
    frame = pd.DataFrame({name: rng.integers(0, 1000, rows) for name in ("a_id", "b_id")})
    data = Table(frame.assign(y=rng.integers(0, 2, rows)), "y")
    options = {"default_root_dir": f"{work}/runs", "val_check_interval": 1.0, "max_epochs": 6}
    with mock.patch("fm_lightning.models.descent.FusedStepper", Idle):
        model = FM(16, 0.02, 1e-5, 1e-4)
        fm_lightning.fit(model, data, patience=None, final=False, callbacks=Clock(), **options)
    return [data.sizes[0] / seconds for seconds in EPOCHS[1:]]


def lists(work):
    """Seconds of a default fit on 100,000 lists of 3 items, and with each 1,000th 1,999 long."""
    rng = np.random.default_rng(0)
    short = np.array(
        ["|".join(map(str, row)) for row in rng.integers(0, 5000, (100_000, 3))], object
    )
    long = short.copy()
    long[::1000] = "|".join(map(str, range(1999)))
    labels, seconds = rng.integers(0, 2, len(short)), []
    for cells in (short, *[short, long] * 3):
        data, start = Table(pd.DataFrame({"history": cells, "y": labels}), "y"), time.perf_counter()
        fm_lightning.fit(FM(), data, default_root_dir=f"{work}/runs")
        seconds.append(time.perf_counter() - start)
    return list(zip(seconds[1::2], seconds[2::2], strict=True))


def wide(work):
    """The share of a default fit on 10,000 rows of 900 fields that its curves and plots take."""
    rng, seconds = np.random.default_rng(0), []
    frame = pd.DataFrame(rng.integers(0, 10, (10_000, 901))).add_prefix("c")
    frame["c0"] = frame.c0 > frame.c1
    for rows, logger in ((frame.iloc[:99, :9], None), (frame, None), (frame, False)):
        start, options = time.perf_counter(), {"default_root_dir": f"{work}/runs", "logger": logger}
        fm_lightning.fit(FM(), Table(rows, "c0"), **options)
        seconds.append(time.perf_counter() - start)
    return 1 - seconds[2] / seconds[1]


def whole(work, path, *options):
    """The command at its defaults. The caller times the process."""
    root = Path(work, "runs", str(time.time_ns()))
    data = "--data=Criteo", f"--data.path={path}", f"--trainer.default_root_dir={root}"
    main(["fit", "--model=FM", *data, "--trainer.accelerator=cpu", "--name=run", *options])
    return {"auroc": json.loads((root / "run/version_0/metrics.json").read_text())["test/auroc"]}


def from_libsvm(work, extent, *options):
    """The `whole` fit has the test rows, the test and the plots. A small fit loads the kernels.

    To the `weights` is what xLearn's time has: reading two files, training, validating and saving.
    """
    with Path(work, "test.svm").open() as rows:
        Path(work, "small.svm").write_text("".join(islice(rows, 500)))
    root = Path(work, "runs", str(time.time_ns()))
    given = "fit", "--model=FM", "--data=LibSVM", "--final=false", "--name=run", *options
    given += "--trainer.accelerator=cpu", f"--trainer.default_root_dir={root}"
    main([*given, f"--data.path={work}/small.svm", "--trainer.max_epochs=1"])
    test = "test" if extent == "whole" else "small"
    files = f"--data.val_path={work}/val.svm", f"--data.test_path={work}/{test}.svm"
    start = time.perf_counter()
    main([*given, f"--data.path={work}/train.svm", *files, "--trainer.callbacks=__main__.Saved"])
    seconds = (time.perf_counter() if extent == "whole" else Saved.at) - start
    predictor = Predictor.load(root / "run/version_1/checkpoints/best.ckpt")
    labels = np.load(f"{work}/encoded.npz")["test_y"]
    auroc = roc_auc_score(labels, predictor.predict(f"{work}/test.svm"))
    return {"seconds": seconds, "auroc": auroc}


def as_parquet(path, work):
    """The log as one file, and as folders of 10 and of 100 parts."""
    table = pa.table(pd.read_csv(path, sep="\t", names=COLUMNS))
    pq.write_table(table, f"{work}/one.parquet")
    for count in (10, 100):
        (folder := Path(work, f"parts-{count}")).mkdir(exist_ok=True)
        for at, batch in enumerate(table.combine_chunks().to_batches(len(table) // count)):
            pq.write_table(pa.table(batch), folder / f"part-{at}.parquet")


def encode_table(path):
    start = time.perf_counter()
    data = Table(path, "label")
    data.encoded(data.encoder)
    return {"seconds": time.perf_counter() - start}


def encode(path):
    start = time.perf_counter()
    data = Criteo(path)
    data.encoded(data.encoder)
    return {"seconds": time.perf_counter() - start}


def predict(checkpoint, path, output):
    predictor = Predictor.load(checkpoint)
    start = time.perf_counter()
    predictor.write_scores(path, output)
    return {"seconds": time.perf_counter() - start}


def hand_over(path, work):
    """Write our indices for the peers, so that all models see the same features and rows."""
    data = Criteo(path)
    sizes = [field.size for field in data.encoder.fields.values()]
    arrays = {"offsets": data.encoder.offsets, "sizes": sizes}
    for name, rows in zip(("train", "val", "test"), data.encoded(data.encoder).splits, strict=True):
        arrays |= {f"{name}_x": rows.indices.numpy(), f"{name}_y": rows.labels.numpy()}
        table = np.column_stack([rows.labels.int(), rows.indices])
        np.savetxt(f"{work}/{name}.svm", table, "%d" + " %d:1" * len(sizes))
    np.savez(f"{work}/encoded.npz", **arrays)
    np.save(f"{work}/splits.npy", data.splits)
    return {"rows": data.sizes[0], "features": data.encoder.size}


def shapes(work):
    """Rows a second through a plain Trainer, one change at a time from the first shape."""

    def speed(fields=39, size=6000, rank=16, batch=4096, items=0, kind="categorical"):
        rng, rows = np.random.default_rng(0), 400_000
        frame = pd.DataFrame({f"f{i}": rng.zipf(1.15, rows) % size for i in range(fields)})
        settings = {"kind": kind} | ({"buckets": size} if kind == "hashed" else {})
        specs = dict.fromkeys(frame, settings)
        if items:
            frame["tags"] = [rng.integers(0, 1000, n) for n in rng.integers(1, items + 1, rows)]
        data = Table(frame.assign(y=rng.integers(0, 2, rows)), "y", fields=specs, batch_size=batch)
        trainer = Trainer(
            accelerator="cpu",
            max_epochs=4,
            callbacks=Clock(),
            default_root_dir=work,
            enable_checkpointing=False,
            num_sanity_val_steps=0,
        )
        trainer.fit(FM(rank, 0.02, 1e-5, 1e-4), data)
        return data.sizes[0] / np.median(EPOCHS[-3:])

    return {
        "39 fields, rank 16, batch 4,096": speed(),
        "2 fields": speed(fields=2),
        "100 fields": speed(fields=100),
        "rank 4": speed(rank=4),
        "rank 10": speed(rank=10),
        "rank 64": speed(rank=64),
        "with a list of 1 to 20 items": speed(items=20),
        "batch 256": speed(batch=256),
        "10M features": speed(size=256_410, kind="hashed"),
    }


def measure(work, seeds, *options):
    """The test figures and the seconds of `Trainer.fit`, for each seed."""
    root, results = Path(work, "runs", str(time.time_ns())), []
    options = ["--final=false", *options, "--name", "run", "--trainer.default_root_dir", str(root)]
    for seed in range(int(seeds)):
        start, before = time.process_time(), len(EPOCHS)
        main(
            ["fit", *options, f"--seed_everything={seed}", f"--trainer.callbacks={__name__}.Whole"]
        )
        times = {"seconds": EPOCHS[before], "cpu": time.process_time() - start}
        figures = json.loads((root / f"run/version_{seed}/metrics.json").read_text())
        results.append({k[5:]: v for k, v in figures.items() if k[:5] == "test/"} | times)
        if "--final=true" in options:
            shutil.rmtree(cache_root())
    return results


def measure_whole(work, seeds, *options):
    """With all that a user waits for: reading, plots and the final weights.

    One step before them does the remaining imports, and loads the kernels.
    """
    measure(work, 1, *options, "--trainer.max_steps=1")
    shutil.rmtree(cache_root())
    return measure(work, seeds, *options, "--final=true")


def hand_over_table(work, kind, settings, history):
    """Our features as sparse matrices and in blocks, and the raw columns, for the peers."""
    data = getattr(fm_lightning, kind)(**json.loads(settings))
    encoder, rows = data.encoder, data.encoded(data.encoder).splits
    names = list(encoder.fields)
    pairs = [(names.index(a), names.index(b)) for a, b in json.loads(history).items()]
    known, history = sum(data.sizes[:2]), designs._history

    def without_test_rows(*fields):
        return history(*(each._replace(entities=each.entities[:known]) for each in fields))

    with mock.patch.object(designs, "_history", without_test_rows):
        design = designs.Design(rows, encoder.sizes, pairs, levels=prior_runs(encoder))
    groups = np.arange(len(design.group_sizes)).repeat(design.group_sizes)
    held = np.concatenate([block.columns for block in design.blocks])
    groups[held] = np.unique(groups[held], return_inverse=True)[1]  # myFM takes no empty group.
    blocks = [
        (b.entities, sparse.csc_matrix((b.amounts, b.holders, b.starts)).tocsr(), groups[b.columns])
        for b in design.blocks
    ]
    order, raw = np.argsort(data.splits, kind="stable"), {}
    for name, field in encoder.fields.items():
        if name.endswith("_id") and name[:-3] in encoder.fields:  # A second field of one column.
            continue
        column = (
            field.keys(data.chunks[0]) if hasattr(field, "keys") else data.chunks[0][field.column]
        )
        numeric = field.kind == "bucketed" or name == "day"
        values = (
            as_numbers(column) if numeric else as_ids(column.values).to_numpy(zero_copy_only=False)
        )
        raw[name] = values[column.codes][order]
    handed = {"blocks": blocks, "raw": raw, "labels": design.labels, "sizes": data.sizes}
    Path(work, "table.pickle").write_bytes(pickle.dumps(handed))


def one_row(path, work, min_count):
    """Seconds for one raw row through a DeepFM like the peer's, by ONNX Runtime and by Python."""
    import onnxruntime

    model = DeepFM(16, 0.02, 0, 0, [400, 400, 400])
    Trainer(accelerator="cpu", max_steps=1, logger=False, enable_checkpointing=False).fit(
        model, Criteo(path, min_count=int(min_count))
    )
    predictor = Predictor(model)
    predictor.export(f"{work}/model.onnx")
    session = onnxruntime.InferenceSession(f"{work}/model.onnx")
    frame = pd.read_csv(
        path, sep="\t", names=COLUMNS, nrows=1, dtype=dict.fromkeys(CATEGORIES, str)
    )
    row = {
        name: frame[name].fillna("").to_numpy(object)
        if name in CATEGORIES
        else frame[name].to_numpy(float)
        for name in predictor.columns
    }
    calls = {"onnx": lambda: session.run(None, row), "python": lambda: predictor.predict(frame)}
    seconds = {
        k: float(np.median(timeit.repeat(call, number=1, repeat=200))) for k, call in calls.items()
    }
    return seconds | {"features": model.encoder.size}


def top_ten():
    """1,000 users over 100,000 items. Scoring every pair is timed for 20 users, and scaled up."""
    rng, count = np.random.default_rng(0), 100_000
    items = pd.DataFrame({"item": range(count), "brand": rng.integers(0, 50, count)})
    users = pd.DataFrame({"user": range(1000), "device": rng.integers(0, 5, 1000)})
    log = users.sample(4 * count, replace=True, ignore_index=True).join(
        pd.concat([items] * 4, ignore_index=True)
    )
    model = FM(16, 0.05, 1e-6, 1e-6)
    Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False).fit(
        model, Table(log.assign(y=rng.integers(0, 2, len(log))), "y")
    )
    predictor, pairs = Predictor(model), users[:20].merge(items, how="cross")
    calls = {
        "recommend": lambda: predictor.recommend(users, items),
        "every pair": lambda: predictor.predict(pairs),
    }
    seconds = {name: min(timeit.repeat(call, number=1, repeat=2)) for name, call in calls.items()}
    return seconds | {"every pair": 50 * seconds["every pair"]}


def watched(*command):
    """A command's seconds and peak memory, leaving out pages that are backed by files (Linux)."""
    peak = [0]

    def watch():
        while True:
            status = Path("/proc/self/status").read_text()
            peak[0] = max(peak[0], int(status.split("RssAnon:")[1].split()[0]))
            time.sleep(0.01)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    main(command)
    return {"seconds": time.perf_counter() - start, "megabytes": peak[0] / 1024}


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
