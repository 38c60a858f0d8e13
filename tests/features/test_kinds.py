"""Vectors, text, weighted lists, and columns with a default."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest
from samples import fit, records
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from fm_lightning import FM, InputError, Predictor, Table
from fm_lightning.data.chunks import join
from fm_lightning.features.encoder import Encoder
from fm_lightning.features.text import Text
from fm_lightning.features.vectors import Vector
from fm_lightning.features.weighted import Weighted

WORDS = np.array([f"w{n}" for n in range(29)] + ["été"])


def rich(rows=1500, seed=0):
    """Each of the three columns carries a third of the logit."""
    rng = np.random.default_rng(seed)
    vectors, strengths = rng.normal(5, 2, (rows, 4)).round(3), rng.random((rows, 2)).round(2)
    words, topics = rng.integers(0, 30, (rows, 3)), rng.integers(0, 4, (rows, 2)) + np.array([0, 4])
    logit = vectors[:, 1] - 5 + np.sin(words * 3).sum(1) + (strengths * 4 * (-1) ** topics).sum(1)
    pairs = (zip(*each, strict=True) for each in zip(topics, strengths, strict=True))
    return pd.DataFrame(
        {
            "embedding": list(vectors),
            "query": [" ".join(each).title() + "?" for each in WORDS[words]],
            "topics": ["|".join(f"t{k}:{v}" for k, v in each) for each in pairs],
            "position": rng.integers(1, 4, rows),
            "y": rng.random(rows) < expit(logit),
        }
    ), logit


def as_dense(field, cells):
    features = field.encode(join([records(a=cells)]))
    dense = np.zeros((len(cells), field.size))
    for row, (start, stop) in zip(dense, features.spans, strict=True):
        row[features.indices[start:stop]] = features.values[start:stop]
    return dense


def learned(field, cells):
    return Encoder.fit(
        {"a": field}, [join([records(a=part)]) for part in (cells[:1], cells[1:])]
    ).fields["a"]


def test_a_vector_is_standardized_however_it_is_written():
    numbers = np.array([[1.5, 10], [2.5, 30], [5.0, 80]])
    field = learned(Vector("a", 2), numbers.tolist())
    expected = np.c_[[0, 0, 0], (numbers - numbers.mean(0)) / numbers.std(0) / 2**0.5]
    for cells in (
        numbers.tolist(),
        map(json.dumps, numbers.tolist()),
        map(str, numbers),
        ["1.5|10", "2.5 30", "5;80"],
    ):
        np.testing.assert_allclose(as_dense(field, list(cells)), expected, atol=1e-6)
    odd = as_dense(field, [None, [None, 999.0]])
    np.testing.assert_allclose(odd, [[1, 0, 0], [0, 0, expected[2, 2]]], atol=1e-6)
    with pytest.raises(InputError, match=r"row 2: .*3 numbers where 2"):
        as_dense(field, [[1.5, 2], [1.5, 2, 3]])


def test_text_is_the_set_of_its_words():
    field = learned(Text("a", 1), ["Red shoes, red!", "ÉTÉ"])
    assert field.vocabulary == ["red", "shoes", "été"]
    np.testing.assert_allclose(
        as_dense(field, ["SHOES/red red", "hat"]), [[0, 0.5**0.5, 0.5**0.5, 0], [1, 0, 0, 0]]
    )


def test_a_weighted_list_is_the_same_as_text_and_as_a_map():
    field = learned(Weighted("a", 1), ["x:3|y:4", "x:0.5|http://z:-1"])
    scale = np.sqrt((9 + 16 + 0.25 + 1) / 2)
    assert field.vocabulary == ["x", "http://z", "y"]
    as_map = pa.array(
        [[("y", 2.0), ("x", 9.0)], [("new", 1.0)]], pa.map_(pa.string(), pa.float64())
    )
    for cells in (["y:2 | x:9", "new:0.5|newer:0.5"], as_map):
        np.testing.assert_allclose(
            as_dense(field, cells) * scale, [[0, 4, 0, 2], [1, 0, 0, 0]], rtol=1e-6
        )
    with pytest.raises(InputError, match=r"row 2: .*id:weight"):
        as_dense(field, ["x:1", "x:1|y"])


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        ([f"{n % 12}:{n % 5}0|{n % 7}:15" for n in range(300)], "list"),
        ([f"tag:{n % 99}|tag:{n % 70}" for n in range(300)], "list"),
        ([f"a{n % 9}:{n % 4} b{n % 7}:2" for n in range(300)], "weighted"),
        ([[float(n % 9), float(n % 7)] for n in range(300)], "list"),
        ([f"New Town {n % 70}" for n in range(300)], "categorical"),
        ([f"{n / 7:.2f},{n / 9:.2f}" for n in range(300)], "vector"),
    ],
)
def test_what_only_resembles_a_kind_does_not_get_it(cells, kind):
    frame = pd.DataFrame({"a": cells, "y": np.arange(300) % 2})
    assert Table(frame, "y").fields["a"].kind == kind


def test_they_are_inferred_learned_and_exported_and_a_default_stands_in():
    (frame, _), (new, logits) = rich(), rich(400, seed=1)
    data = Table(frame, "y", fields={"position": {"kind": "categorical", "default": 2}})
    predictor = Predictor(fit(FM, data, epochs=6, members=2)[0])
    kinds = {name: field.kind for name, field in data.fields.items()}
    assert kinds == {
        "embedding": "vector",
        "query": "text",
        "topics": "weighted",
        "position": "categorical",
    }
    assert roc_auc_score(new.y, predictor.predict(new)) > roc_auc_score(new.y, logits) - 0.025

    scores, without = predictor.predict(new.assign(position=2)), new.drop(columns="position")
    for rows in (without, pa.table(without)):
        np.testing.assert_allclose(predictor.predict(rows), scores, atol=1e-6)
    top = predictor.recommend(without[["query", "topics"]][:1], without[["embedding"]][:1])
    assert top.score[0] == pytest.approx(scores[0], abs=1e-6)

    predictor.export("a.onnx")
    session = onnxruntime.InferenceSession("a.onnx")
    inputs = {"embedding": np.stack(new.embedding), "query": new["query"].to_numpy(object)}
    inputs["topics"] = np.array(new.topics.str.split("|").tolist(), object)
    np.testing.assert_allclose(session.run(None, inputs)[0], scores, atol=1e-5)
    inputs["position"] = new.position.astype(str).to_numpy(object)
    np.testing.assert_allclose(session.run(None, inputs)[0], predictor.predict(new), atol=1e-5)


def test_a_default_that_the_field_cannot_read_is_refused_before_training():
    data = Table(rich(99)[0], "y", fields={"position": {"kind": "number", "default": "top"}})
    with pytest.raises(InputError, match=r"default.*'top', which is not a number"):
        _ = data.encoder
