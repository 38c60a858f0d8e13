"""A look at the fields before training: what they are, and whether one is too good."""

import re
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc
import torch

from fm_lightning.batch import Rows
from fm_lightning.data.sources import Source
from fm_lightning.errors import InputError, warn
from fm_lightning.features.encoder import Encoder
from fm_lightning.features.field import Field
from fm_lightning.features.numbers import Amount
from fm_lightning.features.parsing import NUMBER, as_ids, without_blanks
from fm_lightning.features.records import Column, Records, plain
from fm_lightning.features.sparse import OneHot, Sparse
from fm_lightning.features.vectors import Vector

SUSPICIOUS_AUROC = 0.98
MOST_ROWS = 10_000
NEARLY_ALL = 0.9


def describe_fields(encoder: Encoder, sample: Records, validation: Rows) -> str:
    """A table of the fields, with each one's missing values and its unknown validation values."""
    width, notices = max(5, *map(len, encoder.fields)), []
    lines = [f"{'field':{width}}  {'kind':13}{'features':>9}{'missing':>9}{'unknown':>9}"]
    some = validation.take(torch.arange(0, len(validation), len(validation) // 100_000 + 1))
    counts = encoder.count_unknown(some)
    for (name, field), (unknown, values) in zip(encoder.fields.items(), counts, strict=True):
        shares = f"{_missing(field, sample):9.1%}{unknown / max(1, values):9.1%}"
        lines.append(f"{name:{width}}  {field.kind:13}{field.size:9,}{shares}")
        if unknown >= NEARLY_ALL * values > 0:
            notice = f"{name!r} is unknown in {unknown / values:.0%} of the validation rows"
            notices.append(f"{notice}, so it tells the model next to nothing. Is its kind right?")
    return "\n".join([*lines, *notices])


def refuse_headerless(records: Records, label: str, source: Source) -> None:
    """Raise if the line that was taken for the header could be one more row."""

    def fits(column: Column) -> bool:
        values = without_blanks(column.values).drop_null()
        if column.name in values.to_pylist():
            return True
        if pc.all(pc.match_substring_regex(values, NUMBER)).as_py():
            return bool(re.match(NUMBER, column.name)) and len(values) > 2
        return column.name != label and len(values) > len(records) / 10

    numbered = source.names == list(map(str, range(len(source.names))))  # As pandas writes them.
    if len(records) and not numbered and all(fits(records[name]) for name in records.names):
        raise InputError(
            f"{source.title} has no header: {label!r} is a value in a row, not a column's name. "
            "Name the columns with `data.columns`, or in a first line."
        )


def describe_left_out(unique: list[str], headers: list[list[str]]) -> list[str]:
    """Lines on the columns that got no field, given the column names of every file."""
    lines = [f"Left out {name!r}: it is unique for each row." for name in unique]
    first = set(map(plain, headers[0]))
    if added := {name for names in headers for name in names if name and plain(name) not in first}:
        lines.append(f"Left out what the first file lacks: {', '.join(sorted(added))}.")
    if "" in headers[0]:
        lines.append("Left out any column that has no name.")
    return lines


def _missing(field: Field, sample: Records) -> float:
    if isinstance(field, OneHot):
        return float((field.chosen(sample) < 0).mean())
    if isinstance(field, Sparse):
        return float((np.diff(field.own(sample).indptr) == 0).mean())
    column = sample[field.column]
    ids = as_ids(column.values)
    text = without_blanks(ids).fill_null("") if isinstance(field, Amount | Vector) else ids
    return column.counts[text.to_numpy(zero_copy_only=False) == ""].sum() / len(sample)


def warn_of_leaks(encoder: Encoder, sample: Records, labels: np.ndarray) -> None:
    """Take each feature's click rate from half the rows, and see how well it ranks the others."""
    # All clicks of a log that has few, and as many rows without.
    shuffled = np.random.default_rng(0).permutation(len(labels))
    classes = [shuffled[labels[shuffled] == each][: MOST_ROWS // 2] for each in (False, True)]
    if min(map(len, classes)) < 20:
        return
    rows = np.concatenate(classes)
    labels = labels[rows]
    batch = encoder.encode(replace(sample.take(rows), labels=labels)).as_batch()
    first_items = []
    if lists := batch.lists:
        items = torch.cat([lists.indices, lists.indices.new_zeros(1)])
        first_items = [items[lists.starts].where(lists.stops > lists.starts, -1)]
    indices = torch.cat([batch.indices, *first_items], 1).T.contiguous().numpy()
    for slot, (name, field) in enumerate(encoder.fields.items()):
        _, features = np.unique(indices[slot], return_inverse=True)
        seen = np.bincount(features[::2], minlength=features.max() + 1)
        clicks = np.bincount(features[::2], labels[::2], len(seen))
        scores = ((clicks + labels.mean()) / (seen + 1))[features]
        if field.kind == "number" and batch.values is not None:
            scores = batch.values[:, slot].numpy()
        auroc = 0.5 + abs(_auroc(labels[1::2], scores[1::2]) - 0.5)
        if auroc > SUSPICIOUS_AUROC:
            remedy = "If it is not known before the click, leave it out with `data.ignore`."
            warn(f"{name!r} alone gives the label away (AUROC {auroc:.3f}). {remedy}")


def _auroc(labels: np.ndarray, scores: np.ndarray) -> float:
    """scikit-learn's checks of its input would take seconds on a wide table."""
    _, ties = np.unique(scores, return_inverse=True)
    clicks, others = np.bincount(ties, labels), np.bincount(ties, labels == 0)
    return float(clicks @ (others.cumsum() - others / 2) / (clicks.sum() * others.sum()))
