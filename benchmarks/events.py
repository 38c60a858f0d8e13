"""The protocol for a top ten, which both sides' environments import. Every rating is an event."""

from pathlib import Path

import numpy as np
import pandas as pd

GAINS = 1 / np.log2(np.arange(2, 12))


def read_events(folder):
    """MovieLens's events in the order of their times, and its films."""
    names = ["user", "item", "rating", "time"]
    if (path := Path(folder, "u.data")).exists():
        events = pd.read_csv(path, sep="\t", names=names)
        rows = pd.read_csv(Path(folder, "u.item"), sep="|", header=None, encoding="latin-1")
        genres = ["|".join(map(str, np.flatnonzero(row))) for row in rows.iloc[:, 5:].to_numpy()]
        films = pd.DataFrame({"item": rows[0], "genres": genres, "year": rows[2].str[-4:]})
    else:
        events = pd.read_csv(Path(folder, "ratings.csv"), header=0, names=names)
        films = pd.read_csv(Path(folder, "movies.csv"), header=0, names=["item", "title", "genres"])
        films["year"] = films.pop("title").str.extract(r"\((\d{4})\)\s*$")
        films = films[films.item.isin(events.item)]
    return events.drop(columns="rating").sort_values("time", kind="stable"), films


def hold_out(events, films, case):
    """The known events, those to find, and the films to rank.

    For `new items`, every fifth film is held out, and only those are ranked. For `new items 3`,
    that begins with the film at place 3.
    """
    if case.startswith("new items"):
        new = films[int(case.removeprefix("new items") or 0) :: 5]
        return events[~events.item.isin(new.item)], events[events.item.isin(new.item)], new
    users = events.groupby("user").user
    latest = users.cumcount(ascending=False) < np.ceil(users.transform("size") / 5)
    return events[~latest], events[latest], films


def judged(top, wanted):
    """The mean recall and NDCG of the users' lists, which are in order."""
    lists, recalls, ndcgs = top.groupby("user").item.agg(list), [], []
    for user, items in wanted.groupby("user").item.agg(set).items():
        hits = [item in items for item in lists[user]]
        recalls.append(sum(hits) / len(items))
        ndcgs.append(GAINS[: len(hits)] @ hits / GAINS[: len(items)].sum())
    return {"recall": np.mean(recalls), "ndcg": np.mean(ndcgs)}
