"""Every kind of source gives the scores of the clean CSV file."""

import gzip
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from samples import BEST, assert_same, clicks, fit, fit_table

from fm_lightning import FM, InputError, Predictor, Table

ROWS = clicks(300).rename(columns={"user_id": "user.id"}).drop(columns="request")
ROWS.insert(0, "day", np.arange(300) // 100)
ROWS["seen at"] = ROWS["seen at"].astype(str)


def nested(frame):
    table = pa.table(frame.drop(columns="user.id"))
    return table.append_column("user", pa.StructArray.from_arrays([frame["user.id"]], ["id"]))


def in_parts(write, suffix):
    for day, part in ROWS.groupby("day"):
        (folder := Path(f"table/day={day}")).mkdir(parents=True)
        write(part.drop(columns="day"), folder / f"part-0{suffix}")
        (folder / f".part-0{suffix}.crc").write_text("x")
        (folder / f"part-1{suffix}").touch()
    Path("table/_SUCCESS").write_text("{}")
    return "table"


def zipped():
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("export/a.csv", ROWS.to_csv(index=False))
        archive.writestr("__MACOSX/export/._a.csv", "x")
    return "a.zip"


def json_lines():
    """With a BOM and blank lines, and without the keys that have no value."""
    rows = ({k: v for k, v in row.items() if v != ""} for row in nested(ROWS).to_pylist())
    Path("a.jsonl.gz").write_bytes(
        gzip.compress("\r\n\r\n".join(map(json.dumps, rows)).encode("utf-8-sig"))
    )
    return "a.jsonl.gz"


def halves():
    ROWS[:150].to_csv("b.csv", index=False)
    ROWS[150:].to_parquet("a.parquet")
    return ["b.csv", Path("a.parquet")]


def duckdb_relation():
    return pytest.importorskip("duckdb").from_arrow(nested(ROWS))


SOURCES = {
    "Parquet parts": lambda: in_parts(pd.DataFrame.to_parquet, ""),
    "CSV parts": lambda: in_parts(lambda it, path: it.to_csv(path, index=False), ".csv"),
    "struct": lambda: pq.write_table(nested(ROWS), "a.parquet") or "a.parquet",
    "Feather": lambda: ROWS.to_feather("a.feather") or "a.feather",
    "zip": zipped,
    "JSON lines": json_lines,
    "paths": halves,
    "Arrow": lambda: nested(ROWS),
    "Arrow's reader": lambda: nested(ROWS).to_reader(70),
    "Polars": lambda: pytest.importorskip("polars").from_arrow(nested(ROWS)),
    "DuckDB": duckdb_relation,
    "dict": lambda: ROWS.to_dict("list"),
    "dicts": lambda: nested(ROWS).to_pylist(),
}


def trained(data):
    return fit(FM, data, epochs=1, members=1)[0]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    ROWS.to_csv(path := tmp_path_factory.mktemp("clean") / "a.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FM_LIGHTNING_CACHE", str(path.parent))
        predictor = Predictor(trained(Table(path, "clicked")))
    return predictor, predictor.predict(path)


@pytest.mark.parametrize("name", SOURCES)
def test_a_source_trains_and_scores_as_the_clean_file_does(clean, name, monkeypatch):
    monkeypatch.setattr("fm_lightning.data.json_lines.BLOCK_BYTES", 999)
    (predictor, scores), source = clean, SOURCES[name]()
    assert_same(trained(Table(source, "clicked")).state_dict(), predictor.model.state_dict())
    again = SOURCES[name]() if "reader" in name else source
    np.testing.assert_allclose(predictor.predict(again), scores, atol=1e-7)


def test_one_dict_is_one_row_and_intervals_are_categories(clean):
    assert clean[0].predict(nested(ROWS).to_pylist()[5]) == pytest.approx(clean[1][5:6])
    cut = ROWS.assign(band=pd.cut(ROWS.price, [0, 20, 9999]))
    assert set(Table(cut, "clicked").encoder.fields["band"].vocabulary) == {"(0, 20]", "(20, 9999]"}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_an_encoding_and_columns_for_a_file_with_no_header(clean, cli, refusal, encoding):
    ROWS.to_csv("a.csv", index=False, header=False, encoding=encoding)
    ROWS.drop(columns="clicked").to_csv("b.csv", sep=";", index=False, header=False)
    columns = f"--data.columns=[{', '.join(ROWS)}]"
    assert "`encoding`" in refusal(
        "fit", "--model=FM", "--data=Table", "--data.path=a.csv", "--data.label=clicked", columns
    )
    fit_table(cli, "a.csv", columns, f"--data.encoding={encoding}")
    cli("predict", "--ckpt_path", BEST, "--input=a.csv", "--output=s.csv", "--encoding", encoding)
    scores = Predictor.load(BEST).predict(ROWS)
    np.testing.assert_allclose(pd.read_csv("s.csv").score, scores, atol=1e-7)
    np.testing.assert_allclose(Predictor.load(BEST).predict("b.csv"), scores, atol=1e-7)


def test_the_command_line_takes_a_list_of_paths_and_a_config_holds_no_rows(cli):
    import fm_lightning

    halves()
    assert "b.csv and 1 more. 216 training" in fit_table(cli, "[b.csv, a.parquet]").out
    run = fm_lightning.fit(FM(), Table(ROWS.to_dict("list"), "clicked"), max_epochs=1, final=False)
    assert "path: a DataFrame" in run.config.read_text()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"a.csv": "y,a\n1,2\n", "b.csv": "y,a,b\n1,2,3\n"},
            "a.csv, line 1: there is no column 'b'",
        ),
        ({"a.json": '{"y":1,"a":2}\n\n{"y":1,"a":"x"}\n'}, "a.json, line 3: .*number to string"),
        ({"a.json": '{"y":1,"a":2}\n{"y":1,"a'}, "a.json, line 2: "),
        ({"a.json": '[{"y":1,"a":2}]'}, "Each line must be one JSON object"),
        ({"_SUCCESS": "x"}, "no file with rows"),
        ({"_delta_log": "", "a.csv": "y,a\n1,2\n"}, "Delta table"),
        ({"a.csv": "1 3:1 7:1\n0 2:1\n"}, "Use LibSVM"),
        ({"a.zip": "y,a\n1,2\n"}, "a.zip cannot be read"),
    ],
)
def test_a_faulty_folder_is_refused_with_the_cause(files, message):
    Path("table").mkdir()
    for name, text in files.items():
        Path("table", name).write_text(text)
    with pytest.raises(InputError, match=message):
        Table("table", "y").setup()


