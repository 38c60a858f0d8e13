"""The GPU's path. With no GPU, Triton is interpreted, and CUDA graphs and devices are mocked."""

import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from samples import GRADIENT_MODELS, TRITON_DEVICE, assert_same, clicks, fit, fit_table, trainer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fm_lightning import FM, BayesianFM, DeepFM, InputError, Predictor, Table, backends
from fm_lightning.backends import Backend, choose_backend
from fm_lightning.experiment import devices
from fm_lightning.nn.optimizer import AdagradAdam
from fm_lightning.nn.table import EmbeddingTable
from fm_lightning.training import network
from fm_lightning.training.replaying import ReplayStepper

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
GIVEN = {"learning_rate": 0.05, "l2_linear": 1e-3, "l2_factors": 1e-3}
ON_TRITON = {"accelerator": "cuda" if HAS_GPU else "cpu", "devices": 1}


class MockGraph(TorchDispatchMode):
    """Like a CUDA graph, it replays the operations that it saw, with their Python numbers.

    It cannot record them without running them, so it then undoes what they have written.
    """

    def __init__(self):
        super().__init__()
        self.operations, self.overwritten, self.replays = [], [], 0

    def __exit__(self, *error):
        super().__exit__(*error)
        for tensor, before in reversed(self.overwritten):
            tensor.data.copy_(before)

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        if operation._schema.is_mutable:
            tensors = filter(torch.is_tensor, tree_leaves(arguments))
            self.overwritten += [(it, it.clone()) for it in tensors if 0 not in it.stride()]
        result = operation(*arguments, **options or {})
        if operation.namespace == "aten":
            self.operations.append((operation, (arguments, options or {}), result))
        return result

    def pool(self):
        return None

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        for operation, (arguments, options), results in self.operations:
            news = tree_leaves(operation(*arguments, **options))
            for old, new in zip(tree_leaves(results), news, strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


class DenseTable(EmbeddingTable):
    """The definition with dense gradients, which the mock can replay."""

    def _look_up(self, indices, values, first):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("fm_lightning.nn.table.embedding", lambda at, table, sparse: table[at])
            return super()._look_up(indices, values, first)

    @torch.no_grad()
    def step(self, squares, rate):
        for parameter, summed in zip(self.parameters(), squares, strict=True):
            if parameter.grad is not None:
                summed += parameter.grad.square()
                parameter -= rate * parameter.grad / (summed.sqrt() + 1e-10)
                parameter.grad = None


@pytest.fixture
def mocked_graphs(monkeypatch):
    """Models take the GPU's stepper on the CPU."""
    backend = Backend("triton", "cpu", DenseTable)

    def choose(name, *rest):
        return backend if name == "auto" else choose_backend(name, *rest)

    monkeypatch.setattr("fm_lightning.models.base.choose_backend", choose)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", MockGraph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, *_, **__: graph)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)


def slowing():
    def halve(trainer, _):
        for group in trainer.optimizers[0].param_groups:
            group["lr"] /= 2

    return {"callbacks": LambdaCallback(on_train_epoch_end=halve), "log_every_n_steps": 3}


def with_dropout(kind):
    return GIVEN | ({"dropout": 0.3} if hasattr(kind(), "dropout") else {})


def test_the_triton_kernels_compile_for_sm_80_and_sm_90():
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_for_gpus.py")
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": "cache"}
    printed = subprocess.check_output(
        [sys.executable, script], env=os.environ | settings, text=True
    )
    built = [line.split() for line in printed.splitlines()]
    assert len({(name, capability) for name, capability, size in built if int(size) > 1000}) == 10


@pytest.mark.parametrize("kind", [FM, DeepFM])
@pytest.mark.filterwarnings("ignore:The steps cannot be replayed")  # Not in the interpreter.
def test_a_fit_on_triton_with_members_and_penalties_that_move_matches_pytorch(kind):
    pytest.importorskip("triton")
    data = Table(clicks(20)[["user_id", "price", "clicked"]], "clicked", batch_size=5)
    fast, fitter = fit(kind, data, settings=ON_TRITON, backend="triton", members=2)
    plain, plain_fitter = fit(kind, data, backend="torch", members=2)
    assert isinstance(fast.stepper, ReplayStepper)
    assert type(fast.table).__name__ == "TritonTable"
    assert (fast.chosen, fitter.global_step) == (plain.chosen, plain_fitter.global_step)
    gap = 5e-3 if HAS_GPU else 1e-4  # TF32 has 10 bits.
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=0, atol=gap)


