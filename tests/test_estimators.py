"""FMClassifier and FMRegressor within scikit-learn."""

import os
import pickle
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from samples import clicks
from scipy import sparse
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks

from fm_lightning import FMClassifier, FMRegressor, InputError

QUICK = {"members": 1, "max_epochs": 2}
REPEATS = "A weight of 2 is not a row twice: the steps and the validation rows differ."
CANNOT_APPLY = {
    f"check_sample_weight_equivalence_on_{it}_data": REPEATS for it in ("dense", "sparse")
}


@parametrize_with_checks(
    [FMClassifier(**QUICK), FMRegressor(**QUICK)], expected_failed_checks=lambda _: CANNOT_APPLY
)
def test_scikit_learn_s_own_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("error")
def test_a_fit_on_raw_columns_learns_from_every_row_and_leaves_no_trace(capfd, monkeypatch):
    def states():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
            dict(os.environ),
        )

    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    frame, before = clicks(600), states()
    frame["pair"] = [f"p{n // 2}" for n in range(600)]
    labels = frame.pop("clicked").map({0: "ignored", 1: "bought"})
    fitted = FMClassifier(max_epochs=5).fit(frame, labels)
    assert (states(), capfd.readouterr(), list(Path().iterdir())) == (before, ("", ""), [])
    assert fitted.weights_.filter(like="pair=p").ne(0).sum() == 300
    assert pickle.loads(pickle.dumps(fitted)).score(frame, labels) > 0.75


def test_the_weights_and_factors_of_a_matrix_give_its_predictions():
    rng = np.random.default_rng(0)
    matrix = sparse.random_array((300, 12), density=0.4, random_state=rng).tocsr() * 50
    dense = matrix.toarray()
    fitted = FMRegressor(members=3, max_epochs=3).fit(
        matrix, dense[:, 0] * dense[:, 1] + 9 * dense[:, 2]
    )
    names = [f"x{n}" for n in range(12)]
    weights, factors = fitted.weights_[names].to_numpy(), fitted.factors_.loc[names].to_numpy()
    pairs = np.einsum("ri,ij,rj->r", dense, np.triu(factors @ factors.T, 1), dense)
    expected = (fitted.intercept_ + dense @ weights + pairs).clip(min=0)
    np.testing.assert_allclose(fitted.predict(matrix), expected, rtol=1e-3, atol=0.05)


def test_a_sample_weight_moves_the_scores():
    rows, labels = np.arange(400)[:, None] % 2, np.arange(400) // 2 % 2
    fitted = FMClassifier(members=1).fit(rows, labels, sample_weight=1 + 3 * labels)
    np.testing.assert_allclose(fitted.predict_proba(rows[:2])[:, 1], 0.8, atol=0.03)


def test_a_pipeline_in_a_search_with_two_jobs_and_one_against_the_rest():
    rows = np.random.default_rng(0).integers(0, 4, (400, 2))
    pipeline = make_pipeline(OneHotEncoder(), FMClassifier(**QUICK | {"max_epochs": 9}))
    search = GridSearchCV(pipeline, {"fmclassifier__rank": [0, 4]}, cv=2, n_jobs=2, refit=False)
    linear, paired = search.fit(rows, rows.sum(1) % 2).cv_results_["mean_test_score"]
    assert linear < 0.7 < 0.99 < paired
    assert (
        OneVsRestClassifier(FMClassifier(**QUICK)).fit(rows, rows[:, 0]).score(rows, rows[:, 0])
        == 1
    )


def test_a_setting_of_another_model_is_refused():
    with pytest.raises(InputError, match="FM has no setting `hidden`"):
        FMClassifier(hidden=[8]).fit([[0], [1]], [0, 1])
