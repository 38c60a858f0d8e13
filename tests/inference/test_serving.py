"""Export, recommend, explain and warm start."""

from itertools import zip_longest
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from samples import CONFIGS, EVERY_KIND, GRADIENT_MODELS, MODELS, clicks, fit, small, trainer
from scipy.special import logit

from fm_lightning import FM, BayesianFM, DeepFM, InputError, Predictor, Table
from fm_lightning.datasets.criteo import COLUMNS
from fm_lightning.datasets.generated import write_click_log

every_model = pytest.mark.parametrize("kind", MODELS)
FRAME = clicks()
QUERIES = FRAME[["user_id", "seen at"]][:6].assign(user_id=[100, 101, 102, 103, 999, 100])
ITEMS = FRAME.drop_duplicates("item")[["request", "item", "price", "tags"]]


def trained(kind, frame=FRAME, label="clicked", **options):
    gentle = {"l2_factors": 1e-4} if kind is not BayesianFM else {"prior": 1.0}
    return Predictor(fit(kind, Table(frame, label, batch_size=256, **options), **gentle)[0])


def through_onnx(frame):
    session, lists = onnxruntime.InferenceSession("model.onnx"), frame.tags.str.split("|")
    raw = {
        "user_id": frame.user_id.astype(str).to_numpy(object),
        "item": frame.item.to_numpy(object),
        "price": frame.price.to_numpy(),
        "seen at": (frame["seen at"] - pd.Timestamp(0)).dt.total_seconds().to_numpy(),
        "tags": np.array(list(zip_longest(*lists, fillvalue="")), object).T,
    }
    return session.run(["score"], {each.name: raw[each.name] for each in session.get_inputs()})[0]


ODD = clicks(1000, seed=1).assign(
    item=lambda f: f.item.mask(f.index % 7 == 0, "").mask(f.index % 7 == 1, "未知"),
    price=lambda f: f.price.mask(f.index % 5 == 0).mask(f.index % 5 == 1, np.inf),
    tags=lambda f: f.tags.mask(f.index % 9 == 0, "новый|a"),
    **{"seen at": lambda f: f["seen at"].mask(f.index % 11 == 0)},
)


@every_model
def test_onnx_agrees_for_every_kind_of_field(kind):
    predictor = trained(kind, fields=EVERY_KIND, negative_rate=0.2)
    predictor.export("model.onnx")
    for rows in (ODD, ODD[:1], ODD[1:2]):
        np.testing.assert_allclose(through_onnx(rows), predictor.predict(rows), atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"label": "price", "task": "regression", "ignore": "clicked"},
        {"ignore": ["user_id", "item", "price", "seen at"]},
        {"fields": {"price": {"kind": "number", "linear_only": True}}},
        {"fields": {"user_id": "bucketed", "pair": EVERY_KIND["pair"]}},
    ],
    ids=["regression", "only a list", "linear only", "a column as number and as text"],
)
def test_onnx_agrees_in_odd_set_ups(options):
    predictor = trained(FM, **options)
    predictor.export("model.onnx")
    np.testing.assert_allclose(through_onnx(ODD), predictor.predict(ODD), rtol=1e-5, atol=1e-5)
    assert (
        "inputs" in onnxruntime.InferenceSession("model.onnx").get_modelmeta().custom_metadata_map
    )


def test_an_export_that_disagrees_is_not_written(monkeypatch):
    predictor = trained(FM)
    monkeypatch.setattr(
        "fm_lightning.inference.exporting.pairwise", lambda vectors: vectors.sum((1, 2))
    )
    with pytest.raises(InputError, match="differs from the model"):
        predictor.export("model.onnx")
    assert not list(Path().iterdir())


@every_model
@pytest.mark.parametrize("fields", [None, EVERY_KIND], ids=["separable", "with a cross"])
def test_top_k_is_scoring_every_pair_and_sorting(kind, fields, monkeypatch):
    monkeypatch.setattr("fm_lightning.inference.recommending.SCORES_AT_A_TIME", 50)
    monkeypatch.setattr("fm_lightning.inference.recommending.PAIRS_AT_A_TIME", 15)
    predictor, past = trained(kind, fields=fields), FRAME[:300]
    pairs = QUERIES.reset_index().merge(ITEMS, how="cross")
    pairs["score"] = predictor.predict(pairs)
    pairs = pairs[
        ~pairs.set_index(["user_id", "item"]).index.isin(past.set_index(["user_id", "item"]).index)
    ]
    expected = (
        pairs.sort_values(["index", "score"], ascending=[True, False]).groupby("index").head(3)
    )
    expected.insert(7, "rank", [1, 2, 3] * 6)
    found = predictor.recommend(QUERIES, ITEMS, 3, exclude=past)
    expected = expected.drop(columns="index").reset_index(drop=True)
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, atol=1e-5)


