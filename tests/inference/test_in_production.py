"""A Predictor in a server, outputs that others open, and runs on a cluster."""

import json
import os
import shutil
import stat
from dataclasses import replace
from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pytest
import torch
from processes import run_script
from samples import BEST, assert_same, clicks, fit, fit_table

from fm_lightning import FM, DeepFM, InputError, Predictor, Table, memory
from fm_lightning.data import sources
from fm_lightning.features.categories import Categorical
from fm_lightning.features.kinds import KINDS
from fm_lightning.inference.onnx_fields import Encoded, encode

FRAME = clicks()
SERVER = """
import multiprocessing, numba.core.caching, numpy, pandas, sys, torch
from concurrent.futures import ThreadPoolExecutor
if "read-only" in sys.argv:
    numba.core.caching.CacheImpl._locator_classes = []  # No mode would stop a superuser.
from fm_lightning import Predictor
torch.set_num_threads(2)
predictor, rows = Predictor.load("model.ckpt"), pandas.concat([pandas.read_csv("rows.csv")] * 5)
def score(_):
    return predictor.predict(rows)
if "read-only" in sys.argv:
    sys.exit(len(predictor.predict(rows[:1])) != 1)
expected = score(0)
with multiprocessing.get_context("fork").Pool(2) as pool, ThreadPoolExecutor(4) as threads:
    forked, shared = pool.map_async(score, range(2)), threads.map(score, range(24))
    numpy.testing.assert_allclose([score(0), *shared, *forked.get(30)], [expected] * 27, atol=1e-6)
"""


@pytest.fixture
def predictor():
    fit(DeepFM, Table(FRAME, "clicked"))[1].save_checkpoint("model.ckpt")
    FRAME.to_csv("rows.csv", index=False)
    return Predictor.load("model.ckpt")


@pytest.mark.parametrize("setting", ["default", "workqueue", "read-only"])
@pytest.mark.usefixtures("predictor")
def test_it_scores_after_a_fork_under_threads_and_with_nowhere_to_cache(setting):
    layer = {"NUMBA_THREADING_LAYER": setting.replace("read-only", "default")}
    Path("server.py").write_text(SERVER)
    done = run_script("server.py", setting, **layer)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_scoring_in_a_callback_has_no_effect_on_training(backend):
    class Peek(L.Callback):
        def on_train_batch_end(self, trainer, model, *_):
            Predictor(model).predict(FRAME[:5])
            Predictor(model).explain(FRAME[:5])

    data, options = Table(FRAME, "clicked", batch_size=512), {"dropout": 0.5, "backend": backend}
    plain, watched = (
        fit(DeepFM, data, settings={"callbacks": c}, **options) for c in ([], [Peek()])
    )
    assert_same(watched[0].state_dict(), plain[0].state_dict())


def test_a_kind_of_one_s_own_is_exported_only_with_nodes_that_agree(monkeypatch):
    class Prefix(Categorical):
        kind = "prefix"

        def keys(self, records):
            ids = super().keys(records)
            return replace(ids, values=pc.utf8_slice_codeunits(ids.values, 0, 2))

    monkeypatch.setitem(KINDS, "prefix", Prefix)
    predictor = Predictor(fit(FM, Table(FRAME, "clicked", fields={"item": "prefix"}))[0])
    with pytest.raises(InputError, match="prefix cannot be exported"):
        predictor.export("model.onnx")
    encode.register(Prefix, lambda field, graph: Encoded(graph.look_up(field.column, field)))
    with pytest.raises(InputError, match="differs from the model"):
        predictor.export("model.onnx")
    assert not Path("model.onnx").exists()


QUERIES = FRAME[["user_id", "seen at"]][:4]
ITEMS = FRAME.drop_duplicates("item")[["item", "price", "tags"]]


def test_recommend_gives_the_unknown_shares_of_queries_and_items(cli, predictor):
    QUERIES.assign(user_id=[1, 2, 3, 100]).to_csv("users.csv", index=False)
    ITEMS.assign(item=["new", *ITEMS.item[1:]]).to_csv("items.csv", index=False)
    predictor.recommend("users.csv", "items.csv")
    assert {k: v for k, v in predictor.unknown.items() if v} == {"user_id": 0.75, "item": 0.05}
    files = "--input=users.csv", "--items=items.csv", "--output=top.csv"
    assert "75.0%" in cli("recommend", "--ckpt_path=model.ckpt", *files).out


@pytest.mark.parametrize("items", [pd.concat([ITEMS] * 3), FRAME[list(ITEMS)][:200]])
def test_an_item_with_several_rows_is_recommended_once_at_its_best(predictor, items):
    pairs = QUERIES[:1].merge(items, how="cross")
    best = pairs.assign(score=predictor.predict(pairs)).groupby("item").score.max().nlargest(5)
    top = predictor.recommend(QUERIES[:1], items, 5)
    assert top.item.tolist() == best.index.tolist()
    np.testing.assert_allclose(top.score, best, atol=1e-6)


