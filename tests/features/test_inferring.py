"""Row order, column names and file formats do not decide what a model can learn."""

import json
import unicodedata
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from samples import assert_same, clicks, fit, fit_table, records
from scipy.special import expit

from fm_lightning import FM, InputError, Predictor, Table
from fm_lightning.features.parsing import as_ids
from fm_lightning.features.times import as_times

RNG = np.random.default_rng(0)
ROWS = 6000
EFFECTS = RNG.normal(size=100_000)


def labelled(logits, **columns):
    clicked = np.random.default_rng(1).random(len(logits)) < expit(logits)
    return pd.DataFrame(columns | {"clicked": clicked.astype(int)})


def kinds(source, **options):
    return {name: field.kind for name, field in Table(source, "clicked", **options).fields.items()}


def encoded(source, **options):
    data = Table(source, "clicked", **options)
    return data.encoded(data.encoder).splits[0].as_batch()


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr("fm_lightning.data.prepared.SAMPLE_ROWS", 1000)


@pytest.mark.usefixtures("small_sample")
@pytest.mark.parametrize("arrange", [lambda f: f, lambda f: f.sample(frac=1, random_state=0)])
def test_the_order_of_the_rows_does_not_change_the_fields(arrange):
    """Each user comes once a day, so that hardly two in a sample are the same."""
    user, late = np.tile(np.arange(100_000), 2), np.arange(200_000) > 90_000
    price = np.where(late, RNG.lognormal(size=200_000), np.nan)
    frame = labelled(EFFECTS[user], who=user, price=price, request=np.arange(200_000))
    assert kinds(arrange(frame)) == {"price": "bucketed", "who": "categorical"}


@pytest.mark.usefixtures("small_sample")
@pytest.mark.parametrize("leaks", [True, False])
def test_in_a_file_sorted_by_its_label_only_a_real_leak_is_warned_of(cli, leaks):
    user = np.r_[np.arange(100).repeat(20), np.arange(100).repeat(80)]
    frame = pd.DataFrame({"user": user, "clicked": np.arange(10_000) < 2000})
    frame.assign(landing=frame.clicked & leaks, row=frame.index).to_csv("a.csv", index=False)
    printed = fit_table(cli, "a.csv")
    assert printed.err.count("gives the label away") == leaks
    assert "Left out 'row'" in printed.out


