import math

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from samples import assert_same, records

from fm_lightning import InputError
from fm_lightning.features.categories import Categorical, Cross, Hashed
from fm_lightning.features.encoder import Encoder
from fm_lightning.features.lists import List
from fm_lightning.features.numbers import Bucketed, Number
from fm_lightning.features.times import Day, Hour, Weekday


def encode(field, train, other=None):
    encoder = Encoder.fit({"x": field}, [records(x=train)])
    return encoder.encode(records(x=train if other is None else other)).as_batch()


def indices(*args):
    return encode(*args).indices[:, 0].tolist()


def test_rare_and_unseen_values_share_the_unknown_feature():
    assert indices(Categorical("x", min_count=2), list("bbbaac"), list("bacd")) == [1, 2, 0, 0]


def test_each_field_has_its_own_stretch_of_the_table_and_its_own_unknown_feature():
    fields = {name: Categorical(name, min_count=1) for name in "ab"}
    encoder = Encoder.fit(fields, [records(a=["x", "y"], b=["x", "x"])])
    rows = encoder.encode(records(b=["x", "new"], a=["y", "new"]))
    assert (encoder.size, rows.indices.tolist(), rows.values) == (5, [[2, 4], [0, 3]], None)


def test_rows_that_were_left_out_leave_no_trace():
    all_rows = records(x=["a", "held", "b"])
    all_rows = records(x=all_rows.table["x"].dictionary_encode())
    encoder = Encoder.fit({"x": Categorical("x", 1)}, [all_rows.take(np.array([0, 2]))])
    assert "held" not in encoder.json


def test_a_batch_holds_each_list_s_distinct_items_and_no_padding():
    cells = ["a|b", "b", "|".join(map(str, range(500))) + "|0|1" * 9, "b | a|b|"]
    encoder = Encoder.fit({"x": List("x")}, [records(x=cells[:2] + cells[3:])])
    batch = encoder.encode(records(x=cells)).take(torch.tensor([0, 1, 3])).as_batch()
    items = batch.lists.items()
    assert (items.indices.tolist(), items.bounds.tolist()) == ([1, 2, 1, 1, 2], [0, 2, 3, 5])
    half = math.sqrt(0.5)
    torch.testing.assert_close(items.values, torch.tensor([half, half, 1, half, half]))


def test_buckets_hold_about_as_many_rows_each():
    found = indices(Bucketed("x", buckets=4), np.arange(100.0))
    assert found == [1] * 25 + [2] * 25 + [3] * 25 + [4] * 25


def test_a_common_value_fills_one_bucket_and_leaves_the_others_to_the_rest():
    found = indices(Bucketed("x", buckets=4), [0] * 900 + list(range(1, 31)))
    assert found == [1] * 900 + [2] * 10 + [3] * 10 + [4] * 10


def test_numbers_beyond_the_training_range_go_to_the_outer_buckets_and_blanks_to_unknown():
    assert indices(Bucketed("x"), ["1", "2", "3"], ["-inf", "2.0", "1e12", "", "NA"]) == [
        1,
        2,
        3,
        0,
        0,
    ]


def test_plain_numbers_are_standardized_or_log_scaled():
    train = np.array([-3.0, 0, 1, 10])
    standard, log = (
        encode(Number("x", scale), train).values[:, 0] for scale in ("standard", "log")
    )
    np.testing.assert_allclose(standard, (train - train.mean()) / train.std(), rtol=1e-6)
    np.testing.assert_allclose(log, [-math.log(4), 0, math.log(2), math.log(11)], rtol=1e-6)


def test_a_day_is_the_utc_date():
    midnight = 880_070_400
    times = [midnight - 1, midnight, midnight + 86399]
    assert indices(Day("x", min_count=1), times) == [2, 1, 1]


def test_text_in_a_number_column_names_its_row():
    with pytest.raises(
        InputError, match="sample, row 3: column 'x' has 'lots', which is not a number"
    ):
        encode(Bucketed("x"), ["1", "2", "lots"])


