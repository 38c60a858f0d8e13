import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from processes import TRAIN, run_script
from samples import EVERY_KIND, MODELS, assert_same, clicks, fit
from sklearn.metrics import roc_auc_score

from fm_lightning import FM, Criteo, DeepFM, MovieLens, Predictor, Table
from fm_lightning.data.chunks import join
from fm_lightning.data.reading import find_sheets
from fm_lightning.data.splits import TEST
from fm_lightning.features.records import ParseOptions
from fm_lightning.inference.small_batch import encode_small

FRAME = clicks()


@pytest.fixture
def predict():
    """The start of a command that scores with a checkpoint from a plain Trainer."""
    fit(FM, Table(FRAME, "clicked"))[1].save_checkpoint("model.ckpt")
    FRAME.drop(columns="clicked").to_csv("rows.csv", index=False)
    return ["predict", "--ckpt_path", "model.ckpt", "--input", "rows.csv"]


@pytest.mark.parametrize("kind", MODELS)
def test_the_checkpoint_alone_gives_the_auroc_that_test_reported(cli, kind, monkeypatch):
    FRAME.to_csv("clicks.csv", index=False)
    data = ["--data", "Table", "--data.path", "clicks.csv", "--data.label", "clicked"]
    cli("fit", "--name=a", "--model", kind.__name__, *data, "--data.fields", json.dumps(EVERY_KIND))
    reported = json.loads(Path("runs/a/version_0/metrics.json").read_text())["test/auroc"]
    test = FRAME[Table("clicks.csv", "clicked").splits == TEST]
    test.drop(columns="clicked").to_csv("rows.csv", index=False)
    shutil.move("runs/a/version_0/checkpoints/best.ckpt", "best.ckpt")
    shutil.rmtree("runs")
    Path("clicks.csv").unlink()
    cli("cache", "--clear")
    command = ["predict", "--ckpt_path", "best.ckpt", "--input", "rows.csv", "--output", "out.csv"]
    if kind is DeepFM:  # A new process takes seconds, so one model stands for all.
        done = run_script(TRAIN, *command)
        assert (done.returncode, done.stderr) == (0, "")
    else:
        cli(*command)
    assert roc_auc_score(test.clicked, pd.read_csv("out.csv").score) == pytest.approx(
        reported, abs=5e-5
    )


@pytest.mark.parametrize("kind", MODELS)
def test_a_row_scores_the_same_alone_among_others_and_with_its_columns_reordered(kind):
    predictor = Predictor(fit(kind, Table(FRAME, "clicked", fields=EVERY_KIND))[0])
    together = predictor.predict(FRAME)[:5]
    alone = [predictor.predict(FRAME[i : i + 1].iloc[:, ::-1])[0] for i in range(5)]
    np.testing.assert_allclose(alone, together, atol=1e-6)


ODD_COLUMNS = [
    [" é3 ", "e\u03013", "", None, "TRUE", "7.0", "1,5", "new"],
    [107, 2**53 + 1, -1, 0],
    np.array([107, 2**64 - 1], np.uint64),
    [107.0, 1.5, np.nan, np.inf, -0.0, 1e20],
    np.array([107, 0.1], np.float32),
    pd.array([107, None], "Int64"),
    pd.Categorical([2**53 + 1, None]),
    pd.array([2**53 + 1, None], "int64[pyarrow]"),
    [True, False],
    [107, "é3", None],
    [2**70, 107],
    [None, None],
]


def test_a_few_rows_are_encoded_as_they_are_in_a_large_table():
    known = ["é3", "", "true", "7", "1.5", "107", str(2**53 + 1), str(2**64 - 1), "inf", "0"]
    frame = FRAME.assign(item=known * 200)
    encoder = Table(frame, "clicked", fields=EVERY_KIND | {"item": "categorical"}).encoder
    numeric = Table(frame[["item", "price", "clicked"]], "clicked").encoder
    cases = [(encoder, FRAME[: len(odd)].assign(item=odd)) for odd in ODD_COLUMNS]
    cases += [(encoder, FRAME[: len(odd)].assign(price=odd)) for odd in ODD_COLUMNS[1:7]]
    cases += [(numeric, pd.DataFrame({"item": odd, "price": 2.5})) for odd in ODD_COLUMNS]
    alone = Table(frame[["item", "clicked"]], "clicked").encoder
    cases += [(alone, pd.DataFrame({"item": odd})) for odd in ODD_COLUMNS]
    for each, rows in cases:
        for some in (rows, *(rows[at : at + 1] for at in range(len(rows)))):
            (sheet,) = find_sheets(some, each.columns)
            expected = each.encode(join(list(sheet.read(each.columns))))
            assert_same(encode_small(each, sheet, ParseOptions()).as_batch(), expected.as_batch())


@pytest.mark.parametrize("kind", MODELS)
def test_unseen_ids_and_odd_lists_get_sensible_scores_and_are_counted(kind):
    predictor = Predictor(fit(kind, Table(FRAME[["user_id", "tags", "clicked"]], "clicked"))[0])
    lists = [[], None, ["a"], ["a", "a"], ["a", "b"] * 250, ["new", "newer"]]
    scores = predictor.predict(pd.DataFrame({"user_id": [100] * 3 + [999] * 3, "tags": lists}))
    assert ((scores > 0.01) & (scores < 0.99)).all()
    assert scores[0] == scores[1]
    assert scores[-1] == pytest.approx(FRAME.clicked.mean(), abs=0.1)
    assert predictor.unknown == {"user_id": 0.5, "tags": 1 / 7}


