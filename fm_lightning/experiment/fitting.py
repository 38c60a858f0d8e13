"""`fit`: the whole recipe, from a model and its data to tested weights and weights to ship."""

import inspect
import json
import os
import warnings
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from lightning import Trainer
from lightning.pytorch import seed_everything as set_seed
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities import rank_zero_only

from fm_lightning.data.cache import digest
from fm_lightning.data.module import DataModule
from fm_lightning.errors import InputError, suggest
from fm_lightning.experiment import report, trainers
from fm_lightning.experiment.callbacks import BestAndLast, stopping_on_signals
from fm_lightning.experiment.devices import describe_device, with_device
from fm_lightning.experiment.final import final_options, fit_final
from fm_lightning.experiment.judging import judge, moved_fields
from fm_lightning.experiment.report import Metrics
from fm_lightning.experiment.resuming import adopt_settings, find_origin, save_origin
from fm_lightning.experiment.runs import Run, find_checkpoint, runs_folder, write_config
from fm_lightning.experiment.tensorboard import RunLogger
from fm_lightning.experiment.trainers import early_stopping, evaluate, listed, make_trainer
from fm_lightning.files import replacing
from fm_lightning.inference.evaluation import against, verdict_sentence
from fm_lightning.inference.predictor import Predictor
from fm_lightning.models.base import Model
from fm_lightning.training.checkpoint import read_checkpoint


def fit(
    model: Model,
    data: DataModule,
    *,
    name: str | None = None,
    ckpt_path: str | Path | None = None,
    patience: int | None = 3,
    save_minutes: float = 5,
    final: bool = True,
    seed_everything: int | None = 0,
    config: dict[str, Any] | None = None,
    **options: Any,
) -> Run:
    """Train with early stopping, test the best weights, and go on to weights that saw every row.

    With a model that has been trained, it is a warm start. The model ends with the best weights.

    Args:
        name: The runs' folder. By default the config file's name, or such as fm_table.
        ckpt_path: A checkpoint to resume or evaluate, or the newest `last`, `best` or `final`.
        patience: Stop after this many validations with no lower loss. None or null never does.
        save_minutes: How often a long epoch saves last.ckpt.
        final: Whether to go on to final.ckpt, which has learned from every row.
        seed_everything: The seed. None leaves the random state as it is.
        config: What to save as config.yaml, in place of these arguments.
        options: Those of Lightning's Trainer, such as `max_epochs`.
    """
    _check_arguments(model, data, options)
    name = name or f"{type(model).__name__}_{type(data).__name__}".lower()
    runs, from_python = runs_folder(options.get("default_root_dir"), name), config is None
    recipe = {"name": name, "patience": patience, "save_minutes": save_minutes, "final": final}
    config = config or _config(model, data, options) | recipe | {"seed_everything": seed_everything}
    path = find_checkpoint(ckpt_path, runs) if ckpt_path else _requeued(runs, config)
    run = Run.holding(path) if path else None
    if run and not config.get("warm_start"):
        config = config | {"warm_start": yaml.safe_load(run.config.read_bytes()).get("warm_start")}
    if seed_everything is not None:
        set_seed(seed_everything, verbose=False)

    # The origin is the model as the run began. The final weights start from it too.
    origin, first_step = deepcopy(model), 0
    if path:
        first_step = (checkpoint := read_checkpoint(path))["global_step"]
        if from_python:
            adopt_settings(model, checkpoint)
            config["model"] = _config(model, data, options)["model"]
        model.restore(checkpoint)
        origin = find_origin(model, run, config.get("warm_start"), path)
        origin.provenance = replace(origin.provenance, options=model.provenance.options)
    # Before a folder is made, so that a mistake in the data leaves no empty run behind.
    start = model.prepare(data, resumed=bool(path))
    report.say(report.describe(data, warm=start.kind == "warm"))
    options, given = with_device(options, model, start), options
    report.say(describe_device(options, given))
    callbacks = early_stopping(data, options, patience)

    if options.get("fast_dev_run") or options.get("enable_checkpointing") is False:
        run = Run(runs)  # It saves nothing, so the last weights stand in for the best.
        trainer = make_trainer(model, options, runs, callbacks)
        _train(trainer, model, data, path, first_step)
        run.metrics, run.predictor = evaluate(trainer, model, data, "test"), Predictor(model)
        report.say(report.results(model, data, "test", run.metrics))
        return run

    run = run or rank_zero_only(Run.create)(runs) or Run(runs)
    saver = BestAndLast(run, trainers.monitor(data), save_minutes)
    save_config = rank_zero_only(lambda *_: _begin(run, config, data, origin))
    callbacks += [saver, LambdaCallback(on_train_start=save_config)]
    loggers = [] if options.get("logger") is False else [RunLogger(run, model, data, first_step)]
    options = options | {"logger": [*loggers, *listed(options.get("logger"))]}
    for_final = final_options(options)
    with stopping_on_signals(run) as signals:
        trainer = make_trainer(model, options, run.folder, [*callbacks, signals])
        _train(trainer, model, data, path, first_step)
    model.restore(read_checkpoint(run.best))
    run.metrics = saver.best | {f"chosen/{name}": value for name, value in model.chosen.items()}
    if saver.monitor not in saver.best and not model.trains_on_validation:
        run.metrics |= evaluate(trainer, model, data, "val")
    tested, compared = _test(trainer, model, origin, data, options)
    moved = moved_fields(model, origin, data) if compared else {}
    run.metrics |= tested | {f"drift/{name}": index for name, index in moved.items()}
    if trainer.is_global_zero:
        with replacing(run.folder / "metrics.json") as partial:
            partial.write_text(json.dumps(dict(sorted(run.metrics.items())), indent=2) + "\n")
        for logger in loggers:
            logger.show_model(model, data, trainer.global_step)
    if final:
        fit_final(origin, model, data, for_final, run, save_minutes)
        run.has_final = True
    _job_marker(run, config).unlink(missing_ok=True)
    report.say(report.whereabouts(run, saver.best_step))
    if moved:
        report.say(f"\nThese fields have moved since the old model's training: {', '.join(moved)}.")
    if compared:
        run.verdict = compared["verdict"]
        report.say("\n" + verdict_sentence(model.task, "the old model", compared))
    return run


