"""LightningCLI, from options to a model, its data and a Trainer with a folder for the run."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from jsonargparse import Namespace
from lightning import Trainer
from lightning.pytorch.callbacks import LambdaCallback, ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities import rank_zero_only

from fm_lightning.cli import report
from fm_lightning.cli.callbacks import BestAndLast, Patience, Signals, WholeFiles
from fm_lightning.cli.curves import Curves
from fm_lightning.cli.parser import Parser, choices, with_names_as_text
from fm_lightning.cli.progress import Progress
from fm_lightning.cli.runs import Run, find_checkpoint
from fm_lightning.data.module import DataModule
from fm_lightning.data.splits import TRAIN
from fm_lightning.errors import InputError, require
from fm_lightning.files import replacing
from fm_lightning.models.base import Model
from fm_lightning.models.checkpoint import KEY, read_checkpoint, subclasses
from fm_lightning.models.descent import GradientModel
from fm_lightning.nn.link import Link

logger = logging.getLogger(__name__)

CONFIG_FORMAT = 1
ROWS_BETWEEN_VALIDATIONS, MOST_VALIDATIONS = 250_000, 8
TRAINER_DEFAULTS = {
    "default_root_dir": "runs",
    "devices": 1,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
}


class ConfiguredCLI(LightningCLI):
    """A subclass has a method for each command."""

    makes_runs = True
    model: Model
    datamodule: DataModule

    def __init__(self, command: str, options: Sequence[str]) -> None:
        self.command, self.options = command, options
        self.run: Run | None = None
        self.checkpoints: BestAndLast | None = None
        self.first_step, self.signals = 0, Signals()
        super().__init__(
            Model,
            DataModule,
            subclass_mode_model=True,
            subclass_mode_data=True,
            seed_everything_default=0,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_class=Parser,
            parser_kwargs={"prog": "fm-lightning"},
            args=[command, *with_names_as_text(options)],
        )

    # Options

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Only the one that was asked for, since each parser takes a while to build."""
        return {
            self.command: LightningCLI.subcommands()[self.command] | {"verbose", "weights_only"}
        }

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})
        # A checkpoint can stand in for the model.
        parser.add_lightning_class_args(Model, "model", subclass_mode=True, required=False)
        parser.add_lightning_class_args(DataModule, "data", subclass_mode=True, required=False)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--name",
            type=str | None,
            help="The runs' folder under the root. By default, the config file's name.",
        )
        parser.add_argument(
            "--warm_start",
            type=str | None,
            help="A checkpoint to train on from, with new data, in a new run.",
        )
        parser.add_argument(
            "--save_minutes", type=float, default=5, help="How often a long epoch saves last.ckpt."
        )
        parser.add_argument(
            "--patience",
            type=int | None,
            default=3,
            help="Stop after this many validations with no lower loss; null never stops.",
        )

    @property
    def settings(self) -> Namespace:
        return self.config[self.command]

    def _parse_ckpt_path(self) -> None:
        """In place of Lightning's, which imports whatever class a checkpoint names."""
        settings = self.settings
        if not settings.data:
            raise InputError(f"Give --config FILE, or --data: {choices('data')}.")
        settings.name = settings.name or self._default_name()
        given = settings.ckpt_path or (None if self.command == "fit" else "best")
        if given:
            path = find_checkpoint(str(given), self._runs_folder())
            settings.ckpt_path, self.run = str(path), Run.holding(path)
            self._adopt_model(path)
        elif settings.warm_start:
            settings.warm_start = str(find_checkpoint(settings.warm_start, self._runs_folder()))
            self._adopt_model(Path(settings.warm_start))
            self.first_step = 0
        if not self.settings.model:
            raise InputError(f"Give --config FILE, or --model: {choices('model')}.")

    def _default_name(self) -> str:
        files = [each for each in self.settings.config or [] if each]
        if files:
            return Path(str(files[0])).stem
        chosen = (self.settings.model, self.settings.data)
        return "_".join(_class_name(each) for each in chosen if each).lower()

    def _runs_folder(self) -> Path:
        return Path(
            self.settings.trainer.default_root_dir or "runs", self.settings.name
        ).expanduser()

    def typed_settings(self) -> list[str]:
        """The model's arguments that were given as options, and not in a file."""
        return re.findall(r"--model(?:\.init_args)?\.(\w+)", " ".join(self.options))

    def _adopt_model(self, path: Path) -> None:
        """Take the model's settings from the checkpoint, but for those typed as options."""
        checkpoint = read_checkpoint(path)
        name, chosen = checkpoint[KEY]["model"], self.settings.model
        if chosen and _class_name(chosen) != name:
            raise InputError(
                f"{path} holds a {name}, but the model given is a {_class_name(chosen)}."
            )
        typed = self.typed_settings()
        stored = checkpoint["hyper_parameters"]
        adopted = {key: value for key, value in stored.items() if key not in (*typed, "backend")}
        for key, value in adopted.items() if chosen else ():
            configured = chosen.init_args.get(key)
            if json.dumps(configured) != json.dumps(value) and configured != value:
                logger.info("Using the checkpoint's %s: %s, not %s.", key, value, configured)
        if not chosen and name not in subclasses(Model):
            raise InputError(f"{path} holds a {name}. Give its class as --model.")
        model = {"class_path": chosen.class_path if chosen else name, "init_args": adopted}
        self.config = self.parser.parse_object({self.command: {"model": model}}, self.config)
        if (
            self.settings.ckpt_path
            and self.command == "fit"
            and "--seed_everything" in " ".join(self.options)
        ):
            logger.info("--seed_everything cannot take effect: the checkpoint has its own seed.")
        self.first_step = checkpoint["global_step"]

    # Objects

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
        report.say(report.describe(data))
        if self.command == "fit" and self.settings.warm_start and not self.settings.ckpt_path:
            start = Model.load_from_checkpoint(self.settings.warm_start, **self.model.hparams)
            data.adopt_fields(start.encoder)
            data.chunks[0].select(start.encoder.columns, data.title)
            self.model = start.warm_copy()
        elif self.command == "fit" and not self.settings.ckpt_path:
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
        else:
            claim = Run.create if _is_first_process() else Run
            self.run = self.run or claim(self._runs_folder())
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


def _class_name(chosen: Namespace) -> str:
    return chosen.class_path.rpartition(".")[2]


def _listed(given: Any) -> list[Any]:
    """A Trainer argument that may be off, on, one object or several, as a list of objects."""
    if given is None or isinstance(given, bool):
        return []
    return list(given) if isinstance(given, Sequence) else [given]
