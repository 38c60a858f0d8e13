"""What a resumed run recovers besides its weights: its settings, and the model it began with."""

import inspect
from pathlib import Path
from typing import Any

from fm_lightning.experiment.runs import Run
from fm_lightning.experiment.saving import AtomicCheckpointIO
from fm_lightning.models.base import Model


def adopt_settings(model: Model, checkpoint: dict[str, Any]) -> None:
    """Make the model anew, with the checkpoint's value for each argument left at its default."""
    usual, own = inspect.signature(type(model)).parameters, dict(model.hparams)
    stored = checkpoint["hyper_parameters"].items()
    own |= {k: value for k, value in stored if k in own and own[k] == usual[k].default}
    type(model).__init__(model, **own)


def save_origin(origin: Model, run: Run) -> None:
    """Keep a warm start's old model in the run, since its own file may be replaced."""
    if origin.trained and not run.checkpoint("start").exists():
        saved = {"state_dict": origin.state_dict(), "global_step": 0}
        origin.on_save_checkpoint(saved)
        saved["optimizer_states"] = [{"state": origin.optimizer_state}]
        AtomicCheckpointIO().save_checkpoint(saved, run.checkpoint("start"))


def find_origin(model: Model, run: Run | None, warm_start: str | None, resumed: Path) -> Model:
    """The model that a run began with. If a warm start's is lost, the resumed one stands in."""
    is_warm = warm_start or len(model.provenance.fingerprints) > 1
    for path in (run and run.checkpoint("start"), warm_start, is_warm and resumed):
        if path and Path(path).exists():
            return type(model).load_from_checkpoint(path, **model.hparams)
    return type(model)(**model.hparams)
