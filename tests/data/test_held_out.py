"""No reported metric comes from rows that trained, and a checkpoint knows what its data meant."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from samples import BEST, clicks, fit, fit_table, trainer
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from fm_lightning import FM, BayesianFM, InputError, MovieLens, Predictor, Table
from fm_lightning.data.splits import TEST, TRAIN

GIVEN = {"learning_rate": 0.1, "l2_linear": 1e-6, "l2_factors": 1e-3}
EFFECTS = np.random.default_rng(0).normal(size=300)


def ads(rows, seed, bias=-1.0):
    """Few columns, so that most rows have an equal one on any other day."""
    rng = np.random.default_rng(seed)
    ad = rng.integers(0, 60, rows)
    clicked = rng.random(rows) < expit(bias + EFFECTS[ad])
    columns = {"ad": [f"a{each}" for each in ad], "slot": rng.choice(list("abc"), rows)}
    return pd.DataFrame(columns | {"clicked": clicked.astype(int)})


def sampled(frame):
    return frame[(frame.clicked == 1) | (np.random.default_rng(0).random(len(frame)) < 0.1)]


def go_on(model, data):
    (fitter := trainer(max_epochs=1)).fit(later := Predictor(model).warm_start(), data)
    fitter.save_checkpoint("later.ckpt")
    return type(later).load_from_checkpoint("later.ckpt")


DAYS = [ads(1500, day) for day in range(5)]


def days(*numbers):
    return pd.concat([DAYS[each] for each in numbers], ignore_index=True)


def test_a_rolling_window_of_files_holds_out_only_the_new_day(cli):
    for day, frame in enumerate(DAYS):
        frame.to_csv(f"day{day}.csv", index=False)
    fit_table(cli, "day[0-2].csv")
    printed = fit_table(cli, "day[1-3].csv", "--warm_start", BEST).out
    assert "4,080 training, 120 validation and 300 test rows" in printed
    run = Path("runs/fm_table/version_1")
    tested = json.loads((run / "metrics.json").read_text())["test/bce"]
    assert f"{tested:.4f}" in cli("test", "--config", run / "config.yaml").out
    more = "--ckpt_path=last", "--trainer.max_epochs=3"
    assert "300 test rows" in cli("fit", "--config", run / "config.yaml", *more).out


@pytest.mark.parametrize("split", ["random", "tail"])
def test_a_chain_of_windows_cut_anywhere_holds_out_no_row_that_an_earlier_fit_had(split):
    log = days(0, 1, 2, 3, 4)
    model = fit(FM, Table(log[:3000], "clicked"), **GIVEN)[0]
    model = go_on(model, data := Table(log[1777:4500], split=split))
    assert 1777 + np.flatnonzero(data.splits != TRAIN).min() >= 3000
    assert data.sizes[TEST] >= 295
    # The first fit's rows come back after the new ones.
    go_on(model, data := Table(pd.concat([log[6000:], log[100:1000]]), split=split))
    assert np.flatnonzero(data.splits != TRAIN).max() < 1500
    assert data.sizes[TEST] == pytest.approx(300, abs=10)


@pytest.mark.parametrize("arrange", [lambda f: f, lambda f: f.sort_values(list(f))])
def test_a_fresh_day_of_equal_rows_is_split_as_usual(arrange):
    model = fit(FM, Table(arrange(DAYS[0]), "clicked"), **GIVEN)[0]
    go_on(model, data := Table(arrange(DAYS[1])))
    assert not data.seen.any()


def test_the_same_users_in_the_same_order_on_another_day_are_fresh():
    first, second = (
        pd.DataFrame({"user": np.arange(n) // 2, "y": np.random.default_rng(n).random(n) < 0.05})
        for n in (6000, 6002)
    )
    go_on(fit(FM, Table(first, "y"), **GIVEN)[0], data := Table(second))
    assert not data.seen.any()


def test_training_on_with_the_same_rows_keeps_their_split():
    model = fit(FM, first := Table(DAYS[0], "clicked"), **GIVEN)[0]
    go_on(go_on(model, Table(DAYS[1])), again := Table(DAYS[0]))
    assert again.splits.tolist() == first.splits.tolist()


@pytest.mark.parametrize("rows", [lambda f: f.sample(frac=1), lambda f: f.sample(frac=0.6)])
def test_rows_that_trained_are_not_measured_in_another_order(rows):
    model = fit(FM, Table(clicks(), "clicked"), **GIVEN)[0]
    with pytest.raises(InputError, match="include training rows"):
        trainer().test(model, Table(clicks(seed=1), test_path=rows(clicks())))


@pytest.mark.parametrize("copy", ["same.csv", "same.parquet", "shuffled.csv", "part.csv"])
@pytest.mark.parametrize("as_test", [False, True])
def test_a_file_and_its_copy_are_refused_by_both_names(copy, as_test):
    frame = DAYS[0].assign(price=np.arange(1500) % 7 / 2)
    frame.to_csv("log.csv", index=False, float_format="%.2f")
    rows = {"shuffled.csv": frame.sample(frac=1), "part.csv": frame[333:900]}.get(copy, frame)
    (rows.to_csv if copy.endswith("csv") else rows.to_parquet)(copy, index=False)
    data = Table("log.csv", "clicked", test_path=copy) if as_test else Table("*", "clicked")
    with pytest.raises(InputError, match=f"{copy} repeats the rows of log.csv"):
        data.train_dataloader()


@pytest.mark.parametrize("kind", [FM, BayesianFM])
def test_counted_rows_give_the_auroc_of_their_impressions(kind):
    impressions = ads(150_000, 0, bias=-3).assign(page=lambda f: f.index % 4)
    counted = impressions.value_counts().rename("n").reset_index()
    data = Table(counted, "clicked", weight="n")
    model, fitter = fit(kind, data, epochs=30 if kind is FM else 3)
    assert (
        counted.assign(part=data.splits).groupby(["ad", "slot", "page"]).part.nunique() == 1
    ).all()
    truth = roc_auc_score(impressions.clicked, EFFECTS[impressions.ad.str[1:].astype(int)])
    assert fitter.test(model, data, verbose=False)[0]["test/auroc"] == pytest.approx(
        truth, abs=0.03
    )


def test_weights_on_a_plain_log_leave_its_split_alone():
    weighted = Table(DAYS[0].assign(w=np.arange(1500) % 3 + 1), "clicked", weight="w")
    assert weighted.splits.tolist() == Table(DAYS[0], "clicked").splits.tolist()


def test_a_warm_start_has_the_old_model_s_data_options_unless_they_are_given(cli, refusal):
    whole = [ads(30_000, day, bias=-4).assign(w=2) for day in range(3)]
    for day, frame in enumerate([sampled(whole[0]), sampled(whole[1]), whole[2]]):
        frame.replace({"clicked": {0: "skip", 1: "buy"}}).to_csv(f"day{day}.csv", index=False)
    options = ["--data.negative_rate=0.1", "--data.weight=w", "--data.positive=buy"]
    fit_table(cli, "day0.csv", *options, "--data.split=tail")
    warm = ["fit", "--name=warm", "--data=Table", "--warm_start", BEST, "--data.path"]
    assert "negative_rate" in refusal(*warm, "day2.csv")
    for version, more in enumerate((["day1.csv"], ["day2.csv", "--data.negative_rate=1"])):
        cli(*warm, *more, "--trainer.max_epochs=1")
        run = sorted(Path("runs/warm").glob("*/config.yaml"))[version].parent
        scores = Predictor.load(run / "checkpoints/best.ckpt").predict(whole[2])
        assert scores.mean() == pytest.approx(whole[2].clicked.mean(), rel=0.2)
        for line in ("weight: w", "split: tail", "positive: buy"):
            assert line in (run / "config.yaml").read_text()


def test_movielens_keeps_the_threshold_that_its_model_was_trained_with(movielens_root):
    model, fitter = fit(FM, data := MovieLens(movielens_root, threshold=4), **GIVEN)
    assert trainer().test(model, MovieLens(movielens_root)) == fitter.test(model, data)


def test_a_test_file_that_was_not_sampled_is_refused_until_its_rate_is_given():
    log, whole = sampled(ads(30_000, 0, bias=-4)), ads(20_000, 1, bias=-4)
    whole.to_csv("whole.csv", index=False)
    options = {"label": "clicked", "negative_rate": 0.1, "test_path": "whole.csv"}
    with pytest.raises(InputError, match=r"whole\.csv has a click rate.*test_negative_rate"):
        fit(FM, Table(log, **options))
    for more in ({"test_negative_rate": 1}, {"test_path": sampled(whole)}):
        model, fitter = fit(FM, data := Table(log, **options | more), epochs=5, **GIVEN)
        assert fitter.test(model, data)[0]["test/calibration"] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (lambda n: f"{n:,}".replace(",", "."), {"decimal": ","}),
        (lambda n: f"{n:,}".replace(",", ".") + ",00", {}),
    ],
    ids=["stated", "evident"],
)
@pytest.mark.parametrize("fields", [None, {"price": "number"}])
def test_a_checkpoint_knows_how_its_numbers_were_written(write, options, fields):
    price = np.random.default_rng(0).integers(100, 9000, 1000)
    frame = pd.DataFrame({"price": list(map(write, price)), "y": price > 4000})
    fit(FM, Table(frame, "y", fields=fields, **options), **GIVEN)[1].save_checkpoint("a.ckpt")
    predictor = Predictor.load("a.ckpt")
    written, plain = (pd.DataFrame({"price": each}) for each in (["4.500", "7.250"], [4500, 7250]))
    np.testing.assert_array_equal(predictor.predict(written), predictor.predict(plain))


def test_a_second_fit_of_one_model_gives_new_values_rows():
    model = fit(FM, Table(DAYS[0], "clicked"), **GIVEN)[0]
    later = DAYS[1].assign(ad=lambda f: f.ad + "x")
    trainer(max_epochs=5).fit(model, Table(later, "clicked"))
    predictor = Predictor(model)
    assert roc_auc_score(later.clicked, predictor.predict(later)) > 0.7
    assert predictor.unknown["ad"] == 0