WHO, SPENT = RNG.integers(0, 300, ROWS), RNG.lognormal(8, 1, ROWS).astype(int)
CODE, SECONDS = (
    RNG.lognormal(3, 0.7, ROWS).astype(int),
    RNG.integers(0, 30 * 86400, ROWS) + 17 * 10**8,
)
EVENING = 2.0 * (SECONDS // 3600 % 24 >= 18) - 1
TIME = {"hour", "weekday"}


@pytest.mark.parametrize("name", ["x", "candidate_id", "time_on_site", "update", "total", "user"])
@pytest.mark.parametrize(
    ("cells", "logits", "needed"),
    [
        (RNG.integers(10**9, 2 * 10**9, 300)[WHO], EFFECTS[WHO], {"categorical"}),
        (CODE, EFFECTS[CODE], {"categorical"}),
        (SPENT, 2 * (np.log(SPENT) - 8), {"bucketed"}),
        (SECONDS, EVENING, TIME),
        (SECONDS / 86400 + 25569, EVENING, TIME),
    ],
    ids=["large ids", "codes with a tail", "amounts", "epoch times", "spreadsheet days"],
)
def test_the_labels_decide_what_numbers_are_whatever_their_name(name, cells, logits, needed):
    found = set(kinds(labelled(logits, **{name: cells})).values())
    assert needed <= found
    assert found - needed <= {"bucketed"}


def test_numbers_that_tell_nothing_go_by_their_name_and_shape():
    frame = labelled(
        np.zeros(ROWS), user=WHO, price=CODE, x=SPENT, ts=SECONDS, candidate_id=SECONDS[WHO]
    )
    assert kinds(frame) == {
        "candidate_id": "categorical",
        "price": "bucketed",
        "ts_hour": "hour",
        "ts_weekday": "weekday",
        "user": "categorical",
        "x": "bucketed",
    }


LISTS = [
    RNG.choice(["é", "10", "58", "b", "c", "d"], n, replace=False) for n in RNG.integers(0, 5, 600)
]


@pytest.mark.parametrize(
    "write",
    [
        *(mark.join for mark in (",", ", ", ";", "^")),
        lambda items: json.dumps(items.tolist()),
        lambda items: repr(items.tolist()),
        lambda items: str(items),
        lambda items: "{" + ",".join(items) + "}",
    ],
    ids=["comma", "comma and space", "semicolon", "caret", "JSON", "Python", "NumPy", "PostgreSQL"],
)
def test_a_list_is_a_list_however_it_is_written(write):
    frame = labelled(np.zeros(600))
    expected = encoded(frame.assign(tags=list(map("|".join, LISTS))))
    assert_same(encoded(frame.assign(tags=list(map(write, LISTS)))), expected)


def test_names_with_commas_stay_whole():
    places = RNG.choice(["Paris, France", "Lyon, France", "Bern, Switzerland"], 600)
    assert kinds(labelled(np.zeros(600), place=places)) == {"place": "categorical"}


MOMENTS = pd.to_datetime(SECONDS[:600], unit="s").floor("min")


@pytest.mark.parametrize(
    "form",
    [
        "%d/%m/%y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%y %H:%M",
        "%d-%b-%y %H:%M",
        "%d/%b/%Y:%H:%M:%S +0000",
        "[%d/%b/%Y:%H:%M:%S +0000]",
        "%a, %d %b %Y %H:%M:%S GMT",
    ],
)
def test_a_time_is_a_time_however_it_is_written(form):
    frame = labelled(np.zeros(600))
    assert_same(encoded(frame.assign(x=MOMENTS.strftime(form))), encoded(frame.assign(x=MOMENTS)))


@pytest.mark.parametrize("form", ["%y/%m/%d %H:%M", "%H:%M Uhr, %d.%m.%Y"])
def test_a_time_that_is_unclear_or_unreadable_asks_for_its_format(form):
    frame = labelled(np.zeros(600), x=MOMENTS.strftime(form))
    with pytest.raises(InputError, match="date_format"):
        encoded(frame)
    assert_same(encoded(frame, date_format=form), encoded(frame.assign(x=MOMENTS)))


@pytest.mark.parametrize("form", ["{:.2f} EUR", "EUR {:.2f}", "${:,.2f}", "{:.2f}%", "{:.2f}ms"])
def test_numbers_with_one_unit_are_numbers_and_another_unit_is_refused(form):
    frame = labelled(np.zeros(600), x=SPENT[:600] / 4)
    written = frame.assign(x=frame.x.map(form.format))
    assert_same(encoded(written), encoded(frame))
    with pytest.raises(InputError, match="not a number"):
        Predictor(fit(FM, Table(written, "clicked"))[0]).predict(pd.DataFrame({"x": ["5.00 GBP"]}))


def test_the_folders_of_a_partitioned_table_are_a_column():
    frame = clicks(600).assign(slot=["a b"] * 200 + ["c"] * 200 + [None] * 200)
    frame.sort_values("slot", na_position="first", kind="stable").to_csv("a.csv", index=False)
    frame.to_parquet("run=7/log", partition_cols="slot")
    assert_same(encoded("run=7/log/*/*.parquet"), encoded("a.csv"))
    predictor = Predictor(fit(FM, Table("a.csv", "clicked"))[0])
    one_folder = predictor.predict("run=7/log/slot=c/*.parquet")
    np.testing.assert_array_equal(one_folder, predictor.predict(frame[200:400]))


def test_a_named_index_is_a_column_and_an_unnamed_one_is_not():
    frame = clicks(600)
    for indexed in (frame.set_index(["user_id", "item"]), frame.set_axis(frame.index % 50)):
        indexed.to_parquet("a.parquet")
        assert_same(encoded(indexed), encoded(frame))
        assert_same(encoded("a.parquet"), encoded(frame))
    predictor = Predictor(fit(FM, Table(frame, "clicked"))[0])
    assert predictor.predict(frame[:1].set_index("item")) == predictor.predict(frame[:1])


def test_parquet_s_own_types_give_what_the_same_table_gives_as_text():
    at = np.arange(200) % 4
    text = {
        "small_id": np.take(["0", "7", "10", "-3"], at),
        "large_id": np.take(["0", str(10**20), str(10**20 + 1), "5"], at),
        "ratio": np.take(["0.1", "0.2", "0.7", "3"], at),
        "key": [str(uuid.UUID(int=int(each))) for each in at],
        "until": np.take(["9999-12-31 05:00:00", "2024-03-01 07:00:00"], at % 2),
        "clicked": np.take(["0", "1"], np.arange(200) % 3 % 2),
    }
    typed = {
        name: pa.array(map(Decimal, text[name]), pa.decimal128(38, 9))
        for name in ("small_id", "large_id", "clicked")
    }
    typed["ratio"] = text["ratio"].astype(np.float32)
    typed["key"] = pa.array([uuid.UUID(each).bytes for each in text["key"]], pa.binary(16))
    typed["key"] = pa.ExtensionArray.from_storage(pa.uuid(), typed["key"])
    typed["until"] = text["until"].astype("datetime64[us]")
    pyarrow.parquet.write_table(pa.table(typed), "a.parquet", use_deprecated_int96_timestamps=True)
    pd.DataFrame(text).to_csv("a.csv", index=False)
    first, second = (
        Table(p, "clicked", fields={"ratio": "categorical"}) for p in ("a.csv", "a.parquet")
    )
    assert first.encoder.json == second.encoder.json
    assert_same(*(each.encoded(each.encoder).splits[0].as_batch() for each in (first, second)))


@pytest.mark.parametrize("label", ["1", "0"])
def test_a_file_with_no_header_is_refused(label):
    clicks(300)[["clicked", "user_id", "item", "price"]].to_csv("a.csv", index=False, header=False)
    with pytest.raises(InputError, match=r"a\.csv has no header"):
        Table("a.csv", label).setup()


def test_a_large_cell_near_the_top_is_read():
    frame = clicks(100)
    frame.loc[3, "item"] = "x" * 200_000
    frame.to_csv("a.csv", index=False)
    assert_same(encoded("a.csv"), encoded(frame))


def test_ids_are_in_nfc():
    composed = "Z\u00fcrich"
    ids = as_ids(pa.array([unicodedata.normalize("NFD", composed), composed, "Bern"]))
    assert ids.to_pylist() == [composed, composed, "Bern"]


def test_a_time_with_no_offset_is_in_utc_whatever_stands_before_it():
    column = records(x=["1970-01-02T00:00:00+02:00", "1970-01-02T00:00:00"])["x"]
    assert as_times(column).tolist() == [22 * 3600, 24 * 3600]


def test_the_field_table_shows_unknown_shares_and_names_a_field_that_is_nearly_all_unknown(cli):
    frame = clicks().assign(note=lambda f: f.request.mask(f.index % 30 == 0, "none of note"))
    frame.to_csv("a.csv", index=False)
    printed = fit_table(cli, "a.csv").out
    held_out = frame[Table(frame, "clicked").splits == 1]
    share = (held_out.note != "none of note").mean()
    assert next(line for line in printed.splitlines() if line[:4] == "note").endswith(
        f"{share:.1%}"
    )
    assert printed.count("is unknown in") == printed.count("'note' is unknown in") == 1
