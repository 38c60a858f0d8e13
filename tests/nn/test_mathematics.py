"""The PyTorch definition, against formulas written out."""

import copy
from itertools import combinations

import numpy as np
import pytest
import torch
from samples import as_lists
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score

from fm_lightning.batch import Batch, Rows
from fm_lightning.nn.interactions import CrossNetwork, WeightedPairs, pairwise
from fm_lightning.nn.metrics import BinaryMetrics, GroupAUROC, RunningBinaryMetrics
from fm_lightning.nn.mlp import MLP, Masks
from fm_lightning.nn.optimizer import AdagradAdam
from fm_lightning.nn.table import EmbeddingTable, adagrad_step


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_pairwise_is_the_sum_over_all_pairs():
    vectors = torch.randn(5, 6, 3)
    expected = [sum(a @ b for a, b in combinations(row, 2)) for row in vectors]
    torch.testing.assert_close(pairwise(vectors), torch.stack(expected))


def test_weighted_pairs_give_each_pair_of_fields_its_strength():
    pairs, vectors = WeightedPairs(4), torch.randn(5, 4, 3)
    r = torch.nn.init.normal_(pairs.strengths)
    expected = [sum(r[f, g] * v[f] @ v[g] for f, g in combinations(range(4), 2)) for v in vectors]
    torch.testing.assert_close(pairs(vectors), torch.stack(expected))


def test_a_cross_network_is_the_paper_s_recurrence():
    cross, vectors = CrossNetwork(6, layers=2), torch.randn(2, 3)
    w1, b1, w2, b2, out = cross.parameters()
    x0 = torch.cat(list(vectors))
    x1 = torch.stack([x0[i] * (w1[i] @ x0 + b1[i]) + x0[i] for i in range(6)])
    x2 = torch.stack([x0[i] * (w2[i] @ x1 + b2[i]) + x1[i] for i in range(6)])
    torch.testing.assert_close(cross(vectors[None]), out @ x2)


@pytest.mark.parametrize("model", ["MF", "SVD++", "PITF", "FPMC"])
def test_classic_models_are_fms_with_the_right_fields(model):
    """Each is the FM's score less the terms that the FM has in addition, which are listed."""
    table = EmbeddingTable([10], rank=3)
    b, w, v = (torch.nn.init.normal_(each).detach().squeeze() for each in table.parameters())
    u, i, third, n1, n2, x = 0, 1, 2, 3, 4, 2**-0.5
    history = x * (v[n1] + v[n2])
    indices, values, theirs, more = {
        "MF": ([u, i], [1, 1], b + w[u] + w[i] + v[u] @ v[i], 0),
        "SVD++": (
            [u, i, n1, n2],
            [1, 1, x, x],
            b + w[u] + w[i] + v[i] @ (v[u] + history),
            x * (w[n1] + w[n2]) + v[u] @ history + v[n1] @ v[n2] / 2,
        ),
        "PITF": (
            [u, i, third],
            [1, 1, 1],
            v[u] @ v[third] + v[i] @ v[third],
            b + w[:3].sum() + v[u] @ v[i],
        ),
        "FPMC": (
            [u, i, third],
            [1, 1, 1],
            v[u] @ v[i] + v[i] @ v[third],
            b + w[:3].sum() + v[u] @ v[third],
        ),
    }[model]
    row = torch.tensor([indices]), torch.tensor([values], dtype=torch.float32)
    lookup = table(Batch(*row, None, torch.zeros(1), None))
    torch.testing.assert_close((lookup.linear + lookup.pairs)[0], theirs + more)


def test_the_mlp_is_relu_layers_over_the_vectors_side_by_side():
    mlp, vectors = MLP(6, [4, 3], dropout=0.5).eval(), torch.randn(5, 2, 3)
    w1, b1, w2, b2, w3 = mlp.parameters()
    expected = [
        w3[0] @ (w2 @ (w1 @ torch.cat(list(row)) + b1).relu() + b2).relu() for row in vectors
    ]
    torch.testing.assert_close(mlp(vectors), torch.stack(expected))


def test_a_lookup_is_the_fm_formula_with_values_lists_and_a_linear_only_field():
    table = EmbeddingTable([2, 3, 4], rank=3, linear_only=1, with_fields=True)
    for parameter in table.parameters():
        torch.nn.init.normal_(parameter)
    indices = torch.tensor([[1, 2, 5, 8], [0, 4, 6, 6]], dtype=torch.int32)
    values = torch.tensor([[2.5, 1, 0.5**0.5, 0.5**0.5], [1, -3, 1, 0]])
    lists = as_lists([[5, 8], [6]])
    lookup = table(Batch(indices[:, :2], values[:, :2], lists, torch.zeros(2), None))
    w, v = table.linear[:, 0], table.factors
    for row, (i, x) in enumerate(zip(indices, values, strict=True)):
        linear = table.bias[0] + sum(w[i[a]] * x[a] for a in range(4))
        pairs = sum(v[i[a]] @ v[i[b]] * x[a] * x[b] for a, b in combinations([1, 2, 3], 2))
        fields = torch.stack([v[i[1]] * x[1], v[i[2]] * x[2] + v[i[3]] * x[3]])
        actual = lookup.linear[row], lookup.pairs[row], lookup.fields[row]
        torch.testing.assert_close(actual, (linear, pairs, fields))


