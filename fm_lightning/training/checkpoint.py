"""Reading a checkpoint: as data only, and with a message when it is not one of ours."""

import inspect
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule

from fm_lightning.errors import InputError
from fm_lightning.training.migration import migrate_format_1

FORMAT = 2
KEY = "fm_lightning"
"""Where a checkpoint holds what Lightning does not store by itself."""


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"There is no checkpoint at {path}.")
    try:
        checkpoint: dict[str, Any] = torch.load(path, "cpu", weights_only=True, mmap=True)
    except (RuntimeError, OSError, EOFError, ValueError, pickle.UnpicklingError):
        raise InputError(f"{path} is cut off, or is not a checkpoint of fm-lightning.") from None
    our_entry(checkpoint, path)
    with damage_reported(path):
        if not all(torch.isfinite(each).all() for each in checkpoint["state_dict"].values()):
            raise ValueError("some weights are not finite")
        if not isinstance(checkpoint[KEY]["model"], str) or checkpoint["global_step"] < 0:
            raise ValueError("it names no model")
        dict(checkpoint["hyper_parameters"])
    return checkpoint


def our_entry(checkpoint: dict[str, Any], name: object = "The file") -> dict[str, Any]:
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get(KEY), dict):
        raise InputError(f"{name} is not a checkpoint of fm-lightning.")
    stored: dict[str, Any] = checkpoint[KEY]
    if stored.get("format") == 1:
        with damage_reported(name):
            migrate_format_1(stored)
    if stored.get("format") != FORMAT:
        formats = f"format {stored.get('format')}, and this version reads up to {FORMAT}"
        raise InputError(f"{name} has {formats}. Upgrade fm-lightning.")
    return stored


@contextmanager
def damage_reported(name: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{name} is damaged: {type(error).__name__}: {error!s:.200}.") from None


def refuse_misfit(checkpoint: dict[str, Any], model: LightningModule) -> None:
    """Raise if the checkpoint's class or shapes differ from the model's."""
    name, theirs = type(model).__name__, checkpoint[KEY]["model"]
    if theirs != name:
        raise InputError(f"The checkpoint holds a {theirs}, not a {name}.")
    stored = {key: each.shape for key, each in checkpoint["state_dict"].items()}
    if stored != {key: each.shape for key, each in model.state_dict().items()}:
        settings = checkpoint["hyper_parameters"].items()
        chosen = checkpoint[KEY]["chosen"] | {"rank": stored["table.factors"][1]}
        differing = ", ".join(
            f"{k} {chosen.get(k, v)}" for k, v in settings if model.hparams.get(k) != v
        )
        whose = f"they are those of one with {differing or 'other fields'}"
        raise InputError(f"The checkpoint's weights do not fit this {name}: {whose}.")
    shapes = [each.shape for each in model.parameters()]
    for optimizer in checkpoint.get("optimizer_states", ()):
        for at, state in optimizer["state"].items():
            for key, tensor in state.items():
                if tensor.shape != (() if key == "step" else shapes[at]):
                    raise ValueError("the optimizer's state does not fit the weights")
                state[key] = tensor.contiguous()


def subclasses(base: type) -> dict[str, type]:
    """The concrete subclasses by name. A checkpoint's class is only ever looked up here."""
    found = {} if inspect.isabstract(base) else {base.__name__: base}
    children: list[type] = base.__subclasses__()
    for child in children:
        found |= subclasses(child)
    return found
