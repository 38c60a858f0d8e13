"""Kill runs with SIGKILL at random moments, resume them, and compare with an unbroken run.

python benchmarks/kills.py [KILLS]

Each run is a fork of this process, which has done the imports and nothing else. POSIX only.
"""

import contextlib
import io
import multiprocessing
import os
import random
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from fm_lightning.cli.main import main
from fm_lightning.datasets.generated import write_click_log
from fm_lightning.experiment import saving, trainers

GIVEN = "--model.learning_rate 0.02 --model.l2_linear 1e-4 --model.l2_factors 1e-3"
MODELS = {
    "FM": f"{GIVEN} --trainer.max_epochs 12 --data.batch_size 64",
    "DeepFM": f"{GIVEN} --trainer.max_epochs 4 --data.batch_size 128 --model.dropout 0.2",
    "BayesianFM": "--model.prior 0.01 --model.sweeps 60 --model.rank 4 --model.folded_rank 8",
}


def quietly(command):
    with contextlib.redirect_stdout(io.StringIO()):
        main(command.split())


def run(command, folder, kill_after=None):
    """Return the seconds from the first checkpoint to the end, and whether the kill ended it."""
    process = multiprocessing.get_context("fork").Process(target=quietly, args=[command])
    process.start()
    while process.is_alive() and not (folder / "last.ckpt").exists():
        time.sleep(0.002)
    start = time.perf_counter()
    process.join(kill_after)
    process.kill()
    process.join()
    if process.exitcode > 0:
        sys.exit(f"This failed: {command}")
    return time.perf_counter() - start, process.exitcode < 0


def weights(folder):
    states = (
        torch.load(folder / f"{which}.ckpt")["state_dict"] for which in ("best", "last", "final")
    )
    return [tensor.numpy().tobytes() for state in states for tensor in state.values()]


def trial(model, options, kills):
    def named(name):
        data = "--data Criteo --data.path log.txt --patience null --save_minutes 0.001"
        data += " --trainer.log_every_n_steps 4"
        command = f"fit --name {name} --model {model} {data} {options}"
        return command, Path("runs", name, "version_0/checkpoints")

    run(*named(f"{model}-compiling"))
    seconds, _ = run(*named(model))
    landed = equal = 0
    while landed < kills:
        command, folder = named(f"{model}-{time.time_ns()}")
        if run(command, folder, random.uniform(0, seconds))[1]:
            run(f"{command} --ckpt_path last", folder)
            landed, equal = landed + 1, equal + (weights(folder) == weights(named(model)[1]))
    print(
        f"{model}: {equal} of {landed} killed runs resumed to the unbroken run's weights",
        flush=True,
    )
    return equal == landed


if __name__ == "__main__":
    each = -(-int(sys.argv[1] if sys.argv[1:] else 50) // len(MODELS))
    with TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["FM_LIGHTNING_CACHE"] = "cache"
        # So that these small runs validate and save as large ones do.
        saving.LARGE, trainers.ROWS_BETWEEN_VALIDATIONS = 0, 1000
        write_click_log(Path("log.txt"), 5000)
        passed = [trial(model, options, each) for model, options in MODELS.items()]
    sys.exit(not all(passed))
