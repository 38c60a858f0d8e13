"""Our side of the benchmarks: one job in a fresh process, which prints one JSON line.

Training goes through the real command line, with its TensorBoard logging and checkpoints.
"""

import json
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
from lightning import Callback, Trainer

from fm_lightning import FM, Criteo, Predictor, Table
from fm_lightning.cli.main import main

EPOCHS = []


class Clock(Callback):
    """Each epoch's seconds, up to its validation."""

    def on_train_epoch_start(self, *_):
        EPOCHS.append(0.0)
        self.start = time.perf_counter()

    def on_validation_start(self, trainer, _):
        if trainer.state.fn == "fit":
            EPOCHS[-1] += time.perf_counter() - self.start


def fit(work, *options):
    """After one step that loads the kernels, which is start-up, like the imports."""
    root = Path(work, "runs", str(time.time_ns()))
    clock = ["--trainer.callbacks", f"{__name__}.Clock", "--trainer.val_check_interval", "1.0"]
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
    for name, rows in zip(("train", "val", "test"), data.encoded(data.encoder).parts, strict=True):
        arrays |= {f"{name}_x": rows.indices.numpy(), f"{name}_y": rows.labels.numpy()}
        table = np.column_stack([rows.labels.int(), rows.indices])
        np.savetxt(f"{work}/{name}.svm", table, "%d" + " %d:1" * len(sizes))
    np.savez(f"{work}/encoded.npz", **arrays)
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
