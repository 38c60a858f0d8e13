"""From events to a top ten. Each user has 12 events: 8 train, 1 validates and 3 test."""

import numpy as np
import pandas as pd
import pytest
import torch
from samples import CONFIGS, assert_same, clicks, shop
from scipy.special import logit
from sklearn.metrics import ndcg_score
from sklearn.metrics.pairwise import cosine_similarity

from fm_lightning import FM, BayesianFM, DeepFM, Interactions, Predictor, Table, fit
from fm_lightning.errors import InputError
from fm_lightning.ranking.catalogue import Ragged
from fm_lightning.ranking.recent import before, others

EVENTS, USERS, ITEMS = shop()


def data(events=EVENTS, **options):
    return Interactions(
        events, "user", "item", **{"time": "time", "users": USERS, "items": ITEMS} | options
    )


def short(events=EVENTS, model=None, options=None, **settings):
    return fit(
        model or FM(), data(events, **options or {}), **{"max_epochs": 1, "final": False} | settings
    )


def weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fit(FM(), data(), max_epochs=6, default_root_dir=tmp_path_factory.mktemp("runs"))


def test_the_metrics_are_those_of_the_recommendations(run):
    top = Predictor.load(run.best).recommend(USERS[["user"]], k=40)
    scores = top.pivot(index="user", columns="item", values="score").reindex(columns=ITEMS.item)
    wanted, had = (
        pd.crosstab(rows.user, rows.item).reindex_like(scores).fillna(0).to_numpy()
        for rows in (EVENTS[EVENTS.time >= 9], EVENTS[EVENTS.time < 9])
    )
    assert (scores.isna().to_numpy() == had).all()
    ten = top[top["rank"] <= 10]
    assert run.metrics["test/ndcg@10"] == pytest.approx(
        ndcg_score(wanted, scores.fillna(-99), k=10)
    )
    assert run.metrics["test/recall@10"] == pytest.approx(len(ten.merge(EVENTS)) / wanted.sum())
    assert run.metrics["test/coverage@10"] == pytest.approx(ten.item.nunique() / 40)
    popular = np.where(had, -99, had.sum(0) - np.arange(40) / 100)
    assert run.metrics["test/popularity/ndcg@10"] == pytest.approx(
        ndcg_score(wanted, popular, k=10)
    )
    assert run.metrics["test/ndcg@10"] > 2 * run.metrics["test/popularity/ndcg@10"]


def test_held_out_events_change_no_weight():
    other = EVENTS.assign(item=EVENTS.item.mask(EVENTS.time >= 8, EVENTS.item[::-1].to_numpy()))
    other.loc[(other.user == "u3") & (other.time >= 8), "item"] = "a new one"
    first, second = (short(each, val_check_interval=1.0) for each in (EVENTS, other))
    assert_same(weights(first.best), weights(second.best))


def test_an_event_is_described_only_by_earlier_ones_or_without_times_by_others():
    history = Ragged(np.arange(703), np.array([0, 1, 3, 703]))
    users, places, draws = history.rows, history.items, np.random.default_rng(0).random(703)
    for describe, is_allowed in ((before, np.less), (others, np.not_equal)):
        window = describe(history, users, places, draws)
        allowed = is_allowed(window.items, places[:, None]) & (
            users[window.items] == users[:, None]
        )
        assert allowed[np.arange(allowed.shape[1]) < window.counts[:, None]].all()
        assert window.counts[0] == 0 < window.counts[4:].min()


@pytest.mark.parametrize("time", ["time", None])
def test_resuming_is_exact(time):
    events = EVENTS.assign(device=EVENTS.index % 3, amount=1 + EVENTS.index % 2)
    settings = {"max_epochs": 2, "options": {"time": time, "weight": "amount"}}
    whole = short(events, name="whole", final=True, **settings)
    short(events, name="broken", max_steps=5, **settings)
    broken = short(events, name="broken", ckpt_path="last", final=True, **settings)
    assert_same(weights(broken.best), weights(whole.best))
    assert_same(weights(broken.final), weights(whole.final))


def test_the_kernels_train_as_pytorch_does():
    first, second = (short(model=FM(backend=name)).best for name in ("torch", "numba"))
    # The new items' shared weight has no true gradient, so Adagrad magnifies its rounding.
    for each in (tables := [weights(first), weights(second)]):
        each["table.linear"][1] = 0
    torch.testing.assert_close(*tables, rtol=0, atol=2e-3)


def test_a_warm_start_takes_in_new_users_and_items_and_remembers_the_old(run):
    later = shop(seed=1)[0].replace({"item": {"i7": "fresh"}})
    later["user"] = "new " + later.user
    warm = short(later, run.predictor.warm_start(), final=True).predictor
    top = warm.recommend(pd.DataFrame({"user": ["u0", "new u0"]}), k=41)
    for user, events in (("u0", EVENTS), ("new u0", later)):
        had = set(events.item[events.user == user])
        assert set(top.item[top.user == user]) == {*ITEMS.item, "fresh"} - had


def test_a_visitor_s_recent_items_do_what_a_known_user_s_history_does(run):
    recent = "|".join(EVENTS[EVENTS.user == "u0"].sort_values("time").item)
    queries = {"user": ["u0", "visitor"], "country": USERS.country[0], "recent": ["", recent]}
    top = run.predictor.recommend(pd.DataFrame(queries))
    assert top.item[:10].tolist() == top.item[10:].tolist()
    assert top.score[:10].tolist() == pytest.approx(top.score[10:].tolist())


