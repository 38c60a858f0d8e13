"""What TensorBoard shows of a trained model: its pairs as a heat map, its vectors by raw value."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np

from fm_lightning.features.records import Records
from fm_lightning.inference.explaining import Explainer
from fm_lightning.models.base import Model
from fm_lightning.models.plots import as_image

EXPLAINED_ROWS = 1000
MOST_FIELDS = 40
MOST_VECTORS = 5000


def draw_pairs(writer: Any, model: Model, sample: Records, step: int) -> None:
    from matplotlib.figure import Figure

    explainer = Explainer(model)
    for _ in explainer.explain(
        sample.take(np.arange(len(sample))[:: len(sample) // EXPLAINED_ROWS + 1])
    ):
        pass
    spreads = explainer.importance()
    names = [name for name in spreads if name in explainer.fields][:MOST_FIELDS]
    grid = [
        [spreads.get(f"{a} × {b}", spreads.get(f"{b} × {a}", np.nan)) for a in names] for b in names
    ]
    if np.isnan(grid).all():
        return
    side = 3.5 + 0.12 * len(names)
    figure = Figure((side + 1, side), dpi=110, layout="constrained")
    axes = figure.add_subplot()
    figure.colorbar(axes.imshow(grid, vmin=0), label="standard deviation of the pair's term")
    labels = [name[:24].replace("$", r"\$") for name in names]
    axes.set_xticks(range(len(names)), labels, rotation=90, fontsize=8)
    axes.set_yticks(range(len(names)), labels, fontsize=8)
    writer.add_image("plots/pairs", as_image(figure), step, dataformats="HWC")


def project_vectors(writer: Any, model: Model) -> None:
    """The commonest values of each field."""
    rows: list[int] = []
    encoder, labels = model.encoder, []
    most = MOST_VECTORS // len(encoder.fields) + 1
    for (name, field), offset in zip(encoder.fields.items(), encoder.offsets, strict=True):
        values = field.labels()[:most] if field.interacts else []
        rows += range(offset + 1, offset + 1 + len(values))
        labels += [
            [" ".join(text.split()) or "(blank)" for text in (value, name)] for value in values
        ]
    if model.rank > 1 and rows:
        shutil.rmtree(Path(writer.log_dir, "00000"), ignore_errors=True)  # Of before a resume.
        vectors = model.table.factors.detach().cpu()[rows]
        writer.add_embedding(vectors, labels, metadata_header=["value", "field"], tag="vectors")
