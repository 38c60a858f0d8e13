"""A large checkpoint reaches the disk while training goes on."""

import errno
import os
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from samples import assert_same, clicks

from fm_lightning import FM, Table, fit
from fm_lightning.experiment import saving

FOLDER = Path("runs/a/version_0/checkpoints")


@pytest.fixture(autouse=True)
def _every_checkpoint_is_large(monkeypatch):
    monkeypatch.setattr("fm_lightning.experiment.saving.LARGE", 0)


@pytest.fixture(params=[saving.MOST_HELD, 0], ids=["copied", "too large to copy"])
def _either_way(monkeypatch, request):
    monkeypatch.setattr(saving, "MOST_HELD", request.param)


def run(**options):
    model, data = FM(10, 0.02, 1e-3, 1e-3), Table(clicks(), "clicked", batch_size=1024)
    return fit(model, data, name="a", max_epochs=2, final=False, logger=False, **options)


def in_the_background(monkeypatch, action):
    def fsync(descriptor):
        if threading.current_thread() is not threading.main_thread():
            action()
        real(descriptor)

    real = os.fsync
    monkeypatch.setattr(os, "fsync", fsync)


@pytest.mark.usefixtures("_either_way")
def test_until_the_disk_has_the_new_checkpoint_the_old_one_stays_and_training_goes_on(monkeypatch):
    def look(trainer, _):
        if trainer.current_epoch == 1:
            seen.append([torch.load(path)["global_step"] for path in FOLDER.glob("[bl]*.ckpt")])
            flushed.set()

    seen, flushed = [], threading.Event()
    in_the_background(monkeypatch, lambda: flushed.wait(30))
    run(callbacks=LambdaCallback(on_train_epoch_start=look))
    assert seen == [[0]]
    assert [torch.load(path)["global_step"] for path in FOLDER.iterdir()] == [4, 4]


def test_a_checkpoint_that_is_written_late_has_the_state_of_its_own_step(monkeypatch):
    def dump(checkpoint, path):
        if checkpoint["global_step"] == 2:
            moved_on.wait(30)
            written.append(checkpoint["state_dict"]["table.factors"].clone())
        real(checkpoint, path)

    def note(trainer, model):
        weights.append(model.state_dict()["table.factors"].clone())
        if trainer.global_step == 4:
            moved_on.set()

    weights, written, moved_on, real = [], [], threading.Event(), saving._dump
    monkeypatch.setattr(saving, "_dump", dump)
    run(callbacks=LambdaCallback(on_validation_start=note))
    assert torch.equal(written[0], weights[-2])
    assert not torch.equal(written[0], weights[-1])


@pytest.mark.parametrize("links", [True, False])
def test_the_best_and_last_are_written_once_and_end_as_two_files(monkeypatch, links):
    def save(checkpoint, file):
        steps.append(checkpoint["global_step"] if isinstance(checkpoint, dict) else None)
        real(checkpoint, file)

    def no_link(*_):
        raise OSError(errno.EPERM, "no hard links")

    steps, real = [], torch.save
    monkeypatch.setattr(torch, "save", save)
    monkeypatch.setattr(os, "link", os.link if links else no_link)
    best, last = run().best, FOLDER / "last.ckpt"
    assert [step for step in steps if step is not None] == [0, 2, 4]
    assert not best.samefile(last)
    assert_same(*(torch.load(path)["state_dict"] for path in (best, last)))


def test_a_checkpoint_holds_no_spare_columns():
    saved = torch.load(run().best)
    for vectors in (
        saved["state_dict"]["table.factors"],
        saved["optimizer_states"][0]["state"][2]["sum"],
    ):
        assert vectors.untyped_storage().nbytes() == len(vectors) * 10 * 4


@pytest.mark.usefixtures("_either_way")
def test_a_disk_that_fails_meanwhile_is_an_error_and_leaves_the_earlier_checkpoint(monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    in_the_background(monkeypatch, full)
    with pytest.raises(OSError, match=r"No space left.*best\.ckpt"):
        run()
    assert [torch.load(path)["global_step"] for path in FOLDER.iterdir()] == [0]


@pytest.mark.parametrize("ending", ["whole", "failing", "saving often"])
def test_quick_validations_within_an_epoch_leave_the_files_that_saving_each_would(
    monkeypatch, ending
):
    def fail(trainer, _):
        if ending == "failing" and trainer.global_step > 20:
            raise KeyError

    def files(soon):
        monkeypatch.setattr("fm_lightning.experiment.saving.SOON", soon)
        options = {"val_check_interval": 2, "max_epochs": 1, "patience": None, "final": False}
        options |= {"name": str(soon), "save_minutes": 0 if ending == "saving often" else 5}
        model, data = (
            FM(10, 3.0, 0, 0, members=1),
            Table(clicks(), "clicked", batch_size=60, smooth=False),
        )
        with suppress(KeyError):
            fit(model, data, callbacks=LambdaCallback(on_validation_start=fail), **options)
        saved = [
            torch.load(f"runs/{soon}/version_0/checkpoints/{it}.ckpt") for it in ("best", "last")
        ]
        return [
            (it["global_step"], it["state_dict"], it["optimizer_states"][0]["state"])
            for it in saved
        ]

    dumps, real = [], saving._dump
    monkeypatch.setattr(saving, "_dump", lambda *given: (dumps.append(1), real(*given)))
    expected, count = files(0), len(dumps)
    assert 0 < expected[0][0] < 24
    assert expected[1][0] == (20 if ending == "failing" else 24)
    assert_same(files(999), expected)
    assert len(dumps) - count <= (count if ending == "saving often" else 3) <= count
