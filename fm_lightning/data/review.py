"""A look at the fields before training: what they are, and whether one is too good."""

import warnings

import numpy as np

from fm_lightning.features.encoder import Encoder
from fm_lightning.features.field import Field
from fm_lightning.features.numbers import Amount
from fm_lightning.features.parsing import as_ids, without_blanks
from fm_lightning.features.records import Records, plain

SUSPICIOUS_AUROC = 0.98
MOST_ROWS = 10_000


def describe_fields(encoder: Encoder, sample: Records) -> str:
    """A table of each field's kind, number of features and share of missing values."""
    width = max(5, *map(len, encoder.fields))
    lines = [f"{'field':{width}}  {'kind':12}{'features':>10}{'missing':>9}"]
    for name, field in encoder.fields.items():
        lines.append(
            f"{name:{width}}  {field.kind:12}{field.size:10,}{_missing(field, sample):9.1%}"
        )
    return "\n".join(lines)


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
    column = sample[field.column]
    ids = as_ids(column.values)
    text = without_blanks(ids).fill_null("") if isinstance(field, Amount) else ids
    return column.counts[text.to_numpy(zero_copy_only=False) == ""].sum() / len(sample)


def warn_of_leaks(encoder: Encoder, sample: Records, labels: np.ndarray) -> None:
    """Take each feature's click rate from half the rows, and see how well it ranks the others."""
    from sklearn.metrics import roc_auc_score

    # All clicks of a log that has few, and as many rows without.
    classes = [np.flatnonzero(labels == each)[: MOST_ROWS // 2] for each in (False, True)]
    if min(map(len, classes)) < 20:
        return
    rows = np.concatenate(classes)
    batch, labels = encoder.encode(sample.take(rows)).as_batch(), labels[rows]
    for (name, field), slot in zip(encoder.fields.items(), batch.bounds, strict=False):
        _, features = np.unique(batch.indices[:, slot], return_inverse=True)
        seen = np.bincount(features[::2], minlength=features.max() + 1)
        clicks = np.bincount(features[::2], labels[::2], len(seen))
        scores = ((clicks + labels.mean()) / (seen + 1))[features]
        if field.kind == "number" and batch.values is not None:
            scores = batch.values[:, slot].numpy()
        auroc = 0.5 + abs(roc_auc_score(labels[1::2], scores[1::2]) - 0.5)
        if auroc > SUSPICIOUS_AUROC:
            warnings.warn(
                f"{name!r} alone gives the label away (AUROC {auroc:.3f}). If it is not known "
                f"before the click, leave it out with --data.ignore.",
                stacklevel=1,
            )
