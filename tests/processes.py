"""Scripts in processes of their own, without the seconds that importing Lightning takes.

Each is a fork of a server that has imported the libraries, and nothing of fm_lightning.
"""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from lightning.pytorch.utilities import rank_zero_only

TRAIN = Path(__file__).parent.parent / "train.py"
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(
    ["lightning.pytorch.cli", "pandas", "sklearn.metrics", "torch._dynamo"]
)


def run_script(script, *arguments, **environment):
    """As `subprocess.run` would run `python script arguments`, with those variables added."""
    command = [str(each) for each in (script, *arguments)]
    with TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        process = SERVER.Process(target=_run, args=(command, os.environ | environment, outputs))
        process.start()
        process.join(180)
        process.kill()
        process.join()
        return subprocess.CompletedProcess(command, process.exitcode, *map(Path.read_text, outputs))


def _run(command, environment, outputs):
    gc.freeze()
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    rank_zero_only.rank = int(environment.get("LOCAL_RANK", 0))  # As its import would have set it.
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")