def test_an_fm_with_an_interaction_of_its_own_is_not_ranked_as_a_plain_one():
    class Contrary(FM):
        def interact(self, lookup):
            return -20 * lookup.pairs

    predictor = trained(Contrary)
    found = predictor.recommend(QUERIES, ITEMS, 3)
    np.testing.assert_allclose(found.score, predictor.predict(found), atol=1e-6)


def test_a_model_is_not_measured_or_trained_on_with_its_classes_swapped():
    frame = FRAME.assign(clicked=FRAME.clicked.map({0: "stayed", 1: "left"}))
    predictor = trained(FM, frame, positive="left")
    swapped = Table(frame[::-1], "clicked", positive="stayed")
    with pytest.raises(InputError, match="trained with 'left' as the click"):
        trainer().test(predictor.model, swapped)
    with pytest.raises(InputError, match="trained with 'left' as the click"):
        trainer(max_epochs=1).fit(predictor.warm_start(), swapped)


@pytest.mark.parametrize("kind", [FM, DeepFM])
def test_a_query_is_read_with_its_whole_column_and_blamed_by_its_own_place(kind, monkeypatch):
    monkeypatch.setattr("fm_lightning.inference.recommending.PAIRS_AT_A_TIME", 15)
    predictor, queries = trained(kind), QUERIES[:2]
    clear, day_first = (
        predictor.recommend(queries.assign(**{"seen at": dates}), ITEMS).score
        for dates in (["2024-03-01", "2024-03-15"], ["01/03/2024", "15/03/2024"])
    )
    np.testing.assert_array_equal(clear, day_first)
    with pytest.raises(InputError, match="The DataFrame, row 1: column 'seen at'"):
        predictor.recommend(queries.assign(**{"seen at": ["2024-03-01", "soon"]}), ITEMS)


def test_recommending_at_its_edges():
    predictor = trained(FM)
    assert predictor.recommend(QUERIES, ITEMS, k=500)["rank"].tolist() == [*range(1, 21)] * 6
    assert predictor.recommend(QUERIES[:0], ITEMS).empty
    for items, message in (
        (ITEMS[:0], "has no items"),
        (ITEMS.drop(columns="price"), "no column 'price'"),
        (ITEMS.assign(user_id=1), "two columns 'user_id'"),
    ):
        with pytest.raises(InputError, match=message):
            predictor.recommend(QUERIES, items)


def test_one_command_shows_a_user_s_best_unrated_films_by_title(cli, refusal, movielens_root):
    cli("fit", "--config", CONFIGS / "fm_context.yaml", "--data.root", movielens_root)
    command = [
        "recommend",
        "--ckpt_path=runs/fm_context/version_0/checkpoints/best.ckpt",
        "--root",
        movielens_root,
    ]
    shown = [
        int(line.split()[3].strip(":"))
        for line in cli(*command, "--user", 1, "--k", 4).out.splitlines()
    ]
    ratings = pd.read_csv(f"{movielens_root}/ml-100k/u.data", sep="\t", header=None)
    assert len(shown) == 4
    assert not ratings[ratings[0] == 1][1].isin(shown).any()
    assert "no user '999'" in refusal(*command, "--user", 999)


@every_model
def test_contributions_sum_to_the_logit(kind):
    predictor = trained(kind, fields=EVERY_KIND, negative_rate=0.5)
    terms = predictor.explain(ODD[:50])
    sums = terms.groupby("row").contribution.sum()
    np.testing.assert_allclose(sums, logit(predictor.predict(ODD[:50])), atol=1e-5)
    assert ("deep" in set(terms.term)) == (kind.__name__ in ("DeepFM", "DCNv2"))


def test_a_planted_pair_ranks_first_and_tensorboard_gets_labelled_vectors(cli):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.integers(0, 6, 6000) for name in "abcd"})
    frame["y"] = ((frame.b + frame.d) % 2 == 0) ^ (rng.random(6000) < 0.1)
    frame.to_csv("a.csv", index=False)
    cli("fit", "--model", "FM", "--data", "Table", "--data.path", "a.csv", "--data.label", "y")
    run = Path("runs/fm_table/version_0")
    printed = cli(
        "explain",
        "--ckpt_path",
        run / "checkpoints/best.ckpt",
        "--input=a.csv",
        "--output=b.parquet",
    )
    assert printed.out.splitlines()[1].endswith("b × d")
    assert len(pd.read_parquet("b.parquet")) == 6000 * (1 + 4 + 6)
    labels = pd.read_csv(next(run.rglob("metadata.tsv")), sep="\t")
    assert sorted(labels[labels.field == "b"].value) == list(range(6))