@pytest.mark.parametrize("kind", GRADIENT_MODELS)
@pytest.mark.usefixtures("mocked_graphs")
def test_replayed_steps_follow_the_rows_the_rates_and_the_masks_and_resume_exactly(kind):
    data, options = Table(clicks(900), "clicked", batch_size=64), with_dropout(kind)
    fast, fitter = fit(kind, data, epochs=3, settings=slowing(), **options)
    plain, plain_fitter = fit(kind, data, epochs=3, settings=slowing(), backend="torch", **options)
    assert max(each.graph.replays for each in fast.stepper.recordings.values() if each.graph) > 3
    assert fitter.global_step == plain_fitter.global_step
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=0, atol=1e-3)
    logged = (each.callback_metrics["val/bce"] for each in (fitter, plain_fitter))
    torch.testing.assert_close(*logged, rtol=0, atol=1e-3)

    steady = {"log_every_n_steps": 3}
    fit(kind, data, epochs=1, settings=steady, **options)[1].save_checkpoint("stopped.ckpt")
    trainer(max_epochs=2, **steady).fit(resumed := kind(**options), data, ckpt_path="stopped.ckpt")
    assert_same(resumed.state_dict(), fit(kind, data, settings=steady, **options)[0].state_dict())


@pytest.mark.usefixtures("mocked_graphs")
def test_after_a_capture_that_fails_the_steps_are_plain_ones_with_a_notice(monkeypatch):
    @contextmanager
    def failing(*_, **__):
        with monkeypatch.context() as patch:  # Once the first gradients are there.
            patch.setattr(AdagradAdam, "step", lambda _: torch.ones(2).item())
            yield

    data, options = Table(clicks(900), "clicked", batch_size=64), with_dropout(DeepFM)
    expected, _ = fit(DeepFM, data, settings=slowing(), **options)
    monkeypatch.setattr(torch.cuda, "graph", failing)
    with pytest.warns(UserWarning, match="cannot be replayed as a CUDA graph"):
        model, _ = fit(DeepFM, data, settings=slowing(), **options)
    assert_same(model.state_dict(), expected.state_dict())


def test_without_triton_a_gpu_runs_pytorch_with_a_notice(monkeypatch):
    monkeypatch.setitem(sys.modules, "fm_lightning.backends.triton.table", None)
    monkeypatch.setattr(backends, "triton_trouble", backends.triton_trouble.__wrapped__)
    with pytest.warns(UserWarning, match="runs plain PyTorch.*triton"):
        assert choose_backend("auto", "cuda:0").table is EmbeddingTable
    with pytest.raises(InputError, match="triton cannot run"):
        choose_backend("triton", "cuda:0")


def test_tf32_is_on_during_a_gpu_s_step_and_off_after_it_even_if_it_fails(monkeypatch):
    def closure():
        seen.append(torch.backends.cuda.matmul.fp32_precision)
        raise KeyboardInterrupt

    seen, optimizer = [], AdagradAdam(EmbeddingTable([2], 2), [])
    for on_gpu in (False, True):
        monkeypatch.setattr(torch.nn.Parameter, "is_cuda", on_gpu, raising=False)
        with pytest.raises(KeyboardInterrupt):
            optimizer.step(closure)
    assert [*seen, torch.backends.cuda.matmul.fp32_precision] == ["none", "tf32", "none"]


