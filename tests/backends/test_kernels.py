"""The kernels, stepped side by side with the PyTorch definition."""

from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from samples import TRITON_DEVICE, as_lists, assert_same
from torch.nn.functional import binary_cross_entropy_with_logits

from fm_lightning.backends import choose_backend
from fm_lightning.backends.numba import fm
from fm_lightning.backends.numba.lookup import look_up
from fm_lightning.backends.numba.mlp import KernelMLP
from fm_lightning.backends.numba.table import KernelTable
from fm_lightning.backends.numba.update import update
from fm_lightning.batch import Rows
from fm_lightning.nn.mlp import MLP
from fm_lightning.nn.optimizer import AdagradAdam
from fm_lightning.nn.table import EmbeddingTable
from fm_lightning.nn.tasks import Binary, Regression
from fm_lightning.training.steppers import AutogradStepper

SIZES = [2, 3, 50, 7, 9]
BATCH, COUNT = 16, 2 * 16 + 1  # The last batch has one row.


@pytest.fixture(params=["numba", "triton"])
def twin(request):
    """A table on kernels. With no GPU, Triton's run in its interpreter."""
    return on_kernels(request.param)


def on_kernels(name):
    if name == "triton":
        pytest.importorskip("triton")
    backend = choose_backend(name, TRITON_DEVICE if name == "triton" else "cpu")
    return lambda *arguments, **options: backend.table(*arguments, **options).to(backend.device)


def make_rows(rich, count=COUNT):
    """Few features, so that ids repeat. Rich rows have values, two lists and weights."""
    torch.manual_seed(1)
    spans = list(pairwise(accumulate(SIZES, initial=0)))
    indices = torch.stack([torch.randint(*span, (count,)) for span in spans], 1).int()
    labels = torch.randint(2, (count,)).float()
    if not rich:
        return Rows(indices, None, None, labels)
    lengths = torch.randint(1, 5, (2, count))
    lengths[0, 0] = 70  # More than a Triton program takes at a time.
    lists = [[torch.randint(*spans[3 + f], (n,)).tolist() for n in lengths[f]] for f in range(2)]
    values = torch.randn(count, 3) * (torch.rand(count, 3) > 0.1)
    return Rows(indices[:, :3], values, as_lists(*lists), labels, torch.rand(count) + 0.1)


def make_table(kind, rows, rank, **options):
    torch.manual_seed(2)
    table = kind(SIZES, rank, **options)
    with torch.no_grad():
        table.factors *= 30
        table.linear.copy_(0.3 * torch.randn(table.linear.shape))
    table.set_penalties(0.07 * torch.rand(sum(SIZES), 2), rows.frequencies(sum(SIZES)))
    table.pace = 0.6
    optimizer = AdagradAdam(table, [])
    optimizer.param_groups[0]["lr"] = 0.1
    return table, optimizer


def step_through(table, optimizer, rows):
    """Every output of the lookup enters the loss. Return the logits and the penalties."""
    logits, penalties = [], []
    for some in torch.arange(len(rows)).split(BATCH):
        batch = rows.take(some).as_batch().to(table.bias.device)
        lookup = table(batch)
        deep = lookup.fields.sin().sum(2).cumsum(1).sum(1)  # Each field counts differently.
        logits.append(lookup.linear + lookup.pairs + deep / 4)
        penalties.append(lookup.penalty * len(some) / BATCH)
        loss = binary_cross_entropy_with_logits(
            logits[-1], batch.labels, batch.shares(), reduction="sum"
        )
        ((loss + lookup.penalty) * len(some) / BATCH).backward()
        optimizer.step()
    return torch.cat(logits).detach(), torch.stack(penalties).detach()


def state(table, optimizer):
    return table.state_dict(), optimizer.adagrad()[0]


