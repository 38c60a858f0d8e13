"""The ROC, precision-recall and calibration plots of the test rows, for TensorBoard."""

import warnings
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from fm_lightning.nn.metrics import bin_scores

POINTS = 500
CALIBRATION_BINS = 10


def draw_plots(writer: Any, histogram: Tensor, step: int) -> None:
    """From the weight of the negatives and of the positives at each score: (2, bins)."""
    used = histogram.sum(0) > 0
    negatives, positives = histogram[:, used].numpy()[:, ::-1]
    scores, both = bin_scores()[used].numpy()[::-1], negatives + positives
    above = both.cumsum() / both.sum()
    false, true = negatives.cumsum(), positives.cumsum()
    points = np.unique(above.searchsorted(np.linspace(0, 1, POINTS) ** 2).clip(max=len(above) - 1))
    false, true, rate = false[points], true[points], positives.sum() / both.sum()

    tenth = np.unique((above * CALIBRATION_BINS - 1e-9).astype(int), return_inverse=True)[1]
    sums = np.stack([np.bincount(tenth, each) for each in (scores * both, positives)])
    top = np.max(calibration := tuple(sums / np.bincount(tenth, both)))

    roc = [0, *false / false[-1]], [0, *true / true[-1]]
    precision = true / true[-1], true / (true + false)
    add = partial(writer.add_image, global_step=step, dataformats="HWC")
    add("plots/roc", _draw("false positive rate", "true positive rate", roc, ([0, 1], [0, 1])))
    add("plots/precision_recall", _draw("recall", "precision", precision, ([0, 1], [rate, rate])))
    add("plots/calibration", _draw("mean score", "click rate", calibration, ([0, top],) * 2))


def _draw(x_label: str, y_label: str, curve: tuple, guide: tuple) -> np.ndarray:
    from matplotlib.figure import Figure

    figure = Figure((4, 4), dpi=110)
    axes = figure.add_axes((0.17, 0.13, 0.79, 0.83), xlabel=x_label, ylabel=y_label)
    axes.plot(*guide, "--", color="grey")
    axes.plot(*curve, "o-" if len(curve[0]) <= CALIBRATION_BINS else "-")
    axes.grid(alpha=0.3)
    return as_image(figure)


def as_image(figure: Any) -> np.ndarray:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings(action="ignore"):  # Of letters that the font lacks.
        canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]
