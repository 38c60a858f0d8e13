"""The commands `fit`, `validate`, `test` and `tune`, whose options LightningCLI parses."""

import inspect
import json
import logging
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.cli import LightningCLI

from fm_lightning.cli.main import COMMANDS
from fm_lightning.cli.parser import Parser, choices, with_names_as_text
from fm_lightning.data.module import DataModule
from fm_lightning.errors import InputError, require, require_whole
from fm_lightning.experiment import report, trainers
from fm_lightning.experiment.callbacks import Interrupted
from fm_lightning.experiment.fitting import fit, settled
from fm_lightning.experiment.runs import Run, find_checkpoint, runs_folder, write_config
from fm_lightning.experiment.tuning import tune
from fm_lightning.models.base import Model
from fm_lightning.training.checkpoint import KEY, read_checkpoint, subclasses
from fm_lightning.training.migration import CONFIG_DEFAULTS, CONFIG_FORMAT_1

logger = logging.getLogger(__name__)

RECIPE = ["name", "ckpt_path", "patience", "save_minutes", "final"]
"""The arguments of `fit` that are options."""
SHOWN = {"fit": [*RECIPE, "warm_start", "forget_after"], "tune": ["name", "patience"]}
EPOCHS = "By default 30, or as many as a BayesianFM's sweeps take, or no limit with `max_steps`."
FORGETTING = "In a warm start, drop the values that so many in a row have not seen."


def run(command: str, options: Sequence[str]) -> None:
    if options and (asked := re.fullmatch(r"--(model|data)\.help", options[-1])):
        return print(f"Name the class: {choices(asked[1]).replace(' ', '.help ', 1)}.")
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    cli = TrainingCLI(command, options)
    try:
        return {"fit": cli.run_fit, "tune": cli.run_tune}.get(command, cli.run_evaluation)()
    except MisconfigurationException as error:
        raise InputError(str(error)) from None
    except Interrupted as stop:
        program = ["python", sys.argv[0]] if sys.argv[0].endswith("train.py") else ["fm-lightning"]
        again = ["--config", str(stop.run.config), "--ckpt_path", str(stop.run.checkpoint("last"))]
        report.say(f"\nStopped. To go on: {shlex.join([*program, 'fit', *again])}", sys.stderr)
        raise SystemExit(128 + stop.signal) from None


