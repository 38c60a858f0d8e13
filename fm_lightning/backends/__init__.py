"""The choice between the PyTorch definition of the table and its faster twins."""

from functools import cache
from typing import Literal, NamedTuple

from fm_lightning.errors import InputError, warn
from fm_lightning.nn.mlp import MLP
from fm_lightning.nn.table import EmbeddingTable

BackendName = Literal["auto", "torch", "numba", "triton"]


class Backend(NamedTuple):
    name: BackendName
    device: str
    table: type[EmbeddingTable]
    mlp: type[MLP] = MLP


def choose_backend(name: BackendName, device: str = "cpu", plain_steps: bool = True) -> Backend:
    """Choose for a device, such as "cpu" or "cuda:0".

    Args:
        plain_steps: Whether each step is on one batch, with 32-bit weights.
    """
    if name in ("auto", "numba") and device == "cpu" and plain_steps:
        from fm_lightning.backends.numba.mlp import KernelMLP
        from fm_lightning.backends.numba.table import KernelTable

        return Backend("numba", device, KernelTable, KernelMLP)
    if name in ("auto", "triton") and plain_steps:
        if not (trouble := triton_trouble(device)):
            from fm_lightning.backends.triton.table import TritonTable

            return Backend("triton", device, TritonTable)
        if name == "triton":
            raise InputError(f"`model.backend` triton cannot run: {trouble}. Set it to auto.")
        warn(f"The GPU runs plain PyTorch, which is far slower. Triton cannot run: {trouble}.")
    elif name in ("numba", "triton"):
        raise InputError(
            f"`model.backend` {name} needs a {'CPU' if name == 'numba' else 'GPU'}, 32-bit weights "
            "and no gradient accumulation. Set it to auto."
        )
    return Backend("torch", device, EmbeddingTable)


@cache
def triton_trouble(device: str) -> str | None:
    """Why the Triton kernels cannot run on the device, if they cannot."""
    try:
        from fm_lightning.backends.triton.table import INTERPRETED, try_a_kernel

        if device == "cpu" and not INTERPRETED:
            return "it needs a CUDA GPU"
        try_a_kernel(device)
    except (
        Exception
    ) as error:  # Triton's errors have no base class, and its compiler's pass through.
        return f"{error!s:.200}".strip().rstrip(".")
    return None
