"""Generated rows, and helpers that several test files share."""

from functools import cache
from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from fm_lightning.backends.numba.mlp import KernelMLP
from fm_lightning.backends.numba.table import KernelTable
from fm_lightning.batch import Lists, Rows
from fm_lightning.bayes.design import Design
from fm_lightning.bayes.sampler import Sampler
from fm_lightning.features.records import Records
from fm_lightning.models.base import Model
from fm_lightning.models.descent import GradientModel
from fm_lightning.nn.tasks import Binary
from fm_lightning.training.checkpoint import subclasses

CONFIGS = Path(__file__).parent.parent / "configs"
MODELS = [kind for kind in subclasses(Model).values() if kind.__module__.startswith("fm_lightning")]
GRADIENT_MODELS = [kind for kind in MODELS if issubclass(kind, GradientModel)]
BEST = Path("runs/fm_table/version_0/checkpoints/best.ckpt")
TRITON_DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
GENRES = {1: "Action", 5: "Comedy", 8: "Drama", 18: "Western"}


def records(**columns):
    table = pa.table(columns)
    return Records.located(table, "sample, row", np.arange(1, len(table) + 1))


def as_lists(*fields):
    """From each list field's rows of table indices. An item's value is 1/√n, as in a List."""
    lists = [row for rows in zip(*fields, strict=True) for row in rows]
    lengths = torch.tensor(list(map(len, lists)))
    items = torch.tensor([item for each in lists for item in each], dtype=torch.int32)
    starts, stops = lengths.cumsum(0) - lengths, lengths.cumsum(0)
    values = (lengths**-0.5).repeat_interleave(lengths)
    return Lists(items, values, starts.view(-1, len(fields)), stops.view(-1, len(fields)))


def as_matrix(batch, features):
    """The batch as a dense matrix with a column for each feature."""
    values = torch.ones(batch.indices.shape) if batch.values is None else batch.values
    matrix = torch.zeros(len(batch.labels), features).scatter_add(1, batch.indices.long(), values)
    items, values, starts, stops, _ = batch.lists or (None, None, [], [], 0)
    for row, spans in enumerate(zip(starts, stops, strict=True)):
        for start, stop in zip(*spans, strict=True):
            matrix[row].index_add_(0, items[start:stop], values[start:stop])
    return matrix


def trainer(**settings):
    quiet = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return L.Trainer(**quiet | settings)


def fit(kind, data, seed=0, epochs=2, settings=None, **arguments):
    """A trained model and its Trainer."""
    torch.manual_seed(seed)
    model, fitter = kind(**arguments), trainer(max_epochs=epochs, **settings or {})
    fitter.fit(model, data)
    return model, fitter


def compile_other_kernels():
    """All but those that train the table."""
    rows = Rows(torch.zeros(2, 1, dtype=torch.int32), None, labels=torch.arange(2.0))
    Sampler(Design([rows], [1], []), Binary(), [1, 1], 1.0, False, 0).sweep(forget=False)
    KernelTable([1], 1).eval()(rows.as_batch())
    KernelMLP(256, [256], 0)(torch.ones(256, 1, 256, requires_grad=True)).sum().backward()


