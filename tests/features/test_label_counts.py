"""Rare ids, whose features go by the labels of their other rows."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from samples import fit
from scipy.special import expit
from sklearn.metrics import log_loss

import fm_lightning
from fm_lightning import FM, BayesianFM, DeepFM, InputError, Predictor, Table
from fm_lightning.data.splits import TEST, TRAIN

COUNTED = {"ip": "label_counts"}


def visits(rows=6000, seed=0, spread=3.0):
    """Most addresses come once. Behind one, each model of phone is another person."""
    rng, habits = np.random.default_rng(seed), np.random.default_rng(9).normal(size=(1200, 2))
    home, model = rng.integers(0, 1200, rows), rng.integers(0, 2, rows)
    home[rng.random(rows) < 0.03] = 0
    regular = rng.random(rows) < 0.42
    logits = spread * np.where(regular, habits[home, model], rng.normal(size=rows)) - 1
    ips = np.where(regular, [f"h{n}" for n in home], [f"s{seed}-{n}" for n in range(rows)])
    columns = {
        "ip": ips,
        "model": np.take(["a", "b"], model),
        "site": rng.choice(list("xyz"), rows),
    }
    return pd.DataFrame(columns | {"y": rng.random(rows) < expit(logits)})


def feature_names(data, encoder, split):
    names = [name for key, field in encoder.fields.items() for name in field.names(key)]
    rows = data.encoded(encoder).splits[split]
    return [names[at] for at in rows.indices[:, list(encoder.fields).index("ip")]]


def expected_names(rows, counted, own):
    """By pandas: the feature of each row, from the labels of the counted rows but its own."""
    known, names = counted.groupby("ip").y.agg(list), []
    for ip, label in zip(rows.ip, rows.y, strict=True):
        labels = list(known.get(ip, []))
        common = len(labels) >= 5
        labels.remove(label) if own else None
        clicks, others = ["0", "1+"][any(labels)], ["0", "1", "2+"][min(labels.count(False), 2)]
        rare = f"(rare: clicks {clicks}, non-clicks {others})" if labels else "(unknown)"
        names.append(f"ip={ip if common else rare}")
    return names


def test_a_row_has_the_counts_of_the_other_training_rows(monkeypatch):
    monkeypatch.setattr("fm_lightning.data.chunks.CHUNK_ROWS", 1000)
    data = Table(frame := visits(), "y", fields=COUNTED)
    training = frame[data.splits == TRAIN]
    for split in (TRAIN, TEST):
        expected = expected_names(frame[data.splits == split], training, own=split == TRAIN)
        assert feature_names(data, data.encoder, split) == expected
        assert len(set(expected)) > 6


@pytest.mark.parametrize("overlap", [0, 1000])
def test_in_a_warm_start_no_row_meets_its_own_label(overlap):
    first, second = visits(2000), visits(2000, seed=1)
    quick = {"logger": False, "max_epochs": 1}
    old = fm_lightning.fit(FM(members=1), Table(first, "y", fields=COUNTED), **quick).predictor
    data = Table(frame := pd.concat([first[2000 - overlap :], second]), "y")
    fm_lightning.fit(model := old.warm_start(forget_after=1), data, final=False, **quick)

    training = frame[data.splits == TRAIN]
    earlier = first[: 2000 - overlap]
    counted = pd.concat([earlier[~earlier.ip.isin(frame.ip[:overlap])], training])
    rare = ~training.ip.isin(model.encoder.fields["ip"].vocabulary).to_numpy()
    found, expected = (
        feature_names(data, model.encoder, TRAIN),
        expected_names(training, counted, True),
    )
    assert np.compress(rare, found).tolist() == np.compress(rare, expected).tolist()
    assert rare.mean() > 0.9


def test_they_are_inferred_beat_plain_categories_and_are_exported():
    frame, new = visits(), visits(3000, seed=1)
    kinds = {name: field.kind for name, field in Table(frame, "y").fields.items()}
    assert (kinds["ip"], kinds["ip_by_model"], len(kinds)) == ("label_counts", "cross_counts", 4)
    counting, plain = (
        Predictor(fit(FM, Table(frame, "y", fields=fields), epochs=5, members=2)[0])
        for fields in (None, {"ip": "categorical"})
    )
    scores = counting.predict(new)
    assert log_loss(new.y, scores) < log_loss(new.y, plain.predict(new)) - 0.015
    np.testing.assert_allclose(counting.predict(new[:50]), scores[:50], atol=1e-6)
    assert (len(counting.predict(new)), counting.moved) == (3000, [])

    top = counting.recommend(new[["ip"]][:1], new[["model", "site"]][:1])
    assert top.score[0] == pytest.approx(scores[0], abs=1e-6)

    counting.export("a.onnx")
    inputs = {name: new[name].to_numpy(object) for name in ("ip", "model", "site")}
    found = onnxruntime.InferenceSession("a.onnx").run(None, inputs)[0]
    np.testing.assert_allclose(found, scores, atol=1e-5)
    assert "s0-" not in counting.model.encoder.json


@pytest.mark.parametrize("kind", [FM, DeepFM, BayesianFM])
def test_counts_of_sessions_do_not_meet_their_user_s_vector(kind):
    rng = np.random.default_rng(0)
    session = rng.integers(0, 7000, 8000)
    logits = rng.normal(0, 1.5, 7000)[session] + rng.normal(0, 1, 700)[session % 700] - 1
    frame = pd.DataFrame({"session_id": session, "user": session % 700, "site": session % 3})
    frame["y"] = rng.random(8000) < expit(logits)
    known, new = frame[:5000], frame[5000:]
    run = fm_lightning.fit(kind(), Table(known, "y"), logger=False, final=False)
    assert run.predictor.model.encoder.fields["session_id"].kind == "label_counts"
    assert run.predictor.model.table.factors[: 6 * run.predictor.model.members].abs().max() < 1e-6
    fresh = log_loss(new.y, run.predictor.predict(new))
    assert fresh < log_loss(new.y, np.full(3000, new.y.mean())) - 0.03
    assert fresh < run.metrics.get("val/bce", fresh) + 0.02


def test_the_cross_can_be_ignored():
    assert list(Table(visits(), "y", ignore="ip_by_model").fields) == ["ip", "model", "site"]


def test_ids_that_tell_nothing_or_mark_a_retry_stay_categories():
    once = visits(spread=0).assign(ip=[f"r{n}" for n in range(6000)])
    for frame in (visits(spread=0), pd.concat([once, once[:1500]])):
        assert {field.kind for field in Table(frame, "y").fields.values()} == {"categorical"}


def test_they_are_refused_for_numbers():
    data = Table(visits(200).assign(y=range(200)), "y", task="regression", fields=COUNTED)
    with pytest.raises(InputError, match="only for clicks"):
        _ = data.encoder
