"""The checkpoints of a run of the command line: the best, the last, and resuming from one."""

import shutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint

from .callbacks.recording import warn
from .configuration import ConfigError
from .report.names import direction_of


def with_checkpoints(callbacks: list[Any], settings: dict[str, Any], folder: Path, package: str) -> list[Any]:
    resumed, options = settings["resume"], settings["trainer"]
    if resumed is not None:
        callbacks = [*callbacks, _ResumeCheck(resumed)]
    if not options.get("enable_checkpointing", True):
        return callbacks
    shared: dict[str, Any] = {"dirpath": folder, "enable_version_counter": False}
    best = _saver_class(package)(filename="best", monitor=settings["monitor"], mode=_mode(settings), **shared)
    # Lightning would save only at validations, and lose the epochs after the last one.
    skips_epochs = options.get("check_val_every_n_epoch") not in (1, None)
    last = _saver_class(package)(filename="last", save_on_train_epoch_end=skips_epochs or None, **shared)
    earlier = [] if resumed is None else [_EarlierBest(best, Path(resumed))]
    # The Trainer takes the first saver as the source of its best checkpoint.
    return [best, *callbacks, *earlier, last]


def is_checkpoint(path: Path) -> bool:
    """A file, or the folder of a sharded checkpoint."""
    return path.is_file() or (path / "meta.pt").is_file()


@cache
def _saver_class(package: str) -> Any:
    """Lightning would drop a plain one for any that the model's `configure_callbacks` returns."""
    # A checkpoint stores a callback's state under the name of its class.
    return type(
        "ModelCheckpoint",
        (import_module(package).callbacks.ModelCheckpoint,),
        {"__reduce__": lambda self: (_blank_saver, (package,), vars(self))},
    )


def _blank_saver(package: str) -> Any:
    """For spawned ranks, which cannot import a class that was made at run time."""
    return object.__new__(_saver_class(package))


class _ResumeCheck(L.Callback):
    """What Lightning lets pass: another optimizer's state, and a run that has no steps left."""

    def __init__(self, resumed: str) -> None:
        self._resumed, self._step = resumed, -1
        self._stored: list[tuple[set[str], set[str]]] = []

    @staticmethod
    def _options(state: Mapping[str, Any]) -> set[str]:
        return {name for group in state.get("param_groups", ()) for name in group}

    def on_load_checkpoint(
        self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._step = checkpoint.get("global_step", -1)
        self._stored = [(set(s), self._options(s)) for s in checkpoint.get("optimizer_states", ())]

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        for optimizer, (parts, stored) in zip(trainer.optimizers, self._stored, strict=False):
            own = self._options(state := optimizer.state_dict())
            # A scheduler, or a newer torch, only adds options.
            if set(state) != parts or (own - stored and stored - own):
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
        if not trainer.strategy.broadcast(is_checkpoint(earlier)):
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


def _mode(settings: dict[str, Any]) -> str:
    """Whether the best checkpoint has the "min" or the "max" of the monitor."""
    if not isinstance(monitor := settings["monitor"], str):
        raise ConfigError("monitor must name a logged value, unless trainer.enable_checkpointing=false.")
    if not (direction := settings["direction"] or direction_of(monitor)):
        raise ConfigError(
            f"It is not clear whether a higher {monitor} is better; set direction to minimize or maximize."
        )
    return "max" if direction == "maximize" else "min"
