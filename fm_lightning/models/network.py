"""A model apart from any Trainer: its Encoder, its weights, its output, and how it is stored."""

import inspect
import json
from abc import ABC, abstractmethod
from typing import Any, Literal, Self, get_args

import torch
from lightning import LightningModule
from torch import Tensor

from fm_lightning.batch import Batch
from fm_lightning.errors import InputError, require, require_whole
from fm_lightning.features.encoder import Encoder
from fm_lightning.memory import memory_limit
from fm_lightning.models.checkpoint import (
    FORMAT,
    KEY,
    damage_reported,
    our_part,
    read_checkpoint,
    refuse_misfit,
    subclasses,
)
from fm_lightning.nn.link import Link
from fm_lightning.nn.table import EmbeddingTable, Lookup

MOST_RANK = 512

Backend = Literal["auto", "torch", "numba"]


class Network(LightningModule, ABC):
    """raw output = bias + Σ w_i x_i + an interaction.

    It has no weights until it meets its data or a checkpoint. From then on it owns its Encoder,
    and any DataModule encodes rows with that.
    """

    encoder: Encoder
    table: EmbeddingTable

    def __init__(self, rank: int, backend: Backend) -> None:
        """`rank` is the table's."""
        super().__init__()
        require_whole(rank, "--model.rank", 0, MOST_RANK)
        require(backend in get_args(Backend), "--model.backend", backend, "auto, torch or numba")
        self.rank, self.backend = int(rank), backend
        self.link = Link()
        self.constant: float | None = None
        """The best output that knows nothing of a row. None before training."""

    @abstractmethod
    def interact(self, lookup: Lookup) -> Tensor:
        """The part of the raw output beyond the linear one: (rows,)."""

    @property
    def is_plain_fm(self) -> bool:
        """Whether the interaction is the FM's pairs alone. Any other gets `lookup.fields`."""
        return False

    @property
    def has_deep_part(self) -> bool:
        """Whether the interaction may have a part that `pair_strengths` does not account for."""
        return not self.is_plain_fm

    def build_layers(self, fields: int) -> None:
        """Make any dense layers, given how many fields have vectors."""

    def pair_strengths(self, fields: int) -> Tensor:
        """How much each pair of fields counts. The diagonal is for the pairs within a list."""
        return torch.ones(fields, fields)

    def forward(self, batch: Batch) -> Tensor:
        """Each row's logit on the true scale or, for regression, its prediction."""
        lookup = self.table(batch)
        return self.link.output(lookup.linear + self.interact(lookup))

    def build(self, encoder: Encoder) -> None:
        """Make new weights for the encoder's features."""
        kind = EmbeddingTable
        if self.backend != "torch":
            from fm_lightning.kernels.table import KernelTable as kind  # noqa: N813
        paired = len(encoder.fields) - encoder.linear_only
        if not (self.is_plain_fm or (paired and self.rank)):
            raise InputError(
                f"{type(self).__name__} needs a rank above 0, and a field with vectors."
            )
        refuse_if_too_large(encoder.size, self.rank)
        self.encoder = encoder
        self.table = kind(encoder.sizes, self.rank, encoder.linear_only, not self.is_plain_fm)
        self.build_layers(paired)

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # NumPy's numbers would not load as data.
        checkpoint["hyper_parameters"] = json.loads(
            json.dumps(self.hparams, default=lambda each: each.tolist())
        )
        checkpoint[KEY] = {
            "format": FORMAT,
            "model": type(self).__name__,
            "encoder": self.encoder.state,
            "link": list(self.link),
            "constant": self.constant,
        }

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *_: Any, **changes: Any) -> Self:
        """On the CPU, as the checkpoint's own class. Lightning's would import what the file names.

        Args:
            changes: Arguments to give the model in place of the stored ones, if it takes them.
        """
        checkpoint = read_checkpoint(checkpoint_path)
        name = checkpoint[KEY]["model"]
        if name not in subclasses(cls):
            raise InputError(
                f"{checkpoint_path} holds a {name}, which is not a known {cls.__name__}. If it is "
                "your own class, import it in Python, and use Predictor.load."
            )
        kind = subclasses(cls)[name]
        changes = {k: v for k, v in changes.items() if k in inspect.signature(kind).parameters}
        with torch.random.fork_rng([]), damage_reported(checkpoint_path):
            model = kind(**checkpoint["hyper_parameters"] | changes)
            model.on_load_checkpoint(checkpoint)
            model.load_state_dict(checkpoint["state_dict"])
        return model

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = our_part(checkpoint)
        with damage_reported("The checkpoint"):
            encoder = Encoder.from_state(stored["encoder"])
            with torch.device("meta"):  # No size in the file is believed before it is checked.
                outline = type(self)(**self.hparams)
                outline.build(encoder)
            refuse_misfit(checkpoint, outline)
            self.link = Link(bool(stored["link"][0]), *map(float, stored["link"][1:]))
            self.constant = stored["constant"]
        self.build(encoder)


def refuse_if_too_large(features: int, rank: int) -> None:
    """Raise before anything is allocated. Adagrad doubles the table; counting adds 32 bytes."""
    needed, memory = features * (8 * (rank + 1) + 32), memory_limit()
    if needed > memory:
        raise InputError(
            f"A table of {features:,} features at rank {rank} needs {needed / 1e9:,.1f} GB, and "
            f"this machine has {memory / 1e9:,.1f} for this process. Hash the largest fields into "
            "fewer `buckets`, raise their `min_count`, or lower --model.rank."
        )
