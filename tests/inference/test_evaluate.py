"""Judging a checkpoint: intervals, slices, the verdict, the report and drift."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from samples import clicks, fit, shop
from sklearn.metrics import log_loss, mean_absolute_error, ndcg_score, roc_auc_score

import fm_lightning
from fm_lightning import FM, InputError, Interactions, Predictor, Table

OLD, NEW = (
    clicks(3000),
    clicks(3000, seed=1).assign(country=np.resize(["US", "<script>", ""], 3000)),
)
FORMAT_1 = Path(__file__).parents[1] / "format1"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    fields = {"log": {"kind": "number", "column": "price", "scale": "log"}, "price": "bucketed"}
    fit(FM, Table(OLD, "clicked", fields=fields), members=2)[1].save_checkpoint(
        folder / "good.ckpt"
    )
    fit(FM, Table(OLD, "clicked", ignore="user_id"), members=1)[1].save_checkpoint(
        folder / "poor.ckpt"
    )
    return folder / "good.ckpt", folder / "poor.ckpt"


@pytest.fixture
def predictor(stored):
    return Predictor.load(stored[0])


@pytest.mark.parametrize("chunk", [700, 2**18])
def test_the_metrics_and_slices_are_those_of_scikit_learn(predictor, monkeypatch, chunk):
    monkeypatch.setattr("fm_lightning.data.chunks.CHUNK_ROWS", chunk)
    rows = NEW.assign(score=predictor.predict(NEW), w=np.arange(3000) % 4)
    report = predictor.evaluate(rows, by=["country", "item"], weight="w")
    slices = [(report["metrics"], rows)]
    slices += [
        (report["by"][k][value], some) for k in report["by"] for value, some in rows.groupby(k)
    ]
    assert len(slices) == 1 + 3 + 20
    for entry, some in slices:
        for name, metric in (("auroc", roc_auc_score), ("bce", log_loss)):
            expected = metric(some.clicked, some.score, sample_weight=some.w)
            assert entry[name]["low"] < entry[name]["value"] < entry[name]["high"]
            assert entry[name]["value"] == pytest.approx(expected, abs=1e-6)
        assert entry.get("rows", 3000) == len(some)


def test_the_verdict_against_a_checkpoint_or_a_column(stored, predictor):
    poor = Predictor.load(stored[1])
    rows = NEW.assign(theirs=poor.predict(NEW))
    compared = predictor.evaluate(rows, against=stored[1])["against"]
    gap = log_loss(NEW.clicked, predictor.predict(NEW)) - log_loss(NEW.clicked, rows.theirs)
    assert (compared["verdict"], compared["bce"]["value"]) == (
        "better",
        pytest.approx(gap, abs=1e-6),
    )
    assert predictor.evaluate(rows, against_column="theirs")["against"]["bce"] == pytest.approx(
        compared["bce"], abs=1e-6
    )
    assert poor.evaluate(rows, against=predictor)["against"]["verdict"] == "worse"
    assert poor.evaluate(rows, against=poor)["against"]["verdict"] == "unclear"


def test_groups_of_copies_are_no_more_certain_than_their_single_rows(predictor):
    single = predictor.evaluate(NEW[:500])["metrics"]["bce"]
    copies = predictor.evaluate(pd.concat([NEW[:500]] * 9), group_by="request")["metrics"]["bce"]
    assert copies == pytest.approx(single, abs=1e-3)


def test_the_command_writes_reports_in_which_values_stay_text(cli, stored):
    NEW.to_csv("new.csv", index=False)
    given = "evaluate", "--ckpt_path", stored[0], "--input=new.csv", "--against", stored[1]
    printed = cli(*given, "--by", "country", "--by", "request", "--output=r.html").out
    assert ": better." in printed
    assert "only its 50 largest slices" in printed
    page = Path("r.html").read_text("utf-8")
    assert "&lt;script&gt;" in page
    assert not any(each in page for each in ("<script", "http:", "https:", "src="))
    order = [
        page.index(it) for it in ("Verdict:", "Calibration", "worst slices", "field adds", "Drift")
    ]
    assert order == sorted(order)
    cli(*given, "--by=country", "--output=r.json")
    assert json.loads(Path("r.json").read_text())["by"]["country"]["<script>"]["rows"] == 1000


@pytest.mark.parametrize(
    ("labels", "options"), [(["no", "yes"], {"positive": "yes"}), ([0, 0.5], {"trials": "shown"})]
)
def test_rows_that_are_sorted_by_label_give_the_same_loss(predictor, monkeypatch, labels, options):
    monkeypatch.setattr("fm_lightning.data.chunks.CHUNK_ROWS", 700)
    rows = NEW.assign(shown=4, clicked=np.take(labels, NEW.clicked))
    mixed, ordered = (
        predictor.evaluate(it, **options) for it in (rows, rows.sort_values("clicked"))
    )
    assert ordered["metrics"]["bce"] == pytest.approx(mixed["metrics"]["bce"])


def test_slices_with_no_interval_are_listed_from_the_worst(cli, stored):
    NEW.to_csv("new.csv", index=False)
    given = "--ckpt_path", stored[0], "--input=new.csv", "--by=user_id", "--group_by=user_id"
    lines = [it for it in cli("evaluate", *given).out.splitlines() if it.startswith("user_id = ")]
    scored = NEW.assign(score=Predictor.load(stored[0]).predict(NEW)).groupby("user_id")
    worst = sorted(roc_auc_score(rows.clicked, rows.score) for _, rows in scored)[:10]
    assert [float(line.split()[4]) for line in lines] == pytest.approx(worst, abs=1e-3)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (NEW.drop(columns="clicked"), {}, "has no label: there is no column 'clicked'"),
        (NEW.assign(clicked=0), {}, "only one class"),
        (NEW[:0], {}, "has no rows"),
        (NEW, {"by": "contry"}, "Did you mean 'country'"),
        (NEW, {"against_column": "price"}, "a chance from 0 to 1"),
        (NEW, {"negative_rate": 0}, "above 0"),
        (NEW, {"output": "r.csv"}, ".html or .json"),
    ],
)
def test_rows_that_cannot_be_judged_get_the_cause(predictor, rows, options, message):
    with pytest.raises(InputError, match=message):
        predictor.evaluate(rows, **options)


def test_rows_that_have_trained_get_a_warning(predictor):
    with pytest.warns(UserWarning, match="has trained on such rows"):
        predictor.evaluate(OLD)
    assert predictor.evaluate(NEW)["notes"] == []


@pytest.mark.parametrize("run", ["fm", "fm_regression"])
def test_a_run_of_format_1_is_told_its_label(cli, run):
    best = FORMAT_1 / f"runs/{run}/version_0/checkpoints/best.ckpt"
    label = yaml.safe_load((best.parents[1] / "config.yaml").read_text())["data"]["init_args"][
        "label"
    ]
    rows = pd.read_csv(path := FORMAT_1 / "generated_wednesday.csv")
    cli(
        "evaluate",
        "--ckpt_path",
        best,
        "--input",
        path,
        "--label",
        label,
        *["--negative_rate=1"] * (run == "fm"),
        "--output=r.json",
    )
    name, metric = ("auroc", roc_auc_score) if run == "fm" else ("mae", mean_absolute_error)
    expected = metric(rows[label], Predictor.load(best).predict(path))
    assert json.loads(Path("r.json").read_text())["metrics"][name]["value"] == pytest.approx(
        expected, abs=1e-6
    )


def test_a_model_of_events_is_judged_on_later_ones():
    events, users, _ = shop()
    known, later = events[events.time < 9], events[events.time >= 9]
    data = Interactions(known, "user", "item", "time", users=users)
    predictor, brief = (Predictor(fit(FM, data, epochs=each)[0]) for each in (8, 1))
    report = predictor.evaluate(later, against=brief, by="country", output="r.html")
    top = predictor.recommend(users[["user"]], k=40).merge(later, "left", ["user", "item"])
    ndcgs = [ndcg_score([it.time.notna()], [-it["rank"]], k=10) for _, it in top.groupby("user")]
    assert report["metrics"]["ndcg@10"]["value"] == pytest.approx(np.mean(ndcgs))
    assert sum(each["rows"] for each in report["by"]["country"].values()) == 60
    gap = np.mean(ndcgs) - brief.evaluate(later)["metrics"]["ndcg@10"]["value"]
    assert report["against"]["ndcg@10"]["value"] == pytest.approx(gap)
    assert report["against"]["verdict"] == ("better" if gap > 0 else "worse")


@pytest.mark.parametrize(
    ("changes", "moved"),
    [
        ({}, []),
        ({"seen at": NEW["seen at"].map(lambda it: it.replace(month=5, day=1))}, []),
        ({"item": None}, ["item"]),
        ({"tags": ""}, ["tags"]),
        ({"price": NEW.price * 100}, ["log", "price"]),
        ({"user_id": NEW.user_id + 1000}, ["user_id"]),
    ],
)
@pytest.mark.parametrize("count", [300, 3000])
def test_drift_names_a_column_that_is_blank_rescaled_or_recoded(predictor, changes, moved, count):
    predictor.predict(NEW.assign(**changes)[:count])
    assert sorted(predictor.moved) == moved
    assert predictor.drift.keys() == predictor.unknown.keys()


def test_the_index_is_the_usual_one_and_rare_ids_raise_no_alarm():
    def day(seed, share):
        rng = np.random.default_rng(seed)
        ids = {"user_id": rng.integers(0, 8000, 8000), "ip": rng.zipf(1.2, 8000) % 99_999}
        return pd.DataFrame(
            ids
            | {"os": np.where(rng.random(8000) < share, "a", "b"), "y": rng.integers(0, 2, 8000)}
        )

    data = Table(day(0, 0.5), "y", fields={"ip": {"kind": "hashed"}})
    predictor = fm_lightning.fit(FM(members=1), data, max_epochs=1, logger=False).predictor
    predictor.predict(day(1, 0.9))
    assert predictor.moved == ["os"]
    assert predictor.drift["os"] == pytest.approx(0.4 * np.log(9), rel=0.1)


def test_explain_says_when_there_are_no_interactions(cli):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(0, 2, (600, 2)), columns=["a", "b"])
    for labels, told in ((frame.a, True), (frame.a ^ frame.b, False)):
        frame.assign(y=labels).to_csv("a.csv", index=False)
        options = {"l2_factors": 1.0 if told else 1e-4, "members": 1}
        fit(FM, Table("a.csv", "y"), epochs=4, **options)[1].save_checkpoint("a.ckpt")
        printed = cli("explain", "--ckpt_path=a.ckpt", "--input=a.csv", "--output=t.csv").out
        assert ("no interactions to speak of" in printed) == told
