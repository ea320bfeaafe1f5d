"""Every use of Lightning's private API, for `lightning.pytorch` and `pytorch_lightning` alike."""

import inspect
import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core.optimizer import _configure_optimizers
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import CombinedLoader

from ..signatures import signature
from .batches import twin_of
from .ranks import starting

_MISSING = object()


def is_a(value: object, class_name: str) -> bool:
    """`isinstance` by name, since each of the two Lightning packages has its own classes."""
    return any(base.__name__ == class_name for base in type(value).__mro__)


@contextmanager
def overridden(target: object, **attributes: Any) -> Iterator[None]:
    """Shadow attributes and methods of one object."""
    entries = vars(target)
    before = {name: entries.get(name, _MISSING) for name in attributes}
    entries.update(attributes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _MISSING:
                entries.pop(name, None)
            else:
                entries[name] = value


def defines(module: object, hook: str) -> bool:
    """Whether it has more than Lightning's default, as it also has from `from_datasets`."""
    if (function := getattr(module, hook)) is None:
        return False
    function = inspect.unwrap(function)
    source = getattr(function, "__module__", None) or ""
    is_lightnings = source.startswith(("lightning.pytorch.core.", "pytorch_lightning.core."))
    return not is_lightnings or "<locals>" in function.__qualname__


def parameters_of(module: LightningModule, hook: str) -> list[str]:
    """The names of the arguments that a step takes by position."""
    parameters = signature(getattr(module, hook)).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    open_ended = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    return [*names, "batch", "batch_idx"][: max(2, len(names))] if open_ended else names


def logger_step(trainer: Trainer) -> int:
    """The step that `self.log` values are recorded against."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def planned_steps(trainer: Trainer) -> float:
    """The optimizer step at which the fit should end.

    Lightning's estimate takes every epoch to be as long as the present one, which is wrong for a run that
    was resumed on another number of ranks.
    """
    steps = trainer.estimated_stepping_batches
    batches, epochs = trainer.num_training_batches, trainer.max_epochs
    if not 0 < batches < math.inf or epochs is None or epochs < 0:
        return steps
    progress = trainer.fit_loop.epoch_loop.batch_progress
    earlier = progress.total.completed - progress.current.completed
    surplus = round((earlier - trainer.current_epoch * batches) / trainer.accumulate_grad_batches)
    if not surplus:
        return steps
    steps = epochs * math.ceil(batches / trainer.accumulate_grad_batches) + surplus
    return steps if trainer.max_steps == -1 else min(steps, trainer.max_steps)


def restarts_the_script(trainer: Trainer) -> bool:
    """Whether Lightning starts the other ranks by running this process's command again."""
    launcher: Any = trainer.strategy.launcher
    return (
        is_a(launcher, "_SubprocessScriptLauncher")
        and launcher.num_processes > 1
        and not launcher.cluster_environment.creates_processes_externally
    )


def spawns(trainer: Trainer) -> bool:
    """Whether the ranks are children of the process that holds the Trainer, as under `ddp_spawn`."""
    return is_a(trainer.strategy.launcher, "_MultiProcessingLauncher")


def send_to_parent(trainer: Trainer, key: str, make: Callable[[], object]) -> None:
    """In a spawned rank, have the parent process unpickle `make()` when the fit has ended."""
    launcher: Any = trainer.strategy.launcher
    if spawns(trainer):
        results = launcher.get_extra_results
        launcher.get_extra_results = lambda trainer: results(trainer) | {key: make()}


def _caller(class_name: str, method: str) -> dict[str, Any] | None:
    """The local variables of the innermost call of this method that is under way."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == method and is_a(frame.f_locals.get("self"), class_name):
            return dict(frame.f_locals)
    return None


def waiting_module() -> LightningModule | None:
    """In the parent process, while it unpickles what its ranks sent: the module that they had copies of."""
    launch = _caller("_MultiProcessingLauncher", "launch")
    return None if launch is None else cast(LightningModule, launch["trainer"].lightning_module)


def fitting_trainer() -> Trainer | None:
    """The Trainer whose `fit` has led to this call."""
    fit = _caller("Trainer", "_fit_impl")
    return None if fit is None else cast(Trainer, fit["self"])


def callbacks(trainer: Trainer) -> list[Any]:
    return trainer.callbacks  # type: ignore[attr-defined]


def put_callback_first(trainer: Trainer, callback: object) -> None:
    """During a fit. It replaces one of its class, in a new list: Lightning may be reading the old."""
    others = [other for other in callbacks(trainer) if type(other) is not type(callback)]
    trainer.callbacks = [callback, *others]  # type: ignore[attr-defined]


def parse_optimizers(configured: Any) -> tuple[list[Any], list[Any], str | None]:
    """The optimizers, schedulers or their dicts, and monitor in a result of `configure_optimizers`."""
    return _configure_optimizers(configured)


def set_data_parallel_size(strategy: Any, size: int) -> None:
    """Before a `ModelParallelStrategy` makes its mesh. The number of ranks is unknown when it is built."""
    strategy._data_parallel_size = size


def validation_loaders(trainer: Trainer) -> list[Any]:
    """The user's validation loaders. Lightning sets them up only when it first validates."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    loaders = loop._combined_loader
    if loaders is None:
        if not loop._data_source.is_defined():
            return []
        loaders = loop._data_source.dataloader()
        if not is_a(loaders, "CombinedLoader"):
            return [] if loaders is None else CombinedLoader(loaders, "sequential").flattened
    assert loaders is not None
    # In its other modes a CombinedLoader joins one batch of each loader into one.
    return loaders.flattened if loaders._mode == "sequential" else [_Joined(loaders)]


class _Joined:
    def __init__(self, loaders: Any) -> None:
        self._loaders = loaders

    def __iter__(self) -> Iterator[Any]:
        twin = CombinedLoader(self._loaders.iterables, self._loaders._mode)
        twin.flattened = [twin_of(loader) for loader in twin.flattened]
        return (batch for batch, _, _ in twin)


@contextmanager
def training_loader_changed(trainer: Trainer, change: Callable[[Any], Any]) -> Iterator[None]:
    """Pass the training loader through `change` each time that Lightning asks for it."""
    source = trainer.fit_loop._data_source
    load = source.dataloader

    def changed() -> Any:
        loader = load()
        with starting(trainer):
            return change(loader)

    with overridden(source, dataloader=changed):
        yield


@contextmanager
def validating(trainer: Trainer) -> Iterator[None]:
    stage = trainer.state.stage
    trainer.validating = True
    try:
        yield
    finally:
        trainer.state.stage = stage


def to_device(trainer: Trainer, batch: Any, dataloader_idx: int = 0) -> Any:
    """Take a loaded batch through the precision plugin and the user's transfer hooks."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=dataloader_idx)


class _MutedLogger(DummyLogger):
    def __init__(self, real: Any, folder: str) -> None:
        super().__init__()
        self._real, self._folder = real, folder

    name = property(lambda self: self._real.name)
    version = property(lambda self: self._real.version)
    log_dir = save_dir = root_dir = property(lambda self: self._folder)


def muted_loggers(trainer: Trainer, folder: str) -> list[Any]:
    """Loggers that record nothing, and send to `folder` whatever a step saves beside its logs."""
    return [_MutedLogger(logger, folder) for logger in trainer.loggers]


@contextmanager
def silenced(trainer: Trainer, log: Callable[..., None], loggers: list[Any]) -> Iterator[None]:
    """Send `self.log` to `log`, and let nothing reach the loggers, the terminal or `should_stop`."""
    with (
        overridden(trainer.lightning_module, log=log, print=lambda *args, **kwargs: None),
        overridden(trainer, _loggers=loggers, should_stop=trainer.should_stop),
    ):
        yield


@contextmanager
def optimizers_disarmed(trainer: Trainer, step: Callable[..., None]) -> Iterator[None]:
    """Keep a `training_step` that optimizes by hand from stepping its optimizer."""

    def nothing(*args: Any, **kwargs: Any) -> None:
        pass

    with ExitStack() as stack:
        for optimizer in (*trainer.optimizers, *trainer.strategy._lightning_optimizers):
            stack.enter_context(overridden(optimizer, step=step, zero_grad=nothing))
        hooks = ("clip_gradients", "toggle_optimizer", "untoggle_optimizer")
        stack.enter_context(overridden(trainer.lightning_module, **dict.fromkeys(hooks, nothing)))
        yield
