"""The cache, the shuffle, and validation within an epoch."""

import os
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from samples import clicks
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fm_lightning import InputError, Table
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
    rows = Rows(torch.arange(1001)[:, None], None)

    def order(**place):
        return torch.cat(
            [batch.indices[:, 0] for batch in Loader(rows, 50, Cursor(7, **place))]
        ).tolist()

    assert sorted(order()) == list(range(1001))
    assert order() != order(epoch=1)
    assert max(order()[:50]) - min(order()[:50]) > 300
    assert order(row=350, steps_per_call=3) == order()[350:]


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
