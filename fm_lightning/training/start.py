"""How a fit starts: afresh, from a checkpoint of the same run, or from an earlier model."""

from dataclasses import dataclass
from typing import Literal, Self

from fm_lightning.backends import choose_backend
from fm_lightning.data.encoded import Encoded
from fm_lightning.data.module import DataModule
from fm_lightning.data.provenance import Provenance
from fm_lightning.data.splits import TEST, VAL
from fm_lightning.errors import InputError
from fm_lightning.features.encoder import Encoder
from fm_lightning.nn.tasks import TASKS, Task
from fm_lightning.training.network import Network, refuse_if_too_large


@dataclass(frozen=True)
class Start:
    """All that is settled before the first step. The final weights' fit is fresh or warm too."""

    kind: Literal["fresh", "resumed", "warm"]
    data: DataModule
    encoder: Encoder
    encoded: Encoded
    task: Task
    provenance: Provenance

    @classmethod
    def resolve(
        cls, model: Network, data: DataModule, resumed: bool, with_validation: bool
    ) -> Self:
        """Read and check the data. The model is not changed.

        Args:
            with_validation: Whether the validation rows train too.
        """
        model.meet(data)
        if model.trained:
            data.adopt_fields(model.encoder)
            encoder = model.encoder if resumed else data.extended(model.encoder)
        else:
            encoder = data.encoder
        refuse_if_too_large(encoder.size, model.rank, choose_backend("torch"))  # It takes least.
        encoded, provenance = data.encoded(encoder), data.provenance(encoder, with_validation)
        if not encoded.spread > 0:
            raise InputError(f"The training rows of {data.title} all have one label, or no weight.")
        if resumed:
            model.provenance.refuse_resuming(provenance)
        else:
            for split in (TEST,) if with_validation else (TEST, VAL):
                data.refuse_evaluating(split)
        old = model.task if model.trained else None
        task = TASKS[data.task].fitted(encoded.mean, encoded.spread, data.negative_rate, old)
        kind: Literal["fresh", "warm"] = "warm" if model.trained else "fresh"
        return cls("resumed" if resumed else kind, data, encoder, encoded, task, provenance)

    def build_weights(self, model: Network) -> None:
        """Give the model new weights or, in a warm start, its own with rows for the new values."""
        if self.kind != "warm":
            return model.build(self.encoder)
        old, weights = model.table, model.state_dict()
        model.build(self.encoder)
        sources, own = model.table.grown_from(old)
        for at, name in ((1, "table.linear"), (2, "table.factors")):
            weights[name] = weights[name][sources]
            if state := model.optimizer_state.get(at):
                model.optimizer_state[at] = state | {"sum": state["sum"][sources] * own[:, None]}
        # Under another negative rate, the scores stay as they were.
        shift = (model.task.offset - self.task.offset) / self.task.scale
        model.load_state_dict(weights | {"table.bias": weights["table.bias"] + shift})
        model.task = self.task
        return None
