"""The contract that every model keeps. A new model is found unaided."""

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
from samples import GRADIENT_MODELS, MODELS, as_matrix, assert_same, clicks, fit, trainer
from sklearn.metrics import (
    accuracy_score,
    log_loss,
    mean_absolute_error,
    roc_auc_score,
    root_mean_squared_error,
)

from fm_lightning import FM, Criteo, InputError, MovieLens, Predictor, Table
from fm_lightning.backends.numba.table import KernelTable
from fm_lightning.data.splits import TEST

every_model = pytest.mark.parametrize("kind", MODELS)
every_gradient_model = pytest.mark.parametrize("kind", GRADIENT_MODELS)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GIVEN = {"learning_rate": 0.05, "l2_linear": 1e-5, "l2_factors": 1e-4}


@pytest.fixture
def data(movielens_root):
    return MovieLens(movielens_root, context=True, batch_size=128)


def scores(model, data):
    (batch,) = data.test_dataloader()
    with torch.no_grad():
        return batch.labels, model.eval()(batch).double().sigmoid()


@every_model
def test_it_learns_and_reports_what_scikit_learn_would(kind, data):
    model, fitter = fit(kind, data, epochs=4)
    (figures,) = fitter.test(model, data, verbose=False)
    labels, predicted = scores(model, data)
    assert figures["test/auroc"] > 0.85
    assert figures["test/auroc"] == pytest.approx(roc_auc_score(labels, predicted), abs=1e-4)
    assert figures["test/bce"] == pytest.approx(log_loss(labels, predicted), abs=1e-5)
    assert figures["test/accuracy"] == pytest.approx(accuracy_score(labels, predicted > 0.5))


@every_model
def test_every_parameter_trains(kind, data):
    short, long = (fit(kind, data, epochs=epochs)[0] for epochs in (1, 2))
    for (name, before), after in zip(short.named_parameters(), long.parameters(), strict=True):
        assert not torch.equal(before, after), name


@every_model
def test_the_seed_decides_the_weights(kind, data):
    first, again, other = (fit(kind, data, seed)[0].state_dict() for seed in (0, 0, 1))
    assert_same(first, again)
    assert not torch.equal(first["table.factors"], other["table.factors"])


@every_gradient_model
def test_the_kernels_are_the_default_and_train_as_pytorch_does(kind, data):
    (fast, fast_fit), (plain, plain_fit) = (fit(kind, data, backend=b) for b in ("auto", "torch"))
    assert isinstance(fast.table, KernelTable)
    assert fast.table.uses_kernels
    assert not isinstance(plain.table, KernelTable)
    assert fast_fit.global_step == plain_fit.global_step > 2
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=0, atol=2e-3)
    torch.testing.assert_close(
        fast_fit.callback_metrics, plain_fit.callback_metrics, rtol=0, atol=2e-3
    )


@every_gradient_model
@pytest.mark.parametrize("part", ["linear", "factors"])
def test_a_larger_penalty_gives_smaller_norms(kind, part, data):
    weak, strong = (fit(kind, data, **{f"l2_{part}": l2})[0].table for l2 in (0.0, 0.02))
    assert getattr(strong, part).norm() < getattr(weak, part).norm() / 2


@every_model
def test_a_checkpoint_loads_without_data(kind, data):
    model, fitter = fit(kind, data)
    fitter.save_checkpoint("model.ckpt")
    loaded = kind.load_from_checkpoint("model.ckpt")
    assert_same(scores(loaded, data), scores(model, data))


@every_model
def test_other_data_is_encoded_with_the_model_s_own_encoder(kind, data, movielens_root):
    model, fitter = fit(kind, data)
    fitter.save_checkpoint("model.ckpt")
    same_rows = MovieLens(movielens_root, "1m", context=True)
    same_rows.encoder.fields["user"].vocabulary.reverse()
    results = trainer().test(kind(), same_rows, ckpt_path="model.ckpt", verbose=False)
    assert results == fitter.test(model, data, verbose=False)


@every_gradient_model
def test_a_last_batch_of_one_row_trains(kind, movielens_root):
    _, fitter = fit(kind, MovieLens(movielens_root, batch_size=1919), epochs=1, members=5)
    assert fitter.global_step == 2


@every_gradient_model
def test_plain_numbers_in_the_linear_part_get_weights_but_no_vectors(kind, click_log):
    model, _ = fit(kind, Criteo(click_log, counts="log", batch_size=128), members=3)
    assert model.table.linear.view(-1, 3)[1:26:2].all()
    assert not model.table.factors[: 3 * 26].any()


