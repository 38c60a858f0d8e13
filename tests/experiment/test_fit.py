"""`fit` in Python is the command line's recipe, and ends with weights that saw every row."""

import json
import os
import signal
from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
from samples import assert_same, clicks
from sklearn.metrics import log_loss

import fm_lightning
from fm_lightning import FM, BayesianFM, DeepFM, InputError, Predictor, Table, fit
from fm_lightning.experiment.final import Schedule

QUICK = {"max_epochs": 3, "logger": False}
DATA = ["--data=Table", "--data.path=a.csv", "--data.label=clicked"]


def weights(path):
    return torch.load(path)["state_dict"]


@pytest.fixture
def log():
    clicks().to_csv("a.csv", index=False)
    return lambda **options: Table("a.csv", "clicked", **options)


@pytest.mark.parametrize("name", ["FM", "DeepFM", "BayesianFM"])
def test_python_and_the_command_line_give_the_same_run(cli, log, name):
    run = fit(model := getattr(fm_lightning, name)(), log(), name="a", **QUICK)
    options = "--trainer.max_epochs=3", "--trainer.logger=false", "--final=true"
    cli("fit", f"--model={name}", *DATA, "--name=b", *options)
    for path in (run.best, run.final):
        assert_same(weights(path), weights(Path("runs/b/version_0/checkpoints", path.name)))
    assert run.metrics == json.loads(Path("runs/b/version_0/metrics.json").read_text())
    assert_same(model.state_dict(), weights(run.best))
    assert_same(run.predictor.model.state_dict(), weights(run.final))


def test_the_config_of_a_run_from_python_repeats_it_on_the_command_line(cli, log):
    run = fit(DeepFM(hidden=[8]), log(), seed_everything=5, final=False, **QUICK)
    cli("fit", "--config", run.config, "--name=again")
    assert_same(weights("runs/again/version_0/checkpoints/best.ckpt"), weights(run.best))
    assert not run.final.exists()


def test_python_shows_the_fields_and_its_errors_name_arguments(log, capsys):
    fit(FM(), log(), final=False, **QUICK)
    assert "seen at_weekday" in capsys.readouterr().out
    for options, name in (({"patience": 0}, "patience"), ({"max_epochs": 0}, "max_epochs")):
        with pytest.raises(InputError, match=f"`{name}`"):
            fit(FM(), log(), **options)
    with pytest.raises(InputError, match=r"Did you mean 'clicked'\? Set `label`"):
        fit(FM(), Table("a.csv", "click"))


def test_the_final_weights_learn_the_newest_rows_and_their_new_values():
    rng = np.random.default_rng(0)
    hour = np.sort(rng.integers(0, 24, 12_000))
    rows = pd.DataFrame({"at": 1_709_251_200 + 3600 * hour, "ad": rng.integers(0, 9, len(hour))})
    rows["clicked"] = rng.random(len(hour)) < np.where(hour >= 19, 0.4, 0.1)
    data = Table(rows, "clicked", fields={"at": "hour"}, split="time", split_by="at")
    run = fit(FM(), data, logger=False)
    evening = rows[hour >= 20]
    assert Predictor.load(run.best).predict(evening).mean() < 0.2
    assert run.predictor.predict(evening).mean() == pytest.approx(0.4, abs=0.03)
    assert run.predictor.unknown["at"] == 0


@pytest.mark.parametrize("kind", [FM, BayesianFM])
def test_the_final_weights_of_one_day_score_the_next_weekday_alike(kind):
    monday = clicks().assign(weekday="Monday")
    predictor = fit(kind(), Table(monday, "clicked"), **QUICK).predictor
    tuesday = predictor.predict(monday.assign(weekday="Tuesday"))
    np.testing.assert_allclose(tuesday, predictor.predict(monday), atol=1e-6)


@pytest.mark.parametrize("kind", [FM, DeepFM])
def test_on_fresh_rows_the_final_weights_beat_the_best(kind):
    run, fresh = fit(kind(), Table(clicks(1500), "clicked"), logger=False), clicks(20_000, seed=1)
    best, final = (Predictor.load(path).predict(fresh) for path in (run.best, run.final))
    assert log_loss(fresh.clicked, final) < log_loss(fresh.clicked, best)


def test_the_final_weights_are_tested_only_on_rows_that_they_never_saw(cli, refusal, log):
    clicks(500, seed=1).assign(item="only in the test file").to_csv("b.csv", index=False)
    run = fit(FM(), log(), name="a", **QUICK)
    for command in ("test", "validate"):
        assert "has trained on" in refusal(command, "--config", run.config, "--ckpt_path=final")
    given = "--config", run.config, "--ckpt_path=final", "--data.test_path=b.csv"
    assert "Test rows of b.csv" in cli("test", *given).out

    run = fit(FM(), log(test_path="b.csv"), name="b", **QUICK)
    run.predictor.predict("b.csv")
    assert run.predictor.unknown["item"] == 1
    assert "Test rows of b.csv" in cli("test", "--config", run.config, "--ckpt_path=final").out


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("kind", [FM, DeepFM, BayesianFM])
def test_an_interrupted_final_fit_resumes_to_the_same_weights(log, monkeypatch, kind, warm):
    old = warm and fit(kind(), Table(clicks(seed=1), "clicked"), final=False, **QUICK).best

    def run(name, **options):
        model = Predictor.load(old).warm_start() if warm else kind()
        return fit(model, log(batch_size=128), name=name, **QUICK, **options)

    def interrupting(self, trainer, *rest):
        if trainer.global_step >= 10:
            os.kill(os.getpid(), signal.SIGINT)
        set_rates(self, trainer, *rest)

    whole, set_rates = run("whole"), Schedule.on_train_batch_start
    with monkeypatch.context() as patch:
        patch.setattr(Schedule, "on_train_batch_start", interrupting)
        with pytest.raises(KeyboardInterrupt, match="ckpt_path='last'"):
            run("broken")
    saved = Path("runs/broken/version_0/checkpoints")
    assert 10 < torch.load(saved / "final-unfinished.ckpt")["global_step"] < 20
    assert_same(weights(run("broken", ckpt_path="last").final), weights(whole.final))
    assert {path.stem for path in saved.iterdir()} - {"start"} == {"best", "last", "final"}


