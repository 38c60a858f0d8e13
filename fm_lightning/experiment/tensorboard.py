"""A run in TensorBoard: its curves, its settings, its pairs as a heat map and its vectors."""

import shutil
from collections import deque
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.compat.proto.summary_pb2 import Summary

from fm_lightning.batch import Rows
from fm_lightning.data.module import DataModule
from fm_lightning.data.splits import TRAIN
from fm_lightning.experiment.runs import Run
from fm_lightning.inference.explaining import NO_INTERACTIONS, Explainer
from fm_lightning.models.base import Model
from fm_lightning.nn.tasks import TASKS
from fm_lightning.training.plots import as_image

EXPLAINED_ROWS = 1000
MOST_FIELDS = 24
MOST_VECTORS = 5000
LEAST_BRIGHTEST = 25
"""In percent of the output's spread, so that a pair which hardly matters is dark."""


class RunLogger(TensorBoardLogger):
    """It writes into the run's own folder. A resumed run replaces the steps that it repeats."""

    def __init__(self, run: Run, model: Model, data: DataModule, first_step: int) -> None:
        folder, purged = run.folder.absolute(), first_step + 1 if first_step else None
        super().__init__(folder.parent, "", folder.name, purge_step=purged)
        # TensorBoard shows the first five in alphabetical order, so the data's come last.
        given = data.plain_arguments | data.options
        self.settings = {"model": type(model).__name__, "data": data.title}
        self.settings |= {f"source/{name}": value for name, value in given.items()}
        self.compared = list(map("/".join, product(("test", "val"), TASKS[data.task].titles)))

    @rank_zero_only
    def log_hyperparams(self, params: Any, *_args: Any, **_kwargs: Any) -> None:
        """Write the settings once, and with no placeholder point on the curves."""
        from torch.utils.tensorboard.summary import hparams

        if not self.hparams:
            self.hparams = self.settings | dict(params)
            texts = {k: str(v) for k, v in self.hparams.items() if not isinstance(v, int | float)}
            for summary in hparams(self.hparams | texts, dict.fromkeys(self.compared)):
                self.experiment.file_writer.add_summary(summary)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Write them as one event, since each event has its cost."""
        metrics = {name: value for name, value in metrics.items() if name != "epoch"}
        if self.experiment.file_writer is None:  # It has been closed, and this opens it again.
            return super().log_metrics(metrics, step)
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self.experiment.file_writer.add_summary(Summary(value=values), step)

    def show_model(self, model: Model, data: DataModule, step: int) -> None:
        if not model.catalogue:
            _draw_pairs(self.experiment, model, data.encoded(model.encoder).splits[TRAIN], step)
        _project_vectors(self.experiment, model)
        self.finalize("success")


def _draw_pairs(writer: Any, model: Model, train: Rows, step: int) -> None:
    from matplotlib.figure import Figure

    rows = train.take(torch.arange(0, len(train), len(train) // EXPLAINED_ROWS + 1))
    fields = model.encoder.fields
    names = [name for name in _spreads(Explainer(model, ()), rows) if name in fields][:MOST_FIELDS]
    spreads = _spreads(explainer := Explainer(model, names), rows)
    grid = np.array([[spreads.get(f"{a} × {b}", np.nan) for a in names] for b in names])
    grid *= 100 * explainer.share(1)
    if np.isnan(grid).all():
        return
    labels = [name[:24].replace("$", r"\$") for name in names]
    # In inches. A layout engine would draw the figure twice to find the margin.
    side, margin = 2.5 + 0.12 * len(names), 0.3 + 0.075 * max(map(len, labels))
    width, height = margin + side + 1.3, margin + side + 0.3
    figure = Figure((width, height), dpi=110)
    axes, bar = (
        figure.add_axes((left / width, margin / height, wide / width, side / height))
        for left, wide in ((margin, side), (margin + side + 0.15, 0.15))
    )
    image = axes.imshow(np.fmax(grid, grid.T), vmin=0, vmax=max(np.nanmax(grid), LEAST_BRIGHTEST))
    figure.colorbar(image, bar, label="the pair's spread, in % of the whole output's")
    axes.set_title("" if explainer.has_interactions else NO_INTERACTIONS, fontsize=9)
    axes.set_xticks(range(len(names)), labels, rotation=90, fontsize=8)
    axes.set_yticks(range(len(names)), labels, fontsize=8)
    writer.add_image("plots/pairs", as_image(figure), step, dataformats="HWC")


def _spreads(explainer: Explainer, rows: Rows) -> dict[str, float]:
    deque(explainer.explain(rows), maxlen=0)
    return explainer.importance()


def _project_vectors(writer: Any, model: Model) -> None:
    """Give the projector the vectors of the largest fields' commonest values."""
    rows: list[int] = []
    encoder, labels = model.encoder, []
    fields = zip(encoder.fields.items(), encoder.offsets, strict=True)
    largest = sorted(fields, key=lambda each: -each[0][1].size)[: 2 * MOST_FIELDS]
    most = MOST_VECTORS // len(largest) + 1
    for (name, field), offset in sorted(largest, key=lambda each: each[1]):
        values = field.labels()[:most] if field.interacts else []
        rows += range(offset + 1, offset + 1 + len(values))
        labels += [[" ".join(it.split()) or "(blank)" for it in (value, name)] for value in values]
    if model.rank > 1 and rows:
        shutil.rmtree(Path(writer.log_dir, "00000"), ignore_errors=True)  # Of before a resume.
        members = torch.tensor(rows)[:, None] * model.members + torch.arange(model.members)
        vectors = model.table.gather(members)[1].detach().flatten(1).cpu() / model.members**0.5
        writer.add_embedding(vectors, labels, metadata_header=["value", "field"], tag="vectors")
