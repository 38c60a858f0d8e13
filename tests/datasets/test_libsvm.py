"""Files of libsvm, libFM and libffm."""

import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from samples import fit
from scipy import sparse
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from fm_lightning import FM, DeepFM, FwFM, InputError, LibSVM, Predictor
from fm_lightning.features.matrices import LIBSVM, as_matrix


def one_hot(rows=600):
    """Three fields. The label is whether the first two are alike, which no linear model finds."""
    values = np.random.default_rng(0).integers(0, 4, (rows, 3))
    return values + np.arange(0, 12, 4), (values[:, 0] % 2 == values[:, 1] % 2).astype(int)


def test_it_reads_what_scikit_learn_does(monkeypatch):
    monkeypatch.setattr("fm_lightning.data.libsvm.BLOCK_BYTES", 500)
    matrix = sparse.random(200, 50, density=0.05, random_state=0) * 1e20
    dump_svmlight_file(
        matrix, np.arange(200) % 7, "a.svm", comment="hello", query_id=np.arange(200)
    )
    Path("a.svm").write_bytes(Path("a.svm").read_bytes() + b"\n  +1\t3:+.5  9:-2 # a note\r\n-1")
    expected, labels = load_svmlight_file("a.svm", zero_based=True)
    (chunk,) = LibSVM("a.svm", task="regression").chunks
    assert chunk.table["label"].to_pylist() == labels.tolist()
    np.testing.assert_allclose(
        as_matrix(chunk.table[LIBSVM])[:, :50].toarray(), expected.toarray(), rtol=1e-6
    )


def test_blocks_of_ones_small_numbers_and_large_ones_are_joined(monkeypatch):
    monkeypatch.setattr("fm_lightning.data.libsvm.BLOCK_BYTES", 20)
    lines = ["1 3:1 8:1", "-1 3:127 4:-5", "1 2:200 5:0", "0 7:1e3", "1 4:0.5", "1 1:1"]
    Path("a.svm").write_text("".join(f"{line}\n" * 9 for line in lines))
    expected, labels = load_svmlight_file("a.svm", zero_based=True)
    with Path("a.svm").open("a") as file:
        file.write(f"1 5:100 5:100 {2**40}:1\n")
    (chunk,) = LibSVM("a.svm", task="regression").chunks
    found = as_matrix(chunk.table[LIBSVM])
    assert chunk.table["label"].to_pylist() == [*labels, 1]
    np.testing.assert_array_equal(found[:-1, :9].toarray(), expected.toarray())
    assert (found.indices[-2:].tolist(), found.data[-2:].tolist()) == ([5, 2**40], [200, 1])


def test_a_split_stores_only_its_own_rows_cells(monkeypatch):
    monkeypatch.setattr("fm_lightning.data.chunks.MATRIX_ROWS", 70)
    matrix = sparse.random(300, 400, density=0.4, random_state=0).tocsr()
    dump_svmlight_file(matrix, np.arange(300) % 2, "a.svm")
    splits = (data := LibSVM("a.svm")).encoded(data.encoder).splits
    cells = [matrix[data.splits == split].nnz for split in range(3)]
    assert [len(rows.lists.indices) for rows in splits] == cells


@pytest.mark.parametrize(
    "line",
    [
        *("1 3:", "1 3", "1 a:1", "1 -1:2", "1 3:nan", "3:1 4:1", "1 2:3:1", "x 3:1"),
        *("1 1:1+2", "1 1:+", "+ 1:1", "1 1:0XFF", "1 0x10:1"),
    ],
)
def test_a_malformed_line_is_refused_with_its_number(line):
    Path("a.svm").write_text("1 3:1\n\n" * 20 + f"{line}\n" + "0 4:1\n" * 9)
    with pytest.raises(InputError, match=re.escape(f"a.svm, line 41: '{line}'")):
        LibSVM("a.svm").setup()


