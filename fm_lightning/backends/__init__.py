"""The choice between the PyTorch definition of the table and its faster twins."""

from typing import Literal, NamedTuple

from fm_lightning.errors import InputError
from fm_lightning.nn.mlp import MLP
from fm_lightning.nn.table import EmbeddingTable

BackendName = Literal["auto", "torch", "numba"]


class Backend(NamedTuple):
    table: type[EmbeddingTable]
    mlp: type[MLP]
    fuses_steps: bool
    """Whether its table can take many whole steps of a plain FM in one call."""


def choose_backend(name: BackendName, device: str = "cpu", plain_steps: bool = True) -> Backend:
    """Choose for a device, such as "cpu" or "cuda".

    Args:
        plain_steps: Whether each step is on one batch, in one process, with 32-bit weights.
    """
    if name != "torch" and device == "cpu" and plain_steps:
        from fm_lightning.backends.numba.mlp import KernelMLP
        from fm_lightning.backends.numba.table import KernelTable

        return Backend(KernelTable, KernelMLP, fuses_steps=True)
    if name == "numba":
        raise InputError(
            "`model.backend` numba needs a CPU, 32-bit weights, one process and no gradient "
            "accumulation. Set it to auto."
        )
    return Backend(EmbeddingTable, MLP, fuses_steps=False)
