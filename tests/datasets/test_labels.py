"""Labels that are grades, counts of clicks, or rates."""

import numpy as np
import pandas as pd
import pytest
from samples import fit, trainer
from sklearn.metrics import log_loss, roc_auc_score

from fm_lightning import FM, InputError, Predictor, Table


def counts(rows=400, seed=0):
    rng = np.random.default_rng(seed)
    ad, shown = rng.integers(0, 20, rows), rng.integers(0, 300, rows)
    clicks = rng.binomial(shown, (1 + ad) / 50)
    return pd.DataFrame({"ad": ad, "day": rng.integers(0, 9, rows), "shown": shown, "y": clicks})


def test_a_threshold_makes_clicks_of_the_grades_from_it_up():
    stars = counts().assign(y=np.arange(400) % 5 + 1)
    with pytest.raises(InputError, match=r"`threshold`.*`trials`.*`task` regression"):
        Table(stars, "y").class_names()
    data, same = Table(stars, "y", threshold=4), Table(stars.assign(y=stars.y >= 4), "y")
    labels = (each.encoded(each.encoder).splits[0].labels.tolist() for each in (data, same))
    assert next(labels) == next(labels)


def test_counts_are_split_by_single_impressions():
    frame = counts().assign(rare=lambda it: "r" + it.index.astype(str))
    data = Table(frame, "y", trials="shown", fields={"rare": "categorical"})
    splits = data.encoded(data.encoder).splits
    shown = np.array([each.weights.sum().item() for each in splits])
    assert shown.sum() == frame.shown.sum()
    assert sum((each.weights * each.labels).sum() for each in splits) == frame.y.sum()
    np.testing.assert_allclose(shown / shown.sum(), [0.72, 0.08, 0.2], atol=0.005)
    assert "shown" not in data.encoder.columns
    # A value of one row has many impressions, whether or not any was clicked.
    assert set(frame.rare[frame.shown > 20]) <= set(data.encoder.fields["rare"].vocabulary)


@pytest.mark.parametrize("as_rates", [False, True])
def test_the_metrics_are_those_of_the_single_impressions(as_rates):
    train, test = counts(), counts(seed=1)
    given = [it.assign(y=(it.y / it.shown).round(4)) if as_rates else it for it in (train, test)]
    model, _ = fit(FM, data := Table(given[0], "y", trials="shown", test_path=given[1]), epochs=4)
    (metrics,) = trainer().test(model, data, verbose=False)
    scores = np.tile(Predictor(model).predict(test), 2).repeat(np.r_[test.y, test.shown - test.y])
    labels = np.arange(len(scores)) < test.y.sum()
    assert metrics["test/bce"] == pytest.approx(log_loss(labels, scores), abs=1e-5)
    assert metrics["test/auroc"] == pytest.approx(roc_auc_score(labels, scores), abs=1e-4)
    assert metrics["test/auroc"] > 0.65


def test_a_warm_start_holds_out_no_impression_of_rows_that_come_again():
    old, new = counts(), counts(seed=1)
    model, _ = fit(FM, Table(old, "y", trials="shown"), epochs=1)
    data = Table(pd.concat([old[150:], new]))
    model.prepare(data)
    lines = np.concatenate([chunk.table[" line"] for chunk in data.chunks])
    assert (data.splits[lines < 245] == 0).all()
    assert (data.splits[lines >= 260] == 2).sum() > 500


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("y", 999, "line 9: column 'y' has '999', which is more than its"),
        ("y", -1, "line 9: .*whole number of clicks"),
        ("shown", -3, "line 9: .*impressions are a whole number"),
    ],
)
def test_an_impossible_count_is_refused_with_its_line(column, value, message):
    frame = counts()
    frame.loc[7, column] = value
    frame.to_csv("a.csv", index=False)
    with pytest.raises(InputError, match=f"a.csv, {message}"):
        Table("a.csv", "y", trials="shown").setup()


def test_a_file_of_counts_with_only_a_header_is_refused():
    counts(0).to_csv("a.csv", index=False)
    with pytest.raises(InputError, match=r"a\.csv has no rows"):
        Table("a.csv", "y", trials="shown").setup()


def test_a_model_remembers_that_its_labels_were_rates():
    frame = counts().query("shown > 0")
    percents = frame.assign(y=(100 * frame.y / frame.shown).map("{:.2f}%".format))
    model, _ = fit(FM, Table(percents, "y", trials="shown"), epochs=1)
    assert model.provenance.click_rate == pytest.approx(
        frame.y.sum() / frame.shown.sum(), abs=0.005
    )
    start = model.prepare(Table(frame.assign(y=frame.ad % 2)))
    assert start.encoded.mean == pytest.approx(0.5, abs=0.1)
