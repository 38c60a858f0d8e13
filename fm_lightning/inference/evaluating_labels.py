"""Evaluating a model of clicks or of numbers on labelled rows, which are streamed."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from scipy.special import expit, logit

from fm_lightning.batch import Rows
from fm_lightning.data import labels as labelling
from fm_lightning.data.chunks import join
from fm_lightning.data.fingerprints import HashedRows
from fm_lightning.data.hashing import hash_ids, hash_records
from fm_lightning.data.reading import SourceLike, with_defaults
from fm_lightning.data.sources import Source
from fm_lightning.data.trials import are_rates, as_impressions
from fm_lightning.errors import InputError, require
from fm_lightning.features.parsing import as_numbers
from fm_lightning.features.records import Column, Records, position
from fm_lightning.inference.evaluation import OPTIONS, Evaluation
from fm_lightning.inference.scoring import (
    load_kernels,
    open_rows,
    outputs_of,
    present,
    read_chunks,
    refuse_missing,
)
from fm_lightning.inference.spool import Cells, Spool
from fm_lightning.models.base import Model
from fm_lightning.nn.intervals import GROUPS, Measured, Scored, measure
from fm_lightning.progress import counted

SAMPLE_ROWS, CHECKED_ROWS, FEW_GROUPS = 10_000, 2**15, 30
CURVE_POINTS = 10
FOR_CLICKS = "positive", "threshold", "trials", "negative_rate"


class LabelledEvaluation(Evaluation):
    def open(self, rows: SourceLike) -> list[Source]:
        stored, rival = self.model.provenance.options, self.rival
        usual = {name: stored.get(name) for name in OPTIONS}
        if stored.get("split") == "group":
            usual["group_by"] = usual["group_by"] or stored["split_by"]
        if self.given.keys() & {"positive", "threshold", "trials"}:
            usual |= dict.fromkeys(["positive", "threshold", "trials"])
        self.options = options = usual | self.given
        self.label: str = options["label"] or self.model.provenance.label
        self.rate = 1.0 if options["negative_rate"] is None else options["negative_rate"]
        for name in () if self.model.task.logistic else self.given.keys() & FOR_CLICKS:
            raise InputError(f"`command.{name}` is only for a model of clicks.")
        if options["trials"] and self.given.get("weight"):
            raise InputError("The impressions of `command.trials` are the weights. Give no other.")
        require(0 < self.rate <= 1, "command.negative_rate", self.rate, "above 0, up to 1")
        named = {
            name: str(options[name]) for name in ("trials", "weight", "group_by") if options[name]
        }
        named |= {"label": self.label} | ({"against_column": rival.column} if rival.column else {})
        sources = open_rows(rows, self.model, self.parse_options, [*named.values(), *self.by])
        for source in sources:
            if not present(source, [self.label]):
                problem = f"{source.title} has no label: there is no column {self.label!r}."
                raise InputError(f"{problem} Name it with `command.label`, or use `predict`.")
            for option, name in [*named.items(), *(("by", each) for each in self.by)]:
                remedy = (
                    f"Set `command.{option}`{', to an empty name for none' * (option in usual)}."
                )
                position(source.names, name, source.title, remedy)
        theirs = rival.model.encoder.columns if rival.model else []
        for source in with_defaults(sources, rival.model.encoder.defaults) if rival.model else ():
            refuse_missing(source.title, source.names, theirs, rival.name)
        needed = dict.fromkeys([*self.model.encoder.columns, *theirs, *named.values(), *self.by])
        # Those of dropped fields show whether a model has trained on these rows, if they are there.
        former = (c for it in (self.model, rival.model) if it for c in it.provenance.former_columns)
        optional = {name: "" for name in former if name not in needed}
        with_defaults(sources, optional)
        self.columns = [*needed, *optional]
        return sources

    def _chunks(self, columns: list[str]) -> Iterator[Records]:
        return (it for it, _ in read_chunks(self.sources, columns, (), self.parse_options))

    def run(self, in_full: bool) -> None:
        task, trials = self.model.task, self.options["trials"]
        chunks = self._chunks(self.columns)
        load_kernels(self.model)
        if trials:
            labels = (each[self.label] for each in self._chunks([self.label]))
            rates = are_rates(labels, self.model.provenance.options.get("rates", False))
            chunks = (as_impressions(each, self.label, trials, rates) for each in chunks)
        self.classes = labelling.Classes("0", "1") if trials else None
        sample: list[tuple[Records, np.ndarray]] = []
        with Spool() as spool:
            for records in counted(filter(len, chunks), "scoring"):
                part = self._scored(records, first=not spool.rows)
                spool.add(part, [Cells.of(records[name]) for name in self.by])
                sample = _thinned(sample, records, spool.rows) if in_full else []
            self._check(spool)
            self.put(*self._measured(spool))
            self.report["calibration"] = _curve(spool, task.logistic)
            for at, name in enumerate(self.by):
                spools, whole = spool.slices(at)
                slices = {}
                for value, own in spools.items():
                    with own:
                        slices[value] = self._measured(own)
                self.put_slices(name, slices, whole)
        if in_full:
            some = replace(join([each for each, _ in sample]), parse_options=self.parse_options)
            self.report["fields"] = _gains(self.model, self._encoded(some))

    def _measured(self, spool: Spool) -> tuple[int, Measured]:
        """With `trials`, each impression is a row."""
        counted = bool(self.options["trials"])
        rows = round(spool.weight) if counted else spool.rows
        return rows, measure(spool.parts, self.model.task.name, counted)

    def _labels(self, records: Records) -> np.ndarray:
        options, column = self.options, records[self.label]
        if self.model.task.logistic and options["threshold"] is None and not self.classes:
            columns: Iterable[Column] = [column]
            if len(column.values) < 2:  # The file may be sorted.
                columns = (each[self.label] for each in self._chunks([self.label]))
            self.classes = labelling.Classes.of(columns, options["positive"])
            self.model.provenance.refuse_swapped(*self.classes)
            if (other := self.rival.model) and other.provenance.is_swapped(*self.classes):
                problem = (
                    f"{self.rival.name} was trained with {self.classes.negative!r} as the click"
                )
                raise InputError(f"The models cannot be compared: {problem}.")
        return labelling.read_labels(column, self.classes, options["threshold"]).astype(float)

    def _encoded(self, records: Records) -> Rows:
        labels, weight = self._labels(records), self.options["trials"] or self.options["weight"]
        weights = labelling.as_weights(records[weight]) if weight else np.ones(len(labels))
        weights = weights * np.where(labels > 0, 1, 1 / self.rate)
        rows = self.model.encoder.encode(records)
        return replace(rows, labels=torch.from_numpy(labels), weights=torch.from_numpy(weights))

    def _scored(self, records: Records, first: bool) -> Scored:
        rows, rival, group = self._encoded(records), self.rival, self.options["group_by"]
        labels, weights = np.asarray(rows.labels), np.asarray(rows.weights)
        self.watch.add(
            replace(rows, weights=torch.from_numpy(np.where(labels > 0, 1, 1 / self.rate)))
        )
        outputs = [judged_outputs(self.model, rows)]
        if rival.model:
            same = rival.model.encoder.json == self.model.encoder.json
            outputs.append(
                judged_outputs(rival.model, rows if same else rival.model.encoder.encode(records))
            )
        elif rival.column:
            outputs.append(_given_outputs(records[rival.column], self.model.task.logistic))
        for name, model in (("The model", self.model), (rival.name, rival.model)) if first else ():
            if model and _has_trained_on(model, records, labels):
                self.note(f"{name} has trained on such rows, so its metrics are too good.", True)
        groups = (hash_ids(records[group]) % GROUPS).astype(np.int32) if group else None
        return Scored(np.stack(outputs), labels, weights, groups)

    def _check(self, spool: Spool) -> None:
        if not spool.rows:
            raise InputError(f"{self.title} has no rows.")
        sums, counts, groups = np.zeros(2), np.zeros(2), np.zeros(GROUPS, bool)
        for part in spool.parts():
            sums += np.bincount(part.labels > 0, part.weights, 2)
            counts += np.bincount(part.labels > 0, minlength=2)
            groups[[] if part.groups is None else part.groups] = True
        if not sums.any():
            raise InputError(f"The rows of {self.title} all have the weight 0.")
        if self.model.task.logistic and not sums.all():
            which = "clicks" if sums[1] else "non-clicks"
            raise InputError(f"{self.title} has only one class: all its rows are {which}.")
        if 0 < groups.sum() < FEW_GROUPS:
            self.note(f"The intervals are rough, with so few groups: {groups.sum()}.", True)
        usual = self.model.provenance.click_rate
        if self.rate < 1 and usual and "negative_rate" not in self.given:
            found = labelling.contradiction(sums * [self.rate, 1], counts, usual, self.rate)
            if found is not None:
                raise InputError(
                    f"{self.title} has a click rate of {found:.2%}, where the training rows had "
                    f"{usual:.2%} with negative_rate {self.rate:g}. Set `command.negative_rate`, "
                    "to 1 for a file that was not sampled."
                )


def judged_outputs(model: Model, rows: Rows) -> np.ndarray:
    outputs = outputs_of(model, replace(rows, labels=None, weights=None))
    return model.task.clipped(outputs.double()).numpy()


def _given_outputs(column: Column, logistic: bool) -> np.ndarray:
    scores = as_numbers(column)
    if logistic and (bad := ~((scores >= 0) & (scores <= 1))).any():
        column.refuse(bad, "but a score to compare with is a chance from 0 to 1.")
    if (bad := ~np.isfinite(scores)).any():
        column.refuse(bad, "but a score to compare with is a finite number.")
    return (logit(scores.clip(1e-15, 1 - 1e-15)) if logistic else scores)[column.codes]


def _has_trained_on(model: Model, records: Records, labels: np.ndarray) -> bool:
    """It looks only at the first rows."""
    first = replace(records, table=records.table[:CHECKED_ROWS])
    labels, whole = labels[: len(first)], [("", slice(0, len(first)))]
    for encoder, fits in model.provenance.by_fields(model.encoder):
        with suppress(InputError):  # A column that was dropped since may hold anything by now.
            rows = HashedRows(*hash_records(encoder, first, labels), labels.astype("f"), whole)
            if any(each.find(rows).any() for each in fits):
                return True
    return False


def _thinned(
    sample: list[tuple[Records, np.ndarray]], more: Records, rows: int
) -> list[tuple[Records, np.ndarray]]:
    """About SAMPLE_ROWS of all so far. Each has a random number, and those with the lowest stay."""
    drawn = chain(sample, [(more, np.random.default_rng(rows).random(len(more)))])
    kept = ((some, keys, np.flatnonzero(keys < SAMPLE_ROWS / rows)) for some, keys in drawn)
    return [(some.take(at), keys[at]) for some, keys, at in kept if len(at)]


def _curve(spool: Spool, logistic: bool) -> list[dict[str, float]]:
    """The mean score and the mean label of the rows in each tenth of the scores."""
    stride = math.ceil(spool.rows / SAMPLE_ROWS)
    some = np.concatenate([part.outputs[0, ::stride] for part in spool.parts()])
    edges, sums = (
        np.quantile(some, np.linspace(0, 1, CURVE_POINTS + 1)[1:-1]),
        np.zeros((3, CURVE_POINTS)),
    )
    for outputs, labels, weights, _ in spool.parts():
        places = (outputs[0] > edges[:, None]).sum(0, np.uint8)
        terms = weights, weights * (expit(outputs[0]) if logistic else outputs[0]), weights * labels
        sums += [np.bincount(places, each, CURVE_POINTS) for each in terms]
    return [{"score": b / a, "label": c / a} for a, b, c in sums.T.tolist() if a]


def _gains(model: Model, rows: Rows) -> dict[str, dict[str, float]]:
    """By how much the loss rises when each field's values are shuffled among the rows."""
    order, singles = (
        torch.from_numpy(np.random.default_rng(0).permutation(len(rows))),
        rows.indices.shape[1],
    )

    def shuffled(cells: torch.Tensor, at: int) -> torch.Tensor:
        cells = cells.clone()
        cells[:, at] = cells[order, at]
        return cells

    usual, task, gains = judged_outputs(model, rows), model.task, {}
    for at, name in enumerate(model.encoder.fields):
        if at < singles:
            values = None if rows.values is None else shuffled(rows.values, at)
            changed = replace(rows, indices=shuffled(rows.indices, at), values=values)
        else:
            assert rows.lists
            starts, stops = (
                shuffled(it, at - singles) for it in (rows.lists.starts, rows.lists.stops)
            )
            changed = replace(rows, lists=rows.lists._replace(starts=starts, stops=stops))
        outputs = np.stack([judged_outputs(model, changed), usual])
        part = Scored(outputs, np.asarray(rows.labels), np.asarray(rows.weights))
        gains[name] = measure([part].__iter__, task.name).differences[task.monitor]
    return dict(sorted(gains.items(), key=lambda it: -it[1]["value"]))
