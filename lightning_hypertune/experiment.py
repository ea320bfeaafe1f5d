"""One run of the command line: fit, score the best checkpoint, and fill the run's folder."""

import json
import math
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import lightning as L
import wandb
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger
from lightning.pytorch.utilities.model_helpers import is_overridden

from .callbacks import internals
from .callbacks.ranks import Ranks
from .callbacks.recording import warn
from .configuration import ConfigError, build, build_tuner
from .optimizer_choice import choose_optimizer
from .report.names import direction_of

PRETRAINING = "lightning_hypertune.search.Pretraining"


class Parts(NamedTuple):
    """What the settings make, short of the Trainer. `callbacks` ends with the `tuners`."""

    model: L.LightningModule
    data: L.LightningDataModule
    logger: Logger
    callbacks: list[Any]
    tuners: list[Any]


def assemble(settings: dict[str, Any]) -> Parts:
    if settings["seed"] is not None:
        L.seed_everything(settings["seed"], workers=True, verbose=False)
    tuners = [tuner for group in ("tuner", "lr_tuner") if (tuner := build_tuner(settings[group]))]
    data = build("data", settings["data"])
    linked = {argument: _attribute(data, name) for argument, name in settings["from_data"].items()}
    model = build("model", settings["model"], **linked)
    _require_type("model", model, L.LightningModule)
    _require_type("data", data, L.LightningDataModule)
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
    if settings["resume"] is not None and not _is_checkpoint(Path(str(settings["resume"]))):
        raise ConfigError(
            f"resume={settings['resume']} is not a checkpoint. Give a run's checkpoints/last.ckpt."
        )
    model, data, logger, callbacks, tuners = assemble(settings)
    # Two tuners of one Trainer share their schedule.
    tuner = tuners[0] if tuners else None
    trainer = _build_trainer(settings, folder, logger, callbacks)
    if multirun:
        refuse_restarts(trainer)
    if settings["direction"] is None and direction_of(monitor := settings["monitor"]) == "maximize":
        warn(
            trainer,
            f"The best checkpoint will have the lowest {monitor}. For the highest, add direction=maximize.",
        )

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
        if isinstance(logger, WandbLogger):
            wandb.finish(exit_code)


def _is_checkpoint(path: Path) -> bool:
    """A file, or the folder of a sharded checkpoint."""
    return path.is_file() or (path / "meta.pt").is_file()


def _attribute(data: object, name: str) -> Any:
    if not hasattr(data, name):
        raise ConfigError(
            f"from_data asks for {name!r}, which {type(data).__name__} lacks. It is read before setup(), so "
            "set it in __init__ or make it a property. For your own classes, use recipe=custom."
        )
    return getattr(data, name)


def _require_type(group: str, built: object, expected: type) -> None:
    if not isinstance(built, expected):
        raise ConfigError(
            f"{group}._target_ gave a {type(built).__name__}, which is not a "
            f"lightning.pytorch.{expected.__name__}. Derive it from that class."
        )


def _log_settings(logger: Logger, settings: dict[str, Any]) -> None:
    try:
        logger.log_hyperparams(loggable(settings))
    except wandb.Error as error:
        raise ConfigError(
            f"W&B did not start: {error}\nRun `wandb login`, or add logger.offline=true."
        ) from error