def test_an_input_that_is_cut_short_while_it_is_scored_is_an_error(predictor, monkeypatch):
    def cut_short(path, layout):
        for records in read(path, layout):
            os.truncate(path, len("".join(path.read_text().splitlines(True)[:1500]).encode()))
            yield records

    read = sources.read_delimited
    monkeypatch.setattr(sources, "read_delimited", cut_short)
    with pytest.raises(InputError, match=r"rows\.csv changed while it was being read"):
        predictor.write_scores("rows.csv", "out.csv")
    assert not Path("out.csv").exists()


def test_a_formula_in_a_csv_output_stays_text_and_other_cells_stay_exact(predictor):
    cells = ["=1+1", "+cmd|' /C calc'!A0", "@SUM(A1)", "-5", "@anna", "+49 30 1", "a=b"]
    rows = FRAME[:7].assign(request=cells)
    with pytest.warns(UserWarning, match="before 3 cells"):
        predictor.write_scores(rows, "out.csv", "request")
    predictor.write_scores(rows, "out.parquet", "request")
    assert pd.read_csv("out.csv").request.tolist() == [f"'{each}" for each in cells[:3]] + cells[3:]
    assert pd.read_parquet("out.parquet").request.tolist() == cells


def test_an_output_that_is_replaced_keeps_its_mode(predictor):
    Path("out.csv").touch(0o600)
    predictor.write_scores(FRAME, "out.csv")
    assert stat.S_IMODE(Path("out.csv").stat().st_mode) == 0o600


def test_escape_codes_in_a_column_s_name_are_shown_as_text(cli, refusal):
    FRAME.rename(columns={"item": "it\x1b[2Jem"}).to_csv("a.csv", index=False)
    FRAME.to_csv("b.csv", index=False)
    predict = ["predict", "--ckpt_path", BEST, "--output=out.csv", "--input"]
    for printed in (
        fit_table(cli, "a.csv").out,
        cli(*predict, "a.csv").out,
        refusal(*predict, "b.csv"),
    ):
        assert "\x1b" not in printed
        assert r"it\x1b[2Jem" in printed


def test_a_table_too_large_for_its_container_is_refused_before_rows_are_encoded(
    refusal, monkeypatch
):
    Path("groups/job").mkdir(parents=True)
    Path("groups/memory.max").write_text("max\n")
    Path("groups/job/memory.max").write_text("1000000000\n")
    Path("own").write_text("0::/job/step\n")
    monkeypatch.setattr(memory, "CGROUPS", Path("groups"))
    monkeypatch.setattr(memory, "OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(Table, "encoded", None)
    FRAME.to_csv("a.csv", index=False)
    fields = json.dumps({"item": {"kind": "hashed", "buckets": 10**7}})
    assert "has 1.0 for this process" in fit_table(refusal, "a.csv", "--data.fields", fields)


@pytest.mark.parametrize("url", ["memory://bucket/runs", "s3://bucket"])
def test_a_url_is_refused_where_a_folder_would_be_made(refusal, predictor, url):
    assert f"{url} is a URL" in fit_table(refusal, "rows.csv", "--trainer.default_root_dir", url)
    with pytest.raises(InputError, match="is a URL"):
        predictor.write_scores(FRAME, f"{url}/out.csv")
    assert not list(Path().glob("*:"))


class Requeue(L.Callback):
    """Does what Lightning does when SLURM takes the node away, if REQUEUE is set."""

    def on_train_epoch_start(self, trainer, _):
        if trainer.current_epoch == 1 and "REQUEUE" in os.environ:
            trainer.save_checkpoint(Path(trainer.default_root_dir, "hpc_ckpt_1.ckpt"))
            raise KeyboardInterrupt


def test_under_slurm_a_requeued_job_resumes_its_own_run_and_no_other_job_does(cli, monkeypatch):
    def job(number):
        monkeypatch.setenv("SLURM_JOB_ID", str(number))
        return fit_table(cli, "a.csv", f"--trainer.callbacks={__name__}.Requeue").out

    FRAME.to_csv("a.csv", index=False)
    monkeypatch.setenv("SLURM_NTASKS", "1")
    monkeypatch.setenv("REQUEUE", "1")
    with pytest.raises(SystemExit):
        job(1)
    monkeypatch.delenv("REQUEUE")
    shutil.copy("runs/fm_table/version_0/hpc_ckpt_1.ckpt", "runs")  # Where 0.1.0 left it.
    assert "\n    1 " in job(2)
    resumed = job(1)
    assert "Resuming runs/fm_table/version_0/" in resumed
    assert "\n    1 " not in resumed
    assert "Resuming" not in job(1)
    assert_same(*(torch.load(str(BEST).replace("_0", n))["state_dict"] for n in ("_0", "_1")))
