"""Running one side's job in a fresh process, and wording the results."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

HERE = Path(__file__).parent
WORK = Path(os.environ.get("WORK", HERE / "work"))
CACHE = WORK / "cache"
PEERS_PYTHON = os.environ.get("PEERS_PYTHON", str(HERE.parent / ".venv-peers/bin/python"))
THREADS = os.environ.get("THREADS", "2")


def environment():
    """xLearn crashes without a USER."""
    settings = dict.fromkeys(
        ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), THREADS
    )
    return os.environ | settings | {"FM_LIGHTNING_CACHE": str(CACHE), "USER": "bench"}


def job(python, script, *words):
    done = subprocess.run(
        [python, HERE / script, *map(str, words)], env=environment(), capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{script} {words[0]} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def timed(side, *words, **options):
    """A job's result, with the seconds of its whole `process`."""
    start = time.perf_counter()
    return side(*words, **options) | {"process": time.perf_counter() - start}


def ours(*words, cold=False):
    if cold:
        shutil.rmtree(CACHE, ignore_errors=True)
    return job(sys.executable, "ours.py", *words)


def peer(*words, script="peers.py"):
    return job(PEERS_PYTHON, script, *words)


def spread(numbers, form="{:.2f}"):
    """The median, then the lowest and the highest."""
    middle, low, high = (form.format(pick(numbers)) for pick in (median, min, max))
    return middle if len(numbers) == 1 else f"{middle} ({low} to {high})"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))