def _check_arguments(model: object, data: object, options: dict[str, Any]) -> None:
    if not (isinstance(model, Model) and isinstance(data, DataModule)):
        raise InputError('`fit` takes a model and then its data: fit(FM(), Table(rows, "label")).')
    known = [*inspect.signature(Trainer).parameters, *inspect.signature(fit).parameters]
    for name in options.keys() - known:
        raise InputError(f"`fit` has no option {name!r}. {suggest(name, known, list_them=False)}")


def _train(trainer: Trainer, model: Model, data: DataModule, path: Path | None, step: int) -> None:
    if path:
        report.say(f"Resuming {path} from step {step:,}.")
    try:
        trainer.fit(model, data, ckpt_path=path, weights_only=True)
    except ValueError as error:
        if isinstance(error, InputError) or "`val_check_interval`" not in str(error):
            raise
        raise InputError(f"`trainer.val_check_interval`:{error}") from None
    if not trainer.global_step:
        raise InputError("No step was taken. See `trainer.max_epochs` and `trainer.max_steps`.")
    if trainer.global_step == step:
        report.say("It had ended already. To go on, raise max_epochs or patience.")


def _test(
    trainer: Trainer, model: Model, origin: Model, data: DataModule, options: dict[str, Any]
) -> tuple[Metrics, dict[str, Any] | None]:
    """Test the model, and show it. If it started from a trained one, also compare the two."""
    old, folder = {}, Path(trainer.default_root_dir)
    if origin.trained:
        unwatched = options | {"callbacks": None, "logger": None}
        with warnings.catch_warnings(action="ignore"):  # The new model gives the same warnings.
            old = evaluate(make_trainer(model, unwatched, folder), origin, data, "test")
    if not (tested := evaluate(trainer, model, data, "test")):
        return {}, None
    measured = judge([model, origin] if old else [model], data)
    tested |= report.ends(measured.metrics, "test")
    report.say(report.results(model, data, "test", tested, old))
    tested |= {f"old/{name}": value for name, value in old.items()}
    if not measured.differences:
        return tested, None
    return tested | report.ends(measured.differences, "against"), against(model.task, measured)


def _config(model: Model, data: DataModule, options: dict[str, Any]) -> dict[str, Any]:
    """The arguments as the command line takes them, without callbacks or a frame's rows."""

    def entry(instance: object, arguments: Any) -> dict[str, Any]:
        kind = type(instance)
        home = "fm_lightning" if kind.__module__.startswith("fm_lightning.") else kind.__module__
        return {"class_path": f"{home}.{kind.__name__}", "init_args": dict(arguments)}

    def plain(value: Any) -> Any:
        return str(value) if isinstance(value, Path) else getattr(value, "tolist", lambda: None)()

    trainer = {name: v for name, v in options.items() if name not in ("callbacks", "plugins")}
    config = {"model": entry(model, model.hparams), "data": entry(data, data.plain_arguments)}
    return json.loads(json.dumps(config | {"trainer": trainer}, default=plain))


def settled(config: dict[str, Any], data: DataModule) -> dict[str, Any]:
    """The config with all that was inferred, so that it repeats the run from its start."""
    arguments = config["data"].get("init_args", {}) | data.settled_options()
    return config | {"data": config["data"] | {"init_args": arguments}, "ckpt_path": None}


def _begin(run: Run, config: dict[str, Any], data: DataModule, origin: Model) -> None:
    old = origin.trained and (config.get("warm_start") or str(run.checkpoint("start")))
    forgets = origin.forget_after if old else None
    save_origin(origin, run)
    write_config(
        settled(config, data) | {"warm_start": old or None, "forget_after": forgets}, run.config
    )
    if "SLURM_JOB_ID" in os.environ:
        _job_marker(run, config).touch()


def _job_marker(run: Run, config: dict[str, Any]) -> Path:
    """A file that marks a run, until it ends, as that of this SLURM job and these arguments."""
    arguments = {name: value for name, value in config.items() if value is not None}
    return run.folder / f".slurm-{digest(os.environ.get('SLURM_JOB_ID'), arguments)}"


def _requeued(runs: Path, config: dict[str, Any]) -> Path | None:
    """The last checkpoint of this job's own unfinished run."""
    own = (run for run in Run.versions(runs).values() if _job_marker(run, config).exists())
    return next((path for run in own if (path := run.checkpoint("last")).exists()), None)
