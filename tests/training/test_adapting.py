"""Penalties and rates that follow the held-out rows, and numbers that keep their order."""

import numpy as np
import pandas as pd
import pytest
import torch
from samples import EVERY_KIND, GRADIENT_MODELS, clicks, fit
from sklearn.metrics import roc_auc_score

from fm_lightning import FM, BayesianFM, DeepFM, Predictor, Table
from fm_lightning.nn.sensitivity import sensitivities


def labelled(rows, logits):
    return rows.assign(y=np.random.default_rng(1).logistic(logits) > 0)


@pytest.mark.parametrize("kind", GRADIENT_MODELS)
def test_sensitivities_are_the_outputs_finite_differences(kind):
    fields = EVERY_KIND | {"log": {"kind": "number", "column": "price", "linear_only": True}}
    data = Table(clicks(300), "clicked", fields=fields)
    model = fit(kind, data, members=2, backend="torch")[0].eval().double()
    batch = next(iter(data.test_dataloader())).for_members(2)
    some = sensitivities(model.table, model.interact, batch)
    torch.testing.assert_close(some.raw, before := model(batch), atol=1e-6, rtol=0)
    for part, parameter in enumerate((model.table.linear, model.table.factors)):
        direction = torch.randn(len(parameter), dtype=torch.float64)
        parameter.data *= 1 + 1e-7 * direction[:, None]
        moved = (model(batch) - before) / 1e-7
        parameter.data /= 1 + 1e-7 * direction[:, None]
        expected = torch.bincount(some.rows, some.slopes[:, part] * direction[some.indices])
        torch.testing.assert_close(moved, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", [FM, DeepFM])
def test_many_useless_numbers_do_not_drown_a_useful_one(kind):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(2500, 40))).add_prefix("f")
    rows = labelled(rows, 2 * rows.f7)
    model, _ = fit(kind, Table(rows[:500], "y"), epochs=12)
    fresh = rows[500:]
    best = roc_auc_score(fresh.y, fresh.f7)
    assert roc_auc_score(fresh.y, Predictor(model).predict(fresh)) > best - 0.025


def test_a_pair_among_useless_ids_gets_the_lowest_penalties():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.integers(0, 30, (4000, 6)), columns=[f"{it}_id" for it in "abcdef"])
    first, second = rng.normal(size=(2, 30))
    model, _ = fit(
        FM, Table(labelled(rows, 2 * first[rows.b_id] * second[rows.e_id]), "y"), epochs=8
    )
    penalties = np.array(model.field_penalties["l2_factors"])
    assert 3 * penalties[[1, 4]].max() < penalties[[0, 2, 3, 5]].min()


def test_a_penalty_and_a_rate_that_are_given_stay_as_they_are():
    noise = labelled(clicks()[["user_id", "item"]], np.zeros(2000))
    (given, fitter), (chosen, other) = (
        fit(FM, Table(noise, "y"), epochs=12, **options)
        for options in ({"l2_factors": np.float32(0.5), "learning_rate": 0.2}, {})
    )
    penalties = given.table.charges * given.adapter.frequencies[:, None]
    torch.testing.assert_close(
        penalties[penalties[:, 1] > 0, 1].aminmax()[:], (torch.tensor(0.5),) * 2
    )
    assert set(given.chosen) == {"members", "l2_linear"}
    assert fitter.optimizers[0].param_groups[0]["lr"] == 0.2 == chosen.chosen["learning_rate"]
    assert other.optimizers[0].param_groups[0]["lr"] < 0.2


@pytest.mark.parametrize("kind", [FM, BayesianFM])
def test_a_smooth_number_follows_a_curve_more_closely_than_plain_buckets(kind):
    rows = pd.DataFrame({"x": np.random.default_rng(0).uniform(-3, 3, 300)})
    rows["y"] = np.sin(rows.x) + np.random.default_rng(1).normal(size=300)
    grid, errors = pd.DataFrame({"x": np.linspace(-3, 3, 200)}), []
    for smooth in (None, False):
        model, _ = fit(kind, Table(rows, "y", task="regression", smooth=smooth), epochs=10)
        errors.append((Predictor(model).predict(grid) - np.sin(grid.x)).std())
    assert errors[0] < 0.75 * errors[1]


@pytest.mark.parametrize("kind", [FM, DeepFM, BayesianFM])
def test_a_blank_that_training_never_met_scores_about_as_the_median_does(kind):
    rows = clicks()
    predictor = Predictor(fit(kind, Table(rows, "clicked"), epochs=4)[0])
    usual, blank = (predictor.predict(rows.assign(price=it)) for it in (rows.price.median(), None))
    assert np.abs(blank - usual).mean() < 0.05
    assert predictor.unknown["price"] == 1
