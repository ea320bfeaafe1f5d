"""One fit or test of a trial, on every rank."""

import copy
import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import lightning as L
lazy import wandb

from ..callbacks import internals
from ..callbacks.recording import say_into
from ..errors import SetupError, refuse
from ..packages import package_of
from ..report.schedule import Schedule
from .folds import folded, part_of
from .judging import Judge, Watch, for_spawned_ranks
from .options import PLACEMENT, Options, SearchError
from .space import Labels, Space
from .team import Team

CHECKPOINT = "best.ckpt"
_QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Order(NamedTuple):
    """What rank 0 asks of all ranks: a fit, or with `checkpoint` a test."""

    labels: Labels
    name: str
    group: str
    folder: str
    fold: int | None = None
    checkpoint: str | None = None


class Params(dict[str, Any]):
    """The values that were drawn for a trial.

    Attributes:
        name: Such as `trial-7` or `trial-7-fold-0`.
        group: The same for all trials of a study, and unique to it.
        folder: This fit's own folder.
        fold: Its number, under cross-validation.
    """

    def __init__(self, values: Mapping[str, Any], order: Order) -> None:
        super().__init__(values)
        self.name, self.group, self.folder, self.fold = (
            order.name,
            order.group,
            Path(order.folder),
            order.fold,
        )


class Fit:
    """What a trial trains.

    Args:
        model: A new LightningModule.
        train: A LightningDataModule, or a training loader. None takes the loaders from the model.
        val, test: Loaders, beside a training loader.
        hyperparameters: What the loggers record. By default, the drawn values.
        trainer: Arguments of the Trainer. It has no logger, progress bar or summary unless they say so.
    """

    def __init__(
        self,
        model: Any,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        *,
        hyperparameters: Mapping[str, Any] | None = None,
        **trainer: Any,
    ) -> None:
        is_module = internals.is_a(train, "LightningDataModule")
        problems = [
            f"{name} is the same for all trials; pass it to search()" for name in PLACEMENT if name in trainer
        ]
        if not internals.is_a(model, "LightningModule"):
            problems.append(f"the model is a {type(model).__name__}; give a LightningModule")
        if is_module and (val is not None or test is not None):
            problems.append("it has both a data module and loaders; give one or the other")
        refuse("Fit got bad arguments", problems)
        self.model, self.val, self.test = model, val, test
        self.datamodule: Any = train if is_module else None
        self.train: Any = None if is_module else train
        self.hyperparameters, self.trainer = hyperparameters, trainer

    @property
    def loader_hooks(self) -> Any:
        """What gives the loaders that were not passed."""
        return self.model if self.datamodule is None else self.datamodule