@every_gradient_model
def test_accumulating_gradients_equals_a_larger_batch(kind, movielens_root):
    halves, given = MovieLens(movielens_root, batch_size=120), GIVEN | {"members": 5, "epochs": 1}
    given |= {"dropout": 0} if hasattr(kind(), "dropout") else {}
    accumulated, _ = fit(kind, halves, **given, settings={"accumulate_grad_batches": 2})
    whole, _ = fit(kind, MovieLens(movielens_root, batch_size=240), **given)
    torch.testing.assert_close(accumulated.state_dict(), whole.state_dict(), rtol=0, atol=5e-3)


@every_model
def test_testing_without_weights_is_refused(kind, data):
    with pytest.raises(InputError, match="no weights yet"):
        trainer().test(kind(), data)


@every_gradient_model
@needs_gpu
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_gpu_trains_as_the_cpu_does(kind, precision, data):
    _, on_cpu = fit(kind, data)
    _, on_gpu = fit(
        kind, data, settings={"accelerator": "cuda", "devices": 1, "precision": precision}
    )
    expected = on_cpu.callback_metrics["val/bce"].item()
    assert on_gpu.callback_metrics["val/bce"].item() == pytest.approx(expected, abs=0.01)


def test_fm_s_weights_do_not_depend_on_how_many_steps_a_call_takes(data):
    class Watcher(L.Callback):
        calls = 0

        def on_train_batch_end(self, *_):
            self.calls += 1

    watcher = Watcher()
    grouped, watched = fit(FM, data)[0], fit(FM, data, settings={"callbacks": [watcher]})[0]
    assert grouped.cursor.steps_per_call > 1
    assert watcher.calls == 2 * 17
    assert_same(grouped.state_dict(), watched.state_dict())


def test_rank_0_is_logistic_regression(data):
    for backend in ("auto", "torch"):
        model, _ = fit(FM, data, rank=0, backend=backend)
        (batch,) = data.test_dataloader()
        weights = model.table.linear.view(-1, model.members).mean(1)
        expected = model.table.bias + as_matrix(batch, model.encoder.size) @ weights
        torch.testing.assert_close(model(batch), expected)


@every_gradient_model
def test_divergence_is_a_named_error(kind, data):
    with pytest.raises(InputError, match=r"diverged.*learning_rate"):
        fit(kind, data, learning_rate=1e6)


@every_model
def test_regression_reports_what_scikit_learn_would_whatever_the_labels_scale(kind):
    frame = clicks().assign(spent=lambda f: 1e6 + 500 * (np.sin(f.user_id) + f.clicked))
    model, fitter = fit(
        kind, data := Table(frame, "spent", task="regression", batch_size=64), epochs=4
    )
    (figures,) = fitter.test(model, data, verbose=False)
    test = frame[data.splits == TEST]
    predicted = Predictor(model).predict(test)
    # Labels are held in 32 bits, whose steps at a million are 0.06.
    assert figures["test/rmse"] == pytest.approx(
        root_mean_squared_error(test.spent, predicted), abs=0.03
    )
    assert figures["test/mae"] == pytest.approx(
        mean_absolute_error(test.spent, predicted), abs=0.03
    )
    assert figures["test/rmse"] < test.spent.std() / 4


def test_the_regression_kernel_trains_as_pytorch_does(movielens_root):
    data = MovieLens(movielens_root, task="regression", batch_size=128)
    fast, plain = (fit(FM, data, backend=each)[0].state_dict() for each in ("numba", "torch"))
    torch.testing.assert_close(fast, plain, rtol=0, atol=1e-3)


@every_model
def test_predicted_numbers_stay_within_the_training_labels_unless_that_is_turned_off(kind):
    rows = pd.DataFrame(np.random.default_rng(0).integers(0, 2, (600, 4)), columns=list("abcd"))
    rows = rows.assign(y=rows.sum(axis=1))[lambda it: it.y.between(1, 3)]
    beyond = pd.DataFrame([[0] * 4, [1] * 4], columns=list("abcd"))
    clipped, free = (
        Predictor(fit(kind, Table(rows, "y", task="regression", clip=clip), epochs=6)[0])
        for clip in (None, False)
    )
    assert clipped.predict(beyond).tolist() == [1, 3]
    assert np.ptp(free.predict(beyond)) > 2.5
    np.testing.assert_allclose(clipped.explain(beyond).groupby("row").contribution.sum(), [1, 3])
