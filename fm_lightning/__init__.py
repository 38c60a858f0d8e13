"""Factorization Machines and DeepFM on PyTorch Lightning."""

from fm_lightning.data.criteo import Criteo
from fm_lightning.data.movielens import MovieLens
from fm_lightning.data.table import Table
from fm_lightning.errors import InputError
from fm_lightning.inference.predictor import Predictor
from fm_lightning.models.bayesian import BayesianFM
from fm_lightning.models.dcnv2 import DCNv2
from fm_lightning.models.deepfm import DeepFM
from fm_lightning.models.fm import FM
from fm_lightning.models.fwfm import FwFM

__version__ = "0.1.0"
__all__ = [
    "FM",
    "BayesianFM",
    "Criteo",
    "DCNv2",
    "DeepFM",
    "FwFM",
    "InputError",
    "MovieLens",
    "Predictor",
    "Table",
]
