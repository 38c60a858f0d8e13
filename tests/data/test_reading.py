"""A file as people really save it gives the scores of the clean one, or says why not."""

import csv
import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from samples import clicks, fit

from fm_lightning import FM, InputError, Predictor, Table

FRAME = clicks(600).assign(price=lambda frame: (frame.price * 20).round(2))


def text(frame=FRAME, **options):
    return frame.to_csv(index=False, **options)


def write(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def daily_files():
    FRAME[:200].to_csv("day8.csv", index=False)
    FRAME[200:400].iloc[:, ::-1].to_csv("day9.tsv", sep="\t", index=False)
    FRAME[:0].to_csv("day10.csv", index=False)
    FRAME[400:].to_parquet("day11.parquet")
    return "day*"


def with_lists():
    FRAME.assign(tags=[cell.split("|") if cell else [] for cell in FRAME.tags]).to_parquet(
        "a.parquet"
    )
    return "a.parquet"


def grouped(number):
    return f"{number:,.2f}"


FORMS = {
    "frame": lambda: FRAME.astype({"item": "category", "user_id": float}),
    "gzip": lambda: write("a.csv.GZ", gzip.compress(text().encode())),
    "tabs": lambda: write("a.txt", text(sep="\t")),
    "bom and crlf": lambda: write("a.csv", "\ufeff" + text(lineterminator="\r\n")),
    "all quoted": lambda: write("a [1].csv", text(quoting=csv.QUOTE_ALL)),
    "spaces": lambda: write("a.csv", text().replace(",", " , ")),
    "header case": lambda: write(
        "a.csv", text(FRAME.rename(columns=lambda c: c.upper().replace("_", " ")))
    ),
    "title": lambda: write("a.csv", 'Who clicked; and when\n\n"March",,,,,,\n' + text()),
    "empty rows": lambda: write("a.csv", text().replace("\n", "\n\n,,,,,,\n  \n", 5) + "\n\n"),
    "index and spare separator": lambda: write("a.csv", FRAME.to_csv().replace("\n", ",\n")),
    "decimal commas": lambda: write("a.csv", text(sep=";", decimal=",")),
    "thousands": lambda: write("a.csv", text(float_format=grouped)),
    "day first": lambda: write("a.csv", text(date_format="%d.%m.%Y %H:%M")),
    "month first": lambda: write("a.csv", text(date_format="%m/%d/%Y %I:%M %p")),
    "month names": lambda: write("a.csv", text(date_format="%d %b %Y %H:%M")),
    "compact": lambda: write(
        "a.csv", text(FRAME.rename(columns={"seen at": "seen_at"}), date_format="%Y%m%d%H")
    ),
    "lines within cells": lambda: write(
        "a.csv", text(FRAME.assign(request=FRAME.request + "\n,,,,,,"))
    ),
    "epoch": lambda: FRAME.assign(
        **{"seen at": FRAME["seen at"].astype("datetime64[ms]").astype(int)}
    ),
    "decomposed accents": lambda: write("a.csv", text().replace("é", "e\u0301")),
    "daily files": daily_files,
    "parquet lists": with_lists,
}


def trained(path, **options):
    return Predictor(fit(FM, Table(path, "clicked", batch_size=128, **options))[0])


@pytest.fixture
def clean():
    return trained(write("clean.csv", text()))


@pytest.mark.parametrize("form", FORMS)
def test_fit_and_predict_do_not_depend_on_the_form(clean, form):
    source, expected = FORMS[form](), clean.predict("clean.csv")
    np.testing.assert_array_equal(clean.predict(source), expected)
    np.testing.assert_array_equal(trained(source).predict("clean.csv"), expected)


def with_line(number, line):
    lines = text().splitlines()
    return "\n".join([*lines[: number - 1], line, *lines[number - 1 :]]) + "\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_line(50, "x,1,a,2.5"), r"a\.csv, line 50: 4 columns where 7"),
        (with_line(2, "x,1,a,2.5,a,2024-03-01,0,9"), r"a\.csv, line 2: 8 columns where 7"),
        (with_line(9, "\nx,1,a,cheap,a,2024-03-01,0"), r"line 10: column 'price' has 'cheap'"),
        (with_line(9, "x,1,a,2.5,a,soon,0"), r"line 9: column 'seen at' has 'soon'"),
        (with_line(9, 'x,1,a,2.5,a,2024-03-01,"0'), r"line 9: a quote .* never closed"),
        (with_line(9, 'x,1,a,2.5,a,2024-03-01,"0\n'), r"line 9: a quote .* never closed"),
        (
            with_line(9, '"x\ny",1,a,2.5,a,2024-03-01,0\nx,1,a,dear,a,2024-03-01,0'),
            "line 11: column 'price'",
        ),
        (text().encode("latin-1"), r"a\.csv, line 2: not UTF-8"),
        (text().encode("utf-16"), r"a\.csv, line \d+: not UTF-8"),
        (text().replace("request", "price"), r"a\.csv has 2 columns named 'price'"),
        (text(FRAME.assign(price="1,234")), r"line \d+: .*'1,234'.*decimals or thousands"),
        (text(date_format="03/%m/%Y").replace("/03/", "/04/"), "day or the month first"),
        (
            text(FRAME.assign(price=[f"{n:,}".replace(",", ".") for n in range(900, 1200)] * 2)),
            "decimals or thousands",
        ),
        (
            text(FRAME.assign(price=["$", "£"] * 300 + FRAME.price.astype(str))),
            r"'[$£].*not a number",
        ),
        ("", r"a\.csv is empty"),
    ],
    ids=lambda value: value[-30:] if len(value) < 80 else "",
)
def test_a_faulty_file_is_named_with_its_line_or_column(clean, content, message):
    write("a.csv", content)
    with pytest.raises(InputError, match=message):
        trained("a.csv")
    with pytest.raises(InputError, match=message):
        clean.predict("a.csv")


