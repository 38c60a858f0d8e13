"""What version 0.1.0 stored goes on scoring, resuming, warm-starting and repeating."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from fm_lightning import Predictor

STORED = Path(__file__).parent.parent / "format1"
SCORES = json.loads((STORED / "scores.json").read_text())

pytestmark = pytest.mark.parametrize("name", SCORES)


@pytest.fixture
def run(name):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    return Path("runs", name, "version_0")


def scores(run, which="best"):
    return Predictor.load(run / f"checkpoints/{which}.ckpt").predict("generated_wednesday.csv")[:40]


def metrics(run):
    return json.loads((run / "metrics.json").read_text())


def test_it_scores_and_tests_the_same(cli, name, run):
    np.testing.assert_allclose(scores(run), SCORES[name]["best"], rtol=1e-5, atol=1e-6)
    loss = metrics(run).get("test/bce") or metrics(run)["test/rmse"]
    assert f"{loss:.4f}" in cli("test", "--config", run / "config.yaml").out


def test_it_resumes_with_its_callbacks_state(cli, name, run):
    before = torch.load(run / "checkpoints/last.ckpt")
    cli("fit", "--config", run / "config.yaml", "--ckpt_path=last", "--trainer.max_epochs=3")
    np.testing.assert_allclose(scores(run, "last"), SCORES[name]["resumed"], rtol=2e-3)
    assert (
        torch.load(run / "checkpoints/last.ckpt")["callbacks"].keys() == before["callbacks"].keys()
    )


def test_a_warm_start_goes_on_from_it(cli, name, run):
    options = ["--data.path=generated_wednesday.csv", "--warm_start", run / "checkpoints/best.ckpt"]
    assert "old model" in cli("fit", "--config", run / "config.yaml", *options).out
    later = scores(run.with_name("version_1"))
    assert np.corrcoef(later, SCORES[name]["best"])[0, 1] > 0.5
    assert np.abs(later - SCORES[name]["best"]).max() > 1e-3


def test_its_config_repeats_it(cli, name, run):
    """A setting that the run left to the model is given as it was chosen."""
    chosen = [f"--model.{k[7:]}={v}" for k, v in metrics(run).items() if k.startswith("chosen/")]
    cli("fit", "--config", run / "config.yaml", *chosen)
    np.testing.assert_allclose(scores(run.with_name("version_1")), SCORES[name]["best"], rtol=2e-3)
