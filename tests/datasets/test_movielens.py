import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import train_test_split

from fm_lightning import InputError, MovieLens
from fm_lightning.data.splits import TEST, TRAIN, VAL

USER_FIELDS = {"age", "gender", "occupation"}


def frame(data):
    return data.chunks[0].table.to_pandas().astype(str)


@pytest.mark.parametrize("variant", ["100k", "1m", "latest-small", "25m", "32m"])
def test_every_variant_gives_its_ratings_with_the_context_it_has(movielens_root, variant):
    data = MovieLens(movielens_root, variant, context=True, threshold=4)
    folder = Path(movielens_root, "ml-25m")
    expected = pd.read_csv(folder / "ratings.csv").merge(pd.read_csv(folder / "movies.csv"), "left")
    rows = frame(data)
    assert rows.user.tolist() == expected.userId.astype(str).tolist()
    assert rows.genres.tolist() == expected.genres.tolist()
    assert rows.year.tolist() == (1990 + expected.movieId % 5).astype(str).tolist()
    assert rows.title.str.startswith("Café").all()
    assert (
        data.targets(data.chunks[0], data.splits)["labels"].tolist()
        == (expected.rating >= 4).tolist()
    )
    fields = {"user", "movie", "genres", "year", "day"}
    if variant in ("100k", "1m"):
        fields |= USER_FIELDS
        assert rows.age.tolist() == (18 + expected.userId).astype(str).tolist()
    assert set(data.encoder.fields) == fields
    assert list(MovieLens(movielens_root, variant).encoder.fields) == ["user", "movie"]


def test_the_test_rows_are_scikit_learn_s_and_a_tenth_of_the_rest_validates(movielens_root):
    parts = MovieLens(movielens_root).splits
    rest, test = train_test_split(np.arange(3000), test_size=0.2, random_state=42)
    _, val = train_test_split(rest, test_size=0.1, random_state=42)
    assert np.flatnonzero(parts == TEST).tolist() == sorted(test)
    assert np.flatnonzero(parts == VAL).tolist() == sorted(val)


def test_an_epoch_has_each_training_row_once(movielens_root):
    data = MovieLens(movielens_root, batch_size=500)
    seen = np.concatenate([batch.indices for batch in data.train_dataloader()])
    expected = data.encoded(data.encoder).splits[TRAIN].indices
    assert sorted(seen.tolist()) == sorted(expected.tolist()) != seen.tolist()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("u.data", lambda text: b"", r"u\.data has no rows"),
        ("u.data", lambda text: text[:-14], r"u\.data, line 3000: \d columns where 4"),
        ("u.data", lambda text: text[:-4], r"u\.data, line 3000: the file is cut off"),
        (
            "u.data",
            lambda text: text + b"1\t2\tgood\t880000000\n",
            r"line 3001: column 'rating' has 'good'",
        ),
        ("u.data", lambda text: text + b"1\t2\t9\t880000000\n", r"line 3001: .* not a rating"),
        (
            "u.data",
            lambda text: text + b"1\t\t4\t880000000\n",
            r"line 3001: column 'movie' has no value",
        ),
        (
            "u.item",
            lambda text: text[: text.index(b"\n30|") + 1],
            r"not in .*u\.item. Is that file cut off",
        ),
        (
            "u.user",
            lambda text: text.replace(b"|19|", b"|old|"),
            r"u\.user, line 1: column 'age' has 'old'",
        ),
    ],
)
def test_a_damaged_file_is_named(movielens_root, name, damage, message):
    path = Path(shutil.copytree(f"{movielens_root}/ml-100k", "data/ml-100k"), name)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        MovieLens(context=True).train_dataloader()