def test_linear_only_fields_come_first_and_the_state_restores_the_encoder():
    rows = records(tags=["a|b", "a"], id=["é", "7"], n=["1.5", ""], m=[1, 2], t=[1e9, 2e9])
    fields = {
        "tags": List("tags", 1),
        "id": Categorical("id", 1),
        "n": Number("n", "log", linear_only=True),
        "m": Bucketed("m"),
        "day": Day("t", 1),
    }
    encoder = Encoder.fit(fields, [rows])
    assert (list(encoder.fields), encoder.linear_only) == (["n", "id", "m", "day", "tags"], 1)
    restored = Encoder.from_json(encoder.json)
    assert_same(restored.encode(rows).as_batch(), encoder.encode(rows).as_batch())


def test_hours_and_weekdays_are_those_of_the_calendar_in_utc():
    times = ["2024-03-04T23:30:00", "2024-03-05T01:30:00+02:00", "2024-03-10 05:00", ""]
    for kind, expected in ((Hour, ["23", "", "5"]), (Weekday, ["0", "", "6"])):
        encoder = Encoder.fit({"x": kind("x", min_count=1)}, [records(x=times)])
        assert encoder.fields["x"].vocabulary == expected


def test_hashing_is_murmurhash3_by_its_published_values():
    published = {"test": 0xBA6BD213, "Hello, world!": 0xC0363E43}
    expected = [1 + value % 1000 for value in published.values()]
    assert indices(Hashed("x", buckets=1000), ["other"], [*published, ""]) == [*expected, 0]


def test_a_cross_has_a_feature_for_each_pair():
    train = records(a=["x", "x", "xy", "x"], b=["yz", "yz", "z", "w"])
    encoder = Encoder.fit({"ab": Cross("a", 1, other="b")}, [train])
    rows = encoder.encode(records(a=["x", "x", "xy", "xy"], b=["yz", "w", "z", "w"]))
    assert rows.indices[:, 0].tolist() == [1, 2, 3, 0]


def test_counting_in_chunks_gives_the_vocabulary_of_counting_at_once():
    ids = np.random.default_rng(0).zipf(1.1, 400_000) % 10**9
    whole = Encoder.fit({"x": Categorical("x")}, [records(x=ids)])
    chunked = Encoder.fit({"x": Categorical("x")}, (records(x=each) for each in np.split(ids, 8)))
    assert whole.json == chunked.json
    assert whole.size == 1 + (np.unique(ids, return_counts=True)[1] >= 2).sum()


def test_more_distinct_numbers_than_are_tallied_still_give_the_quantiles():
    numbers = np.random.default_rng(0).lognormal(size=400_000)
    fields = {"x": Bucketed("x", buckets=4), "y": Number("x")}
    x, y = Encoder.fit(fields, (records(x=each) for each in np.split(numbers, 8))).fields.values()
    np.testing.assert_allclose(x.edges, np.quantile(numbers, [0.25, 0.5, 0.75]), rtol=1e-3)
    expected = numbers.min(), numbers.max(), numbers.mean(), numbers.std()
    np.testing.assert_allclose((y.low, y.high, y.mean, y.spread), expected, rtol=2e-3)


@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    st.lists(
        st.tuples(st.none() | st.text(max_size=6), st.none() | st.floats(-1e100, 1e100)), min_size=1
    )
)
def test_any_values_get_indices_of_their_own_field_before_and_after_a_round_trip(cells):
    texts, numbers = zip(*cells, strict=True)
    rows = records(t=pa.array(texts, pa.string()), n=pa.array(numbers, pa.float64()))
    fields = [
        Categorical("t", 1),
        Hashed("t", 9),
        Cross("t", other="n"),
        Bucketed("n", 4),
        Number("n"),
        List("t"),
    ]
    encoder = Encoder.fit({field.kind: field for field in fields}, [rows])
    batch = encoder.encode(rows).as_batch()
    assert_same(Encoder.from_json(encoder.json).encode(rows).as_batch(), batch)
    assert batch.values.isfinite().all()
    assert batch.indices[:, 0].all()
    by_field = *batch.indices.T, batch.lists.items().indices
    for own, offset, size in zip(by_field, encoder.offsets, encoder.sizes, strict=True):
        assert offset <= own.min() <= own.max() < offset + size