def test_an_option_settles_what_a_file_leaves_open(clean):
    row = FRAME[:1].assign(**{"price": 1.234, "seen at": pd.Timestamp("2024-03-04 10:00")})
    write("a.csv", text(row, decimal=",", date_format="%d/%m/%Y %H:%M"))
    told = Predictor(clean.model, decimal=",", date_format="%d/%m/%Y %H:%M")
    assert told.predict("a.csv") == clean.predict(row)


def test_dates_that_training_showed_to_be_day_first_stay_so_on_a_day_that_leaves_it_open():
    predictor = trained(write("a.csv", text(date_format="%d/%m/%Y %H:%M")))
    rows = FRAME[FRAME["seen at"].dt.day == 4]
    path = write("b.csv", text(rows, date_format="%d/%m/%Y %H:%M"))
    np.testing.assert_array_equal(predictor.predict(path), predictor.predict(rows))


def test_ids_stay_distinct_and_match_across_formats():
    ids = ["007", "7", "NA", "16777217", "9007199254740993"]
    frame = pd.DataFrame({"id": ids * 40, "clicked": [0, 1, 1] * 66 + [0, 1]})
    predictor = trained(write("a.csv", text(frame)))
    assert sorted(predictor.model.encoder.fields["id"].vocabulary) == sorted(ids)
    _, seven, _, large, larger = predictor.predict(frame[:5])
    pd.DataFrame({"id": [7, 16777217, 9007199254740993]}).to_parquet("b.parquet")
    assert predictor.predict("b.parquet").tolist() == [seven, large, larger]
    floats = pd.DataFrame({"id": [7, 16777217, None], "other": 1})
    for source in (floats, write("c.csv", text(floats))):
        assert predictor.predict(source)[:2].tolist() == [seven, large]


def test_chunks_and_cached_runs_give_the_rows_of_one_pass(clean, monkeypatch):
    monkeypatch.setattr("fm_lightning.data.chunks.CHUNK_ROWS", 70)
    monkeypatch.setattr("fm_lightning.data.delimited.BLOCK_BYTES", 1000)
    source = FORMS["empty rows"]()
    for _ in range(2):
        np.testing.assert_array_equal(trained(source).predict(source), clean.predict(FRAME))
    with pytest.raises(InputError, match="line 500: column 'price' has 'cheap'"):
        clean.predict(write("b.csv", with_line(499, " \nx,1,a,cheap,a,2024-03-01,0")))
