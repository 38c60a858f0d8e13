"""The test at the end of a fit: its intervals and, for a warm start, the verdict and drift."""

from dataclasses import replace

import numpy as np
import torch

from fm_lightning.data.module import DataModule
from fm_lightning.data.splits import TEST
from fm_lightning.inference.evaluating_labels import judged_outputs
from fm_lightning.inference.evaluating_ranking import measure_users
from fm_lightning.inference.scoring import in_eval_mode
from fm_lightning.inference.spool import EXACT_ROWS, Spool
from fm_lightning.models.base import Model
from fm_lightning.nn.intervals import GROUPS, Measured, Scored, measure


def judge(models: list[Model], data: DataModule) -> Measured:
    """Of the first model, and against any second. Both have just been tested."""
    if data.task == "ranking":
        own = [each.metric_logger.by_user for each in models]
        return measure_users(*np.stack([it for it in own if it.shape == own[0].shape], 1))
    encoded = [data.encoded(each.encoder) for each in models]
    with Spool() as spool:
        for start in range(0, data.sizes[TEST], EXACT_ROWS):
            rows = [each.splits[TEST].take(slice(start, start + EXACT_ROWS)) for each in encoded]
            outputs = np.stack(list(map(judged_outputs, map(in_eval_mode, models), rows)))
            labels, weights, groups = rows[0].labels, rows[0].weights, rows[0].groups
            spool.add(
                Scored(
                    outputs,
                    np.asarray(labels, float),
                    np.ones(len(rows[0])) if weights is None else weights.double().numpy(),
                    None if groups is None else groups.numpy() % GROUPS,
                )
            )
        return measure(spool.parts, data.task, encoded[0].counted)


def moved_fields(model: Model, old: Model, data: DataModule) -> dict[str, float]:
    """Those that have moved in the test rows since the old model's training, with their drift."""
    if not old.reference:
        return {}
    rows = data.encoded(old.encoder).splits[TEST]
    weights = torch.where(torch.as_tensor(rows.labels) > 0, 1, 1 / data.negative_rates[TEST])
    counts = old.reference.count(replace(rows, weights=weights))
    compared = zip(old.encoder.fields, *old.reference.compare(counts), strict=True)
    moved = {k: float(index) for k, index, has in compared if has and k in model.encoder.fields}
    return dict(sorted(moved.items(), key=lambda each: -each[1]))
