"""Factorization Machines and DeepFM on PyTorch Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING

from fm_lightning.errors import InputError

if TYPE_CHECKING:
    from fm_lightning.datasets import Criteo, Interactions, LibSVM, MovieLens, Table
    from fm_lightning.estimators import FMClassifier, FMRegressor
    from fm_lightning.experiment.fitting import fit
    from fm_lightning.inference.predictor import Predictor
    from fm_lightning.models import FM, BayesianFM, DCNv2, DeepFM, FwFM

__version__ = "0.2.0"
__all__ = ["FM", "BayesianFM", "Criteo", "DCNv2", "DeepFM", "FwFM", "InputError", "MovieLens"]
__all__ += ["FMClassifier", "FMRegressor", "Interactions", "LibSVM", "Predictor", "Table", "fit"]


def __getattr__(name: str) -> object:
    """Import a name when it is first used, so that `fm-lightning cache` need not wait for torch."""
    homes = "datasets", "models", "inference.predictor", "experiment.fitting", "estimators"
    for home in homes if name in __all__ else ():
        if hasattr(module := import_module(f"fm_lightning.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'fm_lightning' has no attribute {name!r}")
