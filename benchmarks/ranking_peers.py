"""The peers' side of the top ten. Each gives a score for every user and film.

Their settings are the best of a grid on the validation events, for 100K and for latest-small.
"""

import json
import os
import sys
import time

import numpy as np
import pandas as pd
from events import hold_out, judged, read_events
from implicit.cpu.als import AlternatingLeastSquares
from implicit.cpu.bpr import BayesianPersonalizedRanking
from lightfm import LightFM
from scipy import sparse

THREADS = int(os.environ["OMP_NUM_THREADS"])


def popularity(had, **_):
    return np.tile(had.sum(0).A, (had.shape[0], 1))


def ease(had, penalty=100, history=None, **_):
    inverse = np.linalg.inv((had.T @ had).toarray() + penalty * np.eye(had.shape[1], dtype="f"))
    return (had if history is None else history) @ (-inverse / np.diag(inverse))


def ease_recent(had, ages, **_):
    """A user's items count 0.8 to the power of their age."""
    history = ages.copy()
    history.data = 0.8**history.data
    return ease(had, 1000 if had.shape[1] < 2000 else 300, history)


def factors_of(model, had):
    model.fit(had, show_progress=False)
    return model.user_factors @ model.item_factors.T


def als(had, seed, **_):
    model = AlternatingLeastSquares(64, 20, 4, num_threads=THREADS, random_state=seed)
    return factors_of(model, had)


def bpr(had, seed, **_):
    return factors_of(BayesianPersonalizedRanking(32, num_threads=THREADS, random_state=seed), had)


def lightfm(had, films, seed, case, **_):
    """WARP, with the genres. For new films it does best with their years, and with no ids."""
    features = sparse.csr_matrix(films.genres.str.get_dummies().to_numpy("f"))
    more = (
        pd.get_dummies(films.year).to_numpy("f")
        if case.startswith("new items")
        else sparse.eye(len(films), dtype="f")
    )
    features = sparse.hstack([features, more], "csr")
    model = LightFM(48, loss="warp", random_state=seed)
    model.fit(had, item_features=features, epochs=20, num_threads=THREADS)
    biases, vectors = model.get_item_representations(features)
    return model.user_embeddings @ vectors.T + biases


def measure(name, folder, case, seed):
    events, films = read_events(folder)
    known, wanted, ranked = hold_out(events, films, case)
    users, items = pd.Index(events.user.unique()), pd.Index(films.item)
    places = users.get_indexer(known.user), items.get_indexer(known.item)
    had, ages = (
        sparse.csr_matrix((cells, places), (len(users), len(items)), "f")
        for cells in (np.ones(len(known)), 1 + known.groupby("user").cumcount(ascending=False))
    )
    start, cpu = time.perf_counter(), time.process_time()
    scores = globals()[name](had=had, ages=ages, films=films, seed=int(seed), case=case)
    times = {"seconds": time.perf_counter() - start, "cpu": time.process_time() - cpu}
    scores[places] = scores[:, ~items.isin(ranked.item)] = -np.inf
    best = (-scores).argsort(kind="stable")[:, :10].ravel()
    return judged(pd.DataFrame({"user": users.repeat(10), "item": items[best]}), wanted) | times


if __name__ == "__main__":
    print("\n" + json.dumps(measure(*sys.argv[1:])))
