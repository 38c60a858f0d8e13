"""Factorization Machines and DeepFM on PyTorch Lightning."""

from fm_lightning.data.criteo import Criteo
from fm_lightning.data.movielens import MovieLens
from fm_lightning.data.table import Table
from fm_lightning.errors import InputError
from fm_lightning.inference.predictor import Predictor
from fm_lightning.models.deepfm import DeepFM
from fm_lightning.models.fm import FM

__all__ = ["FM", "Criteo", "DeepFM", "InputError", "MovieLens", "Predictor", "Table"]
