"""The sampler, against what can be worked out exactly."""

import numba
import numpy as np
import pandas as pd
import pytest
import torch
from pairs import interacting_table
from samples import EVERY_KIND, as_matrix, clicks, fit
from scipy import stats
from sklearn.metrics import roc_auc_score

from fm_lightning import BayesianFM, InputError, MovieLens, Predictor, Table
from fm_lightning.backends.numba import gibbs
from fm_lightning.backends.numba.compiling import match_threads
from fm_lightning.backends.numba.moments import TILE
from fm_lightning.bayes.chain import Chain, in_chunks
from fm_lightning.bayes.design import Design
from fm_lightning.bayes.posterior import Posterior
from fm_lightning.bayes.probit import probit_errors
from fm_lightning.nn.table import EmbeddingTable


@pytest.fixture
def problem():
    """Rows with every kind of field, weights and two histories, and their dense design matrix."""
    frame = clicks(300).assign(w=[1, 2, 0.5] * 100, age=lambda f: f.user_id % 3)
    data = Table(frame, "clicked", fields=EVERY_KIND | {"item": "categorical"}, weight="w")
    encoder, rows = data.encoder, data.encoded(data.encoder).splits[0]
    user, item = (list(encoder.fields).index(name) for name in ("user_id", "item"))
    design, batch = Design([rows], encoder.sizes, [(user, item), (item, user)]), rows.as_batch()
    dense = as_matrix(batch, encoder.size)
    return design, batch, dense.numpy() @ design.expansion.toarray()


def formula(x, parameters):
    weights, factors = parameters[0].astype(float), parameters[1:].astype(float)
    return x @ weights + np.einsum("ri,ij,rj->r", x, np.triu(factors.T @ factors, 1), x)


@pytest.mark.parametrize("rank", [2, 17])
def test_a_sweep_draws_each_parameter_from_its_conditional_written_out(problem, rank):
    design, _, x = problem
    assert len(design.blocks) < len(design.sizes)
    rng = np.random.default_rng(0)
    ours, means, normals = rng.normal(0, 0.3, (3, 1 + rank, x.shape[1])).astype(np.float32)
    precisions, y, w = rng.uniform(1, 3, ours.shape), design.labels, design.weights
    theirs, errors = ours.astype(float), (formula(x, ours) - y).astype(np.float32)
    dimensions = np.vstack([formula(x, ours), ours[1:] @ x.T]).astype(np.float32)
    rows = gibbs.RowState(in_chunks(dimensions.T)[1], errors, w)
    priors = gibbs.Priors(2.0, means.astype(float), precisions, normals, 0.0)
    entities = np.split(design.members[0].toarray(), design.block_starts)
    for block, members in zip(design.blocks, entities, strict=True):
        _, own = in_chunks(members @ (design.expansion @ ours.T))
        gibbs.draw_block(2, block, own, rows, ours, priors)
        for k in range(1 + rank):
            for j in block.columns:
                slope = x[:, j] * (x @ theirs[k] - x[:, j] * theirs[k, j]) if k else x[:, j]
                fast = (
                    x @ theirs[0] + ((x @ theirs[1:].T) ** 2 - x**2 @ theirs[1:].T ** 2).sum(1) / 2
                )
                rest = y - (fast - theirs[k, j] * slope)
                precision = 2 * w @ slope**2 + precisions[k, j]
                mean = (2 * w @ (slope * rest) + precisions[k, j] * means[k, j]) / precision
                theirs[k, j] = mean + normals[k, j] / precision**0.5
    np.testing.assert_allclose(ours, theirs, atol=2e-3)
    np.testing.assert_allclose(errors, formula(x, theirs) - y, atol=1e-2)


def test_the_folded_fm_is_the_mean_of_the_samples_with_histories_inside_their_ids(problem):
    design, batch, x = problem
    chain, posterior, expected = (
        Chain(design, design.labels, False, 2, 1.0, 0),
        Posterior(design.counts, 8),
        [],
    )
    for _ in range(4):
        expected.append(chain.bias + formula(x, chain.parameters))
        sample, draw = chain.begin_sweep(1)
        np.testing.assert_allclose(sample.predictions, expected[-1], atol=1e-4)
        posterior.add([sample])
        draw(1)
    table = EmbeddingTable(design.sizes, 8).eval()
    with torch.no_grad():
        table.bias[0], table.linear[:, 0], table.factors[:] = posterior.fold(False, [], 1.0)
        lookup = table(batch)
    np.testing.assert_allclose(lookup.linear + lookup.pairs, np.mean(expected, 0), atol=1e-4)


