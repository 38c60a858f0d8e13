"""Reading a checkpoint: as data only, and with a message when it is not one of ours."""

import inspect
import pickle
from pathlib import Path
from typing import Any

import torch

from fm_lightning.errors import InputError

FORMAT = 1
KEY = "fm_lightning"
"""Where a checkpoint holds what Lightning does not store by itself."""


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    if not Path(path).is_file():
        raise InputError(f"There is no checkpoint at {path}.")
    try:
        checkpoint: dict[str, Any] = torch.load(path, "cpu", weights_only=True, mmap=True)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
        raise InputError(f"{path} is cut off, or is not a checkpoint of fm-lightning.") from None
    our_part(checkpoint, path)
    return checkpoint


def our_part(checkpoint: dict[str, Any], name: object = "The file") -> dict[str, Any]:
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        raise InputError(f"{name} is not a checkpoint of fm-lightning.")
    stored: dict[str, Any] = checkpoint[KEY]
    if stored["format"] != FORMAT:
        raise InputError(
            f"{name} has format {stored['format']}, and this version reads format {FORMAT}. "
            "Upgrade fm-lightning."
        )
    return stored


def subclasses(base: type) -> dict[str, type]:
    """By name. A checkpoint's class is looked up among these, and never imported."""
    found = {} if inspect.isabstract(base) else {base.__name__: base}
    children: list[type] = base.__subclasses__()
    for child in children:
        found |= subclasses(child)
    return found
