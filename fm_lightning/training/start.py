"""How a fit starts: afresh, from a checkpoint of the same run, or from an earlier model."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from fm_lightning.backends import choose_backend
from fm_lightning.batch import Rows
from fm_lightning.data.encoded import Encoded
from fm_lightning.data.folds import Folds
from fm_lightning.data.module import DataModule
from fm_lightning.data.provenance import Provenance
from fm_lightning.data.splits import TEST, TRAIN, VAL
from fm_lightning.data.warm_fields import adopt_fields, extended_encoder
from fm_lightning.errors import InputError, require
from fm_lightning.features.drift import Reference
from fm_lightning.features.encoder import Encoder
from fm_lightning.nn.tasks import TASKS, Ranking, Task
from fm_lightning.ranking import fields as ranking_fields
from fm_lightning.ranking.held_out import HeldOut
from fm_lightning.ranking.log import EventLog
from fm_lightning.training.network import Network, refuse_if_too_large
from fm_lightning.training.warm_start import Experience, carry_layers, carry_levels, carry_table

Kind = Literal["fresh", "resumed", "warm"]


@dataclass(frozen=True)
class Start:
    """All that is settled before the first step. The final weights' fit is fresh or warm too."""

    kind: Kind
    data: DataModule
    encoder: Encoder
    encoded: Encoded
    task: Task
    provenance: Provenance
    chosen: dict[str, float]
    folds: Folds | None
    cross_validates: bool
    log: EventLog | None = None

    @classmethod
    def resolve(cls, model: Network, data: DataModule, resumed: bool) -> Self:
        """Read and check the data. The model is not changed."""
        model.meet(data)
        kind: Kind = "resumed" if resumed else "warm" if model.trained else "fresh"
        if data.task == "ranking":
            return cls._for_ranking(model, data, kind)
        if resumed:
            adopt_fields(data, encoder := model.encoder)
        elif model.trained:
            encoder = extended_encoder(
                data, model.encoder, not model.repeats_rows, model.forget_after
            )
        else:
            encoder = data.encoder
        least = encoder.size * model.members, model.rank, choose_backend("torch")
        refuse_if_too_large(*least)
        if not (encoded := data.encoded(encoder)).spread > 0:
            problem = f"The training rows of {data.title} all have one label, or no weight."
            events = "If each row is an event, such as a purchase, use Interactions."
            more = "Keep the old model until there are more rows."
            raise InputError(f"{problem} {more if kind == 'warm' else events}")
        chosen = model.choose_settings(data, encoder)
        members, rows = int((chosen | model.given).get("members", 1)), data.sizes[TRAIN]
        require(members <= rows, "model.members", members, f"at most the {rows} training rows")
        crosses = members > 1 and data.may_cross_validate(encoder)
        with_validation = crosses or model.trains_on_validation
        provenance = data.provenance(encoder, with_validation, crosses)
        if resumed:
            model.provenance.refuse_resuming(provenance)
        else:
            for split in (TEST,) if with_validation else (TEST, VAL):
                data.refuse_evaluating(split)
        task = _fitted_task(data, encoded, model.task if model.trained else None, with_validation)
        settled = encoder, encoded, task, provenance, chosen, data.folds(encoder, members, crosses)
        return cls(kind, data, *settled, crosses)

    @classmethod
    def _for_ranking(cls, model: Network, data: DataModule, kind: Kind) -> Self:
        if not (model.ranks and model.interaction == "fm"):
            raise InputError(
                f"{type(model).__name__} cannot learn from events with no label. Use FM."
            )
        require(model.members == 1, "model.members", model.members, "1 for ranking")
        require(
            not model.forget_after, "command.forget_after", model.forget_after, "unset for ranking"
        )
        encoder, old = model.encoder, model.catalogue
        if old:
            ranking_fields.refuse_other_fields(data, encoder)
        fields, roles = (encoder.as_given, old.roles) if old else ranking_fields.choose_fields(data)
        if kind != "resumed":
            encoder = ranking_fields.fit_encoder(data, fields, roles, extend=kind == "warm")
        log = EventLog(data, encoder, roles, old)
        provenance = log.provenance()
        if kind == "resumed":
            model.provenance.refuse_resuming(provenance)
        for split in (VAL, TEST) if data.holds_out else ():
            HeldOut(log, split)  # It raises if there is nothing to measure.
        splits = [Rows(torch.zeros(count, 0), None) for count in data.sizes]
        encoded = Encoded(splits, log.frequencies(), 0.0, 0.0, provenance.rows)
        chosen = model.choose_settings(data, encoder)
        return cls(kind, data, encoder, encoded, Ranking(), provenance, chosen, None, False, log)

    def show_fields(self) -> None:
        """Once for each data set, however many fits it has."""
        if self.data.fields_shown:
            return
        self.data.fields_shown = True
        if self.log:
            print(self.log.describe())
        else:
            self.data.show_fields()

    def build_weights(self, model: Network) -> None:
        """Give the model new weights or, in a warm start, its own with rows for the new values."""
        model.chosen, model.catalogue = self.chosen, self.log.ranker.catalogue if self.log else None
        old, weights = model.encoder, model.state_dict()
        model.build(self.encoder)
        sources, own = self.encoder.sources_in(old if self.kind == "warm" else Encoder({}))
        if self.kind != "resumed" and not self.log:
            self._note_rows(model, sources, own)
        if self.kind != "warm":
            return
        states = model.optimizer_state
        for at, name in ((1, "table.linear"), (2, "table.factors")):
            weights[name] = carry_table(weights[name], sources, model.members)
            if at in states:
                squares = carry_table(states[at]["sum"], sources.where(own, -1), model.members)
                states[at] = states[at] | {"sum": squares}
        if list(old.fields) != list(self.encoder.fields):
            carry_layers(model, weights, old)
            model.optimizer_state = {at: state for at, state in states.items() if at < 3}
        model.field_penalties = {
            name: carry_levels(each, old, self.encoder)
            for name, each in model.field_penalties.items()
        }
        # Under another negative rate, the scores stay as they were.
        shift = (model.task.offset - self.task.offset) / self.task.scale
        model.load_state_dict(weights | {"table.bias": weights["table.bias"] + shift})
        model.task = self.task

    def _note_rows(self, model: Network, sources: Tensor, own: Tensor) -> None:
        """Add this fit's rows to what the model knows of those that it has learned from."""
        rows = self.encoded.events(TRAIN) + self.cross_validates * self.encoded.events(VAL)
        these = Experience(self.encoded.frequencies * rows, rows, rows * model.penalty_share)
        earlier = None if model.repeats_rows else model.experience
        model.experience = earlier.carried(sources, own).plus(these) if earlier else these
        model.builds_on_earlier = earlier is not None
        known = own & (not model.repeats_rows)
        training = self.encoded.splits[TRAIN], self.encoded.frequencies, self.data.negative_rate
        model.reference = Reference.of(self.encoder, *training, known)


def _fitted_task(
    data: DataModule, encoded: Encoded, old: Task | None, with_validation: bool
) -> Task:
    task = TASKS[data.task].fitted(encoded.mean, encoded.spread, data.negative_rate, old)
    if task.logistic or not data.clip:
        return replace(task, low=-math.inf, high=math.inf)
    ends = [old.low, old.high] if old else []
    for rows in encoded.splits[: 1 + with_validation]:
        labels = np.asarray(rows.labels)
        labels = labels if rows.weights is None else labels[rows.weights.numpy() > 0]
        ends += [float(labels.min()), float(labels.max())] if len(labels) else []
    return replace(task, low=min(ends), high=max(ends))
