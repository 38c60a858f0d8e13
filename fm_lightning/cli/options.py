"""LightningCLI's options, and what a checkpoint says about them."""

import inspect
import json
import logging
import os
import re
from argparse import SUPPRESS
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from fm_lightning.cli.parser import Parser, choices, with_names_as_text
from fm_lightning.cli.runs import Run, find_checkpoint
from fm_lightning.data.cache import digest
from fm_lightning.data.module import DataModule
from fm_lightning.errors import InputError, require_whole
from fm_lightning.files import refuse_url
from fm_lightning.models.base import Model
from fm_lightning.models.checkpoint import KEY, read_checkpoint, subclasses

logger = logging.getLogger(__name__)

TRAINER_DEFAULTS = {
    "default_root_dir": "runs",
    "devices": 1,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
}
HELP = {
    "ckpt_path": "A checkpoint to resume or to measure. `best` and `last` are those of the newest "
    "run of this name; `validate` and `test` take those of the run whose config.yaml is given.",
    "trainer.max_epochs": "Stop after this many epochs. By default 30, or as many as a "
    "BayesianFM's sweeps take, or no limit if there is `max_steps`.",
}
"""In place of Lightning's, which is not true here."""
ONLY_FOR_FIT = ("warm_start", "save_minutes", "patience")


class OptionsCLI(LightningCLI):
    def __init__(self, command: str, options: Sequence[str]) -> None:
        self.command, self.options = command, options
        if options and (asked := re.fullmatch(r"--(model|data)\.help", options[-1])):
            print(f"Name the class: {options[-1]} {choices(asked[1])}.")
            raise SystemExit(0)
        self.run: Run | None = None
        self.first_step = 0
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

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Only the one that was asked for, since each parser takes a while to build."""
        return {
            self.command: LightningCLI.subcommands()[self.command] | {"verbose", "weights_only"}
        }

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        # A checkpoint can stand in for the model.
        parser.add_lightning_class_args(Model, "model", subclass_mode=True, required=False)
        parser.add_lightning_class_args(DataModule, "data", subclass_mode=True, required=False)
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})

    def _prepare_subcommand_parser(self, *args: Any, **kwargs: Any) -> LightningArgumentParser:
        parser = super()._prepare_subcommand_parser(*args, **kwargs)
        texts = HELP | dict.fromkeys(self.unused_options(), SUPPRESS)
        for action in parser._actions:
            action.help = texts.get(action.dest, action.help)
        return parser

    def unused_options(self) -> Sequence[str]:
        """They are left out of the help, but parsed all the same: a run's config has them."""
        return () if self.command == "fit" else ONLY_FOR_FIT

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--name",
            type=str | None,
            help="The runs' folder. By default the config file's name, or such as fm_table.",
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
        if not isinstance(settings.seed_everything, bool):
            require_whole(settings.seed_everything, "--seed_everything", 0, 2**32 - 1)
        require_whole(
            settings.trainer.accumulate_grad_batches, "--trainer.accumulate_grad_batches", 1
        )
        settings.name = settings.name or self._default_name()
        given = settings.ckpt_path or (self._requeued() if self.command == "fit" else "best")
        if given:
            # A fit on a run's config makes a newer run, and that is then the one to resume.
            own = None if self.command == "fit" else Run.configured_by(self._config_files())
            path = find_checkpoint(str(given), self.runs_folder(), own)
            settings.ckpt_path, self.run = str(path), Run.holding(path)
            self._adopt_model(path)
        elif settings.warm_start:
            settings.warm_start = str(find_checkpoint(settings.warm_start, self.runs_folder()))
            self._adopt_model(Path(settings.warm_start))
            self.first_step = 0
        if not self.settings.model:
            raise InputError(f"Give --config FILE, or --model: {choices('model')}.")

    def job_marker(self, run: Run) -> Path | None:
        """Under SLURM, a file that marks the run as this job's and this command's until it ends."""
        job = os.environ.get("SLURM_JOB_ID")
        return run.folder / f".slurm-{digest(job, list(self.options))}" if job else None

    def _requeued(self) -> Path | None:
        """The last checkpoint of this job's own unfinished run."""
        for run in Run.versions(self.runs_folder()).values():
            marker = self.job_marker(run)
            if marker and marker.exists() and run.checkpoint("last").exists():
                return run.checkpoint("last")
        return None

    def _config_files(self) -> list[Path]:
        return [Path(str(each)) for each in self.settings.config or [] if each]

    def _default_name(self) -> str:
        if files := self._config_files():
            return files[0].stem
        chosen = (self.settings.model, self.settings.data)
        return "_".join(_class_name(each) for each in chosen if each).lower()

    def runs_folder(self) -> Path:
        refuse_url(root := Path(self.settings.trainer.default_root_dir or "runs"))
        return (root / self.settings.name).expanduser()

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
        if chosen and not self.settings.ckpt_path:  # A warm start is a new run, with its config.
            defaults = inspect.signature(subclasses(Model)[name]).parameters
            typed += [
                k
                for k, v in chosen.init_args.items()
                if json.dumps(v) != json.dumps(defaults[k].default)
            ]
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
        resuming = self.settings.ckpt_path and self.command == "fit"
        if resuming and "--seed_everything" in " ".join(self.options):
            logger.info("--seed_everything cannot take effect: the checkpoint has its own seed.")
        self.first_step = checkpoint["global_step"]


def _class_name(chosen: Namespace) -> str:
    return chosen.class_path.rpartition(".")[2]
