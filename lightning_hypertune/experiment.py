"""One run of the command line: fit, score the best checkpoint, and fill the run's folder."""

import json
import math
import time
from collections.abc import Mapping
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import lightning as L
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only
lazy import wandb

from .callbacks import internals
from .callbacks.ranks import Ranks
from .callbacks.recording import warn
from .checkpoints import is_checkpoint, with_checkpoints
from .configuration import ConfigError, build, build_tuner
from .optimizer_choice import choose_optimizer
from .packages import NATIVE, package_of, retargeted

PRETRAINING = "lightning_hypertune.search.Pretraining"


class Parts(NamedTuple):
    """What the settings make, short of the Trainer. `callbacks` ends with the `tuners`."""

    model: L.LightningModule
    data: L.LightningDataModule
    logger: Logger
    callbacks: list[Any]
    tuners: list[Any]


def assemble(settings: dict[str, Any]) -> Parts:
    """This also points the settings of the logger and the Trainer at the model's Lightning package."""
    if settings["seed"] is not None:
        L.seed_everything(settings["seed"], workers=True, verbose=False)
    tuners = [tuner for group in ("tuner", "lr_tuner") if (tuner := build_tuner(settings[group]))]
    data = build("data", settings["data"])
    linked = {argument: _attribute(data, name) for argument, name in settings["from_data"].items()}
    model = build("model", settings["model"], **linked)
    _require_type("model", model, "LightningModule")
    _require_type("data", data, "LightningDataModule")
    package = package_of(model)
    if package_of(data) != package:
        raise ConfigError(
            f"The model derives from {package}, and the data from {package_of(data)}. Import both from one."
        )
    if package != NATIVE and "FSDP2Strategy" in str(settings["trainer"].get("strategy")):
        raise ConfigError(
            f"strategy=fsdp needs classes of {NATIVE}. Import them from it, or use strategy=ddp."
        )
    settings |= {group: retargeted(settings[group], package) for group in ("logger", "trainer")}
    choose_optimizer(model, settings["optimizer"])
    logger = build("logger", settings["logger"])
    callbacks = [build("callback", callback) for callback in settings["trainer"]["callbacks"]]
    for callback in callbacks:
        if not internals.is_a(callback, "Callback"):
            raise ConfigError(f"trainer.callbacks has a {type(callback).__name__}, which is not a Callback.")
    if settings["pretraining"]["method"] != "none":
        callbacks.append(build("pretraining", {"_target_": PRETRAINING, **settings["pretraining"]}))
    return Parts(model, data, logger, callbacks + tuners, tuners)


def refuse_restarts(trainer: L.Trainer) -> None:
    """Under --multirun."""
    if internals.restarts_the_script(trainer):
        raise ConfigError(
            f"--multirun cannot start the ranks of {type(trainer.strategy).__name__}: each would run the "
            "whole sweep again. Use strategy=ddp_spawn, strategy=single or hydra/launcher=slurm, or give "
            "each job its own command."
        )


def loggable(settings: dict[str, Any]) -> dict[str, Any]:
    """A search's options say nothing about one fit, and its storage may have a password."""
    return {key: value for key, value in settings.items() if key != "search"}


def run(settings: dict[str, Any], folder: Path, *, multirun: bool = False) -> dict[str, Any]:
    """Run the job that `settings` describe, write its files to `folder`, and return its result."""
    if settings["resume"] is not None and not is_checkpoint(Path(str(settings["resume"]))):
        raise ConfigError(
            f"resume={settings['resume']} is not a checkpoint. Give a run's checkpoints/last.ckpt."
        )
    model, data, logger, callbacks, tuners = assemble(settings)
    # Two tuners of one Trainer share their schedule.
    tuner = tuners[0] if tuners else None
    trainer = _build_trainer(settings, folder, logger, callbacks, package_of(model))
    if multirun:
        refuse_restarts(trainer)

    if settings["resume"] is not None and internals.is_a(logger, "CSVLogger"):
        _set_metrics_aside(Path(str(logger.log_dir)))

    exit_code = 1
    try:
        _log_settings(logger, settings)
        started = time.perf_counter()
        trainer.fit(model, datamodule=data, ckpt_path=settings["resume"])
        seconds = time.perf_counter() - started
        # First, so that a fault in a test step does not cost the schedule.
        if trainer.is_global_zero and tuner and tuner.schedule:
            tuner.schedule.export(folder)
            tuner.schedule.plot(folder / "schedule.png")
        values = dict(tuner.values) if tuner else {}
        result = {"values": values, **_score(trainer, model, data), "seconds": seconds}
        if trainer.is_global_zero:
            _write(folder, result)
        exit_code = 0
        return result
    finally:
        # Lightning leaves the W&B run open, and the next job of a multirun would log into it.
        if internals.is_a(logger, "WandbLogger"):
            wandb.finish(exit_code)


