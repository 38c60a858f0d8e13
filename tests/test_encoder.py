import math

import numpy as np
import pytest
import torch
from samples import assert_same, records

from fm_lightning import InputError
from fm_lightning.features.categories import Categorical, Day, List
from fm_lightning.features.encoder import Encoder
from fm_lightning.features.numbers import Bucketed, Number


def encode(field, train, other=None):
    encoder = Encoder.fit({"x": field}, records(x=train))
    return encoder.encode(records(x=train if other is None else other)).as_batch()


def indices(*args):
    return encode(*args).indices[:, 0].tolist()


def test_rare_and_unseen_values_share_the_unknown_feature():
    assert indices(Categorical("x", min_count=2), list("bbbaac"), list("bacd")) == [1, 2, 0, 0]


def test_each_field_has_its_own_stretch_of_the_table_and_its_own_unknown_feature():
    fields = {name: Categorical(name, min_count=1) for name in "ab"}
    encoder = Encoder.fit(fields, records(a=["x", "y"], b=["x", "x"]))
    rows = encoder.encode(records(b=["x", "new"], a=["y", "new"]))
    assert (encoder.size, rows.indices.tolist(), rows.values) == (5, [[2, 4], [0, 3]], None)


def test_rows_that_were_left_out_leave_no_trace():
    all_rows = records(x=["a", "held", "b"])
    all_rows = records(x=all_rows.table["x"].dictionary_encode())
    encoder = Encoder.fit({"x": Categorical("x", 1)}, all_rows.take(np.array([0, 2])))
    assert "held" not in encoder.state["fields"]


def test_a_list_is_padded_only_to_the_longest_in_its_batch():
    cells = ["a|b", "b", "|".join("ab" * 250), "b | a"]
    encoder = Encoder.fit({"x": List("x")}, records(x=cells))
    batch = encoder.encode(records(x=cells)).take(torch.tensor([0, 1, 3])).as_batch()
    assert (batch.indices.tolist(), batch.bounds) == ([[2, 1], [1, 1], [1, 2]], (0, 2))
    half = math.sqrt(0.5)
    torch.testing.assert_close(batch.values, torch.tensor([[half, half], [1, 0], [half, half]]))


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
    encoder = Encoder.fit(fields, rows)
    assert (list(encoder.fields), encoder.linear_only) == (["n", "id", "m", "day", "tags"], 1)
    restored = Encoder.from_state(encoder.state)
    assert_same(restored.encode(rows).as_batch(), encoder.encode(rows).as_batch())