def assert_same(first, second):
    """Bit for bit."""
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def write_movielens(root, variant, rng, rows=3000):
    """60 users and 40 films, in that variant's layout. Tastes follow a planted model."""
    folder = Path(root) / f"ml-{variant}"
    folder.mkdir(parents=True)
    user, movie = rng.integers(1, 61, rows), rng.integers(1, 41, rows)
    stars = 3 + rng.normal(size=61)[user] + rng.normal(size=41)[movie] + rng.normal(size=rows) / 2
    ratings = pd.DataFrame(
        {
            "userId": user,
            "movieId": movie,
            "rating": stars.round().clip(1, 5).astype(int),
            "timestamp": 880_000_000 + rng.integers(0, 20 * 86400, rows),
        }
    )
    flags = np.zeros((40, 19), int)
    for row in flags:
        row[rng.choice(list(GENRES), rng.integers(1, 4), replace=False)] = 1
    genres = ["|".join(GENRES[i] for i in np.flatnonzero(row)) for row in flags]
    films = [(i, f'Café "{i}": Part, Two ({1990 + i % 5})', genres[i - 1]) for i in range(1, 41)]
    users = [(i, 18 + i, "MF"[i % 2], f"job{i % 4}", "01234") for i in range(1, 61)]

    def write(name, separator, lines):
        text = "".join(separator.join(map(str, line)) + "\n" for line in lines)
        (folder / name).write_bytes(text.encode("latin-1"))

    if variant == "100k":
        write("u.data", "\t", ratings.to_numpy())
        items = [(i, t, f"01-Jan-{1990 + i % 5}", "", "", *flags[i - 1]) for i, t, _ in films]
        write("u.item", "|", [(i, t.replace('"', ""), *rest) for i, t, *rest in items])
        write("u.user", "|", users)
    elif variant == "1m":
        write("ratings.dat", "::", ratings.to_numpy())
        write("movies.dat", "::", films)
        write("users.dat", "::", [(i, sex, age, *rest) for i, age, sex, *rest in users])
    else:
        ratings.astype({"rating": float}).to_csv(folder / "ratings.csv", index=False)
        movies = pd.DataFrame(films, columns=["movieId", "title", "genres"])
        movies.to_csv(folder / "movies.csv", index=False)
    return folder


def small(kind):
    """Options that keep a model's fit short."""
    return ["--model", kind.__name__, "--trainer.max_epochs", 2]


def fit_table(cli, path, *options):
    """A short fit of an FM on a file whose label is `clicked`. Its weights are at BEST."""
    data = ["--data=Table", "--data.path", path, "--data.label=clicked"]
    return cli("fit", "--model=FM", "--trainer.max_epochs=2", *data, *options)


def clicks(rows=2000, seed=0):
    """A generated log with a column of every sort. Clicks follow a planted model."""
    return _clicks(rows, seed).copy()


@cache
def _clicks(rows, seed):
    rng = np.random.default_rng(seed)
    user, item, price = (
        rng.integers(0, 30, rows),
        rng.integers(0, 20, rows),
        rng.lognormal(3, 1, rows),
    )
    logit = np.sin(user * 7) * 1.5 + np.cos(item * 5) - np.log(price) + 2
    tags = ["|".join(rng.choice(list("abcde"), rng.integers(0, 4))) for _ in range(rows)]
    seconds = 1_709_251_200 + 60 * rng.integers(0, 20 * 1440, rows)
    return pd.DataFrame(
        {
            "request": [f"{i:05}" for i in range(rows)],
            "user_id": user + 100,
            "item": [f"é{i}" for i in item],
            "price": price.round(2),
            "tags": tags,
            "seen at": pd.to_datetime(seconds, unit="s"),
            "clicked": (rng.random(rows) < 1 / (1 + np.exp(-logit))).astype(int),
        }
    )


EVERY_KIND = {
    "hash": {"kind": "hashed", "column": "item", "buckets": 64},
    "log": {"kind": "number", "column": "price", "scale": "log"},
    "standard": {"kind": "number", "column": "price"},
    "date": {"kind": "day", "column": "seen at"},
    "pair": {"kind": "cross", "columns": ["user_id", "item"]},
    "price": "bucketed",
}
"""With the inferred ones, every kind of field, for `clicks`."""


def shop(users=60, seed=0):
    """Generated events, users and items. A user walks along 40 items, in steps of 1 or 2."""
    rng = np.random.default_rng(seed)
    firsts = rng.integers(0, 40, users)
    walks = (firsts[:, None] + rng.integers(1, 3, (users, 12)).cumsum(1)) % 40
    names, ids = [f"u{at}" for at in range(users)], [f"i{at}" for at in range(40)]
    events = {"user": np.repeat(names, 12), "item": np.take(ids, walks.ravel())}
    events["time"] = np.tile(np.arange(12), users)
    items = {
        "item": ids,
        "shelf": [f"s{at // 5}" for at in range(40)],
        "price": np.arange(40) + 0.5,
    }
    return (
        pd.DataFrame(events).sample(frac=1, random_state=seed, ignore_index=True),
        pd.DataFrame({"user": names, "country": np.take(list("ABCD"), firsts // 10)}),
        pd.DataFrame(items),
    )