def test_the_penalty_over_an_epoch_has_the_gradient_of_the_whole_table_formula():
    genres = as_lists([torch.randint(8, 14, (n,)).tolist() for n in torch.randint(1, 4, (60,))])
    rows = Rows((torch.rand(60, 1) ** 2 * 8).int(), None, genres)
    table = EmbeddingTable([8, 6], rank=2)
    torch.nn.init.normal_(table.linear)
    l2_linear, l2_factors = (penalties := torch.rand(14, 2)).split(1, 1)
    table.set_penalties(penalties, rows.frequencies(14))
    assert table.charges.all()
    batches = torch.arange(60).split(10)
    mean = sum(table(rows.take(some).as_batch()).penalty for some in batches) / len(batches)
    mean.backward()
    whole = (l2_linear * table.linear.square()).sum() + (l2_factors * table.factors.square()).sum()
    torch.testing.assert_close(mean, whole)
    torch.testing.assert_close(table.linear.grad.to_dense(), 2 * l2_linear * table.linear)
    torch.testing.assert_close(table.factors.grad.to_dense(), 2 * l2_factors * table.factors)


def test_the_optimizer_is_adagrad_on_the_table_and_adam_on_the_rest():
    table, scale = EmbeddingTable([4, 5], rank=3), torch.nn.Parameter(torch.tensor([2.0]))
    copies = [each.detach().clone().requires_grad_() for each in (*table.parameters(), scale)]
    ours = AdagradAdam(table, [scale])
    ours.param_groups[0]["lr"], ours.param_groups[1]["lr"] = 0.1, 0.01
    theirs = torch.optim.Adagrad(copies[:3], 0.1), torch.optim.Adam(copies[3:], 0.01)
    for _ in range(4):
        indices = torch.stack([torch.randint(0, 4, (3,)), torch.randint(4, 9, (3,))], 1)
        lookup = table(Batch(indices.int(), None, None, torch.zeros(3), None))
        (scale * (lookup.linear + lookup.pairs) - 1).square().sum().backward()
        bias, linear, factors, their_scale = copies
        logits = bias + linear[indices].sum((1, 2)) + factors[indices].prod(1).sum(1)
        (their_scale * logits - 1).square().sum().backward()
        for optimizer in (ours, *theirs):
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close([*table.parameters(), scale], copies)


def test_masks_drop_their_share_independently():
    masks, units = Masks(0.3), torch.ones(999, 101)
    first, second = masks.like(units), masks.like(units)
    assert first.unique().tolist() == [0, 1]
    assert first.mean().item() == pytest.approx(0.7, abs=0.005)
    assert (first * second).mean().item() == pytest.approx(0.49, abs=0.005)


def test_dropout_has_the_values_and_gradients_of_the_textbook_form():
    mlp, vectors = MLP(6, [40, 30], dropout=0.25), torch.randn(5, 2, 3)
    masks, units = copy.deepcopy(mlp.masks), vectors.flatten(1)
    for layer in mlp.hidden:
        units = layer(units).relu()
        units = units * masks.like(units) / 0.75
    outputs = mlp(vectors), mlp.output(units)[:, 0]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sum(), mlp.parameters()) for each in outputs)
    )


@pytest.mark.parametrize(
    ("centre", "spread"),
    [(0, 1), (0.5, 0.1), (-6.5, 1), (20, 2)],
    ids=["usual", "logits that look like probabilities", "rare clicks", "saturated"],
)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("kind", "tolerance"), [(BinaryMetrics, 2e-5), (RunningBinaryMetrics, 2e-3)]
)
def test_metrics_agree_with_scikit_learn(centre, spread, weighted, kind, tolerance):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=20_000)
    labels = (noise + rng.normal(size=20_000) > (3.5 if centre < 0 else 0)).astype(np.float32)
    logits = (centre + spread * noise).astype(np.float32)
    weights = rng.exponential(size=20_000).astype(np.float32) if weighted else None
    metrics = kind()
    for some in np.array_split(np.arange(20_000), 7):
        parts = (
            None if part is None else torch.tensor(part[some]) for part in (logits, labels, weights)
        )
        metrics.update(*parts)
    figures = {k: v for k, v in metrics.compute().items() if k != "histogram"}
    rate = np.average(labels, weights=weights)
    scores = 1 / (1 + np.exp(-logits.astype(float)))
    assert figures == pytest.approx(
        {
            "bce": log_loss(labels, scores, sample_weight=weights),
            "normalized_entropy": log_loss(labels, scores, sample_weight=weights)
            / log_loss(labels, [rate] * len(labels), sample_weight=weights),
            "calibration": np.average(scores, weights=weights) / rate,
            "auroc": roc_auc_score(labels, logits, sample_weight=weights),
            "accuracy": accuracy_score(labels, logits > 0, sample_weight=weights),
        },
        abs=tolerance,
    )


def test_auroc_within_groups_is_the_weighted_mean_of_each_group_s():
    groups, labels = torch.randint(40, (300,)) + 2**31, torch.randint(2, (300,)).float()
    logits, weights = (labels + torch.randn(300)).round(), torch.rand(300)
    metric = GroupAUROC()
    for some in torch.arange(300).split(70):
        metric.update(logits[some], labels[some], weights[some], groups[some])
    masks = [
        groups == group for group in groups.unique() if labels[groups == group].var(correction=0)
    ]
    each = [
        roc_auc_score(labels[mask], logits[mask], sample_weight=weights[mask]) for mask in masks
    ]
    expected = np.average(each, weights=[weights[mask].sum() for mask in masks])
    assert len(masks) < 40
    assert metric.compute().item() == pytest.approx(expected)


def test_the_sparse_step_runs_on_tensors_that_hold_no_data_so_a_gpu_need_not_wait():
    with torch.device("meta"):
        table, squares = torch.zeros(9, 3), torch.zeros(9, 3)
        adagrad_step(table, squares, torch.zeros(5, dtype=torch.int64), torch.zeros(5, 3), 0.1)
    assert table._version == squares._version == 1
