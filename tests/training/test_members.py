"""Several members, each of which leaves out a fold, are one model."""

import numpy as np
import pandas as pd
import pytest
import torch
from samples import EVERY_KIND, GRADIENT_MODELS, assert_same, clicks, fit, trainer
from sklearn.metrics import log_loss

from fm_lightning import FM, DeepFM, InputError, Predictor, Table
from fm_lightning import fit as fit_run
from fm_lightning.batch import Rows
from fm_lightning.data.folds import Folds
from fm_lightning.data.splits import TEST, TRAIN


def one_member(model, member):
    """A model of one member, whose weights are cut out of the several's."""
    alone = type(model)(**model.hparams | {"members": 1})
    alone.chosen, alone.task = model.chosen, model.task
    alone.build(model.encoder)
    for (name, own), theirs in zip(alone.named_parameters(), model.parameters(), strict=True):
        if name in ("table.linear", "table.factors"):
            theirs = theirs[member :: model.members]
        elif name != "table.bias":
            theirs = theirs.chunk(model.members)[member]
        own.data.copy_(theirs)
    return alone.eval()


@pytest.mark.parametrize("kind", GRADIENT_MODELS)
def test_the_output_is_the_mean_of_the_members_outputs(kind):
    model, _ = fit(kind, data := Table(clicks(600), "clicked", fields=EVERY_KIND), members=3)
    (batch,) = data.test_dataloader()
    outputs = torch.stack([one_member(model, member)(batch) for member in range(3)])
    assert outputs.std(0).mean() > 0.01
    torch.testing.assert_close(model.eval()(batch), outputs.mean(0), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("count", [7, 100, 103])
def test_each_row_trains_all_members_but_one_and_validates_that_one(count):
    labels = (torch.arange(count) < count // 10 + 1).float()
    folds = Folds(Rows(torch.arange(count, dtype=torch.int32)[:, None], None, None, labels), 5)
    held = folds.out_of_fold()
    row, member = np.divmod(held.indices[held.weights > 0, 0].numpy(), 5)
    assert sorted(row) == list(range(count))
    assert np.ptp(np.bincount(member, labels[row])) <= 1
    for each, trained in enumerate(folds.training.T.tolist()):
        assert set(trained) == set(row[member != each])
        assert folds.frequencies(count)[:, each].nonzero()[:, 0].tolist() == sorted(set(trained))


@pytest.mark.parametrize("kind", [FM, DeepFM])
def test_no_label_reaches_the_member_that_validates_on_it(kind):
    """Each row has an id of its own, by which a member learns its coin flip."""
    rows = pd.DataFrame({"id": range(1000), "y": np.random.default_rng(0).integers(0, 2, 1000)})
    data = Table(rows, "y", fields={"id": {"kind": "hashed", "buckets": 50_000}}, batch_size=128)
    _, fitter = fit(kind, data, epochs=4, rank=2, l2_linear=0, l2_factors=0)
    assert fitter.callback_metrics["train/auroc"] > 0.95
    assert fitter.callback_metrics["val/auroc"] == pytest.approx(0.5, abs=0.05)


def test_the_validation_loss_is_that_of_each_row_s_own_member_on_the_true_scale():
    data = Table(clicks(1003), "clicked", negative_rate=0.25)
    model, fitter = fit(FM, data, members=4)
    folds = data.folds(model.encoder, 4, with_validation=True)
    assert len(folds.rows) == np.count_nonzero(data.splits != TEST)
    batches = [folds.rows.take(torch.from_numpy(folds.order[m::4])).as_batch() for m in range(4)]
    scores = torch.cat(
        [one_member(model, m)(it).detach().sigmoid() for m, it in enumerate(batches)]
    )
    labels = torch.cat([it.labels for it in batches])
    expected = log_loss(labels, scores, sample_weight=np.where(labels, 1, 4))
    assert fitter.callback_metrics["val/bce"].item() == pytest.approx(expected, abs=1e-5)
    (later,) = trainer().validate(model, data, verbose=False)
    assert later["val/bce"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("options", [{"split": "tail"}, {"val_path": clicks(200, seed=1)}])
def test_validation_rows_that_were_asked_for_never_train(options):
    data = Table(clicks(600), "clicked", **options)
    model, _ = fit(FM, data)
    assert model.members > 1
    assert len(data.feed.folds.rows) == data.sizes[TRAIN]


def test_weights_whose_members_have_had_all_rows_do_not_validate_on_them():
    data = Table(clicks(600), "clicked", test_path=clicks(200, seed=1))
    run = fit_run(FM(), data, max_epochs=1, logger=False)
    assert trainer().validate(Predictor.load(run.best).model, data, verbose=False)
    with pytest.raises(InputError, match="has trained on"):
        trainer().validate(run.predictor.model, data)


def test_a_large_log_gets_one_member_and_plain_buckets_and_a_warm_start_keeps_its_own(monkeypatch):
    small, _ = fit(DeepFM, Table(clicks(600), "clicked"))
    monkeypatch.setattr("fm_lightning.data.prepared.LARGE_ROWS", 1000)
    large, _ = fit(DeepFM, Table(clicks(seed=1), "clicked"), epochs=1)
    trainer(max_epochs=1).fit(small, Table(clicks(seed=1), "clicked"))
    assert [(it.members, it.encoder.fields["price"].smooth) for it in (large, small)] == [
        (1, False),
        (5, True),
    ]


def test_the_weights_do_not_depend_on_the_number_of_threads():
    results, usual = [], torch.get_num_threads()
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            results.append(fit(FM, Table(clicks(), "clicked"), epochs=3)[0].state_dict())
    finally:
        torch.set_num_threads(usual)
    assert_same(*results)