class Fitter:
    def __init__(self, build: Callable[[Params], Fit], space: Space, options: Options, team: Team) -> None:
        self._build, self._space, self._options, self._team = build, space, options, team
        self._trained: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def build(self, order: Order) -> Fit:
        fit = self._build(Params(self._space.values(order.labels), order))
        if not isinstance(fit, Fit):
            raise SetupError(
                f"build returned a {type(fit).__name__}. Return Fit(model, data, max_epochs=...)."
            )
        return fit

    def run(self, order: Order, judge: Judge | None = None) -> dict[str, float]:
        """On rank 0: have all ranks carry out the order. Returns the tuned values, or the test scores."""
        self._team.share({"order": order})
        return self.obey(order, judge)

    def obey(self, order: Order, judge: Judge | None = None) -> dict[str, float]:
        with self._team.together():
            if self._options.seed is not None:
                L.seed_everything(self._options.seed, workers=True, verbose=False)
            fit = self.build(order)
            if order.checkpoint is None:
                self._require_new_weights(fit.model)
            has_length = fit.trainer.get("max_epochs") is not None or fit.trainer.get("max_steps", -1) != -1
            watch = Watch(self._options.monitor, Path(order.folder, CHECKPOINT), has_length=has_length)
            trainer = self._trainer(fit, order, watch)
        if order.checkpoint is not None:
            with self._team.together():
                return _test(trainer, fit, order.checkpoint)
        with (
            self._team.together(),
            _logging(trainer, fit.hyperparameters or self._space.printable(order.labels)),
        ):
            self._fit(trainer, fit, order, watch, judge)
            if judge is None:
                return {}
            return _tuned_values(trainer, Path(order.folder))

    def _require_new_weights(self, model: L.LightningModule) -> None:
        """Frozen weights may be shared."""
        weights = {id(weight): weight for weight in model.parameters() if weight.requires_grad}
        if any(key in self._trained for key in weights):
            raise SearchError(
                "build returned weights that an earlier fit has trained, so the scores would not be "
                "comparable. Make the model inside build, or give each fit a copy.deepcopy of it."
            )
        self._trained.update(weights)

    def _trainer(self, fit: Fit, order: Order, watch: Watch) -> L.Trainer:
        options: dict[str, Any] = _QUIET | {"default_root_dir": order.folder} | fit.trainer
        given = options.get("callbacks") or []
        callbacks = list(given) if isinstance(given, list | tuple) else [given]
        package = importlib.import_module(package_of(fit.model))
        # The watch is a Checkpoint, so the Trainer must allow those, and then adds none itself.
        options["enable_checkpointing"] = True
        options["enable_progress_bar"] |= any(internals.is_a(c, "ProgressBar") for c in callbacks)
        options["callbacks"] = [*callbacks, watch.as_callback(package)]
        if order.checkpoint is not None:
            options["logger"] = False
        trainer = package.Trainer(**options, **copy.deepcopy(self._options.placement))
        say_into(trainer, Path(order.folder, "tuner.txt"))
        return trainer

    def _fit(self, trainer: L.Trainer, fit: Fit, order: Order, watch: Watch, judge: Judge | None) -> None:
        train, val = fit.train, fit.val
        with ExitStack() as stack:
            # The winner's refit needs something to stop, tune and choose its checkpoint on.
            has_val = val is not None or internals.defines(fit.loader_hooks, "val_dataloader")
            if self._options.folds and (order.fold is not None or not has_val):
                fold = order.fold or 0, self._options.folds
                if train is None:
                    stack.enter_context(folded(fit.loader_hooks, *fold))
                    val = None
                else:
                    train, val = (part_of(fit.train, *fold, held_out=held) for held in (False, True))
            is_remote = judge is not None and internals.spawns(trainer)
            watch.ask = stack.enter_context(for_spawned_ranks(judge)) if judge and is_remote else judge
            trainer.fit(fit.model, train, val, fit.datamodule)
        if judge is not None and self._team.count == 1:
            judge.require_finite()  # A fit that diverged is marked as failed in its logger too.


@contextmanager
def _logging(trainer: L.Trainer, hyperparameters: Mapping[str, Any]) -> Iterator[None]:
    exit_code = 1
    try:
        for logger in trainer.loggers:
            logger.log_hyperparams(dict(hyperparameters))
        yield
        exit_code = 0
    finally:
        # Lightning leaves the W&B run open, and the next trial would log into it.
        if any(internals.is_a(logger, "WandbLogger") for logger in trainer.loggers):
            wandb.finish(exit_code)


def _tuned_values(trainer: L.Trainer, folder: Path) -> dict[str, float]:
    """What the tuners ended on. Their schedule, which they share, goes beside a checkpoint."""
    for callback in internals.callbacks(trainer):
        if isinstance(schedule := getattr(callback, "schedule", None), Schedule) and schedule:
            if (folder / CHECKPOINT).exists():
                schedule.export(folder)
            return dict(schedule.tuned)
    return {}


def _test(trainer: L.Trainer, fit: Fit, checkpoint: str) -> dict[str, float]:
    has_data = fit.test is not None or internals.defines(fit.loader_hooks, "test_dataloader")
    if not (has_data and internals.defines(fit.model, "test_step")):
        return {}
    # A trial wrote the checkpoint, so it is safe to unpickle whatever the user's module keeps in it.
    reports = trainer.test(fit.model, fit.test, checkpoint, False, fit.datamodule, weights_only=False)
    return {name: score for report in reports for name, score in report.items()}
