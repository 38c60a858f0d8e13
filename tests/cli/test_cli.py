import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from samples import CONFIGS, assert_same
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

FIGURES = {
    f"{part}/{name}" for part in ("train", "val", "test") for name in ("bce", "auroc", "accuracy")
}
FIGURES |= {"train/loss", "train/l2", "test/normalized_entropy", "test/calibration"}
INTERVALS = {
    f"test/{name}/{end}"
    for name in ("bce", "auroc", "accuracy", "calibration")
    for end in ("low", "high")
}


def metrics(name, version=0):
    return json.loads(Path(f"runs/{name}/version_{version}/metrics.json").read_text())


def weights(name, version=0):
    return torch.load(f"runs/{name}/version_{version}/checkpoints/best.ckpt")["state_dict"]


@pytest.fixture
def fm(movielens_root):
    return ["--config", CONFIGS / "fm_context.yaml", "--data.root", movielens_root]


@pytest.mark.draws
@pytest.mark.parametrize(
    "config",
    sorted(set(CONFIGS.glob("*.yaml")) - {CONFIGS / "fm_ranking.yaml"}),
    ids=lambda path: path.stem,
)
def test_every_config_of_labels_fits_and_fills_its_run_folder(
    cli, config, movielens_root, click_log
):
    data = (
        ["--data.path", click_log] if "criteo" in config.stem else ["--data.root", movielens_root]
    )
    epochs = 15 if config.stem == "deepfm_criteo" else 2  # It needs that many to beat a constant.
    printed = cli("fit", "--config", config, *data, "--trainer.max_epochs", epochs, "--final=true")
    figures, folder = metrics(config.stem), Path("runs", config.stem, "version_0")
    assert re.sub(r"warning: Only 40 of 400 sweeps.*\n", "", printed.err) == ""
    assert f"{figures['test/auroc']:.4f}" in printed.out
    assert f"tensorboard --logdir {folder.parent}" in printed.out
    sampled = (
        {"train/l2", "val/bce", "val/auroc", "val/accuracy"} if "bayes" in config.stem else set()
    )
    assert {name for name in figures if "chosen/" not in name} == FIGURES - sampled | INTERVALS
    assert all(map(math.isfinite, figures.values()))
    assert figures["train/loss"] == pytest.approx(figures["train/bce"] + figures.get("train/l2", 0))
    assert {path.name for path in folder.glob("checkpoints/*")} == {
        "best.ckpt",
        "last.ckpt",
        "final.ckpt",
    }
    events = EventAccumulator(str(folder)).Reload()
    assert set(events.Tags()["scalars"]) == FIGURES - sampled
    assert set(events.Tags()["images"]) >= {
        "plots/roc",
        "plots/precision_recall",
        "plots/calibration",
        "plots/pairs",
    }
    assert b"rank" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]


def test_the_saved_config_repeats_the_run_in_another_process_with_no_stray_output(cli, fm):
    cli("fit", *fm, "--trainer.max_epochs", 2, "--model.learning_rate", 0.07)
    command = [sys.executable, CONFIGS.parent / "train.py", "fit", "--config"]
    done = subprocess.run([*command, "runs/fm_context/version_0/config.yaml"], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert_same(weights("fm_context", 1), weights("fm_context", 0))


def test_validate_and_test_repeat_the_best_figures_and_write_nothing(cli, fm):
    cli("fit", *fm)
    figures, files = metrics("fm_context"), sorted(Path().rglob("*"))
    assert f"{figures['test/bce']:.4f}" in cli("test", *fm, "--ckpt_path", "best").out
    assert f"{figures['test/bce']:.4f}" in cli("test", *fm).out
    assert f"{figures['test/bce']:.4f}" not in cli("test", *fm, "--ckpt_path", "last").out
    path = "runs/fm_context/version_0/checkpoints/best.ckpt"
    printed = cli("validate", *fm, "--ckpt_path", path)
    assert f"{figures['val/auroc']:.4f}" in printed.out
    assert (printed.err, sorted(Path().rglob("*"))) == ("", files)


def test_the_constant_row_predicts_the_training_rows_base_rate(cli, fm, movielens_root):
    liked = pd.read_csv(f"{movielens_root}/ml-100k/u.data", sep="\t", header=None)[2] >= 3
    rest, test = train_test_split(liked, test_size=0.2, random_state=42)
    train, _ = train_test_split(rest, test_size=0.1, random_state=42)
    expected = [0.5, log_loss(test, [train.mean()] * len(test)), test.mean()]
    printed = cli("fit", *fm, "--trainer.max_epochs", 1).out
    assert "constant  " + "".join(f"{figure:10.4f}" for figure in expected) in printed


def test_a_run_on_generated_data_says_so(cli, monkeypatch):
    monkeypatch.setattr("fm_lightning.datasets.criteo.GENERATED_ROWS", 500)
    options = ["--data", "Criteo", "--data.generated", "true", "--trainer.max_epochs", 1]
    assert "Test rows of generated data" in cli("fit", "--model", "FM", *options).out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model.rnak 3", "no option 'rnak'. Did you mean --model.rank?"),
        ("--trainer.max_epoch 3", "Did you mean --trainer.max_epochs?"),
        ("--modle FM", "Did you mean --model?"),
        ("--model.hidden [4]", "--model.hidden, and only with D"),
        ("--model DeeepFM", "Did you mean 'DeepFM'?"),
        ("--model.rank many", "rank must be a whole number, not 'many'"),
        ("--model.rank -1", "--model.rank must be from 0 to 512, not -1"),
        ("--data.variant 3m", "variant must be one of '100k'"),
        ("--data.batch_size 0", "--data.batch_size must be at least 1"),
        ("--config nope.yaml", "nope.yaml"),
        ("--ckpt_path last", "No run in runs/fm_context has a last.ckpt"),
        ("--ckpt_path nope.ckpt", "no checkpoint at nope.ckpt"),
        ("--trainer.gradient_clip_val 1", "gradient_clip_val cannot take effect"),
        ("--trainer.accelerator abacus", "abacus"),
        ("--model.backend numba --trainer.precision 64", "--model.backend numba needs"),
        ("--optimizer SGD", "no option 'optimizer'"),
    ],
)
def test_a_wrong_option_gets_a_short_error_that_names_it(refusal, fm, options, message):
    assert message in refusal("fit", *fm, *options.split())