def _attribute(data: object, name: str) -> Any:
    if not hasattr(data, name):
        raise ConfigError(
            f"from_data asks for {name!r}, which {type(data).__name__} lacks. It is read before setup(), so "
            "set it in __init__ or make it a property. For your own classes, use recipe=custom."
        )
    return getattr(data, name)


def _require_type(group: str, built: object, expected: str) -> None:
    if not internals.is_a(built, expected):
        raise ConfigError(
            f"{group}._target_ gave a {type(built).__name__}, which is not a {expected}. "
            "Derive it from that class."
        )


@rank_zero_only
def _set_metrics_aside(folder: Path) -> None:
    """A `CSVLogger` would delete those of a run that resumes in its own folder."""
    if (metrics := folder / "metrics.csv").is_file():
        names = (folder / f"metrics_{number}.csv" for number in count(1))
        metrics.rename(next(name for name in names if not name.exists()))


def _log_settings(logger: Logger, settings: dict[str, Any]) -> None:
    try:
        logger.log_hyperparams(loggable(settings))
    except wandb.Error as error:
        raise ConfigError(
            f"W&B did not start: {error}\nRun `wandb login`, or add logger.offline=true."
        ) from error


def _build_trainer(
    settings: dict[str, Any], folder: Path, logger: Logger, callbacks: list[Any], package: str
) -> L.Trainer:
    options = {
        "_target_": f"{package}.Trainer",
        "default_root_dir": str(folder),
        **settings["trainer"],
    }
    del options["callbacks"]
    callbacks = with_checkpoints(callbacks, settings, folder / "checkpoints", package)
    if options.get("enable_progress_bar", True) and not any(
        internals.is_a(c, "ProgressBar") for c in callbacks
    ):
        callbacks.append(import_module(package).callbacks.TQDMProgressBar(refresh_rate=10))
    return build("trainer", options, callbacks=callbacks, logger=options.pop("logger", logger))


def _score(trainer: L.Trainer, model: L.LightningModule, data: L.LightningDataModule) -> dict[str, Any]:
    """Validate and test the best checkpoint, or the final weights if there is none to read."""
    last = trainer.callback_metrics.get("val_loss")
    scores = {"val_loss": None, "test_loss": None, "last_val_loss": None if last is None else last.item()}
    best = getattr(trainer.checkpoint_callback, "best_model_path", None) or None
    if best and not all(Ranks(trainer).gather(is_checkpoint(Path(best)))):
        warn(
            trainer,
            f"Not every rank can read {best}, so the scores are those of the final weights. Put "
            "hydra.run.dir on a file system that all nodes share.",
        )
        best = None
    # This run wrote the checkpoint, so it is safe to unpickle whatever the user's module keeps in it.
    source: dict[str, Any] = {"datamodule": data, "ckpt_path": best, "weights_only": False, "verbose": False}
    reports: list[Mapping[str, float]] = []
    if internals.defines(model, "validation_step") and internals.defines(data, "val_dataloader"):
        # Logged, the best score would look like a sudden gain at the end of the validation curve.
        loggers, trainer.loggers = trainer.loggers, []
        reports += trainer.validate(model, **source)
        trainer.loggers = loggers
    if internals.defines(model, "test_step") and internals.defines(data, "test_dataloader"):
        # This process has not seen the columns that spawned ranks wrote, so it cannot add to their file.
        if internals.spawns(trainer):
            trainer.loggers = [
                logger for logger in trainer.loggers if not internals.is_a(logger, "CSVLogger")
            ]
        reports += trainer.test(model, **source)
    for report in reports:
        scores.update(report)
    # JSON has no NaN or infinity.
    return {
        name: score if score is not None and math.isfinite(score) else None for name, score in scores.items()
    }


def _write(folder: Path, result: dict[str, Any]) -> None:
    (folder / "result.json").write_text(json.dumps(result, indent=2) + "\n", encoding="utf-8")
    print()
    for name, score in result.items():
        if name != "values":
            print(f"{name:<16} {'-' if score is None else format(score, '.4g')}")
    print(f"Results are in {folder}")