def test_json_keeps_ids_of_64_bits_and_a_key_that_only_the_last_rows_have(monkeypatch):
    monkeypatch.setattr("fm_lightning.data.json_lines.BLOCK_BYTES", 99)
    rows = [
        {"y": n % 2, "id": 2**64 - 1 - n % 3} | ({"late": "x"} if n > 30 else {}) for n in range(40)
    ]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    fields = Table("a.jsonl", "y").encoder.fields
    assert sorted(fields["id"].vocabulary) == [str(2**64 - n) for n in (3, 2, 1)]
    assert fields["late"].vocabulary == ["", "x"]


def test_a_row_of_dicts_is_read_alike_whatever_its_neighbours_lack():
    rows = [
        {"u": {"id": 2**60 + n % 2}, "at": n % 3, "m": {"a": 0.5}, "y": n % 2} for n in range(99)
    ]
    fields = {"at": {"kind": "categorical", "default": 1}, "m": "weighted"}
    predictor = Predictor(trained(Table(rows, "y", fields=fields)))
    without = {"u": rows[1]["u"], "m": "a:0.5"}
    scores = predictor.predict([without, rows[1], rows[0] | {"u": {"id": None}}])
    np.testing.assert_allclose(
        [*scores[:2], *predictor.predict([without])], predictor.predict(rows)[1], atol=1e-7
    )


def test_a_reader_that_would_be_read_twice_is_refused():
    reader = pa.table(ROWS.assign(shown=9)).to_reader()
    with pytest.raises(InputError, match="is needed twice"):
        Table(reader, "clicked", trials="shown").setup()