class _ResumeCheck(L.Callback):
    """What Lightning lets pass: another optimizer's state, and a run that has no steps left."""

    def __init__(self, resumed: str) -> None:
        self._resumed, self._step = resumed, -1
        self._stored: list[set[str]] = []

    @staticmethod
    def _options(state: Mapping[str, Any]) -> set[str]:
        return {name for group in state.get("param_groups", ()) for name in group}

    def on_load_checkpoint(
        self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._step = checkpoint.get("global_step", -1)
        self._stored = [self._options(state) for state in checkpoint.get("optimizer_states", ())]

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        for optimizer, stored in zip(trainer.optimizers, self._stored, strict=False):
            # A scheduler, or a newer torch, only adds options.
            if (own := self._options(optimizer.state_dict())) - stored and stored - own:
                raise ConfigError(
                    f"resume={self._resumed} was not trained with {type(optimizer).__name__}. Repeat the "
                    "optimizer of the run that wrote it. Its folder has it in .hydra/overrides.yaml."
                )

    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.global_step == self._step:
            warn(
                trainer,
                f"{self._resumed} is from the run's end, so nothing was trained. Raise trainer.max_epochs.",
            )


class _EarlierBest(L.Callback):
    """Lightning forgets the best checkpoint of a run that resumes in another folder. This brings it along."""

    def __init__(self, saver: ModelCheckpoint, resumed: Path) -> None:
        self._saver, self._resumed = saver, resumed

    def on_load_checkpoint(
        self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        state, folder = checkpoint["callbacks"].get(self._saver.state_key), self._saver.dirpath
        if trainer.state.fn != "fit" or not state or not state["best_k_models"] or state["dirpath"] == folder:
            return
        name = Path(state["best_model_path"]).name
        earlier, best = self._resumed.with_name(name), Path(str(folder), name)
        if not trainer.strategy.broadcast(_is_checkpoint(earlier)):
            warn(trainer, f"{earlier} is missing, so the best checkpoint is the best since the resume.")
            return
        if trainer.is_global_zero and earlier.resolve() != best.resolve():
            best.parent.mkdir(parents=True, exist_ok=True)
            if earlier.is_dir():
                shutil.copytree(earlier, best, dirs_exist_ok=True)
            else:
                shutil.copyfile(earlier, best)
        state.update(dirpath=folder, best_model_path=str(best), kth_best_model_path=str(best))
        state["best_k_models"] = {str(best): state["best_model_score"]}


def _build_trainer(settings: dict[str, Any], folder: Path, logger: Logger, callbacks: list[Any]) -> L.Trainer:
    options = {
        "_target_": "lightning.pytorch.Trainer",
        "default_root_dir": str(folder),
        **settings["trainer"],
    }
    del options["callbacks"]
    if settings["resume"] is not None:
        callbacks.append(_ResumeCheck(settings["resume"]))
    if options.get("enable_checkpointing", True):
        if not isinstance(settings["monitor"], str):
            raise ConfigError("monitor must name a logged value, unless trainer.enable_checkpointing=false.")
        shared: dict[str, Any] = {"dirpath": folder / "checkpoints", "enable_version_counter": False}
        # The Trainer takes the first of these as the source of its best checkpoint.
        mode = "max" if settings["direction"] == "maximize" else "min"
        best = ModelCheckpoint(filename="best", monitor=settings["monitor"], mode=mode, **shared)
        callbacks.insert(0, best)
        if settings["resume"] is not None:
            callbacks.append(_EarlierBest(best, Path(settings["resume"])))
        callbacks.append(ModelCheckpoint(filename="last", **shared))
    if options.get("enable_progress_bar", True) and not any(
        isinstance(c, L.pytorch.callbacks.ProgressBar) for c in callbacks
    ):
        callbacks.append(TQDMProgressBar(refresh_rate=10))
    return build("trainer", options, callbacks=callbacks, logger=options.pop("logger", logger))


def _score(trainer: L.Trainer, model: L.LightningModule, data: L.LightningDataModule) -> dict[str, Any]:
    """Validate and test the best checkpoint, or the final weights if there is none to read."""
    last = trainer.callback_metrics.get("val_loss")
    scores = {"val_loss": None, "test_loss": None, "last_val_loss": None if last is None else last.item()}
    best = getattr(trainer.checkpoint_callback, "best_model_path", None) or None
    if best and not all(Ranks(trainer).gather(_is_checkpoint(Path(best)))):
        warn(
            trainer,
            f"Not every rank can read {best}, so the scores are those of the final weights. Put "
            "hydra.run.dir on a file system that all nodes share.",
        )
        best = None
    # This run wrote the checkpoint, so it is safe to unpickle whatever the user's module keeps in it.
    source: dict[str, Any] = {"datamodule": data, "ckpt_path": best, "weights_only": False, "verbose": False}
    reports: list[Mapping[str, float]] = []
    if is_overridden("validation_step", model) and is_overridden("val_dataloader", data):
        # Logged, the best score would look like a sudden gain at the end of the validation curve.
        loggers, trainer.loggers = trainer.loggers, []
        reports += trainer.validate(model, **source)
        trainer.loggers = loggers
    if is_overridden("test_step", model) and is_overridden("test_dataloader", data):
        # This process has not seen the columns that spawned ranks wrote, so it cannot add to their file.
        if internals.spawns(trainer):
            trainer.loggers = [logger for logger in trainer.loggers if not isinstance(logger, CSVLogger)]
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
