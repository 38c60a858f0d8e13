"""Lightning's own callbacks and calls work, or are refused by name."""

from datetime import timedelta
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch import callbacks
from lightning.pytorch.accelerators import MPSAccelerator
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from samples import assert_same, clicks, fit, trainer

import fm_lightning
from fm_lightning import FM, BayesianFM, DeepFM, InputError, Predictor, Table


@pytest.fixture(scope="module")
def data():
    return Table(clicks(), "clicked", batch_size=128)


@pytest.mark.parametrize("kind", [FM, DeepFM])
def test_weight_averaging_ends_with_the_mean_of_the_steps(kind, data):
    steps = []
    note = callbacks.LambdaCallback(
        on_train_batch_end=lambda _, model, *rest: steps.append(model.table.linear.detach().clone())
    )
    fit(kind, data, settings={"callbacks": note})
    model, fitter = fit(kind, data, settings={"callbacks": callbacks.WeightAveraging()})
    torch.testing.assert_close(model.table.linear, torch.stack(steps).mean(0), atol=1e-5, rtol=0)
    fitter.save_checkpoint("averaged.ckpt")
    assert_same(Predictor.load("averaged.ckpt").model.table.linear, model.table.linear)


def test_a_moving_average_is_what_the_recipe_tests_and_ships(data):
    def run(**options):
        return fm_lightning.fit(FM(), data, max_epochs=2, logger=False, **options)

    plain, averaged = run(), run(callbacks=callbacks.EMAWeightAveraging(decay=0.9))
    assert averaged.metrics["test/bce"] != plain.metrics["test/bce"]
    assert averaged.metrics["test/auroc"] > 0.7
    scores = [each.predictor.predict(clicks(seed=1)) for each in (averaged, plain)]
    assert 0.002 < np.abs(scores[0] - scores[1]).mean() < 0.05


def test_a_schedule_of_accumulation_is_the_same_as_the_trainer_s_option(data):
    scheduled = {"callbacks": callbacks.GradientAccumulationScheduler({0: 4})}
    model, fitter = fit(FM, data, settings=scheduled)
    assert fitter.global_step == 2 * 3  # An epoch has 12 batches.
    expected, _ = fit(FM, data, settings={"accumulate_grad_batches": 4})
    assert_same(model.state_dict(), expected.state_dict())


def test_what_cannot_work_is_refused_by_name(data):
    with pytest.raises(InputError, match="StochasticWeightAveraging cannot work"):
        fit(FM, data, settings={"callbacks": callbacks.StochasticWeightAveraging(0.1)})
    with pytest.raises(InputError, match="no WeightAveraging"):
        fit(BayesianFM, data, settings={"callbacks": callbacks.WeightAveraging()})
    with pytest.raises(InputError, match="LearningRateFinder cannot work"):
        Tuner(trainer()).lr_find(FM(), datamodule=data)
    with pytest.raises(InputError, match="BatchSizeFinder cannot work"):
        Tuner(trainer()).scale_batch_size(FM(), datamodule=data)


@pytest.mark.parametrize("kind", [FM, DeepFM])
def test_a_time_between_validations(kind, data):
    def run(interval):
        ends = []
        note = callbacks.LambdaCallback(on_validation_end=lambda t, _: ends.append(t.global_step))
        options = {"max_epochs": 2, "patience": None, "logger": False, "callbacks": note}
        done = fm_lightning.fit(kind(), data, val_check_interval=interval, **options)
        return ends, done.metrics

    assert len(run(timedelta(microseconds=1))[0]) >= 2
    assert run("00:01:00:00")[1]["val/auroc"] > 0.7


def test_trainer_predict_scores_all_rows_in_order_with_no_label(data):
    model, fitter = fit(DeepFM, data)
    rows = clicks(300, seed=1).drop(columns="clicked")
    scores = torch.cat(fitter.predict(model, Table(rows)))
    np.testing.assert_allclose(scores, Predictor(model).predict(rows), atol=1e-6)


def test_a_plain_trainer_that_finds_a_mocked_apple_gpu_trains_on_the_cpu(data, monkeypatch):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr(MPSAccelerator, "auto_device_count", staticmethod(lambda: 1))
    for module in ("pytorch.accelerators.mps", "fabric.utilities.device_parser"):
        name = "_parse_gpu_ids" if "parser" not in module else "_get_all_available_gpus"
        monkeypatch.setattr(f"lightning.{module}.{name}", lambda *_, **__: [0])
    torch.manual_seed(0)
    model, fitter = FM(), trainer(accelerator="mps", max_epochs=2)
    with pytest.warns(UserWarning, match="runs on the CPU"):
        fitter.fit(model, data)
    assert_same(model.state_dict(), fit(FM, data)[0].state_dict())


def test_any_logger_records_the_settings_that_were_chosen(data):
    model, _ = fit(FM, data, epochs=1, settings={"logger": (logger := CSVLogger("csv"))})
    logged = yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text())
    assert logged["l2_factors"] == model.chosen["l2_factors"] > 0


def test_the_private_names_that_are_leaned_on_still_exist(data):
    assert isinstance(L.Trainer(logger=False).fit_loop.epoch_loop._batches_that_stepped, int)
    assert callbacks.ModelCheckpoint(every_n_train_steps=7)._every_n_train_steps == 7
    _, fitter = fit(FM, data)
    assert fitter.val_check_batch == fitter.num_training_batches
    fitter.save_checkpoint("a.ckpt")
    loop = torch.load("a.ckpt")["loops"]["fit_loop"]
    assert {"epoch_progress", "epoch_loop.val_loop.batch_progress"} <= loop.keys()