def test_a_checkpoint_from_python_works_under_the_command_line(cli, predict):
    printed = cli(*predict, "--output", "out.parquet").out
    assert "user_id" in printed
    assert "2,000 scores" in printed
    np.testing.assert_array_equal(
        pd.read_parquet("out.parquet").score, Predictor.load("model.ckpt").predict(FRAME)
    )
    FRAME.to_csv("clicks.csv", index=False)
    data = ["--data", "Table", "--data.path", "clicks.csv", "--data.label", "clicked"]
    assert "Test rows" in cli("test", "--ckpt_path", "model.ckpt", *data).out
    assert "Test rows" in cli("fit", "--ckpt_path", "model.ckpt", *data).out


def test_odd_column_names_work_and_kept_columns_come_back_as_typed(cli):
    names = {"user_id": 'the "user"', "item": "商品.id", "request": "no", "price": "a,b; drop"}
    frame = FRAME.rename(columns=names).assign(**{"007": ["1.50", " x ", "", "NA"] * 500})
    frame["1e3"] = frame["007"]
    frame.to_csv("a.csv", index=False)
    options = ["--data", "Table", "--data.path", "a.csv", "--data.label", "clicked"]
    cli("fit", "--model", "FM", "--name", "a", "--trainer.max_epochs", 1, *options)
    cli("fit", "--config", "runs/a/version_0/config.yaml")
    predict = ["predict", "--ckpt_path=runs/a/version_1/checkpoints/best.ckpt", "--input=a.csv"]
    cli(*predict, "--output", "out.csv", "--keep", "[no, 007, 商品.id]")
    lines = Path("out.csv").read_text("utf-8").splitlines()
    assert lines[0] == "no,007,商品.id,score"
    assert [line.split(",")[:2] for line in lines[1:3]] == [["00000", "1.50"], ["00001", " x "]]
    cli(*predict, "--output", "out.csv", "--keep", 'the "user"')
    assert pd.read_csv("out.csv")['the "user"'].tolist() == FRAME.user_id.tolist()


def test_movielens_and_criteo_checkpoints_say_which_columns_they_need(
    cli, refusal, movielens_root, click_log
):
    fit(FM, MovieLens(movielens_root, context=True))[1].save_checkpoint("films.ckpt")
    Path("a.csv").write_text("user,movie\n1,2\n")
    message = refusal(
        "predict", "--ckpt_path", "films.ckpt", "--input", "a.csv", "--output", "b.csv"
    )
    assert "needs: user, movie, age, gender, occupation, year, timestamp, genres." in message
    row = {"user": 1, "movie": 2, "age": 19, "gender": "F", "occupation": "job1", "year": 1992}
    films = Predictor.load("films.ckpt")
    films.predict(pd.DataFrame([row | {"timestamp": "1997-11-25", "genres": "Drama|Comedy"}]))
    assert not any(films.unknown.values())

    criteo = Predictor(fit(FM, Criteo(click_log))[0])
    frame = pd.read_csv(click_log, sep="\t", names=["label", *criteo.columns], dtype=str)
    frame.drop(columns="label").to_csv("test.txt", sep="\t", header=False, index=False)
    for source in (click_log, "test.txt"):
        np.testing.assert_array_equal(criteo.predict(source), criteo.predict(frame))


def test_a_failure_leaves_the_earlier_output_whole(cli, refusal, predict, monkeypatch):
    monkeypatch.setattr("fm_lightning.data.chunks.CHUNK_ROWS", 100)
    cli(*predict, "--output", "out.csv")
    before = {path: path.read_bytes() for path in Path().iterdir() if path.name != "rows.csv"}
    with Path("rows.csv").open("a") as file:
        file.write("x,1,a,cheap,a,2024-03-01\n")
    assert "line 2002" in refusal(*predict, "--output", "out.csv")
    assert {
        path: path.read_bytes() for path in Path().iterdir() if path.name != "rows.csv"
    } == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--output ./rows.csv", "is an input"),
        ("--output link.csv", "is an input"),
        ("--output model.ckpt", "would be overwritten"),
        ("--output out.xlsx", "must end in .csv or .parquet"),
        ("--output out.csv --keep requst", "Did you mean 'request'"),
        ("--output out.csv --input nope.csv", "nope.csv does not exist"),
        ("--output out.csv --ckpt_path rows.csv", "not a checkpoint"),
        ("", "output"),
    ],
)
def test_a_wrong_command_is_refused_and_changes_nothing(refusal, predict, options, message):
    Path("link.csv").symlink_to("rows.csv")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in refusal(*predict, *options.split())
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_no_rows_give_no_scores(cli, predict):
    FRAME[:0].to_csv("rows.csv", index=False)
    cli(*predict, "--output", "out.csv", "--keep", "request")
    assert Path("out.csv").read_text() == "request,score\n"
    assert Predictor.load("model.ckpt").predict(FRAME[:0]).shape == (0,)