@pytest.mark.parametrize("prediction", [-4, -0.5, 0, 2])
def test_latent_draws_follow_the_truncated_normal(prediction):
    ones = np.ones(20_000, np.float32)
    errors = probit_errors(np.random.default_rng(0), ones * prediction, ones, ones)
    assert stats.kstest(-errors, stats.truncnorm(-prediction, np.inf).cdf).pvalue > 0.001


def test_a_chain_is_the_same_on_one_thread_and_on_several(problem):
    design = problem[0]
    assert max(np.diff(block.bounds).max() for block in design.blocks) > TILE
    chains = {each: Chain(design, design.labels, True, 3, 1.0, 0) for each in (False, True)}
    usual = torch.get_num_threads()
    try:
        for threaded, chain in 3 * list(chains.items()):
            torch.set_num_threads(1 + threaded)
            assert match_threads() == numba.get_num_threads() == 1 + threaded
            chain.begin_sweep(1 + threaded)[1](1 + threaded)
    finally:
        torch.set_num_threads(usual)
    np.testing.assert_array_equal(chains[False].parameters, chains[True].parameters)


def test_a_latent_draw_far_out_in_the_tail_stays_on_the_side_of_its_label():
    predictions, labels = np.float32([-30, -8, 8, 30, 30, -30]), np.float32([1, 1, 0, 0, 1, 0])
    for weights in np.float32([[1] * 6, [2, 0, 0.5, 2, 2, 2]]):
        latent = predictions - probit_errors(np.random.default_rng(0), predictions, labels, weights)
        np.testing.assert_allclose(latent[:4], 0, atol=0.2)
        np.testing.assert_allclose(latent[4:], [30, -30], atol=5)


def test_it_finds_planted_pairs_and_is_calibrated():
    frame = interacting_table(20_000).to_pandas()
    train, test = frame[:16_000], frame[16_000:]
    linear, paired = (
        Predictor(
            fit(BayesianFM, Table(train, "clicked"), epochs=4, rank=rank, prior=1.0)[0]
        ).predict(test)
        for rank in (0, 6)
    )
    assert roc_auc_score(test.clicked, paired) > roc_auc_score(test.clicked, linear) + 0.05
    tenths = test.assign(score=paired).groupby(pd.qcut(paired, 5), observed=True).mean()
    np.testing.assert_allclose(tenths.score, tenths.clicked, atol=0.05)


@pytest.mark.searches
def test_on_a_small_table_the_prior_rises_only_if_pairs_matter():
    rng = np.random.default_rng(0)
    ids = rng.integers(0, 90, (2, 6000))
    vectors = np.stack([rng.normal(size=(90, 3))[each] for each in ids])
    pairs = (vectors.sum(0) ** 2 - (vectors**2).sum(0)).sum(1) / 2
    priors = []
    for logit in (pairs, vectors.sum((0, 2))):
        frame = pd.DataFrame(ids.T).add_suffix("_id").assign(y=rng.logistic(logit) > 0)
        priors.append(fit(BayesianFM, Table(frame, "y"), sweeps=1)[0].chosen["prior"])
    assert priors[0] > 0.1 > priors[1]


def test_only_the_ratios_of_row_weights_count():
    def scores(unit):
        data = Table(clicks().assign(w=unit * np.array([1, 2] * 1000)), "clicked", weight="w")
        return Predictor(fit(BayesianFM, data, epochs=1, prior=0.1)[0]).predict(clicks())

    np.testing.assert_array_equal(scores(1), scores(2**-12))


def test_on_a_down_sampled_log_its_scores_are_on_the_true_scale():
    full = clicks(40_000)
    full.loc[full.index % 4 > 0, "clicked"] = 0
    kept = full[(full.clicked == 1) | (np.random.default_rng(0).random(len(full)) < 0.1)]
    model, _ = fit(BayesianFM, Table(kept, "clicked", negative_rate=0.1), prior=0.01)
    assert Predictor(model).predict(full).mean() == pytest.approx(full.clicked.mean(), rel=0.1)


def test_rows_that_it_trained_on_are_never_shown_as_held_out(movielens_root):
    model, fitter = fit(BayesianFM, data := MovieLens(movielens_root), epochs=1)
    assert not any(name.startswith("val/") for name in fitter.callback_metrics)
    with pytest.raises(InputError, match="trained on the validation rows"):
        fitter.validate(model, data)
    assert (
        "val/bce" in fit(BayesianFM, data, epochs=1, train_on_validation=False)[1].callback_metrics
    )
