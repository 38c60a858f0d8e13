"""The data sets. Each is a reader and a list of fields."""

from fm_lightning.datasets.criteo import Criteo as Criteo
from fm_lightning.datasets.interactions import Interactions as Interactions
from fm_lightning.datasets.libsvm import LibSVM as LibSVM
from fm_lightning.datasets.movielens import MovieLens as MovieLens
from fm_lightning.datasets.table import Table as Table