def test_the_final_weights_do_not_depend_on_how_many_steps_a_call_takes(log):
    models = (FM(10, 0.05, 1e-4, 1e-4, backend) for backend in ("numba", "torch"))
    finals = (weights(fit(model, log(batch_size=128), **QUICK).final) for model in models)
    torch.testing.assert_close(*finals, rtol=0, atol=1e-4)


def test_a_run_that_is_extended_gets_the_final_weights_of_an_unbroken_one(log):
    fit(FM(), log(), name="a", max_epochs=1, logger=False)
    extended = fit(FM(), log(), name="a", ckpt_path="last", **QUICK)
    assert_same(weights(extended.final), weights(fit(FM(), log(), **QUICK).final))


def test_a_user_s_callback_and_logger_join_the_recipe_s(log):
    ends = []
    callback = L.pytorch.callbacks.LambdaCallback(on_validation_end=lambda *_: ends.append(1))
    logger = L.pytorch.loggers.CSVLogger("csv")
    run = fit(FM(), log(), max_epochs=2, callbacks=callback, logger=logger)
    assert len(ends) == 2
    assert pd.read_csv(Path(logger.log_dir, "metrics.csv"))["val/bce"].count() == 2
    assert any(run.folder.glob("events.out.*"))


def test_a_resume_needs_neither_the_settings_nor_a_new_model(log):
    settings = {"learning_rate": 0.05, "l2_linear": 1e-3, "l2_factors": 1e-2, "dropout": 0.2}
    whole = fit(DeepFM(**settings), log(), name="whole", **QUICK)
    for name in ("same", "new"):
        fit(model := DeepFM(**settings), log(), name=name, max_epochs=1, logger=False)
        model = model if name == "same" else DeepFM()
        resumed = fit(model, log(), name=name, ckpt_path="last", **QUICK)
        assert resumed.metrics == whole.metrics
        assert_same(weights(resumed.final), weights(whole.final))
        assert "dropout: 0.2" in resumed.config.read_text()


def test_a_warm_start_from_memory_resumes_and_repeats_without_its_old_model(cli, log):
    def warm(name, **options):
        fit(old := FM(), Table(clicks(seed=1), "clicked"), final=False, **QUICK)
        return fit(old, log(), name=name, **QUICK | options)

    whole, _ = warm("whole"), warm("broken", max_steps=1)
    resumed = fit(FM(), log(), name="broken", ckpt_path="last", **QUICK)
    assert resumed.metrics["old/test/bce"] == whole.metrics["old/test/bce"]
    assert_same(weights(resumed.final), weights(whole.final))
    cli("fit", "--config", whole.config, "--name=again")
    assert_same(weights("runs/again/version_0/checkpoints/best.ckpt"), weights(whole.best))


def test_a_mistake_in_the_call_is_named_and_leaves_no_run(log):
    for arguments in ((log(), FM()), (FM, log()), (FM(), clicks())):
        with pytest.raises(InputError, match="a model and then its data"):
            fit(*arguments)
    with pytest.raises(InputError, match="Did you mean 'max_epochs'"):
        fit(FM(), log(), max_epoch=2)
    assert not Path("runs").exists()


def test_a_window_whose_labels_were_corrected_is_still_known():
    rows = clicks(5000)
    old = fit(FM(), Table(rows[:4000], "clicked"), **QUICK).predictor
    rows.loc[rows.index[rows.clicked == 1][::30], "clicked"] = 0
    fit(old.warm_start(), data := Table(rows[1000:], "clicked"), final=False, **QUICK)
    assert not data.splits[:3000].any()


def test_a_grid_of_counts_is_new_when_its_counts_are():
    def day(seed):
        grid = pd.MultiIndex.from_product([range(30), range(20), [0, 1]], names=["a", "b", "y"])
        counts = np.random.default_rng(seed).poisson(np.tile([200, 20], 600))
        return Table(grid.to_frame(index=False).assign(n=counts), "y", weight="n")

    old = fit(FM(), day(0), **QUICK).predictor
    assert "old/test/bce" in fit(old.warm_start(), day(1), final=False, **QUICK).metrics
    with pytest.raises(InputError, match="has trained on"):
        fit(old.warm_start(), day(0), **QUICK)


def test_with_many_rare_ids_the_final_weights_score_fresh_rows_at_the_click_rate():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({f"id{at}": rng.integers(0, 1500, 14_000) for at in range(12)}).astype(str)
    rows["clicked"] = rng.random(len(rows)) < 0.05
    overfitting = FM(learning_rate=0.05, l2_linear=1e-3, l2_factors=1e-4)
    options = {"max_epochs": 8, "check_val_every_n_epoch": 8, "logger": False}
    with pytest.warns(UserWarning, match="worse than a constant"):
        run = fit(overfitting, Table(rows[:4000], "clicked"), **options)
    best, final = (Predictor.load(path).predict(rows[4000:]) for path in (run.best, run.final))
    assert abs(final.mean() - 0.05) < abs(best.mean() - 0.05) / 2
