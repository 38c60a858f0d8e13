"""Whether a fit takes the GPU: only where it is estimated to finish sooner there.

The CPU's figures are from `make bench` with AVX-512. The GPU's come from a prototype of the Triton
backend on an H200, and from that machine's 16 cores.
"""

from typing import Any

import torch

from fm_lightning.backends import triton_trouble
from fm_lightning.data.splits import TRAIN
from fm_lightning.memory import memory_limit, table_bytes
from fm_lightning.models.base import Model
from fm_lightning.training.start import Start

USUAL_EPOCHS = 6
"""Those of the search, the fit and the final weights together, on a large log."""
CPU_CELL, CPU_WEIGHT, CPU_DENSE_STEP = 1.2e-8, 5e-11, 7e-4
"""Seconds of one core for a feature of rank 16 and a dense weight in one row, and for a step."""
CPU_GAIN = 0.5
"""So many threads are this power of their number as fast."""
GPU_START, GPU_CELL, GPU_WEIGHT, HOST_ROW = 7.0, 4e-10, 1e-13, 3e-8
"""Seconds to start CUDA, for that feature and weight on a GPU, and for a row on the host."""
GPU_STEP, GPU_DENSE_STEP, GPU_PYTORCH_STEP = 5e-5, 2.4e-4, 4e-3
"""Seconds for a replayed step without and with dense layers, and more if there is no Triton."""


def with_device(options: dict[str, Any], model: Model, start: Start) -> dict[str, Any]:
    """The Trainer's options, with `auto` settled as "cpu" or "cuda"."""
    if options.get("accelerator", "auto") != "auto":
        return options
    devices = options.get("devices", 1)
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    too_few = gpus < (int(devices) if str(devices).isdecimal() else 1)
    if too_few or model.sweeps_per_epoch or model.backend_name == "numba":
        return options | {"accelerator": "cpu"}
    # Several processes take their GPUs with no estimate, on which they might not agree.
    several = devices not in (1, "1", "auto") or options.get("num_nodes", 1) > 1
    on_gpu = several or model.backend_name == "triton" or _gpu_wins(options, model, start)
    return options | {"accelerator": "cuda" if on_gpu else "cpu"}


def _gpu_wins(options: dict[str, Any], model: Model, start: Start) -> bool:
    size, outline = start.data.batch_size, model.outline(start.encoder, start.chosen)
    rows = len(start.encoded.splits[TRAIN]) * min(USUAL_EPOCHS, _limit(options, "max_epochs"))
    rows = min(rows, size * _limit(options, "max_steps"))
    cells = (
        rows * outline.members * start.encoded.frequencies.sum().item() * max(1, outline.rank / 16)
    )
    dense = sum(it.numel() for name, it in outline.named_parameters() if "table." not in name)
    steps = rows / size
    work = cells * CPU_CELL + rows * dense * CPU_WEIGHT
    cpu = work / torch.get_num_threads() ** CPU_GAIN + steps * CPU_DENSE_STEP * bool(dense)
    gpu = GPU_START + rows * HOST_ROW + cells * GPU_CELL + rows * dense * GPU_WEIGHT
    gpu += steps * (GPU_DENSE_STEP if dense else GPU_STEP)
    if cpu <= gpu:  # Settled without starting CUDA.
        return False
    if start.log or model.backend_name == "torch" or triton_trouble("cuda:0"):
        gpu += steps * GPU_PYTORCH_STEP
    return gpu < cpu and table_bytes(
        start.encoder.size * outline.members, model.rank
    ) <= memory_limit("cuda:0")


def _limit(options: dict[str, Any], name: str) -> float:
    return given if (given := options.get(name) or -1) > 0 else torch.inf


def describe_device(options: dict[str, Any], given: dict[str, Any]) -> str:
    """Say what `with_device` has made of the given options."""
    if (name := options["accelerator"]) != "cpu":
        return f"Device: {'GPU' if name in ('cuda', 'gpu') else name}."
    text = f"Device: CPU, with {(threads := torch.get_num_threads())} thread{'s' * (threads > 1)}."
    passed_over = given.get("accelerator", "auto") == "auto" and torch.cuda.is_available()
    return text + " The GPU would not be faster for this fit, or cannot take it." * passed_over
