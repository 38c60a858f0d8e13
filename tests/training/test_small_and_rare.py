"""A model is never ruined by its own defaults, and a doubtful result says so."""

import numpy as np
import pandas as pd
import pytest
import torch
from samples import clicks, fit, fit_table
from scipy.special import expit, ndtr
from sweep import Shape, judge

from fm_lightning import BayesianFM, Table
from fm_lightning.bayes.posterior import Posterior


@pytest.mark.searches
@pytest.mark.parametrize(
    "shape",
    [
        Shape(0, 25, 2, 0.3, 0, "shuffled"),
        Shape(1, 100, 40, 0.5, 0, "shuffled"),
        Shape(2, 500, 20, 0.02, 0.7, "by label"),
        Shape(3, 1400, 6, 0.09, 0.7, "by a column"),
        Shape(85, 36, 18, 0.15, 0, "by label"),
        Shape(4, 30_000, 3, 0.001, 0, "shuffled"),
    ],
    ids=lambda shape: f"{shape.rows}x{shape.columns}",
)
def test_a_part_of_the_sweep_stays_within_its_limits(shape):
    results = judge(shape)
    assert len(results) == 6
    assert [each for each in results if not each.passed] == []


@pytest.mark.searches
def test_caution_does_not_hide_a_clear_signal_in_a_small_table():
    results = judge(Shape(6, 600, 3, 0.3, 2, "shuffled"))
    assert max(each.loss for each in results) < 0.9


def test_with_fewer_clicks_than_fields_no_lucky_trial_raises_the_prior(monkeypatch):
    monkeypatch.setattr("fm_lightning.training.sampling._trial", lambda *given: -1e6 * given[-1])
    rows = pd.DataFrame(np.random.default_rng(0).integers(0, 2, (60, 41))).add_prefix("c")
    wide, narrow = (
        fit(BayesianFM, Table(it, "c0"), sweeps=4)[0] for it in (rows, rows.iloc[:, :4])
    )
    assert (wide.chosen["prior"], narrow.chosen["prior"]) == (0.0002, 1)


def test_the_logit_of_a_posterior_with_far_out_predictions_gives_its_chances():
    posterior, predictions = Posterior(np.ones(1), 1), np.linspace(-9, -5, 500)
    chances = ndtr(predictions / 3)
    posterior.samples, posterior.watched = 1, torch.tensor(np.stack([predictions, chances]))
    scale, shift = posterior._as_logit()
    assert expit(scale * predictions + shift).mean() == pytest.approx(chances.mean(), rel=0.1)


def test_a_sampler_that_the_trainer_cuts_short_says_how_many_sweeps_ran():
    with pytest.warns(UserWarning, match="Only 40 of 2,000 sweeps.*max_epochs` 100"):
        fit(BayesianFM, Table(clicks(300), "clicked"), epochs=2, sweeps=2000, prior=0.1)


def test_a_model_worse_than_the_constant_says_so(cli):
    frame = clicks()
    frame.to_csv("a.csv", index=False)
    clicks(seed=1).assign(clicked=lambda f: 1 - f.clicked).to_csv("b.csv", index=False)
    printed = fit_table(cli, "a.csv", "--data.test_path=b.csv")
    assert "warning: The model is worse than a constant" in printed.err
    assert "The constant is the training rows' click rate" in printed.out
    assert "Normalized entropy is against the test rows' own" in printed.out


def test_a_model_judged_on_a_handful_of_clicks_says_so(cli):
    frame = clicks(500).assign(clicked=lambda f: (f.index % 25 == 0).astype(int))
    frame.to_csv("a.csv", index=False)
    assert "test rows have only 4 clicks" in fit_table(cli, "a.csv", "--data.split=tail").err
