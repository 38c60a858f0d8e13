"""Training on one's own table: kinds, labels, splits and weights."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from samples import MODELS, assert_same, clicks, fit, fit_table
from sklearn.metrics import log_loss, roc_auc_score

from fm_lightning import FM, InputError, Predictor, Table
from fm_lightning.data.splits import TEST, TRAIN, VAL


def kinds(frame, **options):
    return {name: field.kind for name, field in Table(frame, "clicked", **options).fields.items()}


def labels(values, **options):
    data = Table(pd.DataFrame({"y": values * 5, "x": "a"}), "y", **options)
    return data.targets(data.chunks[0], data.splits)["labels"][: len(values)].tolist()


INFERRED = {
    "user_id": "categorical",
    "item": "categorical",
    "price": "bucketed",
    "tags": "list",
    "seen at_hour": "hour",
    "seen at_weekday": "weekday",
}


def test_kinds_are_inferred_shown_and_written_into_a_config_that_repeats_the_run(cli):
    frame = clicks()
    frame.loc[frame.index % 4 == 0, "price"] = None
    frame.to_csv("clicks.csv", index=False)
    printed = fit_table(cli, "clicks.csv")
    rows = {line.split()[0]: line.split()[1:] for line in printed.out.splitlines() if line}
    assert rows["user_id"] == ["categorical", "31", "0.0%", "0.0%"]
    assert float(rows["price"][2].strip("%")) == pytest.approx(25, abs=2)
    assert "Left out 'request'" in printed.out
    assert printed.err == ""
    saved = yaml.safe_load(Path("runs/fm_table/version_0/config.yaml").read_text())["data"][
        "init_args"
    ]
    assert saved["fields"]["price"] == "bucketed"
    assert saved["fields"]["seen at_hour"] == {"kind": "hour", "column": "seen at"}
    assert (set(saved["fields"]), saved["ignore"]) == (set(INFERRED), ["request"])
    cli("fit", "--config", "runs/fm_table/version_0/config.yaml")
    first, second = (Path(f"runs/fm_table/version_{n}/metrics.json").read_text() for n in (0, 1))
    assert first == second


def test_integers_are_told_apart_without_help_from_their_names():
    rng, rows = np.random.default_rng(0), 20_000
    ids = {
        "dense": rng.integers(1, 3000, rows),
        "sparse": rng.choice(rng.integers(10**6, 10**9, 500), rows),
        "padded": [f"{i:05}" for i in rng.zipf(1.2, rows) % 99999],
        "small": rng.integers(0, 7, rows),
    }
    amounts = {
        "tailed": rng.lognormal(4, 1.5, rows).astype(int),
        "bell": rng.normal(50_000, 9000, rows).astype(int),
        "zeros": np.where(rng.random(rows) < 0.9, 0, rng.lognormal(7, 1, rows).astype(int)),
        "real": rng.random(rows),
    }
    frame = pd.DataFrame(
        ids | amounts | {"serial": range(rows), "clicked": rng.integers(0, 2, rows)}
    )
    assert kinds(frame) == dict.fromkeys(ids, "categorical") | dict.fromkeys(amounts, "bucketed")


@pytest.mark.parametrize(
    ("fields", "changes"),
    [
        ({"USER_ID": "hashed"}, {"user_id": None, "USER_ID": "hashed"}),
        ({"price": {"kind": "number", "scale": "log"}}, {"price": "number"}),
        ({"date": {"kind": "day", "column": "seen at"}}, {"date": "day"}),
        ({"pair": {"kind": "cross", "columns": ["user_id", "item"]}}, {"pair": "cross"}),
        ({"request": "categorical"}, {"request": "categorical"}),
    ],
)
def test_naming_one_field_overrides_only_that_one(fields, changes):
    assert kinds(clicks(), fields=fields) == {k: v for k, v in (INFERRED | changes).items() if v}


@pytest.mark.parametrize(
    ("option", "left"), [("no", 2), ("[no]", 2), ("[2024, 007]", 1), ("007", 2)]
)
def test_columns_to_ignore_are_names_whatever_they_look_like(cli, option, left):
    frame = clicks()[["user_id", "item", "price", "clicked"]]
    frame.set_axis(["no", "2024", "007", "1"], axis=1).to_csv("a.csv", index=False)
    fit_table(cli, "a.csv", "--data.label", "1", "--data.ignore", option)
    columns = Predictor.load("runs/fm_table/version_0/checkpoints/best.ckpt").columns
    assert len(columns) == left
    assert not any(name in option for name in columns)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "click"}, r"no column 'click'\. Did you mean 'clicked'\? Set `label`"),
        ({"ignore": "prize"}, r"no column 'prize'\. Did you mean 'price'"),
        ({"weight": "item"}, r"row 0: column 'item' has 'é\d+', which is not a number"),
        ({"fields": {"price": "buckets"}}, "Did you mean 'bucketed'"),
        ({"fields": {"price": {"kind": "bucketed", "bucket": 4}}}, "Did you mean 'buckets'"),
        ({"fields": {"price": {"kind": "bucketed", "buckets": "x"}}}, "must be a whole number"),
        ({"fields": {"clicked": "categorical"}}, "cannot use the label"),
        ({"fields": {"user_id": "hour"}}, "which is not a time"),
        ({"split": "time"}, "needs `split_by`"),
        ({"negative_rate": 10}, "`negative_rate` must be"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(InputError, match=message):
        Table(clicks(), **{"label": "clicked"} | options).train_dataloader()


def test_ignoring_beats_a_field_that_a_run_s_config_names():
    assert "item" not in kinds(clicks(), fields={"item": "categorical"}, ignore="item")


def test_testing_under_another_split_is_refused(cli, refusal):
    clicks().to_csv("a.csv", index=False)
    fit_table(cli, "a.csv")
    config = "runs/fm_table/version_0/config.yaml"
    assert "include training rows" in refusal("test", "--config", config, "--data.split", "tail")
    changed = "--data.fields.item", "hashed", "--ckpt_path", "last"
    assert "other fields" in refusal("fit", "--config", config, *changed)


def test_a_column_that_gives_the_label_away_is_warned_of(cli):
    frame = clicks()
    frame["dwell"] = frame.clicked * np.arange(len(frame)) * 0.37
    frame.to_parquet("a.parquet")
    printed = fit_table(cli, "a.parquet").err
    assert printed.startswith("warning: 'dwell' alone gives the label away")
    assert printed.count("warning") == 1


@pytest.mark.parametrize(
    ("values", "positive"),
    [
        ([0, 1], None),
        ([0.0, 1.0], None),
        (["-1", "+1"], None),
        ([False, True], None),
        (["FALSE", "True"], None),
        ([" No", "yes"], None),
        (["skip", "Buy"], "buy"),
        (["no", "yes"], True),
        ([1, 0], 0),
    ],
)
def test_labels_as_people_write_them(values, positive):
    assert labels(values, positive=positive) == [False, True]


@pytest.mark.parametrize(
    ("values", "positive", "message"),
    [
        ([0, 1, 1, 0, 2], None, "row 4: column 'y' has '2'"),
        ([0, 1, 0, 1, -1], None, "row 4: column 'y' has '-1'"),
        ([0, 1, None], None, "row 2: column 'y' has no value"),
        (["a", "a", "b", "c"], "b", "row 3: column 'y' has 'c'"),
        (["a", "B"], None, "has 'a', 'B'. Set `positive`"),
        ([1, 2], None, "Set `positive`"),
        (["a", "b"], "c", "never `positive`"),
    ],
)
def test_a_label_that_is_missing_or_a_third_value_is_an_error(values, positive, message):
    with pytest.raises(InputError, match=message):
        labels(values, positive=positive)


def test_a_split_by_time_trains_on_the_past():
    frame = clicks()
    parts = Table(frame, "clicked", split="time", split_by="seen at").splits
    train, val, test = (frame["seen at"][parts == part] for part in (TRAIN, VAL, TEST))
    assert train.max() < val.min() <= val.max() < test.min()
    assert (len(val), len(test)) == pytest.approx((160, 400), abs=2)


def test_a_split_by_group_keeps_each_group_in_one_part():
    frame = clicks().assign(
        part=Table(clicks(), "clicked", split="group", split_by="user_id").splits
    )
    assert (frame.groupby("user_id").part.nunique() == 1).all()
    assert frame.part.value_counts().sort_index().tolist() == pytest.approx(
        [1440, 160, 400], abs=50
    )


def test_the_tail_and_given_files_are_held_out_in_order():
    assert (
        Table(clicks(100), "clicked", split="tail").splits.tolist() == [0] * 72 + [1] * 8 + [2] * 20
    )
    clicks(30, seed=1).to_parquet("test.parquet")
    clicks(20, seed=2).to_csv("val.csv", index=False)
    assert Table(clicks(100), "clicked", test_path="test.parquet").sizes == [90, 10, 30]
    data = Table(clicks(100), "clicked", val_path="val.csv", test_path="test.parquet")
    assert data.splits.tolist() == [TRAIN] * 100 + [VAL] * 20 + [TEST] * 30
    with pytest.raises(InputError, match=r"val\.csv is given twice"):
        Table("*.csv", "clicked", val_path="val.csv").setup()


@pytest.mark.parametrize("kind", MODELS)
def test_test_rows_change_nothing_even_when_settings_are_chosen(kind):
    frame = clicks()
    changed = frame.where(pd.Series(Table(frame, "clicked").splits != TEST), clicks(seed=1), axis=0)
    assert_same(*(fit(kind, Table(each, "clicked"))[0].state_dict() for each in (frame, changed)))


def test_held_out_rows_change_neither_the_encoder_nor_the_weights_of_one_member():
    frame, other = clicks(), clicks(seed=1)
    other = other.assign(
        user_id=other.user_id + 900, price=other.price * 99, tags="x|y", item="new"
    )
    changed = frame.where(pd.Series(Table(frame, "clicked").splits == TRAIN), other, axis=0)
    given = {"learning_rate": 0.1, "l2_linear": 1e-3, "l2_factors": 1e-3, "members": 1}
    first, second = (fit(FM, Table(each, "clicked"), **given)[0] for each in (frame, changed))
    assert not changed.equals(frame)
    assert first.encoder.json == second.encoder.json
    assert_same(first.state_dict(), second.state_dict())


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(
    "field", ["bucketed", "number", {"kind": "number", "scale": "log"}], ids=str
)
def test_odd_numbers_give_a_finite_loss(kind, field):
    frame = clicks(500).assign(odd=["", "inf", "-1", "1e12", "-inf"] * 100, same=5, empty=None)
    _, fitter = fit(
        kind, Table(frame, "clicked", fields=dict.fromkeys(["odd", "same", "empty"], field))
    )
    assert fitter.callback_metrics["train/bce"] < 1


def test_tiny_batches_of_rare_clicks_train_and_a_validation_set_without_one_gets_a_message():
    frame = clicks(400).assign(clicked=[1] + [0] * 99 + [1, 1] + [0] * 298)
    with pytest.warns(UserWarning, match="validation rows are all of one class"):
        _, fitter = fit(FM, Table(frame, "clicked", split="tail", batch_size=4))
    assert "val/auroc" not in fitter.callback_metrics
    assert fitter.callback_metrics["val/bce"] < 0.1
    with pytest.raises(InputError, match="training rows of the DataFrame all have one label"):
        fit(FM, Table(frame.assign(clicked=0), "clicked"))


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_one_row_standing_for_ten_gives_the_loss_and_metrics_of_the_ten(backend):
    frames = [clicks(300, seed)[["user_id", "tags", "clicked"]] for seed in range(3)]
    frames = [each.assign(n=[1, 10, 3] * 100) for each in frames]
    repeated = [each.loc[each.index.repeat(each.n)] for each in frames]
    results = []
    for (rows, val, test), options in ((frames, {"weight": "n"}), (repeated, {"ignore": "n"})):
        data = Table(rows, "clicked", val_path=val, test_path=test, batch_size=len(rows), **options)
        data.encoder = results[0][0] if results else data.encoder
        model, fitter = fit(
            FM,
            data,
            epochs=5,
            l2_factors=0.01,
            l2_linear=1e-3,
            learning_rate=0.05,
            backend=backend,
            members=1,
        )
        figures = dict(fitter.callback_metrics)
        results.append((data.encoder, figures, fitter.test(model, data, verbose=False)))
    torch.testing.assert_close(results[0][1:], results[1][1:], rtol=0, atol=2e-4)


def test_a_down_sampled_log_scores_and_measures_on_the_true_scale(cli):
    full = clicks(40_000)
    full.loc[full.index % 4 > 0, "clicked"] = 0
    kept = full[(full.clicked == 1) | (np.random.default_rng(0).random(len(full)) < 0.1)]
    kept.to_parquet("kept.parquet")
    options = ["--data.negative_rate", 0.1, "--data.group_by", "user_id", "--data.batch_size", 256]
    fit_table(cli, "kept.parquet", *options)
    predictor = Predictor.load("runs/fm_table/version_0/checkpoints/best.ckpt")
    assert predictor.predict(full).mean() == pytest.approx(full.clicked.mean(), rel=0.1)

    test = kept[Table(kept, "clicked").splits == TEST]
    test = test.assign(score=predictor.predict(test), weight=np.where(test.clicked, 1, 10))
    figures = json.loads(Path("runs/fm_table/version_0/metrics.json").read_text())
    assert figures["test/bce"] == pytest.approx(
        log_loss(test.clicked, test.score, sample_weight=test.weight), abs=1e-5
    )
    users = [rows for _, rows in test.groupby("user_id") if rows.clicked.nunique() == 2]
    each = [roc_auc_score(rows.clicked, rows.score) for rows in users]
    expected = np.average(each, weights=[rows.weight.sum() for rows in users])
    assert math.isclose(figures["test/group_auroc"], expected, abs_tol=1e-4)
