"""Signals, kills, full disks, limits, and checkpoints from others."""

import errno
import json
import os
import re
import resource
import shlex
import signal
from contextlib import contextmanager
from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
from processes import TRAIN, run_script
from samples import EVERY_KIND, MODELS, assert_same, clicks, fit, trainer

from fm_lightning import FM, InputError, Predictor, Table

STORED = Path(__file__).parent.parent / "checkpoints"
RUN = Path("runs/a/version_0")


class Strike(L.Callback):
    """Sends its own process the signal in STRIKE, in the middle of a step."""

    def on_before_optimizer_step(self, trainer, *_):
        if trainer.global_step == 25 and "STRIKE" in os.environ:
            os.kill(os.getpid(), int(os.environ["STRIKE"]))


@pytest.fixture
def command():
    clicks().to_csv("a.csv", index=False)
    data = ["--data=Table", "--data.path=a.csv", "--data.label=clicked", "--data.batch_size=100"]
    return ["fit", *data, "--trainer.max_epochs", "3", "--name", "a"]


def weights(run):
    return [
        torch.load(Path(run, f"checkpoints/{each}.ckpt"))["state_dict"] for each in ("best", "last")
    ]


@pytest.mark.parametrize(
    ("number", "model"),
    [(signal.SIGTERM, "FM"), (signal.SIGINT, "BayesianFM"), (signal.SIGKILL, "DeepFM")],
)
def test_after_a_signal_the_run_resumes_to_the_weights_of_an_unbroken_one(
    cli, command, number, model
):
    command += [
        "--model",
        model,
        "--trainer.callbacks=test_faults.Strike",
        "--model.prior" if "Bayes" in model else "--model.l2_linear",
        "0.001",
    ]
    if "Bayes" not in model:
        command += ["--model.l2_factors", "0.001", "--model.learning_rate", "0.05"]
    done = run_script(TRAIN, *command, "--save_minutes=0", "--final=false", STRIKE=str(int(number)))
    assert torch.load(RUN / "checkpoints/last.ckpt")["global_step"] == 25 + (
        number != signal.SIGKILL
    )
    if number == signal.SIGKILL:
        cli(*command, "--ckpt_path", "last")
    else:
        assert done.returncode == 128 + number
        cli(*shlex.split(done.stderr.removeprefix("\nStopped. To go on: "))[2:])
    cli(*command)
    assert_same(weights(RUN), weights("runs/a/version_1"))