def test_a_stranger_gets_the_popular_items_and_is_counted(run, cli):
    pd.DataFrame({"user": ["u0", "stranger"]}).to_csv("who.csv", index=False)
    said = cli("recommend", "--ckpt_path", run.final, "--input=who.csv", "--output=top.csv").out
    counts = EVENTS.item.value_counts()
    assert counts[pd.read_csv("top.csv").item[10:]].tolist() == counts[:10].tolist()
    assert "1 queries had nothing known" in said


def test_new_items_are_ranked_by_their_attributes(run):
    new = pd.DataFrame({"item": ["far", "near"], "shelf": ["s6", "s2"], "price": [32.5, 12.5]})
    query = pd.DataFrame({"user": ["visitor"], "recent": ["i6|i8|i9|i10"]})
    assert run.predictor.recommend(query, new).item.tolist() == ["near", "far"]
    with pytest.raises(InputError, match="new to the model"):
        run.predictor.recommend(query, new[["item"]])


def test_a_year_that_no_item_had_is_ranked_as_its_neighbours_are():
    years = ITEMS.assign(year=1950 + 2 * (np.arange(40) // 5))[["item", "year"]]
    predictor = short(options={"items": years}, max_epochs=6).predictor
    new = pd.DataFrame({"item": ["far", "near"], "year": [1961, 1951]})
    for recent, first in (("i1|i3|i4|i6", "near"), ("i26|i28|i29|i31", "far")):
        query = pd.DataFrame({"user": ["visitor"], "recent": [recent]})
        assert predictor.recommend(query, new).item[0] == first


def test_vectors_give_the_scores_and_the_similar_items(run):
    predictor = run.predictor
    (query,), items = predictor.embed(USERS[:1]).vector, np.stack(predictor.embed(ITEMS).vector)
    top = predictor.recommend(USERS[:1])
    assert top.score.tolist() == pytest.approx(
        (items @ query)[top.item.str[1:].astype(int)], abs=1e-5
    )
    new = ITEMS[:3].assign(item=["i0", "x", "y"])
    scores = predictor.recommend(USERS[:1].assign(user="visitor", recent="i5|i6"), new).score
    (query,) = predictor.embed(USERS[:1].assign(user="visitor", recent="i5|i6")).vector
    assert sorted(scores) == pytest.approx(
        sorted(np.stack(predictor.embed(new).vector) @ query), abs=1e-5
    )
    nearest = (-cosine_similarity(items[:, :-1])[5]).argsort()[1:4]
    assert predictor.similar(ITEMS[5:6], k=3).similar_item.tolist() == ITEMS.item[nearest].tolist()


@pytest.mark.parametrize("model", [FM(members=2), BayesianFM(sweeps=10)], ids=["FM", "BayesianFM"])
def test_the_vectors_of_a_model_of_labels_give_its_logits(model):
    rows = clicks(400)[["user_id", "item", "price", "tags", "clicked"]]
    predictor = fit(model, Table(rows, "clicked"), max_epochs=2, final=False).predictor
    sides = (predictor.embed(rows[names]) for names in (["user_id"], ["item", "price", "tags"]))
    products = np.einsum("rk,rk->r", *(np.stack(side.vector) for side in sides))
    assert products == pytest.approx(logit(predictor.predict(rows)), abs=1e-4)
    assert len(predictor.similar(rows[["item"]][:2], k=3)) == 6


def test_a_missing_item_one_event_and_a_user_who_has_had_everything(capsys):
    odd = pd.DataFrame({"user": ["once"] + ["all"] * 40, "item": ["i1", *ITEMS.item], "time": 0})
    events = pd.concat([EVENTS, odd], ignore_index=True)
    predictor = short(events, options={"items": ITEMS[1:]}, final=True).predictor
    assert "1 items of the events, such as 'i0', have no row" in capsys.readouterr().out
    top = predictor.recommend(pd.DataFrame({"user": ["all", "once"]}), k=40)
    assert set(top.user) == {"once"}
    assert set(top.item) == set(ITEMS.item) - {"i1"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"items": pd.concat([ITEMS, ITEMS[3:4]], ignore_index=True)}}, "'i3'"),
        ({"events": EVENTS[EVENTS.time == 0]}, "three different items|validation"),
        ({"model": DeepFM()}, "DeepFM cannot learn from events"),
        ({"model": BayesianFM()}, "BayesianFM cannot learn from events"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(InputError, match=message):
        short(**arguments)


def test_the_shipped_config_fits_tests_and_recommends_films(cli, movielens_root):
    config = "--config", CONFIGS / "fm_ranking.yaml", "--data.root", movielens_root
    assert "popularity" in cli("fit", *config, "--trainer.max_epochs=1").out
    assert "NDCG@10" in cli("test", *config).out
    best = "runs/fm_ranking/version_0/checkpoints/best.ckpt"
    said = cli("recommend", "--ckpt_path", best, "--user=1", "--k=2", "--root", movielens_root)
    assert said.out.count("Café") == 2


def test_queries_that_are_all_new_get_the_popular_items(run):
    assert len(run.predictor.recommend({"user": ["nobody"]})) == 10
