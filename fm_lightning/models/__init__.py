"""The models. Every command finds those that are imported here."""

from fm_lightning.models.bayesian import BayesianFM as BayesianFM
from fm_lightning.models.dcnv2 import DCNv2 as DCNv2
from fm_lightning.models.deepfm import DeepFM as DeepFM
from fm_lightning.models.fm import FM as FM
from fm_lightning.models.fwfm import FwFM as FwFM
