"""`fit`, `validate` and `test`."""

import json
import shlex
import sys
import warnings
from collections.abc import Callable
from typing import Any

from lightning.pytorch.utilities.exceptions import SIGTERMException

from fm_lightning.cli import report
from fm_lightning.cli.callbacks import BestAndLast
from fm_lightning.cli.configuring import ConfiguredCLI
from fm_lightning.cli.curves import Curves
from fm_lightning.cli.runs import Run
from fm_lightning.cli.views import draw_pairs, project_vectors
from fm_lightning.data.module import DataModule
from fm_lightning.errors import InputError
from fm_lightning.files import replacing
from fm_lightning.models.base import Model


class TrainingCLI(ConfiguredCLI):
    COMMANDS = ("fit", "validate", "test")

    def fit(self, model: Model, datamodule: DataModule, ckpt_path: str | None) -> None:
        try:
            self._train(ckpt_path)
            if self.checkpoints:
                self._finish(self.checkpoints)
            else:
                self.test(model, datamodule, None)
        except SIGTERMException:
            if self.checkpoints and self.trainer.is_global_zero:
                print(f"\nStopped. To go on: {_resuming(self.checkpoints.run)}", file=sys.stderr)
            raise SystemExit(128 + self.signals.received) from None

    def _train(self, ckpt_path: str | None) -> None:
        if ckpt_path:
            report.say(f"Resuming {ckpt_path} from step {self.first_step:,}.")
        try:
            self.trainer.fit(self.model, self.datamodule, ckpt_path=ckpt_path, weights_only=True)
        except ValueError as error:
            if "`val_check_interval`" in str(error):
                raise InputError(f"--trainer.val_check_interval:{error}") from None
            raise
        if not self.trainer.global_step:
            raise InputError("No step was taken. See --trainer.max_epochs and --trainer.max_steps.")
        if self.trainer.global_step == self.first_step:
            report.say("It had ended already. To go on, raise --trainer.max_epochs or --patience.")

    def _finish(self, checkpoints: BestAndLast) -> None:
        """Test the best weights, and fill the run's folder."""
        model, trainer, run = self.model, self.trainer, checkpoints.run
        best, old = str(run.checkpoint("best")), {}
        figures = dict(checkpoints.best)
        if self.monitor not in figures and not model.trains_on_validation:
            figures |= self._measure(trainer.validate, model, best)
        figures |= (tested := self._measure(trainer.test, model, best))
        if self.settings.warm_start:
            loggers, trainer.loggers = trainer.loggers, []
            path = self.settings.warm_start
            with warnings.catch_warnings(action="ignore"):  # Those of the new model are said.
                old = self._measure(trainer.test, Model.load_from_checkpoint(path), path)
            model.introduce(self.datamodule)
            trainer.loggers = loggers
        if not trainer.is_global_zero:
            return
        if marker := self.job_marker(run):
            marker.unlink(missing_ok=True)
        figures |= {f"old/{name}": value for name, value in old.items()}
        figures |= {f"chosen/{name}": value for name, value in model.chosen.items()}
        with replacing(run.metrics) as path:
            path.write_text(json.dumps(dict(sorted(figures.items())), indent=2) + "\n")
        if tested:
            report.say(report.results(model, "test", tested, old))
        if isinstance(curves := trainer.logger, Curves):
            sample = self.datamodule.sample.select(model.encoder.columns, self.datamodule.title)
            draw_pairs(curves.experiment, model, sample, trainer.global_step)
            project_vectors(curves.experiment, model)
            curves.finalize("success")
        report.say(report.whereabouts(run, checkpoints.best_step, isinstance(curves, Curves)))

    def validate(self, model: Model, datamodule: DataModule, ckpt_path: str) -> None:
        self._report(self.trainer.validate, "val", ckpt_path)

    def test(self, model: Model, datamodule: DataModule, ckpt_path: str | None) -> None:
        self._report(self.trainer.test, "test", ckpt_path)

    def _report(self, evaluate: Callable[..., Any], stage: str, path: str | None) -> None:
        report.say(report.results(self.model, stage, self._measure(evaluate, self.model, path)))
        if path:
            report.say(f"\nWeights: {path} (step {self.first_step})")

    def _measure(
        self, evaluate: Callable[..., Any], model: Model, path: str | None
    ) -> dict[str, float]:
        results = evaluate(model, self.datamodule, ckpt_path=path, verbose=False, weights_only=True)
        return dict(results[0]) if results else {}


def _resuming(run: Run) -> str:
    program = ["python", sys.argv[0]] if sys.argv[0].endswith("train.py") else ["fm-lightning"]
    options = ["--config", str(run.config), "--ckpt_path", str(run.checkpoint("last"))]
    return shlex.join([*program, "fit", *options])
