"""`tune`: a search over a model's settings with Optuna, on training and validation rows only."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.cli import LightningArgumentParser

from fm_lightning.cli.configuring import ConfiguredCLI
from fm_lightning.data.cache import digest
from fm_lightning.errors import DivergedError, InputError, needs_extra, require
from fm_lightning.files import replacing
from fm_lightning.models.base import Model, Space


class TuningCLI(ConfiguredCLI):
    """Takes the options of `fit`. Those typed as --model.NAME stay as they are."""

    makes_runs = False

    def __init__(self, options: Sequence[str]) -> None:
        with needs_extra("tune"):
            import optuna
        optuna.logging.set_verbosity(logging.ERROR)
        self.optuna = optuna
        super().__init__("fit", options)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--trials", type=int, default=30, help="In all, earlier ones included.")
        parser.add_argument("--output", type=str, default="tuned.yaml", help="The config to write.")

    def setup_parser(self, *args: Any, **kwargs: Any) -> None:
        super().setup_parser(*args, **kwargs)
        parser = self._parser("fit")
        parser.prog, parser.description = "fm-lightning tune", self.__doc__

    def unused_options(self) -> Sequence[str]:
        return "ckpt_path", "warm_start", "save_minutes"

    def before_instantiate_classes(self) -> None:
        settings = self.settings
        require(settings.trials >= 1, "--trials", settings.trials, "at least 1")
        for name in ("ckpt_path", "warm_start"):
            require(settings[name] is None, f"--{name}", settings[name], "left out of `tune`")
        require(
            settings.output.endswith((".yaml", ".yml")), "--output", settings.output, "a .yaml file"
        )
        output = Path(settings.output)
        if output.exists() and any(map(output.samefile, self._config_files())):
            raise InputError(f"--output {output} is the config, and would be overwritten.")

    def fit(self, model: Model, datamodule: Any, ckpt_path: str | None) -> None:
        optuna, trials = self.optuna, self.settings.trials
        space = {k: v for k, v in model.search_space.items() if k not in self.typed_settings()}
        given = dict(model.hparams)
        if model.trains_on_validation:
            given["train_on_validation"] = False
        encoded = datamodule.encoded(datamodule.encoder)
        problem = type(model).__name__, given, space, encoded.checksum, datamodule.sizes
        journal = self.runs_folder() / "tune.log"
        journal.parent.mkdir(parents=True, exist_ok=True)
        study = optuna.create_study(
            study_name=digest(
                problem, datamodule.batch_size, self.settings.trainer, self.settings.patience
            ),
            storage=optuna.storages.JournalStorage(
                optuna.storages.journal.JournalFileBackend(str(journal))
            ),
            pruner=optuna.pruners.MedianPruner(n_warmup_steps=3),
            load_if_exists=True,
        )
        ended = (optuna.trial.TrialState.COMPLETE, optuna.trial.TrialState.PRUNED)
        print(f"\n{'trial':>5}{self.monitor:>10}  settings")
        while (done := len(study.get_trials(False, ended))) < trials:
            # Seeded by the count, so that a resumed search does not draw its first trials again.
            study.sampler = optuna.samplers.TPESampler(
                seed=done, multivariate=True, n_startup_trials=6
            )
            trial = study.ask()
            self._try(study, trial, type(model), given, space if done else {}, done + 1)
        if not (finished := study.get_trials(False, ended[:1])):
            raise InputError("Every trial diverged. Lower --model.learning_rate.")
        self._write(min(finished, key=lambda trial: trial.value))

    def _try(
        self, study: Any, trial: Any, kind: type[Model], given: dict, space: Space, number: int
    ) -> None:
        """The first trial has the settings as given. Those of the others are drawn near them."""
        first: dict[str, Any] = next(
            (each.user_attrs["settings"] for each in study.trials if "drawn" in each.user_attrs), {}
        )
        drawn = {
            name: _suggest(trial, name, options, first.get(name)) for name, options in space.items()
        }
        if same := [each for each in study.trials if each.user_attrs.get("drawn") == drawn]:
            study.tell(trial, state=self.optuna.trial.TrialState.PRUNED)
            print(f"{number:5}{'':10}  as trial {same[0].user_attrs['number']}")
            return
        seed_everything(self.settings.seed_everything, verbose=False)
        model, watcher = kind(**given | drawn), Watcher(trial, self.monitor)
        try:
            self.instantiate_trainer(
                callbacks=[watcher], logger=False, enable_progress_bar=False
            ).fit(model, self.datamodule)
        except DivergedError:
            watcher.pruned = True
        settings = {
            k: v for k, v in (dict(model.hparams) | model.chosen).items() if k in model.search_space
        }
        if not (watcher.pruned or watcher.validations):
            raise InputError("A trial ended before any validation. See the --trainer options.")
        for name, value in {"number": number, "settings": settings, "drawn": drawn}.items():
            trial.set_user_attr(name, value)
        if watcher.pruned:
            study.tell(trial, state=self.optuna.trial.TrialState.PRUNED)
        else:
            study.tell(trial, watcher.lowest)
        listed = ", ".join(
            f"{name} {value:.2g}" for name, value in settings.items() if value is not None
        )
        print(f"{number:5}{'pruned' if watcher.pruned else f'{watcher.lowest:.4f}':>10}  {listed}")

    def _write(self, best: Any) -> None:
        settings = self.complete_settings()
        output = Path(settings.pop("output"))
        del settings["trials"]
        settings.name = None
        settings.model.init_args.update(Namespace(**best.user_attrs["settings"]))
        with replacing(output) as path:
            path.write_text(self.as_yaml(settings), "utf-8")
        print(
            f"\nBest {self.monitor}: {best.value:.4f}. Now run: fm-lightning fit --config {output}"
        )


class Watcher(Callback):
    """Keeps the lowest validation loss, and stops a trial that lags behind the others."""

    def __init__(self, trial: Any, monitor: str) -> None:
        self.trial, self.monitor = trial, monitor
        self.lowest, self.validations, self.pruned = math.inf, 0, False

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.lowest = min(self.lowest, trainer.callback_metrics[self.monitor].item())
            self.validations += 1
            self.trial.report(self.lowest, self.validations)
            if self.trial.should_prune():
                self.pruned = trainer.should_stop = True


def _suggest(trial: Any, name: str, options: Any, near: float | None) -> Any:
    if isinstance(options, list):
        return trial.suggest_categorical(name, options)
    low, high = options
    if near:
        low, high = min(near, max(low, near / 10)), max(near, min(high, near * 10))
    return float(f"{trial.suggest_float(name, low, high, log=True):.2g}")