def test_it_finds_the_fields_trains_and_scores_files_and_matrices(cli):
    indices, labels = one_hot()
    cells = [" ".join(f"{at}:1" for at in row) for row in indices]
    Path("a.svm").write_text(
        "".join(f"{2 * y - 1} {row}\n" for y, row in zip(labels, cells, strict=True))
    )
    Path("b.svm").write_text("# A note\n" + "".join(f"qid:1 {row} 99:1\n" for row in cells))
    printed = cli(
        "fit", "--model=FM", "--data=LibSVM", "--data.path=a.svm", "--trainer.max_epochs=5"
    ).out
    assert all(f"from {low} " in printed for low in (0, 4, 8))
    best = "runs/fm_libsvm/version_0/checkpoints/best.ckpt"
    cli("test", "--config=runs/fm_libsvm/version_0/config.yaml")
    assert (
        "from 8    50.0%"
        in cli("predict", "--ckpt_path", best, "--input=b.svm", "--output=s.csv").out
    )
    scores = pd.read_csv("s.csv").score
    assert ((scores > 0.5) == labels).all()
    np.testing.assert_allclose(
        Predictor.load(best).predict(load_svmlight_file("a.svm")[0]), scores, atol=1e-6
    )


@pytest.mark.parametrize("kind", [DeepFM, FwFM])
def test_the_fields_of_libffm_are_fields(kind):
    indices, labels = one_hot()
    cells = (
        f"{y} 2:{c % 4}:1 0:{a}:0.5 1:{b % 4}:0.5"
        for y, (a, b, c) in zip(labels, indices, strict=True)
    )
    Path("a.ffm").write_text("\n".join(cells))
    model, _ = fit(kind, LibSVM("a.ffm"), epochs=8, members=1)
    assert dict(zip(model.encoder.fields, model.encoder.sizes, strict=True)) == {
        f"field {n}": 5 for n in range(3)
    }
    assert ((Predictor(model).predict("a.ffm") > 0.5) == labels).all()


def test_hashed_indices_score_as_consecutive_ones_do_in_little_memory():
    indices, labels = one_hot()
    scores = []
    for gap in (1, 10**6):
        cells = (" ".join(f"{n}:{gap * it}:1" for n, it in enumerate(row)) for row in indices)
        Path("a.ffm").write_text("".join(map("{} {}\n".format, labels, cells)))
        model, _ = fit(FM, LibSVM("a.ffm"), epochs=2, members=1)
        scores.append(Predictor(model).predict("a.ffm"))
    np.testing.assert_allclose(*scores, atol=1e-6)
    assert len(pickle.dumps(model.encoder)) < 10_000


def test_rows_with_no_fields_are_shared_out_for_the_threads():
    matrix = sparse.random(300, 2000, density=0.1, random_state=0)
    dump_svmlight_file(matrix, np.arange(300) % 2, "a.svm")
    cells = [field.cells for field in fit(FM, LibSVM("a.svm"), epochs=1)[0].encoder.fields.values()]
    np.testing.assert_allclose(cells, [50] * 4, rtol=0.1)


def test_a_long_file_that_is_all_one_hot_gets_single_valued_fields(monkeypatch):
    indices, labels = one_hot()
    lines = [f"{y} {a}:1 {b}:1 {c}:1" for y, (a, b, c) in zip(labels, indices, strict=True)]
    Path("a.svm").write_text("\n".join(lines))
    as_lists, _ = fit(FM, LibSVM("a.svm"), members=1)
    monkeypatch.setattr("fm_lightning.features.sparse.MOST_LISTS", 1000)
    fit(FM, LibSVM("a.svm"), members=1)[1].save_checkpoint("a.ckpt")
    singles = FM.load_from_checkpoint("a.ckpt")
    assert {field.kind for field in singles.encoder.fields.values()} == {"one_hot"}
    Path("b.svm").write_text("\n".join([*lines, "1 5:1 99:1"]))
    for path in ("a.svm", "b.svm"):
        np.testing.assert_allclose(
            *(Predictor(it).predict(path) for it in (as_lists, singles)), atol=1e-4
        )
    Path("b.svm").write_text("1 0:1 4:1 8:1\n1 0:1 4:1 5:1")
    with pytest.raises(InputError, match=r"b\.svm, line 2: of the indices from 4"):
        Predictor(singles).predict("b.svm")