@pytest.fixture
def mocked_gpu(monkeypatch):
    """Two with 2 GB each, beside 8 threads."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(devices, "triton_trouble", lambda _: None)
    for module in (devices, network):
        monkeypatch.setattr(module, "memory_limit", lambda on: 1e12 if on == "cpu" else 2e9)


@pytest.mark.parametrize(
    ("model", "rows", "buckets", "options", "expected"),
    [
        (FM(), 72_000, 99, {}, "cpu"),
        (DeepFM(), 72_000, 99, {}, "cpu"),
        (FM(), 40_000_000, 99, {}, "cuda"),
        (FM(), 40_000_000, 99, {"max_steps": 100}, "cpu"),
        (FM(), 40_000_000, 99, {"accelerator": "cpu"}, "cpu"),
        (FM(backend="torch"), 40_000_000, 99, {}, "cpu"),
        (FM(), 40_000_000, 10**6, {}, "cpu"),
        (DeepFM(hidden=[400] * 3), 720_000, 99, {}, "cuda"),
        (BayesianFM(), 40_000_000, 99, {}, "cpu"),
        (FM(), 1000, 99, {"devices": 2}, "cuda"),
        (FM(), 1000, 99, {"devices": 3}, "cpu"),
    ],
)
def test_auto_takes_a_mocked_gpu_only_for_a_long_fit_that_it_has_room_for(
    request, model, rows, buckets, options, expected
):
    frame = clicks(100)[["item", "clicked"]]
    fields = {f"f{at}": {"kind": "hashed", "column": "item", "buckets": 99} for at in range(38)}
    start = model.prepare(Table(frame, "clicked", fields=fields, batch_size=1024))
    start.encoder.size += 38 * (buckets - 99)
    start.encoded.splits[0], start.chosen["members"] = range(rows), 1
    request.getfixturevalue("mocked_gpu")
    assert devices.with_device(options, model, start)["accelerator"] == expected


def test_a_run_says_which_device_it_took(cli):
    clicks(300).to_csv("a.csv", index=False)
    assert "\nDevice: CPU, with " in fit_table(cli, "a.csv").out


@pytest.mark.usefixtures("mocked_gpu")
def test_a_table_too_large_for_a_mocked_gpu_is_refused_before_it_is_allocated(monkeypatch):
    class Unmade(EmbeddingTable):
        def __init__(self, *_):
            raise AssertionError

    fields = {"item": {"kind": "hashed", "buckets": 10**8}}
    encoder = Table(clicks(100), "clicked", fields=fields).encoder
    monkeypatch.setattr(FM, "backend", Backend("triton", "cuda:0", Unmade))
    with pytest.raises(InputError, match=r"16\.8 GB, and the GPU has 2\.0.*`accelerator` cpu"):
        FM().build(encoder)


def test_scoring_on_a_device_that_is_not_there_is_refused(refusal):
    stored = Path(__file__).parents[1] / "checkpoints"
    options = "--ckpt_path", stored / "FM.ckpt", "--input", stored / "generated_rows.csv"
    assert "--device must be cpu" in refusal(
        "predict", *options, "--output=a.csv", "--device=cuda:99"
    )


@needs_gpu
@pytest.mark.parametrize("members", [1, 3])
def test_rows_that_stay_on_the_gpu_give_the_weights_of_rows_that_are_sent(members, monkeypatch):
    data, results = Table(clicks()[["user_id", "item", "clicked"]], "clicked", batch_size=64), []
    for share, kept in ((0.25, True), (0, False)):
        monkeypatch.setattr("fm_lightning.data.loader.GPU_SHARE", share)
        model, fitter = fit(FM, data, settings=ON_TRITON, members=members)
        assert fitter.train_dataloader._source.indices.is_cuda == kept
        results.append(model.state_dict())
    assert_same(*results)


@needs_gpu
@pytest.mark.parametrize("kind", GRADIENT_MODELS)
def test_a_gpu_replays_real_graphs_resumes_exactly_and_scores_as_the_cpu_does(kind):
    data, options = Table(clicks(), "clicked", batch_size=64), with_dropout(kind)
    settings = ON_TRITON | {"log_every_n_steps": 3}
    fit(kind, data, epochs=1, settings=settings, **options)[1].save_checkpoint("stopped.ckpt")
    trainer(max_epochs=2, **settings).fit(
        resumed := kind(**options), data, ckpt_path="stopped.ckpt"
    )
    whole, _ = fit(kind, data, settings=settings, **options)
    assert any(each.graph for each in whole.stepper.recordings.values())
    assert_same(resumed.state_dict(), whole.state_dict())
    scores = (
        Predictor.load("stopped.ckpt", device=on).predict(clicks()) for on in ("cpu", TRITON_DEVICE)
    )
    np.testing.assert_allclose(*scores, atol=1e-5)