@contextmanager
def no_file_over(size):
    """The system then fails a write halfway, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_save_that_fails_is_an_error_and_leaves_the_earlier_checkpoints_whole(
    cli, refusal, command, monkeypatch
):
    def forbid(*_):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))

    given = "--model.learning_rate=0.1", "--model.l2_linear=0.01", "--model.l2_factors=0.01"
    cli(*command, "--model=FM", "--model.rank=256", *given)
    before = {path: path.read_bytes() for path in (RUN / "checkpoints").iterdir()}
    more = [
        *command,
        "--model=FM",
        "--ckpt_path=last",
        "--trainer.max_epochs",
        4,
        "--patience",
        9,
    ]
    with no_file_over(100_000):
        assert re.search("File too large: .*checkpoints/", refusal(*more))
    monkeypatch.setattr(torch, "save", forbid)  # A folder's mode would not stop a superuser.
    assert re.search("Permission denied: .*checkpoints/", refusal(*more))
    assert {path: path.read_bytes() for path in (RUN / "checkpoints").iterdir()} == before


def test_divergence_keeps_the_last_good_checkpoint(cli, refusal, command):
    cli(*command, "--model", "FM")
    before = weights(RUN)
    more = [
        "--ckpt_path=last",
        "--trainer.max_epochs=5",
        "--patience=9",
        "--model.learning_rate=1e6",
    ]
    assert "diverged" in refusal(*command, "--model", "FM", *more)
    assert_same(weights(RUN), before)


RESUMING = ["fit", "--data=Table", "--data.path", STORED / "generated_rows.csv"]
RESUMING += [
    "--data.label=clicked",
    "--data.batch_size=64",
    "--trainer.max_epochs=3",
    "--ckpt_path",
]


class Intruder:
    def __reduce__(self):
        return Path.touch, (Path("intruded"),)


def with_encoder(checkpoint, old, new):
    state = checkpoint["fm_lightning"]["encoder"]
    assert old in state["fields"]
    state["fields"] = state["fields"].replace(old, new)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: c.update(extra=Intruder()), "not a checkpoint"),
        (lambda c: c.pop("fm_lightning"), "not a checkpoint"),
        (lambda c: c["fm_lightning"].update(format=99), "Upgrade fm-lightning"),
        (lambda c: c["fm_lightning"].update(model="intruder.Model"), "holds a intruder.Model"),
        (lambda c: c["hyper_parameters"].update(_instantiator="intruder.run"), "_instantiator"),
        (
            lambda c: c["hyper_parameters"].update(rank={"class_path": "intruder.Model"}),
            "damaged|rank",
        ),
        (lambda c: with_encoder(c, '"buckets": 64', '"buckets": 6400'), "do not fit"),
        (lambda c: with_encoder(c, '"buckets": 64', '"buckets": 64000000000'), "over the limit"),
        (lambda c: with_encoder(c, '"hashed"', '"intruder"'), "damaged"),
        (lambda c: c["state_dict"]["table.bias"].fill_(np.nan), "not finite"),
        (lambda c: c["optimizer_states"][0]["state"][2].update(sum=torch.zeros(2, 2)), "damaged"),
    ],
)
def test_a_checkpoint_runs_nothing_and_is_not_believed(refusal, damage, message, monkeypatch):
    Path("intruder.py").write_text("open('intruded', 'w')")
    monkeypatch.syspath_prepend(".")
    checkpoint = torch.load(STORED / "FM.ckpt")
    damage(checkpoint)
    torch.save(checkpoint, "theirs.ckpt")
    with pytest.raises(InputError, match=message):
        Predictor.load("theirs.ckpt")
    refusal(*RESUMING, "theirs.ckpt")
    assert not Path("intruded").exists()


def test_the_same_checkpoint_undamaged_is_taken(cli):
    torch.save(torch.load(STORED / "FM.ckpt"), "theirs.ckpt")
    assert "Resuming theirs.ckpt" in cli(*RESUMING, "theirs.ckpt").out


def test_a_cut_off_checkpoint_is_named():
    Path("cut.ckpt").write_bytes((STORED / "FM.ckpt").read_bytes()[:-500])
    with pytest.raises(InputError, match=r"cut\.ckpt is cut off"):
        Predictor.load("cut.ckpt")


@pytest.mark.parametrize("kind", MODELS)
def test_checkpoints_of_format_1_keep_their_scores_and_resume(kind):
    """They were trained on generated rows. A later release must open them as they are."""
    expected = json.loads((STORED / "scores.json").read_text())[kind.__name__]
    path, rows = STORED / f"{kind.__name__}.ckpt", STORED / "generated_rows.csv"
    np.testing.assert_allclose(Predictor.load(path).predict(rows)[:8], expected, atol=1e-5)
    model, fitter = (
        kind.load_from_checkpoint(path, sweeps=12, backend="torch"),
        trainer(max_epochs=3),
    )
    fitter.fit(model, Table(rows, "clicked", fields=EVERY_KIND, batch_size=64), ckpt_path=path)
    assert fitter.global_step == 12


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda f: f.assign(tags="a|" * 2001), {}, "over 2,000 items"),
        (lambda f: f.join(pd.DataFrame(np.zeros((len(f), 1001)))), {}, "over 1,000 columns"),
        (
            lambda f: f,
            {"fields": {"item": {"kind": "hashed", "buckets": 2 * 10**9}}},
            "GB, and this machine has",
        ),
    ],
)
def test_input_past_a_limit_is_refused(change, options, message):
    with pytest.raises(InputError, match=message):
        fit(FM, Table(change(clicks(100)), "clicked", **options), rank=512)


def test_a_huge_cell_is_refused():
    frame = clicks(100)
    frame.loc[50, "item"] = "x" * 5_000_000
    frame.to_csv("a.csv", index=False)
    with pytest.raises(InputError, match="a row of over 2 MB"):
        Table("a.csv", "clicked").setup()
