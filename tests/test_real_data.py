"""The shipped configs keep their accuracy on the real data sets."""

import json
from pathlib import Path

import pandas as pd
import pytest
from samples import CONFIGS

from fm_lightning import MovieLens, Table
from fm_lightning.data.splits import TEST

pytestmark = pytest.mark.real_data


def fit(cli, *options):
    cli("fit", "--name", "real", *options)
    return json.loads(Path("runs/real/version_0/metrics.json").read_text())


@pytest.mark.parametrize(
    ("config", "auroc", "bce"),
    [
        ("fm", 0.802, 0.369),
        ("fm_context", 0.816, 0.358),
        ("deepfm_context", 0.820, 0.356),
        ("bayesian_fm_context", 0.835, 0.345),
        ("deepfm_criteo", 0.761, 0.445),
    ],
)
def test_accuracy(cli, real_data, config, auroc, bce):
    criteo = ["--data.path", real_data / "criteo/criteo-28k.txt"]
    data = criteo if "criteo" in config else ["--data.root", real_data]
    figures = fit(cli, "--config", CONFIGS / f"{config}.yaml", *data)
    assert figures["test/auroc"] >= auroc
    assert figures["test/bce"] <= bce


def test_the_top_ten(cli, real_data):
    figures = fit(cli, "--config", CONFIGS / "fm_ranking.yaml", "--data.root", real_data)
    assert figures["test/ndcg@10"] >= 0.255
    assert figures["test/popularity/ndcg@10"] == pytest.approx(0.122, abs=0.001)


def test_the_classic_set_up_learns_the_tutorials_sample(cli, real_data):
    path = real_data / "criteo/criteo_sample.txt"
    figures = fit(cli, "--config", CONFIGS / "deepfm_criteo_classic.yaml", "--data.path", path)
    assert figures["train/auroc"] > 0.9


@pytest.mark.parametrize(
    ("variant", "folder", "rows", "first"),
    [
        ("1m", "ml-1m-sample", 10_000, ["One Flew Over the Cuckoo's Nest (1975)", "1975"]),
        ("latest-small", "ml-latest-small", 100_836, ["Toy Story (1995)", "1995"]),
    ],
)
def test_the_other_layouts_are_read(real_data, variant, folder, rows, first):
    Path(f"ml-{variant}").symlink_to(real_data / folder)
    table = MovieLens(".", variant, context=True).chunks[0].table
    assert (len(table), [table[name][0].as_py() for name in ("title", "year")]) == (rows, first)


def test_adult_needs_only_its_label(cli, real_data):
    data = ["--data", "Table", "--data.path", real_data / "tables/adult.csv"]
    figures = fit(cli, "--model", "FM", *data, "--data.label", "income", "--data.positive", ">50K")
    assert figures["test/auroc"] >= 0.925


def test_avazu_trains_with_its_codes_as_categories_and_without_its_id(cli, real_data):
    path = real_data / "tables/avazu.csv"
    figures = fit(
        cli, "--model", "FM", "--data", "Table", "--data.path", path, "--data.label", "click"
    )
    fields = Table(path, "click").fields
    assert figures["test/auroc"] > 0.68
    assert "id" not in fields
    others = {name: it.kind for name, it in fields.items() if it.kind != "categorical"}
    assert others == {"device_ip": "label_counts", "device_ip_by_device_model": "cross_counts"}


def test_fold_1_is_grouplens_s_own(real_data):
    data = MovieLens(real_data, task="regression", fold=1)
    ours = data.chunks[0].table.to_pandas()[data.splits == TEST][["user", "movie"]]
    theirs = pd.read_csv(real_data / "ml-100k/u1.test", sep="\t", header=None, dtype=str)[[0, 1]]
    assert sorted(ours.to_numpy().tolist()) == sorted(theirs.to_numpy().tolist())
