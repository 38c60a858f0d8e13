"""Small generated data in the real layouts, and ways to run the product on it.

pytest-xdist loads this before it starts its workers, so only the fixtures import what is slow.
"""

import gc
import os
from pathlib import Path

import pytest
from numpy.random import default_rng

from fm_lightning.cli.main import main


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(request, tmp_path, tmp_path_factory, monkeypatch):
    """Tests of the same generated files share a cache, so that those are prepared once."""
    monkeypatch.chdir(tmp_path)
    shared = tmp_path_factory.getbasetemp() / "shared_cache"
    is_own = {"movielens_root", "click_log", "two_days"}.isdisjoint(request.fixturenames)
    monkeypatch.setenv("FM_LIGHTNING_CACHE", f"{tmp_path}.cache" if is_own else str(shared))


@pytest.fixture(scope="session", autouse=True)
def _parsers_are_built_once():
    """Reading the Trainer's signature is a fifth of a small fit's time."""
    from fm_lightning.cli.training import TrainingCLI

    def reuse(cli, *arguments):
        if cli.command not in parsers:
            build(cli, *arguments)
            parsers[cli.command] = cli.parser
        cli.parser = parsers[cli.command]

    parsers, build = {}, TrainingCLI.setup_parser
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingCLI, "setup_parser", reuse)
        yield


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    """Every source of data is a closed port, unless a test serves it."""
    closed = "http://127.0.0.1:9"
    monkeypatch.setattr("fm_lightning.datasets.movielens.sources.SITES", (closed,))
    monkeypatch.setattr("fm_lightning.datasets.criteo.SAMPLE_URL", f"{closed}/dac_sample.tar.gz")
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", closed)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture(autouse=True)
def _short_searches(request, monkeypatch):
    if not (
        request.node.get_closest_marker("real_data") or request.node.get_closest_marker("searches")
    ):
        monkeypatch.setattr("fm_lightning.training.sampling.MOST_SWEEPS", 10)


@pytest.fixture(autouse=True)
def _no_plots(request, monkeypatch):
    """Drawing is half of a small fit's time."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("fm_lightning.training.metric_logging.draw_plots", lambda *_: None)
        monkeypatch.setattr("fm_lightning.experiment.tensorboard._draw_pairs", lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def _kernels_are_compiled_once():
    """While the first worker's tests compile the table's kernels, the second does the others."""
    if os.environ.get("PYTEST_XDIST_WORKER") == "gw1":
        from samples import compile_other_kernels

        compile_other_kernels()


def pytest_collectstart():
    gc.disable()  # Until all is imported. There is no garbage among torch's many objects.
    import torch

    if not torch.cuda.is_available():  # Triton reads this when Lightning imports it.
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Triton's bindings would list their frozen objects as leaks.


@pytest.fixture(scope="session")
def movielens_root(tmp_path_factory):
    from samples import write_movielens

    root = tmp_path_factory.mktemp("movielens")
    for variant in ("100k", "1m", "latest-small", "25m", "32m"):
        write_movielens(root, variant, default_rng(0))
    return str(root)


@pytest.fixture(scope="session")
def click_log(tmp_path_factory):
    from fm_lightning.datasets.generated import write_click_log

    path = tmp_path_factory.mktemp("criteo") / "generated.txt"
    write_click_log(path, rows=1500)
    return str(path)


@pytest.fixture
def real_data():
    folder = os.environ.get("FM_LIGHTNING_TEST_DATA")
    if not folder:
        pytest.skip("FM_LIGHTNING_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture
def cli(capsys):
    """Run a command, and return what it printed. A fit skips the final weights unless told."""

    def run(*args):
        capsys.readouterr()
        args = ("fit", "--final=false", *args[1:]) if args[:1] == ("fit",) else args
        main([str(arg) for arg in args])
        return capsys.readouterr()

    return run


@pytest.fixture
def refusal(cli, capsys):
    """Run a command that must fail, and return its message."""

    def run(*args):
        with pytest.raises(SystemExit) as stop:
            cli(*args)
        message = capsys.readouterr().err
        assert stop.value.code not in (0, None)
        assert len(message[message.index("error: ") :].splitlines()) <= 6
        return message

    return run
