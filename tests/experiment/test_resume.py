"""A resumed run ends with the weights of an unbroken one, bit for bit."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from samples import assert_same, fit, trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer import event_file_writer

from fm_lightning import FM, BayesianFM, DeepFM, MovieLens

STEPS = 15  # In an epoch, with five members.
FM_OPTIONS = ["--model", "FM", "--model.members", 5]
DEEP_OPTIONS = ["--model", "DeepFM", "--model.dropout", 0.3]


@pytest.fixture
def run(cli, movielens_root):
    def fit_named(name, *options, epochs=3):
        data = ["--data", "MovieLens", "--data.root", movielens_root, "--data.context", "true"]
        data += ["--data.batch_size", 128]
        return cli("fit", "--name", name, *data, "--trainer.max_epochs", epochs, *options)

    return fit_named


def saved(name, which="last"):
    checkpoint = torch.load(f"runs/{name}/version_0/checkpoints/{which}.ckpt", weights_only=True)
    return (
        checkpoint["global_step"],
        checkpoint["state_dict"],
        checkpoint["optimizer_states"][0]["state"],
    )


@pytest.fixture(autouse=True)
def _event_files_sort_in_order(monkeypatch):
    """Those of one second and one process go by a counter, as text, so 100 comes before 99."""
    monkeypatch.setattr(event_file_writer, "_global_uid", event_file_writer.AtomicCounter(100))


def curve(name, tag):
    events = EventAccumulator(f"runs/{name}/version_0").Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


@pytest.mark.parametrize("model", [FM_OPTIONS, DEEP_OPTIONS], ids=["FM", "DeepFM"])
@pytest.mark.parametrize("stops", [[STEPS], [5], [STEPS + 1, 2 * STEPS, 3 * STEPS - 1]], ids=str)
def test_after_stops_at_any_steps(run, model, stops):
    run("whole", *model)
    run("broken", *model, "--trainer.max_steps", stops[0])
    for stop in stops[1:]:
        run("broken", *model, "--trainer.max_steps", stop, "--ckpt_path", "last")
        assert saved("broken")[0] == stop
    run("broken", *model, "--ckpt_path", "last")
    assert [path.name for path in Path("runs/broken").iterdir()] == ["version_0"]
    for which in ("last", "best"):
        assert_same(saved("broken", which), saved("whole", which))
    assert curve("broken", "val/bce")[-3:] == curve("whole", "val/bce")


@pytest.mark.parametrize("model", [FM_OPTIONS, DEEP_OPTIONS], ids=["FM", "DeepFM"])
def test_from_a_path_after_an_epoch_with_the_curves_going_on(run, model):
    run("whole", *model)
    run("broken", *model, epochs=1)
    run("broken", "--ckpt_path", "runs/broken/version_0/checkpoints/last.ckpt")
    assert_same(saved("broken"), saved("whole"))
    for tag in ("train/loss", "val/auroc"):
        assert [step for step, _ in curve("broken", tag)] == [STEPS, 2 * STEPS, 3 * STEPS]
        assert curve("broken", tag) == curve("whole", tag)


def test_with_validations_within_the_epoch(run):
    options = [*DEEP_OPTIONS, "--trainer.val_check_interval", 5, "--patience", "null"]
    run("whole", *options)
    run("broken", *options, "--trainer.max_steps", STEPS + 10)
    run("broken", *options, "--ckpt_path", "last")
    assert_same(saved("broken"), saved("whole"))
    assert curve("broken", "val/bce") == curve("whole", "val/bce")


@pytest.mark.parametrize("kind", [FM, DeepFM])
def test_with_a_plain_trainer_and_lightning_s_own_checkpoints(kind, movielens_root):
    data = MovieLens(movielens_root, batch_size=128)
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    whole, _ = fit(kind, data, settings={"callbacks": [saver], "enable_checkpointing": True})
    for step in (3, STEPS, STEPS + 4):
        resumed = kind()
        trainer(max_epochs=2).fit(resumed, data, ckpt_path=f"step={step}.ckpt")
        assert_same(resumed.state_dict(), whole.state_dict())


def test_a_run_saved_on_one_backend_goes_on_with_the_other(run):
    run("whole", *FM_OPTIONS)
    run("broken", *FM_OPTIONS, "--model.backend", "torch", "--trainer.max_steps", 20)
    run("broken", *FM_OPTIONS, "--ckpt_path", "last")
    torch.testing.assert_close(saved("broken"), saved("whole"), rtol=0, atol=1e-3)


def test_a_run_that_stopped_early_stays_stopped_and_keeps_its_best_weights_when_moved(run):
    options = [
        *FM_OPTIONS,
        "--model.learning_rate=0.3",
        "--model.l2_factors=1e-4",
        "--model.l2_linear=1e-5",
        "--patience=2",
    ]
    run("first", *options, epochs=30)
    last, best = saved("first"), saved("first", "best")
    assert last[0] == best[0] + 2 * STEPS < 30 * STEPS
    figures = json.loads(Path("runs/first/version_0/metrics.json").read_text())
    assert figures["val/bce"] == min(value for _, value in curve("first", "val/bce"))

    shutil.move("runs/first", "runs/moved")
    run("moved", *options, "--ckpt_path", "last", epochs=30)
    assert_same(saved("moved"), last)
    run("moved", *options, "--ckpt_path", "last", "--patience", 3, epochs=30)
    assert saved("moved")[0] == last[0] + STEPS
    assert_same(saved("moved", "best"), best)
    assert json.loads(Path("runs/moved/version_0/metrics.json").read_text()) == figures


def test_stored_settings_are_used_and_said_unless_an_option_is_typed(run):
    run("a", *FM_OPTIONS, "--model.l2_linear", 0.01, epochs=1)
    printed = run("a", *FM_OPTIONS, "--model.learning_rate", 0.2, "--ckpt_path", "last")
    assert "checkpoint's l2_linear: 0.01" in printed.err
    checkpoint = torch.load("runs/a/version_0/checkpoints/last.ckpt")
    assert checkpoint["hyper_parameters"]["l2_linear"] == 0.01
    assert checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] == 0.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([*FM_OPTIONS, "--model.rank", 4], "rank 16"),
        (DEEP_OPTIONS, "holds a FM"),
        (["--data.batch_size", 64], "another batch size"),
        (["--data.threshold", 4], "other rows"),
    ],
)
def test_what_cannot_be_resumed_is_refused(run, options, message, capsys):
    run("a", *FM_OPTIONS, epochs=1)
    before = saved("a"), Path("runs/a/version_0/config.yaml").read_text()
    with pytest.raises(SystemExit):
        run("a", *options, "--ckpt_path", "last")
    assert message in capsys.readouterr().err
    assert_same(saved("a"), before[0])
    assert Path("runs/a/version_0/config.yaml").read_text() == before[1]


def test_the_sampler_goes_on_from_the_middle_of_an_epoch(run):
    options = ["--model", "BayesianFM", "--model.graded", "true", "--model.history.user", "movie"]
    run("whole", *options, epochs=2)
    run("broken", *options, "--trainer.max_steps", 23)
    run("broken", *options, "--ckpt_path", "last", epochs=2)
    assert_same(saved("broken", "best"), saved("whole", "best"))


@settings(max_examples=8, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.sampled_from([FM, DeepFM, BayesianFM]), st.integers(1, 2 * STEPS - 1))
def test_any_model_at_any_step(movielens_root, kind, step):
    data = MovieLens(movielens_root, batch_size=128)
    fit(kind, data, settings={"max_steps": step})[1].save_checkpoint("stopped.ckpt")
    trainer(max_epochs=2).fit(resumed := kind(), data, ckpt_path="stopped.ckpt")
    assert_same(resumed.state_dict(), fit(kind, data)[0].state_dict())