def test_a_missing_command_model_or_checkpoint_is_named(refusal, fm):
    assert "Did you mean 'fit'?" in refusal("fitt")
    assert "--data Criteo or" in refusal("fit")
    assert "--model " in refusal("fit", "--data", "MovieLens")
    assert "Run `fit`" in refusal("test", *fm)


def test_a_misspelt_key_in_a_config_file_is_named(refusal):
    Path("my.yaml").write_text("model:\n  class_path: FM\n  init_args:\n    l2_factor: 1\n")
    assert "'l2_factor'. Did you mean --model.l2_factors?" in refusal("fit", "--config", "my.yaml")


def test_a_run_s_config_means_that_run_s_weights(cli, fm):
    for _ in range(2):
        cli("fit", *fm, "--trainer.max_epochs", 1)
    first = "runs/fm_context/version_0"
    assert f"Weights: {first}/" in cli("test", "--config", f"{first}/config.yaml").out
    assert "Weights: runs/fm_context/version_1/" in cli("test", *fm).out


def test_films_are_recommended_from_the_variant_that_trained(cli, movielens_root):
    shutil.copytree(f"{movielens_root}/ml-25m", "data/ml-25m")
    cli("fit", "--model=FM", "--data=MovieLens", "--data.variant=25m", "--trainer.max_epochs=1")
    best = "runs/fm_movielens/version_0/checkpoints/best.ckpt"
    assert cli("recommend", "--ckpt_path", best, "--user", 1, "--k", 2).out.count("Café") == 2


def test_tune_resumes_leaves_typed_options_alone_and_writes_a_config_that_is_no_worse(cli, fm):
    options = [*fm, "--model.rank", 16, "--trainer.max_epochs", 3, "--output", "tuned.yaml"]
    assert cli("tune", *options, "--trials", 2).out.count("rank 16") == 2
    printed = cli("tune", *options, "--trials", 4)
    assert (printed.out.count("rank 16"), printed.err) == (2, "")
    cli("fit", "--config", "tuned.yaml")
    cli("fit", *fm, "--trainer.max_epochs", 3)
    assert metrics("tuned")["val/bce"] <= metrics("fm_context")["val/bce"]
    assert f"Best val/bce: {metrics('tuned')['val/bce']:.4f}" in printed.out


def test_tune_trains_no_settings_twice(cli, fm):
    fixed = ["--model.learning_rate=0.05", "--model.l2_linear=0.001", "--model.l2_factors=0.001"]
    printed = cli("tune", *fm, *fixed, "--trainer.max_epochs", 1, "--trials", 8).out
    ranks = re.findall(r"rank (\d+)", printed)[1:]
    assert len(ranks) == len(set(ranks)) == 7 - printed.count("as trial")


def test_tune_keeps_validation_rows_out_of_a_bayesian_model(cli, movielens_root):
    data = ["--data", "MovieLens", "--data.root", movielens_root]
    assert (
        "Best val/bce"
        in cli("tune", "--model", "BayesianFM", "--model.sweeps", 20, *data, "--trials", 2).out
    )
    assert "train_on_validation: true" in Path("tuned.yaml").read_text()


@pytest.mark.parametrize(("command", "module"), [("tune", "optuna"), ("export", "onnx")])
def test_a_missing_extra_prints_its_install_command(refusal, monkeypatch, command, module):
    for name in [module, *(each for each in sys.modules if each.startswith(f"{module}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "fm_lightning.inference.exporting", raising=False)
    options = ["--ckpt_path", CONFIGS.parent / "tests/checkpoints/FM.ckpt", "--output", "a.onnx"]
    if command == "tune":
        options = ["--config", CONFIGS / "fm.yaml"]
    assert f"pip install '.[{command}]'" in refusal(command, *options)