@every_model
def test_a_warm_start_keeps_old_scores_until_its_first_step_and_takes_in_new_ids(kind):
    old = trained(
        kind, FRAME.assign(user_id=FRAME.user_id.mask(FRAME.index == 0, 555)), ignore="request"
    )
    later = clicks(seed=1).assign(
        user_id=lambda f: f.user_id.mask(f.index % 3 == 0, 555), price=lambda f: f.price * 9
    )
    model, seen = old.warm_start(), []
    model.on_train_epoch_start = lambda: seen.append(
        Predictor(model).predict(ODD.assign(user_id=555))
    )
    trainer(max_epochs=1).fit(model, Table(later, "clicked"))
    np.testing.assert_allclose(seen[0], old.predict(ODD.assign(user_id=555)), atol=1e-6)
    before, after = old.model.encoder.fields, model.encoder.fields
    assert after["user_id"].vocabulary == [*before["user_id"].vocabulary, "555"]
    assert after["price"].edges == before["price"].edges


def test_a_warm_start_on_a_grown_log_holds_out_only_new_rows():
    old, grown = trained(FM), pd.concat([FRAME, clicks(seed=1)])
    trainer(max_epochs=1).fit(old.warm_start(), data := Table(grown, "clicked"))
    assert not data.splits[: len(FRAME)].any()
    with pytest.raises(InputError, match="include training rows"):
        trainer(max_epochs=1).fit(old.warm_start(), Table(grown[: len(FRAME) + 5], "clicked"))
    tail = Table(grown, "clicked", split="tail", batch_size=1024)
    (fitter := trainer(max_epochs=1)).fit(old.warm_start(), tail)
    assert fitter.global_step == 3


def test_optimizer_state_follows_its_value():
    _, fitter = fit(FM, Table(FRAME, "clicked"), l2_factors=1e-3, members=3)
    fitter.save_checkpoint("old.ckpt")
    later = FRAME.assign(item=FRAME.item + "x", user_id=101)
    model = Predictor.load("old.ckpt").warm_start()
    (again := trainer(max_epochs=1)).fit(model, Table(later, "clicked"))

    def sums(fitted, user):
        encoder = fitted.lightning_module.encoder
        offset = encoder.offsets[list(encoder.fields).index("user_id")]
        row = 3 * (offset + 1 + encoder.fields["user_id"].vocabulary.index(user)) + 2
        return row, fitted.optimizers[0].adagrad()[0][2][row]

    assert sums(again, "100")[0] != sums(fitter, "100")[0]
    assert torch.equal(sums(again, "100")[1], sums(fitter, "100")[1])
    assert (sums(again, "101")[1] > sums(fitter, "101")[1]).all()


@pytest.fixture(scope="module")
def two_days(tmp_path_factory):
    """And a third to judge on."""
    paths = [tmp_path_factory.mktemp("day") / "generated.tsv" for _ in range(3)]
    for seed, (path, rows) in enumerate(zip(paths, (8000, 4000, 10_000), strict=True)):
        write_click_log(path, rows, seed, header=COLUMNS)
    return paths


@every_model
def test_on_a_second_day_it_beats_that_day_alone(cli, refusal, kind, two_days):
    options = ["fit", "--name=a", *small(kind), "--data=Table", "--data.label=label", "--data.path"]
    options[4:4] = ["--model.members=2" if kind in GRADIENT_MODELS else "--model.prior=0.001"]
    cli(*options, two_days[0])
    old = Path("runs/a/version_0/checkpoints/best.ckpt")
    content = old.read_bytes()
    cli(*options, two_days[1])
    assert "old model" in cli(*options, two_days[1], "--warm_start", old).out
    alone, warm = (Predictor.load(f"runs/a/version_{n}/checkpoints/best.ckpt") for n in (1, 2))
    assert warm.evaluate(two_days[2], against=alone)["against"]["verdict"] == "better"
    cli(
        "fit", "--config=runs/a/version_2/config.yaml", "--ckpt_path=last", "--trainer.max_epochs=3"
    )
    warm_start = [*options, two_days[1], "--warm_start", old]
    assert "other fields" in refusal(*warm_start, "--data.fields.C1", "hashed")
    assert "rank" in refusal(
        *warm_start, "--model.rank" if kind in GRADIENT_MODELS else "--model.folded_rank", 3
    )
    assert old.read_bytes() == content
