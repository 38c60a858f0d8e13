"""The cache, the shuffle, and validation within an epoch."""

import os
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from samples import assert_same, clicks
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fm_lightning import FM, InputError, Table, fit
from fm_lightning.batch import Cursor, Rows
from fm_lightning.data.cache import Cache, cache_root, cached_folders
from fm_lightning.data.loader import Loader


def labels(**options):
    data = Table("a.csv", "clicked", split="tail", **options)
    return data.encoded(data.encoder).splits[0].labels.tolist()


@pytest.fixture
def frame():
    frame = clicks(100)
    frame.to_csv("a.csv", index=False)
    return frame


def test_a_second_run_reads_no_rows_but_other_settings_take_effect(frame, monkeypatch):
    assert labels() == frame.clicked[:72].tolist()
    monkeypatch.setattr(Table, "read", None)
    assert labels() == frame.clicked[:72].tolist()
    assert labels(positive=0) == (1 - frame.clicked[:72]).tolist()


def test_an_edit_that_keeps_the_size_and_the_time_is_noticed(frame):
    labels()
    before = Path("a.csv").stat()
    frame.assign(clicked=1 - frame.clicked).to_csv("a.csv", index=False)
    os.utime("a.csv", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert Path("a.csv").stat().st_size == before.st_size
    assert labels() == (1 - frame.clicked[:72]).tolist()


def test_an_entry_appears_whole_and_is_built_once_by_runs_that_start_together(frame):
    def fail(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    def build(folder):
        built.append(folder)
        time.sleep(0.1)
        (folder / "whole").touch()

    def run():
        seen.append(
            [path.name for path in Cache([Path("a.csv")], 0).entry("x", 0, build).iterdir()]
        )

    built, seen = [], []
    with pytest.raises(KeyboardInterrupt):
        Cache([Path("a.csv")], 0).entry("x", 0, fail)
    threads = [threading.Thread(target=run) for _ in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert (len(built), seen) == (1, [["whole"], ["whole"]])


def test_a_damaged_index_never_reaches_a_kernel_and_the_cache_can_be_cleared(cli, frame):
    labels()
    np.memmap(next(cache_root().rglob("0/indices")), np.int32, "r+")[5] = -1
    with pytest.raises(InputError, match="is damaged"):
        labels()
    (cache_root() / "mine.txt").touch()
    assert "a.csv" in cli("cache").out
    cli("cache", "--clear")
    assert [path.name for path in cache_root().iterdir()] == ["mine.txt"]
    assert labels() == frame.clicked[:72].tolist()


def test_data_that_has_not_been_used_for_a_week_is_deleted(frame):
    labels()
    (old,) = cached_folders()
    os.utime(old, (0, time.time() - 8 * 86400))
    labels(ignore="tags")
    assert len(cached_folders()) == 1
    assert not old.exists()


def test_a_shuffle_by_blocks_has_each_row_once_and_starts_anywhere(monkeypatch):
    monkeypatch.setattr("fm_lightning.data.loader.BLOCK", 8)
    monkeypatch.setattr("fm_lightning.data.loader.WINDOW", 64)
    monkeypatch.setattr("fm_lightning.data.loader.SMALL", 0)
    rows = Rows(torch.arange(1001)[:, None], None)

    def order(**place):
        return torch.cat(
            [batch.indices[:, 0] for batch in Loader(rows, 50, Cursor(7, **place))]
        ).tolist()

    assert sorted(order()) == list(range(1001))
    assert order() != order(epoch=1)
    assert max(order()[:50]) - min(order()[:50]) > 300
    assert order(row=350, steps_per_call=3) == order()[350:]


def test_each_batch_of_a_long_sorted_log_is_a_fair_sample_and_none_recurs():
    rows = Rows(torch.arange(300_001)[:, None], None)
    first, second = ([it.indices[:, 0] for it in Loader(rows, 1024, Cursor(0, n))] for n in (0, 1))
    assert torch.cat(first).sort().values.tolist() == list(range(300_001))
    assert all(abs(batch.double().mean() - 150_000) < 10_000 for batch in first)
    assert max(np.isin(first[0], batch).sum() for batch in second) < 20


@pytest.mark.parametrize("fields", [2, 20])
def test_long_calls_give_the_weights_and_the_curves_of_single_steps(monkeypatch, fields):
    monkeypatch.setattr("fm_lightning.data.loader.LONG_CALL", 1000)
    monkeypatch.setattr("fm_lightning.data.loader.ROWS_PER_CALL", 100)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(0, 2, (3000, fields + 1))).add_prefix("c")
    models, curves = [], []
    for name, watching in (("long", {}), ("single", {"on_train_batch_start": lambda *_: None})):
        options = {"log_every_n_steps": 3, "callbacks": LambdaCallback(**watching), "final": False}
        models.append(FM(4, 0.05, 1e-3, 1e-3))
        run = fit(models[-1], Table(frame, "c0", batch_size=30), name=name, max_epochs=1, **options)
        events = EventAccumulator(str(run.folder)).Reload()
        curves.append([(it.step, it.value) for it in events.Scalars("train/loss")])
    assert_same(*(each.state_dict() for each in models))
    assert models[0].longest_call == 18
    assert [step for step, _ in curves[0]] == list(range(3, 73, 3))
    np.testing.assert_allclose(*curves, rtol=1e-5)


def test_a_share_of_an_epoch_between_validations_is_kept_to_on_a_short_log():
    ends = []
    note = LambdaCallback(on_validation_end=lambda trainer, _: ends.append(trainer.global_step))
    options = {"val_check_interval": 0.25, "max_epochs": 1, "final": False, "patience": None}
    fit(FM(), Table(clicks(), "clicked", batch_size=120), callbacks=note, **options)
    assert ends == [3, 6, 9, 12]


def test_a_large_log_validates_within_the_epoch_wherever_it_was_stopped(cli, monkeypatch):
    monkeypatch.setattr("fm_lightning.experiment.trainers.ROWS_BETWEEN_VALIDATIONS", 400)
    clicks().to_csv("a.csv", index=False)
    options = ["fit", "--model=FM", "--data=Table", "--data.path=a.csv", "--data.label=clicked"]
    options += ["--data.batch_size=32", "--trainer.log_every_n_steps=4", "--trainer.max_epochs=2"]
    cli(*options, "--name", "whole")
    cli(*options, "--name", "broken", "--trainer.max_steps", 21)
    cli(*options, "--name", "broken", "--ckpt_path", "last")
    for name in ("whole", "broken"):
        events = EventAccumulator(f"runs/{name}/version_0").Reload().Scalars("val/bce")
        assert [event.step for event in events] == [16, 32, 45, 61, 77, 90]
