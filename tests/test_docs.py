"""The guides' commands and code run, and the reference has every option."""

import inspect
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
from samples import CONFIGS, MODELS, clicks, shop
from scipy.special import expit

from fm_lightning import Criteo, Interactions, LibSVM, MovieLens, Predictor, Table
from fm_lightning.cli.commands import (
    embed,
    evaluate,
    explain,
    export,
    load,
    predict,
    recommend,
    similar,
)
from fm_lightning.features.kinds import KINDS

DOCS = CONFIGS.parent / "docs"


@pytest.mark.parametrize(
    ("page", "outputs"),
    [
        ("your-data.md", {"scores.csv": 2000}),
        ("serving.md", {"top.csv": 20 * 5, "terms.parquet": 2000 * 22}),
        ("evaluating.md", {}),
        ("coming-from.md", {"scores.csv": 900}),
        ("ranking.md", {"top.csv": 60 * 10, "similar.csv": 40 * 3}),
    ],
)
def test_a_guide_runs(cli, page, outputs):
    for seed, name in enumerate(["clicks", "tomorrow", "tuesday"]):
        clicks(seed=seed).to_csv(f"{name}.csv", index=False)
    frame = clicks(400)
    frame.to_csv("monday.csv", index=False)
    frame[["user_id", "seen at"]][:20].to_csv("users.csv", index=False)
    frame.drop_duplicates("item")[["item", "price", "tags"]].to_csv("items.csv", index=False)
    for name, rows in (("train", frame), ("test", clicks(900, seed=5))):
        lines = (f"{it.clicked} {it.user_id}:1 {it.item[1:]}:1" for it in rows.itertuples())
        Path(f"{name}.svm").write_text("\n".join(lines))
    if page in ("ranking.md", "coming-from.md"):
        for name, table in zip(("events", "users", "items"), shop(), strict=True):
            table.to_csv(f"{name}.csv", index=False)
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (DOCS / page).read_text("utf-8"), re.S):
        if language == "python":
            exec(code, {})
        for line in code.splitlines() if language == "bash" else ():
            assert (
                "warning"
                not in cli(*shlex.split(line)[1:], *["--final=true"] * (" fit " in line)).err
            )
    for name, rows in outputs.items():
        assert len((pd.read_csv if Path(name).suffix == ".csv" else pd.read_parquet)(name)) == rows


@pytest.mark.parametrize("page", ["docs/training.md", "README.md"])
def test_a_page_s_python_runs(page):
    for name in ("clicks", "tomorrow"):
        clicks(600).to_csv(f"{name}.csv", index=False)
    for code in re.findall(r"```python\n(.*?)```", (DOCS.parent / page).read_text("utf-8"), re.S):
        exec(code, {})
    assert len(list(Path("runs").glob("*/version_0/checkpoints/final.ckpt"))) == 1


def test_every_file_that_the_architecture_page_names_exists():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (DOCS / "architecture.md").read_text("utf-8"))
    roots = DOCS.parent, DOCS.parent / "fm_lightning"
    assert len(named) > 30
    assert [name for name in named if not any((root / name).exists() for root in roots)] == []


def test_the_extensions_on_the_architecture_page_train_score_and_explain(monkeypatch):
    monkeypatch.setitem(KINDS, "prefix", None)
    clicks().to_csv("clicks.csv", index=False)
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "architecture.md").read_text("utf-8"), re.S)
    exec("".join(blocks), names := {"__name__": __name__})
    predictor, rows = (
        Predictor(names["model"]),
        pd.DataFrame({"user_id": 100, "item": ["é1", "é12"]}),
    )
    scores = predictor.predict(rows)
    assert scores[0] == pytest.approx(scores[1])
    assert predictor.unknown["shelf"] == 0
    assert expit(predictor.explain(rows[:1]).contribution.sum()) == pytest.approx(scores[0])


@pytest.mark.parametrize(
    "each",
    [
        *MODELS,
        Criteo,
        Interactions,
        LibSVM,
        MovieLens,
        Table,
        load,
        predict,
        evaluate,
        recommend,
        similar,
        embed,
        explain,
        export,
    ],
)
def test_every_option_is_in_the_help_and_the_reference(each):
    reference = (DOCS / "options.md").read_text("utf-8")
    for name in inspect.signature(each).parameters.keys() - {"predictor"}:
        assert f"{name}:" in each.__doc__
        assert re.search(f"`(--)?{name}\\b", reference), name
