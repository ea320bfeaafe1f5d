"""Extra forward and backward passes through the user's own steps, which leave no trace in the run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..errors import SetupError
from ..knobs.harness import Harness
from ..stn.shards import piece
from . import internals
from .randomness import borrowed_randomness, reseed
from .ranks import Ranks
from .sandbox import Sandbox
from .sharding import Sharding
from .swap import StandIns, Swap
from .validation_loss import LossSource, StepResult
from .write_watch import checksums


class _Done(BaseException):
    """Ends a step once it has logged the loss that is wanted, or where it would change the weights."""


@contextmanager
def _numpy_detaches() -> Iterator[None]:
    """Validation code is written for `no_grad`, where `.numpy()` needs no `.detach()`."""
    real = Tensor.numpy
    Tensor.numpy = lambda self, **options: real(self.detach(), **options)  # type: ignore[method-assign]
    try:
        yield
    finally:
        del Tensor.numpy


def _is_hidden_state(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return bool(value) and all(_is_hidden_state(item) for item in value)
    return isinstance(value, Tensor) and value.dim() > 1


def drop_gradients(stand_ins: StandIns) -> bool:
    """Free the gradients of a trial pass, and say whether there were any."""
    found = any(weight.grad is not None for weight in stand_ins.values())
    for weight in stand_ins.values():
        weight.grad = None
    return found


class SidePasses:
    """Runs steps on stand-in weights, which are given by the `id` of the parameters they replace.

    `owner` is the name of the callback's class, for messages.
    """

    def __init__(self, trainer: Trainer, ranks: Ranks, harness: Harness, scratch: str, owner: str) -> None:
        self.owner = owner
        self.trainer = trainer
        self.module = trainer.lightning_module
        self.harness = harness
        self.ranks = ranks
        self.sharding = Sharding(self.module)
        self.swap = Swap(self.module, self.sharding)
        self.sandbox = Sandbox()
        self.device = trainer.strategy.root_device
        # Lightning passes the index on only if there are several validation loaders.
        self.loader_index: tuple[int, ...] = ()
        self._takes_index = {
            h: len(internals.parameters_of(self.module, h)) > 1 for h in ("training_step", "validation_step")
        }
        self._loggers = internals.muted_loggers(trainer, scratch)
        self._scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._highest_scale = 2.0**16
        self._wanted: str | None = None
        self._initial_hidden: list[tuple[nn.Module, str, Any]] = []
        self._result = StepResult()

    @contextmanager
    def session(self) -> Iterator[None]:
        """Every pass runs inside one."""
        self.sharding.settle()
        with (
            self.ranks.together(),
            borrowed_randomness(self.device),
            internals.silenced(self.trainer, self._log, self._loggers),
            torch.compiler.set_stance("force_eager"),
        ):
            yield

    @contextmanager
    def trial(self) -> Iterator[None]:
        """A session before the first step, which learns what the steps write to."""
        watch = self.sandbox.watch
        with self.session(), watch.learning():
            weights = {name: p for name, p in self.module.named_parameters() if p.requires_grad}
            # A backup undoes the damage, but would double a large model's weights. `Swap` guards shards.
            for weight in () if self.swap.large or self.sharding else weights.values():
                watch.share(weight)
            before = checksums(list(weights.values()))
            yield
            same = torch.eq(checksums(list(weights.values())), before).tolist()
        if reached := [name for name, intact in zip(weights, same, strict=True) if not intact]:
            raise SetupError(
                f"A step or hook changes {reached[0]} through a reference that the module does not hold, so "
                "tuning passes would change it too. Reach it through self.parameters(), or move that code "
                "to on_train_batch_end."
            )

    def gives_gradient(self, batch: Any, batch_idx: int) -> bool:
        stand_ins = self.copies()
        with self.trial():
            self.train(batch, batch_idx, stand_ins, 0)
        return all(self.ranks.gather(drop_gradients(stand_ins)))

    def lower_loss_scale(self) -> bool:
        """The scaler starts too high, and comes down only over the first real steps."""
        if self._scaler is None or self._highest_scale <= 1:
            return False
        self._highest_scale /= 16
        return True

    def copies(self) -> dict[int, Tensor]:
        parameters = (p for p in self.module.parameters() if p.requires_grad)
        return {id(p): piece(p).clone().requires_grad_() for p in parameters}

    def train(
        self,
        batch: Any,
        batch_idx: int,
        stand_ins: StandIns,
        seed: int,
        around_step: Callable[[], Any] = ExitStack,
        finish_loss: Callable[[Tensor], Tensor] = lambda loss: loss,
    ) -> None:
        """Add the gradient of the training loss and its penalties to the stand-ins."""
        reseed(seed, self.device)
        with self._isolated(stand_ins), around_step():
            batch = self.harness.augmented(self.sandbox.protect(batch))
            self._training_step(batch, batch_idx, lambda loss: finish_loss(self.harness.penalised(loss)))

    def training_loss(self, batch: Any, batch_idx: int, stand_ins: StandIns, seed: int) -> Tensor | None:
        """The first loss that `train` would differentiate, without its backward pass."""
        found: list[Tensor] = []

        def note(loss: Tensor) -> Tensor:
            found.append(loss.detach())
            raise _Done

        with suppress(_Done):
            self.train(batch, batch_idx, stand_ins, seed, finish_loss=note)
        return found[0] if found else None

    def evaluate(
        self, batch: Any, source: LossSource, stand_ins: StandIns, seed: int, *, on_device: bool = False
    ) -> StepResult:
        """Add the gradient of the validation loss, as on the first batch of a validation epoch."""
        reseed(seed, self.device)
        with self._isolated(stand_ins), _numpy_detaches():
            for layer in self.module.modules():
                # With running statistics, rescaling the weights before a BatchNorm would look like a gain.
                # cuDNN's RNNs have no backward pass in eval mode.
                if isinstance(layer, nn.RNNBase):
                    vars(layer).update(training=layer.weight_hh_l0.is_cuda, dropout=0.0)
                elif not isinstance(layer, _BatchNorm):
                    vars(layer)["training"] = False
            for layer, name, value in self._initial_hidden:
                setattr(layer, name, self.sandbox.protect(value))
            batch = self.sandbox.protect(batch)
            with internals.validating(self.trainer):
                if source.with_hooks:
                    self.module.on_validation_start()
                    self.module.on_validation_epoch_start()
                if not on_device:
                    batch = internals.to_device(self.trainer, batch, *self.loader_index)
                if source.hook == "training_step":
                    return self._training_step(batch, source.batch_idx, lambda loss: loss)
                if source.with_hooks:
                    self.module.on_validation_batch_start(batch, source.batch_idx, *self.loader_index)
                result = self._call(
                    source.hook, batch, source.batch_idx, *self.loader_index, until=source.name
                )
                if source.name is not None and (loss := result.losses().get(source.name)) is not None:
                    self._backward(loss)
                return result

    def note_hidden_state(self, batch: Any, batch_idx: int, stand_ins: StandIns) -> bool:
        """Find what a step carries over to the next batch, so that validation passes can reset it."""
        layers = list(self.module.modules())
        initial = [dict(vars(layer)) for layer in layers]

        @contextmanager
        def watch() -> Iterator[None]:
            before = [dict(vars(layer)) for layer in layers]
            yield
            self._initial_hidden = [
                (layer, name, first[name])
                for layer, first, old in zip(layers, initial, before, strict=True)
                for name, value in vars(layer).items()
                if name in first and value is not old[name] and _is_hidden_state(value)
                if not name.startswith("_flat_weight") and not internals.is_a(layer, "Metric")
            ]

        self.train(batch, batch_idx, stand_ins, 0, watch)
        return any(self.ranks.gather(bool(self._initial_hidden)))

    def average(self, tensors: Sequence[Tensor]) -> None:
        self.ranks.average(tensors)

    @contextmanager
    def _isolated(self, stand_ins: StandIns) -> Iterator[None]:
        schedulers = [config.scheduler for config in self.trainer.lr_scheduler_configs]
        state = self.module, *self.trainer.optimizers, *schedulers
        self._wanted = None
        try:
            with (
                self.swap(stand_ins) as weights,
                self.sandbox(state, weights),
                torch.enable_grad(),
                self.harness.forward(),
            ):
                yield
        finally:
            # Its graph would keep the stand-ins alive through the real steps.
            self._result = StepResult()

    def _training_step(self, batch: Any, batch_idx: int, objective: Callable[[Tensor], Tensor]) -> StepResult:
        if self.module.automatic_optimization:
            result = self._call("training_step", batch, batch_idx)
            loss = result.returned.get("loss") if isinstance(result.returned, Mapping) else result.returned
            if isinstance(loss, Tensor) and loss.requires_grad:
                self._backward(objective(loss))
            return result

        def backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            self._backward(objective(loss), **kwargs)

        def step(closure: Callable[[], object] | None = None, **kwargs: Any) -> None:
            if closure is not None:
                closure()
            raise _Done

        with (
            internals.optimizers_disarmed(self.trainer, step),
            internals.overridden(self.module, manual_backward=backward),
        ):
            self._call("training_step", batch, batch_idx)
        return self._result

    def _call(
        self, hook: str, batch: Any, batch_idx: int, *index: int, until: str | None = None
    ) -> StepResult:
        self._result, self._wanted = StepResult(), until
        arguments = (batch, batch_idx, *index) if self._takes_index[hook] else (batch, *index)
        plugin = self.trainer.precision_plugin
        with (
            suppress(_Done),
            plugin.train_step_context() if hook == "training_step" else plugin.val_step_context(),
        ):
            self._result.returned = getattr(self.module, hook)(*arguments)
        return self._result

    def _backward(self, loss: Tensor, **kwargs: Any) -> None:
        leaves = [p for p in self.module.parameters() if p.requires_grad and p.is_leaf]
        with ExitStack() as hooks, self.swap.collecting(), torch.autocast(self.device.type, enabled=False):
            # In fp16 the gradients would underflow without the scaler's factor.
            if self._scaler is not None:
                factor = self._scaler.scale(torch.ones((), device=loss.device)).clamp(max=self._highest_scale)
                loss = loss * factor
                for leaf in leaves:
                    hooks.enter_context(leaf.register_hook(lambda gradient: gradient / factor))
            loss.backward(**kwargs)
        for leaf in leaves:
            if leaf.grad is not None and leaf.grad.is_sparse:
                leaf.grad = leaf.grad.to_dense()

    def _log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        self._result.logged[name] = value
        if name == self._wanted:
            raise _Done
