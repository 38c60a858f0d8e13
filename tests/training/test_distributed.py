"""Two processes on loopback, against one."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Callback
from processes import TRAIN, run_script
from samples import assert_same, clicks

pytestmark = pytest.mark.searches
ON_KERNELS = f"--trainer.callbacks+={__name__}.OnKernels"


class OnKernels(Callback):
    def on_after_backward(self, trainer, model):
        assert len(model.table.pending) == 1


@pytest.fixture
def fit(monkeypatch):
    """101 test rows and, for five members, a last batch of one row, which one process lacks."""
    for name, rows in (("train", 481), ("val", 51), ("test", 101)):
        clicks(rows, seed=rows).assign(w=np.arange(rows) % 3 + 1).to_csv(f"{name}.csv", index=False)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    options = ["fit", "--data=Table", "--data.path=train.csv", "--data.label=clicked"]
    options += ["--data.val_path=val.csv", "--data.test_path=test.csv", "--data.weight=w"]
    options += ["--data.group_by=item", "--data.batch_size=128", "--trainer.max_epochs=2"]
    return [*options, "--trainer.accelerator=cpu", "--model.l2_factors=0.01"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])


def assert_quiet(*done):
    assert [each.returncode for each in done] == [0] * len(done), [each.stderr for each in done]
    assert sum(each.stdout.count("Test rows") for each in done) == 1
    assert not any("warning" in each.stderr for each in done)


def on_one_machine(*options, by_lightning=False):
    """Lightning starts the second process itself, or both are started as a launcher would."""
    options, port = (*options, "--trainer.devices=2", "--final=false"), free_port()
    ranks = [{}] if by_lightning else [{"LOCAL_RANK": "0"}, {"LOCAL_RANK": "1"}]
    with ThreadPoolExecutor() as pool:
        assert_quiet(
            *pool.map(lambda it: run_script(TRAIN, *options, MASTER_PORT=port, **it), ranks)
        )


def on_two_nodes(*options):
    """Each is a torchrun of its own, with its own cache."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launcher += [
        "--master-addr=127.0.0.1",
        "--local-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    nodes = [
        subprocess.Popen(
            [*launcher, f"--node-rank={node}", TRAIN, *options, "--trainer.num_nodes=2"],
            env=os.environ | {"FM_LIGHTNING_CACHE": f"cache{node}"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for node in range(2)
    ]
    try:
        said = [node.communicate(timeout=180) for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    ends = zip(nodes, said, strict=True)
    assert_quiet(*(subprocess.CompletedProcess(it.args, it.returncode, *out) for it, out in ends))


def result(name, which="last"):
    (folder,) = Path("runs", name).iterdir()
    weights = torch.load(folder / f"checkpoints/{which}.ckpt")["state_dict"]
    return weights, json.loads((folder / "metrics.json").read_text())


def test_two_processes_give_the_weights_and_metrics_of_one_and_resume_exactly(cli, fit):
    cli(fit[0], "--model=FM", *fit[1:], "--name=one")
    saving = {"dirpath": "stops", "every_n_train_steps": 6, "filename": "{step}"}
    saver = json.dumps([{"class_path": "ModelCheckpoint", "init_args": saving}])
    two = fit[0], "--model=FM", *fit[1:], f"--trainer.callbacks={saver}", ON_KERNELS
    on_one_machine(*two, "--name=two", by_lightning=True)
    torch.testing.assert_close(result("two"), result("one"), rtol=0, atol=1e-4)
    Path("stops").rename("kept")
    on_one_machine(*two, "--name=broken", "--ckpt_path=kept/step=6.ckpt")
    assert_same(result("broken")[0], result("two")[0])


def test_two_torchrun_nodes_with_a_cache_each_train_an_mlp_as_one_process_does(cli, fit):
    options = fit[0], "--model=DeepFM", *fit[1:], "--model.dropout=0", "--final=true"
    cli(*options, "--name=one")
    on_two_nodes(*options, "--name=two", ON_KERNELS)
    assert all(any(Path(f"cache{node}").rglob("indices")) for node in range(2))
    torch.testing.assert_close(result("two"), result("one"), rtol=0, atol=5e-4)
    finals = (result(name, "final")[0] for name in ("one", "two"))
    torch.testing.assert_close(*finals, rtol=0, atol=5e-3)


def test_two_processes_that_accumulate_gradients_in_pytorch_train_as_one_does(cli, fit):
    options = fit[0], "--model=FM", *fit[1:], "--trainer.accumulate_grad_batches=2"
    cli(*options, "--name=one")
    on_one_machine(*options, "--name=two")
    torch.testing.assert_close(result("two"), result("one"), rtol=0, atol=1e-4)
