"""`make sweep`: the models at their defaults on generated tables of every shape.

python benchmarks/sweep.py [TABLES]

Each fit goes through the command line. Its best and its final weights are judged on fresh rows of
the same generator. It prints the worst, and exits with 1 if any is past a limit.
"""

import contextlib
import io
import math
import multiprocessing
import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from harness import header, row
from scipy.optimize import brentq
from scipy.special import expit

from fm_lightning import Predictor
from fm_lightning.cli.main import main

MODELS = "FM", "DeepFM", "BayesianFM"
FRESH_ROWS = 5000
MOST_CELLS = 3_000_000
"""Rows × columns, so that the largest tables do not take most of the time."""


class Shape(NamedTuple):
    seed: int
    rows: int
    columns: int
    rate: float
    signal: float
    """The standard deviation of the true logit."""
    order: str

    @classmethod
    def drawn(cls, seed):
        rng = np.random.default_rng([seed, 0])

        def between(low, high):
            return math.exp(rng.uniform(math.log(low), math.log(high)))

        rows = round(between(25, 100_000))
        columns = round(between(2, min(200, MOST_CELLS / rows)))
        rate = between(max(0.0005, 2 / rows), 0.5)
        order = rng.choice(["shuffled", "shuffled", "by label", "by a column"])
        return cls(seed, rows, columns, rate, float(rng.choice([0, 0, 0.7, 2])), str(order))


def generate(shape):
    """A table, and fresh rows whose label is their true chance of a click."""
    rng, count = np.random.default_rng([shape.seed, 1]), shape.rows + FRESH_ROWS
    kinds = rng.choice(
        ["id", "category", "flag", "amount"], shape.columns, p=rng.dirichlet([1] * 4)
    )
    cells, effects = zip(*(_column(rng, kind, count) for kind in kinds), strict=True)
    telling = effects[: rng.choice([1, 3, shape.columns])]
    logit = sum(telling) + effects[0] * effects[1] * rng.integers(2)
    logit = shape.signal * (logit - logit.mean()) / (logit.std() or 1)
    chances = expit(logit + brentq(lambda bias: expit(logit + bias).mean() - shape.rate, -60, 60))
    frame = pd.DataFrame({f"c{at}": each for at, each in enumerate(cells)} | {"y": chances})
    table = frame[: shape.rows].assign(y=rng.binomial(1, chances[: shape.rows]))
    if shape.order != "shuffled":
        table = table.sort_values("y" if shape.order == "by label" else "c0", kind="stable")
    return table, frame[shape.rows :]


def _column(rng, kind, count):
    """Its cells, and what each adds to the logit."""
    if kind == "amount":
        logarithms = rng.normal(size=count)
        return np.exp(logarithms + 3).round(2), logarithms
    if kind == "flag":
        size, codes = 2, rng.binomial(1, rng.choice([0.02, 0.2, 0.5]), count)
    elif kind == "category":
        codes = rng.integers(0, size := rng.integers(2, 30), count)
    else:
        codes = rng.zipf(1.2, count) % (size := rng.integers(50, 5000))
    effects = rng.normal(size=size)[codes]
    return (np.char.add("v", codes.astype(str)) if rng.random() < 0.5 else codes), effects


class Result(NamedTuple):
    shape: Shape
    model: str
    clicks: int
    loss: float = math.inf
    """The log loss on fresh rows, over that of the training rows' click rate as a constant."""
    calibration: float = 1
    """The mean score on fresh rows, over the table's click rate."""
    error: str = ""

    @property
    def loss_limit(self):
        return 1.25 if self.shape.rows < 300 or self.clicks < 20 else 1.05

    @property
    def miscalibration(self):
        return max(self.calibration, 1 / self.calibration) if self.clicks >= 20 else 1

    @property
    def passed(self):
        return self.loss <= self.loss_limit and self.miscalibration <= 1.5


def judge(shape):
    """Each model's result; none if the training rows have one class."""
    table, fresh = generate(shape)
    chances, results = fresh.y.to_numpy(), []

    def loss(scores):
        return -np.mean(chances * np.log(scores) + (1 - chances) * np.log1p(-scores))

    with TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        table.to_csv("table.csv", index=False)
        for model in MODELS:
            result = Result(shape, model, int(table.y.sum()))
            if "all have one label" in (error := _fit(model)):
                return []
            if error:
                results.append(result._replace(error=error))
                continue
            for name in ("best", "final"):
                predictor = Predictor.load(f"runs/{model}/version_0/checkpoints/{name}.ckpt")
                scores, constant = predictor.predict(fresh), expit(predictor.model.task.constant)
                figures = loss(scores) / loss(constant), scores.mean() / table.y.mean()
                results.append(Result(shape, f"{model}, {name}", result.clicks, *figures))
    return results


def _fit(model):
    """The error, if there is one."""
    data = "--data Table --data.path table.csv --data.label y --trainer.logger false"
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as said,
    ):
        try:
            main(f"fit --name {model} --model {model} {data}".split())
        except SystemExit:
            return said.getvalue().splitlines()[-1]
    return ""


def show(title, results):
    header(title, "Rows", "Columns", "Clicks", "Signal", "Order", "Loss", "Calibration", "")
    for each in results:
        seed, rows, columns, _, signal, order = each.shape
        figures = f"{each.loss:.3f} of {each.loss_limit}", f"{each.calibration:.2f}"
        verdict = each.error or ("" if each.passed else "past the limit")
        row(
            f"{each.model}, table {seed}",
            rows,
            columns,
            each.clicks,
            signal,
            order,
            *figures,
            verdict,
        )


if __name__ == "__main__":
    start, shapes = time.time(), map(Shape.drawn, range(int(sys.argv[1]) if sys.argv[1:] else 200))
    with TemporaryDirectory() as cache:
        os.environ["FM_LIGHTNING_CACHE"] = str(Path(cache))
        jobs = int(os.environ.get("JOBS", os.cpu_count()))
        with multiprocessing.get_context("spawn").Pool(jobs, torch.set_num_threads, [1]) as pool:
            tables = []
            for table in pool.imap(judge, shapes):
                tables.append(table)
                for each in table:
                    if not each.passed:
                        print(each, file=sys.stderr)
    results = [each for table in tables for each in table]
    show("Highest loss", sorted(results, key=lambda it: (1 - it.loss) / (it.loss_limit - 1))[:10])
    show("Worst calibrated", sorted(results, key=lambda it: -it.miscalibration)[:10])
    failed = sum(not each.passed for each in results)
    seconds = time.time() - start
    print(f"\n{failed} of {len(results)} checkpoints are past a limit, in {seconds:.0f} s.")
    print(f"{tables.count([])} of {len(tables)} tables had training rows of one class.")
    sys.exit(bool(failed))
