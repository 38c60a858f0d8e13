"""The intervals cover the truth 95 times in 100."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score

from fm_lightning.nn.intervals import Scored, measure, verdict

TRIALS = 400


def drawn(rng, rows, task, size):
    """Two equally good models. Each `size` rows are a group, with an effect that both miss."""
    groups, count = np.arange(rows) // size, rows // size
    logits = rng.normal(-1, 1, rows)
    outputs = logits + 0.5 * rng.normal(size=(2, count))[:, groups]
    truth = logits + 0.5 * rng.normal(size=count)[groups]
    labels = rng.random(rows) < expit(truth) if task == "binary" else truth + rng.normal(size=rows)
    return Scored(outputs, labels * 1.0, rng.uniform(0.5, 2, rows), groups if size > 1 else None)


@pytest.mark.parametrize(("task", "size"), [("binary", 1), ("binary", 20), ("regression", 1)])
def test_they_cover_the_truth_and_equal_models_are_unclear(task, size, monkeypatch):
    monkeypatch.setattr("fm_lightning.nn.intervals.GROUPS", 100)
    rng = np.random.default_rng(0)
    truths = measure([drawn(rng, 10**6, task, 1)].__iter__, task).metrics
    trials = [measure([drawn(rng, 2000, task, size)].__iter__, task) for _ in range(TRIALS)]
    for name, truth in truths.items():
        intervals = [each.metrics[name] for each in trials]
        assert (
            0.92 <= np.mean([it["low"] < truth["value"] < it["high"] for it in intervals]) <= 0.98
        )
        assert np.mean([verdict(it.differences[name], 1) == "unclear" for it in trials]) >= 0.92


def test_rows_in_several_parts_have_the_metrics_of_scikit_learn():
    rows = drawn(np.random.default_rng(0), 9000, "binary", 1)
    parts = [rows.take(each) for each in np.split(np.arange(9000), 3)]
    metrics, whole = measure(parts.__iter__, "binary").metrics, measure([rows].__iter__, "binary")
    given = rows.labels, expit(rows.outputs[0])
    assert metrics["auroc"]["value"] == pytest.approx(
        roc_auc_score(*given, sample_weight=rows.weights), abs=1e-6
    )
    assert metrics["bce"]["value"] == pytest.approx(log_loss(*given, sample_weight=rows.weights))
    assert metrics["auroc"] == pytest.approx(whole.metrics["auroc"], abs=1e-6)


def test_counts_have_the_intervals_of_their_single_rows():
    rows = drawn(np.random.default_rng(0), 99, "binary", 1)._replace(weights=np.arange(99.0))
    single = rows.take(np.arange(99).repeat(np.arange(99)))._replace(weights=np.ones(4851))
    counted, expected = (
        measure([rows].__iter__, "binary", True),
        measure([single].__iter__, "binary"),
    )
    for name, interval in expected.metrics.items():
        assert counted.metrics[name] == pytest.approx(interval)
