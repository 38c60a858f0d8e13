"""A model apart from any Trainer: its Encoder, its weights, its output, and how it is stored."""

import inspect
import json
from abc import ABC, abstractmethod
from dataclasses import astuple
from typing import Any, ClassVar, Literal, Self, get_args

import torch
from lightning import LightningModule
from lightning_utilities import apply_to_collection
from torch import Tensor

from fm_lightning.backends import Backend, BackendName, choose_backend
from fm_lightning.batch import Batch, Cursor
from fm_lightning.data.module import DataModule
from fm_lightning.data.provenance import Provenance
from fm_lightning.errors import InputError, require, require_whole
from fm_lightning.features.drift import Reference
from fm_lightning.features.encoder import Encoder
from fm_lightning.memory import memory_limit, table_bytes
from fm_lightning.nn.table import EmbeddingTable, Lookup
from fm_lightning.nn.tasks import TASKS, Binary, Task
from fm_lightning.ranking.catalogue import Catalogue
from fm_lightning.training import checkpoint as stored
from fm_lightning.training.warm_start import Experience

USUAL_RANK, MOST_RANK = 16, 512
ON_THE_CPU = " Or set `trainer.accelerator` cpu."


class Network(LightningModule, ABC):
    """raw output = bias + Σ w_i x_i + an interaction.

    It has no weights until it meets its data or a checkpoint. From then on it owns its Encoder,
    and any DataModule encodes rows with that.
    """

    interaction: ClassVar[Literal["fm", "pairs", "other"]] = "other"
    """What `interact` is: the plain FM's, pairs of fields with `pair_strengths`, or more."""
    ranks: ClassVar[bool] = False
    """Whether it can learn from events with no label, if its interaction is the plain FM's."""
    trains_on_validation = False
    """Whether the validation rows train too, and nothing is validated."""
    penalty_share = 1.0
    """A factor on all penalties, with which a fit on more rows keeps their prior."""
    repeats_rows = False
    """Whether the next fit only finishes the last one, and so has its rows again."""
    forget_after: int | None = None
    """A warm start drops the values that so many in a row have not seen."""
    table: EmbeddingTable

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "interact" in vars(cls) and "interaction" not in vars(cls):
            cls.interaction = "other"

    def __init__(self, rank: int | None, backend: BackendName) -> None:
        super().__init__()
        if rank is not None:
            require_whole(rank, "model.rank", 0, MOST_RANK)
        require(
            backend in (names := get_args(BackendName)),
            "model.backend",
            backend,
            " or ".join(names),
        )
        self._rank, self.backend_name = rank, backend
        self.encoder, self.provenance, self.cursor = Encoder({}), Provenance(), Cursor(seed=0)
        self.task: Task = Binary()
        self.chosen: dict[str, float] = {}
        """The settings that were left to the model, as it chose them."""
        self.given: dict[str, float] = {}
        """Those of them that the user has given."""
        self.field_penalties: dict[str, list[float]] = {}
        """For l2_linear and l2_factors, unless given: one for each level of each field."""
        self.catalogue: Catalogue | None = None
        """If it ranks: its users and items."""
        self.experience: Experience | None = None
        self.next_penalties: dict[str, list[float]] = {}
        """For the final fit of a chain: those that the fit before it has found."""
        self.builds_on_earlier = False
        """Whether its experience includes earlier rows than the last fit's."""
        self.reference: Reference | None = None
        """How the last fit's rows were distributed. Format 1 has none, and neither has ranking."""
        self.adapts = True
        """Whether its chosen settings follow the held-out rows. Those of format 1 do not."""
        self.optimizer_state: dict[int, dict[str, Tensor]] = {}
        """That of the checkpoint or of the last fit, for a warm start."""

    @abstractmethod
    def interact(self, lookup: Lookup) -> Tensor:
        """The part of the raw output beyond the linear one: (rows,)."""

    def choose_settings(self, data: DataModule, encoder: Encoder) -> dict[str, float]:
        """What `chosen` is to be in a fit on this data."""
        return self.chosen

    def build_layers(self, fields: int) -> None:
        """Make any dense layers, given how many fields have vectors."""

    def pair_strengths(self, fields: int) -> Tensor:
        """How much each pair of fields counts. The diagonal is for the pairs within a list.

        (fields, fields), or (members, fields, fields)
        """
        return torch.ones(fields, fields)

    def forward(self, batch: Batch) -> Tensor:
        """Each row's logit on the true scale or, for regression, its number before any clipping.

        It is the members' mean, unless the rows have been dealt to members.
        """
        return self.task.output(self.raw_outputs(batch))

    def raw_outputs(self, batch: Batch) -> Tensor:
        lookup = self.table(batch.for_members(self.members))
        return (lookup.linear + self.interact(lookup)).view(len(batch.labels), -1).mean(1)

    @property
    def settings(self) -> dict[str, float]:
        return self.chosen | self.given

    @property
    def rank(self) -> int:
        return int(self.chosen.get("rank", USUAL_RANK) if self._rank is None else self._rank)

    @property
    def members(self) -> int:
        return int(self.settings.get("members", 1))

    @property
    def is_chained(self) -> bool:
        """Whether its last fit is a warm start with the steps of `Chain`."""
        return self.builds_on_earlier and self.adapts and "l2_linear" in self.chosen

    @property
    def cross_validates(self) -> bool:
        """Whether its members trained on the validation rows too, and validated on their folds."""
        return bool(self.provenance.folded)

    @property
    def trained(self) -> bool:
        return bool(self.provenance.fingerprints)

    @property
    def backend(self) -> Backend:
        """Until a Trainer names a device, the weights are on the CPU."""
        return choose_backend("auto" if self.backend_name == "triton" else self.backend_name)

    def build(self, encoder: Encoder) -> None:
        """Make new weights for the encoder's features."""
        paired, plain = len(encoder.fields) - encoder.linear_only, self.interaction == "fm"
        if not (plain or (paired and self.rank)):
            raise InputError(f"{type(self).__name__} needs a rank over 0 and a field with vectors.")
        refuse_if_too_large(encoder.size * self.members, self.rank, self.backend)
        self.encoder, shape = encoder, (encoder.sizes, self.rank, encoder.linear_only)
        self.table = self.backend.table(*shape, not plain or bool(self.catalogue), self.members)
        self.build_layers(paired)

    def outline(self, encoder: Encoder, chosen: dict[str, float]) -> Self:
        """A model like this one for those features, whose weights have shapes and no memory."""
        with torch.device("meta"), torch.random.fork_rng([]):
            outline = type(self)(**self.hparams)
            outline.chosen = chosen
            outline.build(encoder)
        return outline

    def meet(self, data: DataModule) -> None:
        """Tell the data what the model remembers of its earlier data, and check that it fits."""
        data.follow(self.provenance, self.encoder)
        data.steps_in_epoch = 100 if self.interaction == "fm" else 50  # Autograd's steps cost more.
        if self.trained and data.task != self.task.name:
            raise InputError(f"The model was not trained for `data.task` {data.task}.")

    def forgetting(self, after: int | None) -> Self:
        """Set `forget_after` for the next warm start."""
        if after is not None:
            require_whole(after, "command.forget_after", 1)
        self.forget_after = after
        return self

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # NumPy's numbers would not load as data.
        settings = json.dumps(self.hparams, default=lambda each: each.tolist())
        checkpoint["hyper_parameters"] = json.loads(settings)
        for key in checkpoint.keys() & {"state_dict", "optimizer_states"}:  # With no spare columns.
            checkpoint[key] = apply_to_collection(checkpoint[key], Tensor, Tensor.contiguous)
        checkpoint[stored.KEY] = {
            "format": stored.FORMAT,
            "model": type(self).__name__,
            "encoder": {"fields": self.encoder.json},
            "task": [self.task.name, *astuple(self.task)],
            "chosen": self.chosen,
            "field_penalties": self.field_penalties,
            "adapts": self.adapts,
            "experience": self.experience and list(self.experience),
            "warm": [self.builds_on_earlier, self.forget_after],
            "reference": self.reference and self.reference.state(),
            "catalogue": self.catalogue and self.catalogue.state,
            "provenance": self.provenance.state(),
            "cursor": [self.cursor.seed, self.cursor.epoch, self.cursor.row],
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        ours = stored.our_entry(checkpoint)
        with stored.damage_reported("The checkpoint"):
            encoder = Encoder.from_json(ours["encoder"]["fields"])
            chosen = {name: value + 0 for name, value in ours["chosen"].items()}
            stored.refuse_misfit(
                checkpoint, self.outline(encoder, chosen)
            )  # Before any size is believed.
            self.task = TASKS[ours["task"][0]](*map(float, ours["task"][1:]))
            self.chosen, self.provenance = chosen, Provenance.of(ours["provenance"])
            self.field_penalties = dict(ours["field_penalties"])
            self.catalogue = ours["catalogue"] and Catalogue.of(ours["catalogue"])
            self.adapts = bool(ours["adapts"])
            self.experience = ours["experience"] and Experience(*ours["experience"])
            self.builds_on_earlier, self.forget_after = ours["warm"]
            self.reference = ours["reference"] and Reference.restored(ours["reference"], encoder)
            self.cursor.seed, self.cursor.epoch, self.cursor.row = map(int, ours["cursor"])
            self.optimizer_state = checkpoint.get("optimizer_states", [{"state": {}}])[0]["state"]
        self.build(encoder)

    def restore(self, checkpoint: dict[str, Any]) -> None:
        """Take a checkpoint's weights, and leave the random state alone."""
        with torch.random.fork_rng([]), stored.damage_reported("The checkpoint"):
            Network.on_load_checkpoint(self, checkpoint)
            self.load_state_dict(checkpoint["state_dict"])

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *_: Any, **changes: Any) -> Self:
        """Load on the CPU, as the checkpoint's own class. Nothing that the file names is imported.

        Args:
            changes: Arguments to give the model in place of the stored ones, if it takes them.
        """
        checkpoint = stored.read_checkpoint(checkpoint_path)
        name = checkpoint[stored.KEY]["model"]
        if not (kind := stored.subclasses(cls).get(name)):
            raise InputError(
                f"{checkpoint_path} holds a {name}, which is not a known {cls.__name__}. If it is "
                "your own class, import it in Python, and use Predictor.load."
            )
        changes = {k: v for k, v in changes.items() if k in inspect.signature(kind).parameters}
        with stored.damage_reported(checkpoint_path):
            model = kind(**checkpoint["hyper_parameters"] | changes)
        model.restore(checkpoint)
        return model


def refuse_if_too_large(features: int, rank: int, backend: Backend) -> None:
    """Raise before anything is allocated. A GPU's table is made on the CPU, so it must fit both."""
    needed = table_bytes(features, backend.table.width(rank))
    for device in dict.fromkeys([backend.device, "cpu"]):
        if needed > (memory := memory_limit(device)):
            place, remedy = ("this machine", "") if device == "cpu" else ("the GPU", ON_THE_CPU)
            raise InputError(
                f"A table of {features:,} features at rank {rank} needs {needed / 1e9:,.1f} GB, "
                f"and {place} has {memory / 1e9:,.1f} for this process. Hash the largest fields "
                f"into fewer `buckets`, raise their `min_count`, or lower `model.rank`.{remedy}"
            )
