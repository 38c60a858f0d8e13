"""A run's TensorBoard events."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from fm_lightning.cli.runs import Run


class Curves(TensorBoardLogger):
    """Writes into the run's own folder. A resumed run replaces the steps that it repeats."""

    def __init__(
        self, run: Run, settings: dict[str, Any], compared: Sequence[str], first_step: int
    ) -> None:
        """`compared` are the metrics in TensorBoard's table of runs."""
        folder = run.folder.absolute()
        super().__init__(
            folder.parent, "", folder.name, purge_step=first_step + 1 if first_step else None
        )
        self.settings, self.compared = settings, compared

    @rank_zero_only
    def log_hyperparams(self, *_args: Any, **_kwargs: Any) -> None:
        """Write the run's settings once, and with no placeholder point on the curves."""
        from torch.utils.tensorboard.summary import hparams

        if not self.hparams:
            self.hparams = self.settings
            for summary in hparams(
                self._sanitize_params(dict(self.settings)), dict.fromkeys(self.compared)
            ):
                self.experiment.file_writer.add_summary(summary)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Without Lightning's `epoch` curve, which testing the best weights would turn back."""
        super().log_metrics({k: v for k, v in metrics.items() if k != "epoch"}, step)