class TrainingCLI(LightningCLI):
    """It makes the model and the data. The Trainer is left to `experiment`."""

    def __init__(self, command: str, options: Sequence[str]) -> None:
        self.command = command
        self.typed = re.findall(r"--model(?:\.init_args)?\.(\w+)", " ".join(options))
        """The model's arguments that were given as options, and not in a file."""
        super().__init__(
            seed_everything_default=0,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_class=Parser,
            parser_kwargs={"prog": f"fm-lightning {command}", "description": COMMANDS[command][1]},
            args=with_names_as_text(options),
            run=False,
        )

    def add_core_arguments_to_parser(self, parser: Any) -> None:
        # They are not required, since a checkpoint can stand in for the model.
        parser.add_lightning_class_args(Model, "model", subclass_mode=True, required=False)
        parser.add_lightning_class_args(DataModule, "data", subclass_mode=True, required=False)
        # Every command takes a run's config, and shows only the options that it uses.
        parser.add_function_arguments(fit, skip={"model", "data", "seed_everything", "config"})
        parser.add_argument("--warm_start", type=str | None, help="Start a new run from this file.")
        parser.add_argument("--forget_after", type=int | None, help=FORGETTING)
        for name in set(SHOWN["fit"]) - set(SHOWN.get(self.command, ["name", "ckpt_path"])):
            parser.set_help(name, None)
        if self.command == "tune":
            parser.add_argument("--trials", type=int, default=30, help="In all, with earlier ones.")
            parser.add_argument("--output", default="tuned.yaml", help="The config to write.")
        parser.add_lightning_class_args(Trainer, "trainer")  # Last, since its help is so long.
        defaults = trainers.DEFAULTS | {"default_root_dir": "runs"}
        parser.set_defaults({f"trainer.{name}": value for name, value in defaults.items()})
        parser.set_help("trainer.max_epochs", f"Stop after this many epochs. {EPOCHS}")

    def parse_arguments(self, parser: Any, args: Any) -> None:
        self.config = config = parser.parse_args(args)
        if not config.data:
            raise InputError(f"Give --config FILE, or {choices('data')}.")
        if not isinstance(config.seed_everything, bool):
            require_whole(config.seed_everything, "command.seed_everything", 0, 2**32 - 1)
        require_whole(config.trainer.accumulate_grad_batches, "trainer.accumulate_grad_batches", 1)
        self.files = [Path(str(each)) for each in config.config or [] if each]
        if any(
            file.is_file() and file.read_bytes().startswith(CONFIG_FORMAT_1) for file in self.files
        ):
            self._fill_in(CONFIG_DEFAULTS)
        classes = (it.class_path.rpartition(".")[2] for it in (config.model, config.data) if it)
        usual = self.files[0].stem if self.files else "_".join(classes).lower()
        config.name = config.name or usual
        self.runs = runs_folder(config.trainer.default_root_dir, config.name)
        own = None
        if self.command in ("validate", "test"):  # For them, a run's config means that run.
            config.ckpt_path = config.ckpt_path or "best"
            runs = (run for file in self.files if (run := Run(file.parent)).config == file)
            own = next((run for run in runs if run.checkpoint("last").exists()), None)
        for name in ("warm_start", "ckpt_path"):
            config[name] = config[name] and str(find_checkpoint(config[name], self.runs, own))
        if path := config.ckpt_path or config.warm_start:
            self._adopt_model(path)
        if not self.config.model:
            raise InputError(f"Give --config FILE, or {choices('model')}.")
        if config.ckpt_path and self.command == "fit" and "--seed_everything" in args:
            logger.info("--seed_everything cannot take effect: the checkpoint has its own seed.")

    def _fill_in(self, defaults: dict[str, Any]) -> None:
        """Set those arguments that the model or the data takes, and that are not set."""
        for group, arguments in defaults.items():
            for name, value in arguments.items():
                if self.config.get(key := f"{group}.init_args.{name}", False) is None:
                    self.config[key] = value

    def _adopt_model(self, path: str) -> None:
        """Take the model's settings from the checkpoint, but for those typed as options."""
        checkpoint, given, kept = read_checkpoint(path), self.config.model, [*self.typed, "backend"]
        name = checkpoint[KEY]["model"]
        if given and (other := given.class_path.rpartition(".")[2]) != name:
            raise InputError(f"{path} holds a {name}, but the model given is a {other}.")
        if name not in subclasses(Model):
            raise InputError(f"{path} holds a {name}. Give its class as --model.")
        if given and not self.config.ckpt_path:  # A warm start is a new run, with its own config.
            usual = inspect.signature(subclasses(Model)[name]).parameters
            kept += [k for k, v in given.init_args.items() if _differ(v, usual[k].default)]
        adopted = {k: v for k, v in checkpoint["hyper_parameters"].items() if k not in kept}
        for key, value in adopted.items() if given else ():
            if _differ(configured := given.init_args.get(key), value):
                logger.info("Using the checkpoint's %s: %s, not %s.", key, value, configured)
        model = {"class_path": given.class_path if given else name, "init_args": adopted}
        self.config = self.parser.parse_object({"model": model}, self.config)

    def instantiate_classes(self) -> None:
        try:
            made = self.parser.instantiate(self.config)
        except ValueError as error:
            # jsonargparse buries a constructor's own error among those of other types it tried.
            raise (error.__cause__ if isinstance(error.__cause__, InputError) else error) from None
        self.model, self.datamodule, self.options = made.model, made.data, dict(made.trainer)
        self.plain = json.loads(self.parser.dump(self.config, format="json", skip_unset=False))
        """The config as built-in values."""

    def run_fit(self) -> None:
        config, model = self.config, self.model
        if config.warm_start and not config.ckpt_path:
            model = Model.load_from_checkpoint(config.warm_start, **model.hparams)
            model.forgetting(config.forget_after)
        elif config.forget_after is not None and not config.ckpt_path:
            raise InputError("--forget_after is for a warm start. Give --warm_start too.")
        # LightningCLI has set the seed.
        recipe: Any = {name: config[name] for name in RECIPE} | {"seed_everything": None}
        fit(model, self.datamodule, config=self.plain, **recipe, **self.options)

    def run_evaluation(self) -> None:
        model, data = self.model, self.datamodule
        stage = "val" if self.command == "validate" else "test"
        model.restore(checkpoint := read_checkpoint(path := self.config.ckpt_path))
        model.meet(data)
        report.say(report.describe(data))
        trainer = trainers.make_trainer(model, self.options, self.runs)
        metrics = trainers.evaluate(trainer, model, data, stage)
        report.say(report.results(model, data, stage, metrics))
        report.say(f"\nWeights: {path} (step {checkpoint['global_step']})")

    def run_tune(self) -> None:
        config, output = self.config, Path(self.config.output)
        for name in ("ckpt_path", "warm_start"):
            require(config[name] is None, f"command.{name}", config[name], "left out of `tune`")
        require(output.suffix in (".yaml", ".yml"), "command.output", str(output), "a .yaml file")
        if output.exists() and any(map(output.samefile, self.files)):
            raise InputError(f"--output {output} is the config, and would be overwritten.")
        best = tune(self.model, self.datamodule, self.typed, self.runs, config, self.options)
        self.plain["model"]["init_args"] |= best
        del self.plain["trials"], self.plain["output"]
        write_config(settled(self.plain, self.datamodule) | {"name": None}, output)
        print(f"Now run: fm-lightning fit --config {output}")


def _differ(first: object, second: object) -> bool:
    return first != second and json.dumps(first) != json.dumps(second)
