"""From options to a model, its data, and a Trainer with a folder for the run."""

from collections.abc import Sequence
from typing import Any

import torch
from jsonargparse import Namespace
from lightning import Trainer
from lightning.pytorch.callbacks import LambdaCallback, ProgressBar
from lightning.pytorch.utilities import rank_zero_only

from fm_lightning.cli import report
from fm_lightning.cli.callbacks import BestAndLast, Patience, Signals, WholeFiles
from fm_lightning.cli.curves import Curves
from fm_lightning.cli.options import OptionsCLI
from fm_lightning.cli.progress import Progress
from fm_lightning.cli.runs import Run
from fm_lightning.data.module import DataModule
from fm_lightning.data.splits import TEST, TRAIN
from fm_lightning.errors import InputError, require
from fm_lightning.files import replacing
from fm_lightning.models.base import Model
from fm_lightning.models.descent import GradientModel
from fm_lightning.models.network import refuse_if_too_large
from fm_lightning.nn.link import Link

CONFIG_FORMAT = 2
ROWS_BETWEEN_VALIDATIONS, MOST_VALIDATIONS = 250_000, 8


class ConfiguredCLI(OptionsCLI):
    """A subclass has a method for each command."""

    makes_runs = True
    model: Model
    datamodule: DataModule

    def __init__(self, command: str, options: Sequence[str]) -> None:
        self.checkpoints: BestAndLast | None = None
        self.signals = Signals()
        super().__init__(command, options)

    def instantiate_classes(self) -> None:
        try:
            self.config_init = self.parser.instantiate(self.config)
        except ValueError as error:
            # jsonargparse buries a constructor's own error among those of other types it tried.
            raise (error.__cause__ if isinstance(error.__cause__, InputError) else error) from None
        self.model = self._get(self.config_init, "model")
        self.datamodule = self._get(self.config_init, "data")
        # Before a folder is made, so that a mistake in the data leaves no empty run behind.
        data = self.datamodule
        warm = self.command == "fit" and not self.settings.ckpt_path and self.settings.warm_start
        if path := self.settings.ckpt_path or warm:
            self.model = Model.load_from_checkpoint(path, **self.model.hparams)
            self.model.introduce(data)
            data.chunks[0].select(self.model.encoder.columns, data.title)
        report.say(report.describe(data))
        if warm:
            data.adopt_fields(self.model.encoder)
            data.refuse_measuring(TEST)
            if data.seen.any():
                report.say(report.describe_seen(data))
        elif not path:
            refuse_if_too_large(data.encoder.size, self.model.rank)
            data.encoded(data.encoder)
            if _is_first_process() and (explanation := data.explain_fields()):
                report.say(f"\n{explanation}")
        if self.settings.trainer.val_check_interval is None:
            validations = data.sizes[TRAIN] // ROWS_BETWEEN_VALIDATIONS
            self.model.validations_in_an_epoch = min(max(validations, 1), MOST_VALIDATIONS)
        self.trainer = self.instantiate_trainer()

    @property
    def monitor(self) -> str:
        return "val/" + Link(self.datamodule.task == "regression").monitor

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        given = dict(self._get(self.config_init, "trainer")) | kwargs
        callbacks, loggers = _listed(given["callbacks"]), _listed(given["logger"])
        require(
            not given["barebones"], "--trainer.barebones", True, "false, or nothing is measured"
        )
        if given["max_epochs"] is None:
            given["max_epochs"] = self.model.default_epochs if given["max_steps"] == -1 else -1
        on_gpu = torch.cuda.is_available() and isinstance(self.model, GradientModel)
        if given["accelerator"] == "auto" and not on_gpu:
            given["accelerator"] = "cpu"  # Never Apple's GPU, which lacks sparse gradients.
        has_bar = any(isinstance(each, ProgressBar) for each in callbacks)
        if given["enable_progress_bar"] is not False and not has_bar:
            callbacks.append(Progress())
        if self.command == "fit" and (patience := self.settings.patience) is not None:
            require(patience >= 1, "--patience", patience, "at least 1, or null")
            callbacks.append(
                Patience(self.monitor, patience + self.model.validations_in_an_epoch - 1)
            )
        unsaved = given["fast_dev_run"] or given["enable_checkpointing"] is False
        if self.command != "fit" or unsaved or not self.makes_runs:
            given["enable_checkpointing"] = False
            # Under SLURM, Lightning resumes from any hpc_ckpt_N.ckpt in this folder.
            given["default_root_dir"] = self.runs_folder()
        else:
            claim = Run.create if _is_first_process() else Run
            self.run = self.run or claim(self.runs_folder())
            given["default_root_dir"] = self.run.folder
            if (marker := self.job_marker(self.run)) and _is_first_process():
                marker.touch()
            self.checkpoints = BestAndLast(self.run, self.monitor, self.settings.save_minutes)
            callbacks += [
                self.checkpoints,
                self.signals,
                LambdaCallback(on_train_start=self._save_config),
            ]
            if given["logger"] is not False:
                names = (
                    ("rmse", "mae") if self.datamodule.task == "regression" else ("auroc", "bce")
                )
                compared = [f"{part}/{name}" for part in ("test", "val") for name in names]
                loggers.insert(
                    0, Curves(self.run, self._hyperparameters(), compared, self.first_step)
                )
        given["plugins"] = [*_listed(given["plugins"]), WholeFiles()]
        given["callbacks"], given["logger"] = callbacks, loggers
        try:
            return Trainer(**given)
        except ValueError as error:
            raise InputError(f"--trainer: {error}") from None

    def _hyperparameters(self) -> dict[str, Any]:
        # TensorBoard shows the first five in alphabetical order, so the data's come last.
        source = {f"source/{k}": v for k, v in self.settings.data.init_args.items()}
        names = {"model": type(self.model).__name__, "data": self.datamodule.title}
        return names | dict(self.model.hparams) | source

    def complete_settings(self) -> Namespace:
        """Those that repeat the run from its start."""
        settings = self.settings.clone()
        settings.ckpt_path = None
        for name, value in self.datamodule.settled_options().items():
            settings.data.init_args[name] = value
        return settings

    def as_yaml(self, settings: Namespace) -> str:
        text = self._parser(self.command).dump(settings, skip_unset=False)
        return f"# fm-lightning run config, format {CONFIG_FORMAT}\n{text}"

    @rank_zero_only
    def _save_config(self, *_: Any) -> None:
        assert self.run is not None
        with replacing(self.run.config) as path:
            path.write_text(self.as_yaml(self.complete_settings()), "utf-8")


@rank_zero_only
def _is_first_process() -> bool:
    """Before there is a Trainer to ask. Other processes get None."""
    return True


def _listed(given: Any) -> list[Any]:
    """A Trainer argument that may be off, on, one object or several, as a list of objects."""
    if given is None or isinstance(given, bool):
        return []
    return list(given) if isinstance(given, Sequence) else [given]