@pytest.mark.parametrize(
    ("rank", "rich", "with_fields"),
    [
        (16, False, False),
        (16, True, True),
        (0, True, False),
        (5, True, True),
        (70, False, True),
        (24, True, True),
    ],
)
def test_lookup_and_update_match_pytorch(twin, rank, rich, with_fields):
    rows, results = make_rows(rich), []
    for kind in (EmbeddingTable, twin):
        pair = make_table(kind, rows, rank, linear_only=int(rich), with_fields=with_fields)
        results.append((step_through(*pair, rows), state(*pair)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-5, check_device=False)


@pytest.mark.parametrize(
    ("rank", "rich"), [(16, False), (16, True), (0, True), (10, True), (40, False)]
)
@pytest.mark.parametrize("gathers", [False, True])
def test_many_fm_steps_in_one_call_match_pytorch(rank, rich, gathers):
    stored, order = make_rows(rich), torch.randperm(COUNT)
    rows = stored.take(order)
    pair = make_table(EmbeddingTable, rows, rank, linear_only=int(rich))
    expected = step_through(*pair, rows), state(*pair)
    table, optimizer = make_table(KernelTable, rows, rank, linear_only=int(rich))
    batch = stored.lend(order) if gathers else rows.as_batch()
    outputs = table.train_fm(batch, Binary(), BATCH, *optimizer.adagrad())
    torch.testing.assert_close((outputs, state(table, optimizer)), expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(("task", "rich"), [(Binary(), False), (Regression(0.4, 2.0), True)])
def test_whole_fm_steps_on_triton_match_pytorch(task, rich, monkeypatch):
    kind, batch = on_kernels("triton"), (rows := make_rows(rich)).as_batch()
    monkeypatch.setattr("fm_lightning.backends.triton.table.LOSS_ROWS", BATCH // 2)
    table, optimizer = make_table(EmbeddingTable, rows, 10, linear_only=int(rich))
    stepper, steps = AutogradStepper(table, task, lambda lookup: lookup.pairs), []
    for some in map(batch.take, torch.arange(COUNT).split(BATCH)):
        steps.append(stepper.step(some._replace(fullness=len(some.labels) / BATCH)))
        steps[-1].loss.backward()
        optimizer.step()
    outputs = torch.cat([it.raw for it in steps]), torch.cat([it.penalties for it in steps])
    expected = outputs, state(table, optimizer)
    table, optimizer = make_table(kind, rows, 10, linear_only=int(rich))
    outputs = table.train_fm(batch.to(table.bias.device), task, BATCH, *optimizer.adagrad())
    got = outputs, state(table, optimizer)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=2e-5, check_device=False)


@pytest.mark.parametrize("backend", ["torch", "numba", "triton"])
def test_two_lookups_before_one_step_give_the_gradient_of_their_sum(backend):
    kind = on_kernels(backend)
    rows, results = make_rows(rich=True, count=BATCH), []
    for pieces, table_kind in ((2, kind), (1, EmbeddingTable)):
        table, optimizer = make_table(table_kind, rows, 16, linear_only=1, with_fields=True)
        for _ in range(2):  # The first step of Adagrad would show only the gradient's sign.
            batches = [rows.take(some).as_batch() for some in torch.arange(BATCH).chunk(pieces)]
            batches, loss = [each.to(table.bias.device) for each in batches], 0
            for batch, lookup in [(each, table(each)) for each in batches]:
                outputs = lookup.linear + lookup.pairs + lookup.fields.sin().sum((1, 2))
                loss += outputs.square().sum() + lookup.penalty * batch.weights.sum()
            loss.backward()
            optimizer.step()
        results.append(state(table, optimizer))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4, check_device=False)


def through_mlp(kind, rows, inputs, *settings):
    """The outputs, and the gradients of the inputs and of every parameter."""
    torch.manual_seed(3)
    mlp, vectors = kind(inputs, *settings), torch.randn(rows, inputs, 1, requires_grad=True)
    outputs = mlp(vectors)
    return outputs, torch.autograd.grad(outputs.sin().sum(), [vectors, *mlp.parameters()])


@pytest.mark.parametrize(
    "shape", [(256, 256, [256], 0), (301, 333, [257, 300, 8], 0.5), (777, 624, [400, 320], 0.1, 3)]
)
def test_wide_layers_match_pytorch(shape, monkeypatch):
    monkeypatch.setattr("fm_lightning.backends.numba.mlp.PAYS", True)
    torch.testing.assert_close(
        through_mlp(KernelMLP, *shape), through_mlp(MLP, *shape), rtol=1e-4, atol=1e-4
    )


def test_the_weights_do_not_depend_on_the_number_of_threads(monkeypatch):
    monkeypatch.setattr("fm_lightning.backends.numba.table.CELLS_PER_THREAD", 1)
    rows, results, usual = make_rows(rich=True, count=2000), [], torch.get_num_threads()
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            table, optimizer = make_table(KernelTable, rows, 16)
            table.train_fm(rows.as_batch(), Binary(), 300, *optimizer.adagrad())
            results.append(state(table, optimizer))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(usual)
    assert_same(*results)


@pytest.mark.parametrize("backend", ["torch", "numba", "triton"])
def test_a_step_leaves_untouched_rows_alone_even_with_l2(backend):
    rows, kind = make_rows(rich=False), on_kernels(backend)
    table, optimizer = make_table(kind, rows, 16)
    before = table.factors.detach().clone()
    step_through(table, optimizer, rows.take(torch.arange(3)))
    changed = (table.factors != before).any(1).nonzero()[:, 0]
    assert changed.tolist() == rows.indices[:3].unique().tolist()


@settings(max_examples=20, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(count=st.integers(1, 70), rich=st.booleans())
def test_parity_for_any_number_of_rows(count, rich):
    rows, results = make_rows(rich, count), []
    for kind in (EmbeddingTable, KernelTable):
        pair = make_table(kind, rows, 16, linear_only=int(rich), with_fields=rich)
        results.append((step_through(*pair, rows), state(*pair)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_every_rank_and_kind_of_batch_shares_one_compiled_kernel():
    for rank, rich in ((3, False), (10, True), (100, False)):
        rows = make_rows(rich)
        table, optimizer = make_table(KernelTable, rows, rank, with_fields=rich)
        step_through(table, optimizer, rows)
        table.train_fm(rows.as_batch(), Binary(), BATCH, *optimizer.adagrad())
    assert [len(kernel.signatures) for kernel in (look_up, update, fm.train)] == [1, 1, 1]


@pytest.mark.parametrize("backend", ["torch", "numba", "triton"])
def test_lists_that_are_packed_for_a_gpu_give_the_same_steps(backend):
    rows, results = make_rows(rich=True), []
    packed = replace(rows, lists=rows.lists.packed(BATCH))
    for kind, each in ((EmbeddingTable, rows), (on_kernels(backend), packed)):
        pair = make_table(kind, rows, 16, with_fields=True)
        results.append((step_through(*pair, each), state(*pair)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-5, check_device=False)
