"""What the optimizers of `lightning_hypertune.optim` need from a Trainer."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryDirectory
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from ..errors import refuse
from ..optim.averaging import Averaging, keep_iterate, restore_iterate, shows_average
from ..optim.extra_passes import ExtraPasses
from ..optim.hosts import HOSTS
from ..optim.kinds import averages
from ..optim.meta import MetaOptimizer
from . import internals
from .sandbox import Sandbox


class OptimizerSupport(Callback):
    """Validates and saves an optimizer's averaged weights, and keeps its extra passes from leaving a trace.

    The optimizers of `lightning_hypertune.optim` add it to their Trainer themselves. Add it yourself for
    another package's optimizer that has `train()` and `eval()`. It keeps nothing in checkpoints. After a fit
    the model holds the averaged weights.
    """

    def __init__(self) -> None:
        self._cleanup = ExitStack()
        self._averaging: list[Any] = []
        self._observers: list[MetaOptimizer] = []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._release()
        self._averaging = [optimizer for optimizer in trainer.optimizers if averages(optimizer)]
        if self._averaging:
            self._switch_around(trainer, pl_module)
        for optimizer in trainer.optimizers:
            if isinstance(optimizer, ExtraPasses) and optimizer.makes_extra_passes:
                refuse(f"{type(optimizer).__name__} cannot start", _problems(trainer, optimizer))
                self._isolate_passes(trainer, optimizer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._show_iterate(pl_module)
        for optimizer in self._observers:
            optimizer.observe(_training_loss, trainer, batch, batch_idx)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._show_iterate(pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._show_average(pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._show_average(pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # A fit that resumes with no step left has no `on_train_end`.
        self._show_average(pl_module)
        self._release()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def _release(self) -> None:
        self._averaging, self._observers = [], []
        self._cleanup.close()

    def _show_average(self, module: LightningModule) -> None:
        for optimizer in self._averaging:
            if not shows_average(optimizer):
                # Ours keep the iterate themselves. Others would work it out again, inexactly.
                if not isinstance(optimizer, Averaging):
                    keep_iterate(optimizer)
                optimizer.eval()
                _reshard(module)

    def _show_iterate(self, module: LightningModule) -> None:
        for optimizer in self._averaging:
            switched = shows_average(optimizer)
            optimizer.train()
            if switched:
                restore_iterate(optimizer)
                _reshard(module)

    def _switch_around(self, trainer: Trainer, module: LightningModule) -> None:
        """No callback hook comes before a checkpoint's weights are read, or after all of validation's."""
        save, end_validation = trainer.save_checkpoint, trainer.strategy.on_validation_end

        def save_checkpoint(*args: Any, **kwargs: Any) -> None:
            shown = any(map(shows_average, self._averaging))
            self._show_average(module)
            try:
                save(*args, **kwargs)
            finally:
                if not shown:
                    self._show_iterate(module)

        def on_validation_end() -> None:
            end_validation()
            self._show_iterate(module)

        self._cleanup.enter_context(internals.overridden(trainer, save_checkpoint=save_checkpoint))
        self._cleanup.enter_context(
            internals.overridden(trainer.strategy, on_validation_end=on_validation_end)
        )

    def _isolate_passes(self, trainer: Trainer, optimizer: ExtraPasses) -> None:
        module, sandbox = trainer.lightning_module, Sandbox()
        loggers = internals.muted_loggers(trainer, self._cleanup.enter_context(TemporaryDirectory()))

        @contextmanager
        def isolation() -> Iterator[None]:
            # These stand in for themselves: the optimizer has set them, and wants their gradients.
            kept: dict[int, Any] = {id(p): p for p in module.parameters()} | {id(optimizer): optimizer}
            with sandbox(module, kept), internals.silenced(trainer, lambda *args, **kwargs: None, loggers):
                yield

        self._cleanup.enter_context(internals.overridden(optimizer, isolation=isolation))
        if isinstance(optimizer, MetaOptimizer):
            self._observers.append(optimizer)


def _problems(trainer: Trainer, optimizer: ExtraPasses) -> list[str]:
    meta = isinstance(optimizer, MetaOptimizer)
    scheduled = any(internals.is_a(c, "GradientAccumulationScheduler") for c in internals.callbacks(trainer))
    faults = {
        "gradients are accumulated; use a larger batch": trainer.accumulate_grad_batches != 1 or scheduled,
        "the loss is scaled for float16; use precision='bf16-mixed'": getattr(trainer, "scaler", None)
        is not None,
        "the module optimizes by hand; use automatic optimization": meta
        and not trainer.lightning_module.automatic_optimization,
        "each rank would learn from its own batch; use one device": meta and trainer.world_size > 1,
        "the Trainer clips gradients; turn that off (GPC has clip=)": meta
        and bool(trainer.gradient_clip_val),
    }
    other = ", or GPC(replay=False)" * meta
    return [
        f"it runs each batch more than once, and {fault}{other}" for fault, found in faults.items() if found
    ]


def _training_loss(trainer: Trainer, batch: Any, batch_idx: int) -> Tensor | None:
    takes_index = len(internals.parameters_of(trainer.lightning_module, "training_step")) > 1
    result: Any = trainer.strategy.training_step(*(batch, batch_idx)[: 1 + takes_index])
    return result.get("loss") if isinstance(result, Mapping) else result


def _reshard(module: LightningModule) -> None:
    """FSDP2 keeps the gathered weights of a forward pass, and would not see the switch."""
    for layer in module.modules():
        if internals.is_a(layer, "FSDPModule"):
            layer.reshard()  # type: ignore[operator]


def add_support(trainer: Trainer) -> OptimizerSupport | None:
    """The callback, if the Trainer had none."""
    if any(isinstance(callback, OptimizerSupport) for callback in internals.callbacks(trainer)):
        return None
    support = OptimizerSupport()
    # First, so that other callbacks find the weights switched.
    internals.put_callback_first(trainer, support)
    return support


def _host(optimizer: Optimizer) -> None:
    trainer = internals.fitting_trainer()
    # An optimizer that was made before the fit is heard from only after `on_fit_start`.
    if trainer is not None and (support := add_support(trainer)) and optimizer in trainer.optimizers:
        support.on_fit_start(trainer, trainer.lightning_module)


HOSTS.append(_host)
