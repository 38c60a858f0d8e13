"""A search over a model's settings with Optuna, on training and validation rows only."""

import logging
import math
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer, seed_everything

from fm_lightning.data.cache import digest
from fm_lightning.data.module import DataModule
from fm_lightning.errors import DivergedError, InputError, needs_extra, require
from fm_lightning.experiment import report
from fm_lightning.experiment.callbacks import Monitor
from fm_lightning.experiment.devices import describe_device, with_device
from fm_lightning.experiment.trainers import early_stopping, make_trainer, monitor
from fm_lightning.models.base import Model
from fm_lightning.training.settings import PENALTIES


def tune(
    model: Model, data: DataModule, fixed: Collection[str], folder: Path, config: Any, options: Any
) -> dict[str, Any]:
    """Return the settings to change. The first trial has the model's, and the others are near them.

    Args:
        fixed: The model's arguments that stay as they are.
        folder: Where the trials are recorded, so that a later search goes on from them.
        config: It has the number of `trials`, the `patience` and `seed_everything`.
        options: Those of the Trainer.
    """
    with needs_extra("tune"):
        from optuna.samplers import TPESampler
        from optuna.trial import TrialState
    trials, patience, seed = config.trials, config.patience, config.seed_everything
    require(trials >= 1, "command.trials", trials, "at least 1")
    # One number for all fields would do worse than the penalties that set themselves.
    tuned = {k: v for k, v in model.search_space.items() if k not in PENALTIES or k in model.given}
    space = {name: each for name, each in tuned.items() if name not in fixed}
    given: dict[str, Any] = dict(model.hparams)
    given |= {"train_on_validation": False} if model.trains_on_validation else {}
    options = options | {"callbacks": None, "logger": None, "enable_progress_bar": False}
    checksum = (start := model.prepare(data)).encoded.checksum
    report.say(report.describe(data))
    start.show_fields()
    problem = type(model).__name__, given, space, checksum, data.sizes, data.batch_size
    study = _open_study(folder / "tune.log", digest(*problem, options, patience))
    options, asked = with_device(options, model, start), options
    report.say(describe_device(options, asked))
    print(f"\n{'trial':>5}{(watched := monitor(data)).name:>12}  settings")
    while (done := len(study.get_trials(False, (TrialState.COMPLETE, TrialState.PRUNED)))) < trials:
        # Seeded by the count, so that a resumed search does not draw its first trials again.
        study.sampler = TPESampler(seed=done, multivariate=True, n_startup_trials=6)
        earlier = [each.user_attrs for each in study.trials if "drawn" in each.user_attrs]
        trial, near = study.ask(), earlier[0]["settings"] if earlier else {}
        drawn = {k: _suggest(trial, k, each, near.get(k)) for k, each in space.items() if done}
        if same := [each["number"] for each in earlier if each["drawn"] == drawn]:
            study.tell(trial, state=TrialState.PRUNED)
            print(f"{done + 1:5}{'':12}  as trial {same[0]}")
            continue
        seed_everything(seed, verbose=False)
        tried, watcher = type(model)(**given | drawn), Watcher(trial, watched)
        callbacks = [watcher, *early_stopping(data, options, patience)]
        try:
            make_trainer(tried, options, folder, callbacks).fit(tried, data)
        except DivergedError:
            watcher.pruned = True
        if not (watcher.pruned or watcher.validations):
            raise InputError("A trial ended before any validation. See the Trainer's options.")
        settings = {
            k: v for k, v in (tried.hparams_initial | {"rank": tried.rank}).items() if k in tuned
        }
        for name, value in {"number": done + 1, "settings": settings, "drawn": drawn}.items():
            trial.set_user_attr(name, value)
        study.tell(trial, *(None, TrialState.PRUNED) if watcher.pruned else (watcher.lowest,))
        listed = ", ".join(f"{name} {v:.2g}" for name, v in settings.items() if v is not None)
        result = "pruned" if watcher.pruned else f"{watched.sign * watcher.lowest:.4f}"
        print(f"{done + 1:5}{result:>12}  {listed}")
    if not study.get_trials(False, [TrialState.COMPLETE]):
        raise InputError("Every trial diverged. Lower `model.learning_rate`.")
    print(f"\nBest {watched.name}: {watched.sign * study.best_value:.4f}.")
    return study.best_trial.user_attrs["drawn"]


def _open_study(path: Path, name: str) -> Any:
    import optuna
    from optuna.storages import journal

    optuna.logging.set_verbosity(logging.ERROR)
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
    path.parent.mkdir(parents=True, exist_ok=True)
    # The default lock is a symbolic link, which Windows lets few users make.
    backend = journal.JournalFileBackend(str(path), journal.JournalFileOpenLock(str(path)))
    storage, pruner = journal.JournalStorage(backend), optuna.pruners.MedianPruner(n_warmup_steps=3)
    return optuna.create_study(storage=storage, pruner=pruner, study_name=name, load_if_exists=True)


class Watcher(Callback):
    """It keeps the lowest validation loss, and stops a trial that lags behind the others."""

    def __init__(self, trial: Any, monitor: Monitor) -> None:
        self.trial, self.monitor = trial, monitor
        self.lowest, self.validations, self.pruned = math.inf, 0, False

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.lowest = min(
                self.lowest, self.monitor.sign * trainer.callback_metrics[self.monitor.name].item()
            )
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
