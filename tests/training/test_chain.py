"""A long chain of warm starts."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lightning.pytorch.callbacks import LambdaCallback
from samples import EVERY_KIND, MODELS, clicks, fit, trainer
from sklearn.metrics import log_loss

import fm_lightning
from fm_lightning import FM, InputError, Predictor, Table


def day(number, **more):
    """Its own two ads, a steady one, and a visitor who comes once."""
    frame = clicks(200, seed=number)[["item", "price", "clicked"]]
    ads = np.resize([f"a{number}", f"b{number}", "steady"], 200)
    return frame.assign(ad=ads, user=["daily", *"xy" * 99, f"once {number}"], **more)


def trained(model, frame, **options):
    data = Table(frame, "clicked", fields={"user": {"kind": "categorical", "min_count": 3}})
    return fm_lightning.fit(model, data, logger=False, **{"max_epochs": 1} | options).predictor


def test_rare_values_earn_a_row_and_values_that_are_gone_are_forgotten():
    predictor, known = trained(FM(members=2), day(0), max_epochs=9, patience=None), []
    for number in range(1, 4):
        predictor = trained(predictor.warm_start(forget_after=2), day(number))
        known.append(
            {
                name: sorted(predictor.model.encoder.fields[name].vocabulary)
                for name in ("ad", "user")
            }
        )
    assert [each["user"] for each in known] == [["x", "y"], *[["daily", "x", "y"]] * 2]
    assert known[0]["ad"] == ["a0", "a1", "b0", "b1", "steady"]
    assert known[2]["ad"] == ["a2", "a3", "b2", "b3", "steady"]
    assert "once" not in predictor.model.encoder.json


def test_rows_that_come_again_are_not_counted_again():
    frames = [
        clicks(600, seed=n).assign(user=[f"{n} {at // 2}" if at > 9 else "x" for at in range(600)])
        for n in range(2)
    ]
    predictor = trained(trained(FM(members=1), frames[0]).warm_start(), pd.concat(frames))
    assert predictor.model.encoder.fields["user"].vocabulary == ["x"]


def test_the_memory_of_rare_values_is_bounded(monkeypatch):
    monkeypatch.setattr("fm_lightning.features.categories.MOST_RARE", 30)
    data = Table(clicks(600), "clicked", fields={"request": "categorical"})
    assert len(data.encoder.fields["request"].rare) == 30 * 4 * 4 / 3


def test_the_penalties_learn_which_field_matters_and_dead_vectors_come_back_tame():
    def rows(seed):
        rng = np.random.default_rng(seed)
        telling, idle = rng.integers(0, 100, (2, 1500))
        clicked = rng.random(1500) < np.where(telling % 2, 0.8, 0.2)
        return pd.DataFrame({"user": telling, "item": idle, "clicked": clicked})

    def fresh_loss(predictor):
        return log_loss(rows(9).clicked, predictor.predict(rows(9)))

    predictor = trained(FM(members=2), rows(0))
    predictor.model.table.factors.data *= 0.01
    predictor.model.field_penalties = {"l2_linear": [0.01, 0.01], "l2_factors": [9.0, 9.0]}
    for seed in range(1, 4):
        predictor, old = trained(predictor.warm_start(), rows(seed)), predictor
        assert predictor.model.table.factors.std() > 0.01
        assert fresh_loss(predictor) < fresh_loss(old)
    found = dict(
        zip(
            predictor.model.encoder.fields,
            predictor.model.field_penalties["l2_linear"],
            strict=True,
        )
    )
    assert found["user"] < 0.007 < found["item"]


def test_a_tiny_day_with_few_clicks_hardly_moves_the_scores():
    old, tiny = Predictor(fit(FM, Table(clicks(3000), "clicked"), members=1)[0]), clicks(60, seed=1)
    tiny["clicked"] &= np.arange(60) % 3 == 0
    new = fm_lightning.fit(old.warm_start(), Table(tiny), max_epochs=30, patience=None).predictor
    before, after = (each.predict(clicks(1000, seed=2)).mean() for each in (old, new))
    assert 0.75 * before < after < before


def first_scores(model, data, rows):
    seen = []
    watch = LambdaCallback(on_train_start=lambda _, it: seen.append(Predictor(it).predict(rows)))
    trainer(max_epochs=1, callbacks=watch).fit(model, data)
    return seen[0]


@pytest.mark.parametrize("kind", [each for each in MODELS if not each.sweeps_per_epoch])
def test_forgetting_and_adding_a_field_change_no_other_score(kind):
    old = Predictor(fit(kind, Table(day(0), "clicked"), members=2, epochs=1)[0])
    later = day(1, colour=np.resize(["red", "blue"], 200))
    rows, data = later[later.ad == "steady"], Table(later, fields={"colour": "categorical"})
    scores = first_scores(model := old.warm_start(forget_after=1), data, rows)
    np.testing.assert_allclose(
        scores, old.predict(rows), atol=0.02 if kind.__name__ == "DCNv2" else 1e-6
    )
    assert "a0" not in model.encoder.fields["ad"].vocabulary
    assert "colour" in Predictor(model).columns


@pytest.mark.parametrize("kind", ["DeepFM", "BayesianFM"])
def test_a_field_is_dropped_and_the_run_ends_with_a_verdict(cli, kind):
    pd.concat([clicks(400), clicks(400, seed=1)]).to_csv("both.csv", index=False)
    clicks(400).to_csv("old.csv", index=False)
    quick = "--trainer.max_epochs=1", "--name=a"
    cli(
        "fit",
        "--model",
        kind,
        "--data=Table",
        "--data.path=old.csv",
        "--data.label=clicked",
        *quick,
    )
    warm = (
        "fit",
        "--data=Table",
        "--data.path=both.csv",
        "--warm_start=best",
        "--forget_after=3",
        *quick,
    )
    printed = cli(*warm, "--data.ignore=item", "--final=true").out
    assert "may have trained on 400 of them" in printed
    assert printed.splitlines()[-1].startswith("Verdict against the old model: ")
    assert "item" not in Predictor.load("runs/a/version_1/checkpoints/final.ckpt").columns
    metrics = json.loads(Path("runs/a/version_1/metrics.json").read_text())
    assert (
        metrics["against/bce/low"]
        < metrics["test/bce"] - metrics["old/test/bce"]
        < metrics["against/bce/high"]
    )
    assert metrics["test/auroc/low"] < metrics["test/auroc"] < metrics["test/auroc/high"]


def test_a_column_that_is_gone_can_be_dropped():
    old = trained(FM(members=1), day(0))
    with pytest.raises(InputError, match="no column 'item'"):
        fm_lightning.fit(old.warm_start(), Table(day(1).drop(columns="item")))
    with pytest.warns(UserWarning, match="Without the column 'item'"):
        run = fm_lightning.fit(
            old.warm_start(), Table(day(1).drop(columns="item"), ignore="item"), max_epochs=1
        )
    fm_lightning.fit(run.predictor.warm_start(), Table(day(2).drop(columns="item")), max_epochs=1)
    assert sorted(run.predictor.columns) == ["ad", "price", "user"]


def test_a_field_comes_back_when_it_is_named_and_a_run_that_drops_one_resumes():
    old = Predictor(fit(FM, Table(day(0), "clicked", ignore="item"), members=1, epochs=1)[0])
    data = Table(day(1), fields={"item": "categorical"})
    old = fm_lightning.fit(old.warm_start(), data, max_epochs=1, final=False).predictor
    assert "item" in old.columns
    fm_lightning.fit(old.warm_start(), Table(day(2), ignore="price"), max_steps=1, final=False)
    run = fm_lightning.fit(FM(), Table(day(2)), ckpt_path="last", max_epochs=1)
    assert run.verdict
    assert sorted(run.predictor.columns) == ["ad", "item", "user"]


@pytest.mark.parametrize(
    ("first", "change"),
    [
        ({"fields": EVERY_KIND}, {"ignore": "item"}),
        ({"ignore": "item"}, {"fields": {"item": "categorical"}}),
    ],
)
def test_rows_from_before_a_change_of_fields_are_still_recognized(first, change):
    days = [clicks(600, seed=n).assign(place=[[n, at / 7] for at in range(600)]) for n in range(3)]
    old = Predictor(fit(FM, Table(days[0], "clicked", **first), members=1, epochs=1)[0])
    changed = fm_lightning.fit(old.warm_start(), Table(days[1], **change), max_epochs=1).predictor
    with pytest.warns(UserWarning, match="has trained on such rows"):
        changed.evaluate(days[0])
    assert changed.evaluate(days[2])["notes"] == []
    changed.warm_start().prepare(data := Table(pd.concat(days)))
    assert data.seen[:400].all()
    assert not data.splits[:1200][data.seen[:1200]].any()
    assert not data.seen[1216:].any()


def test_a_column_that_was_dropped_may_hold_anything_later():
    old = trained(FM(members=1), day(0))
    run = fm_lightning.fit(old.warm_start(), Table(day(1), ignore="price"), max_epochs=1)
    broken = day(2).assign(price="ask us")
    assert run.predictor.evaluate(broken)["rows"] == 200
    assert fm_lightning.fit(run.predictor.warm_start(), Table(broken), max_epochs=1).verdict


@pytest.mark.parametrize(("factor", "moved"), [(1, []), (100, ["drift/price"])])
def test_a_warm_start_names_the_fields_that_have_moved(capsys, factor, moved):
    old, later = Predictor(fit(FM, Table(clicks(), "clicked"), members=1)[0]), clicks(seed=1)
    data = Table(later.assign(price=later.price * factor))
    run = fm_lightning.fit(old.warm_start(), data, max_epochs=1, final=False)
    assert [name for name in run.metrics if name.startswith("drift/")] == moved
    assert ("training: price." in capsys.readouterr().out) == bool(moved)


def test_a_warm_start_on_a_file_with_no_header_asks_for_its_columns():
    for number in range(2):
        day(number).to_csv(f"{number}.csv", index=False, header=False)
    old, _ = fit(FM, Table("0.csv", "clicked", columns=list(day(0))), members=1, epochs=1)
    with pytest.raises(InputError, match="If it has no header, give `columns`"):
        fm_lightning.fit(Predictor(old).warm_start(), Table("1.csv"))


def test_ctrl_c_before_the_first_step_is_no_silent_exit():
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trained(FM(), day(0), callbacks=LambdaCallback(on_fit_start=interrupt))
