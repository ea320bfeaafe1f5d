"""Side passes through a model that FSDP2 has sharded. All private API of FSDP2 is used here."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ..stn.shards import is_sharded_by_rows
from . import internals

# A step may use these to hold its gradients back for accumulation.
_SWITCHES = ("requires_gradient_sync", "requires_all_reduce", "reshard_after_backward", "is_last_backward")


class Sharding:
    """False for a model that is not sharded, and then it does nothing."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._layers = [layer for layer in module.modules() if isinstance(layer, FSDPModule)]

    def __bool__(self) -> bool:
        return bool(self._layers)

    def settle(self) -> None:
        """Have the model hold its shards. A forward pass without a backward one leaves some weights whole."""
        for layer in self._layers:
            layer.reshard()

    def problems(self, trainer: Trainer) -> list[str]:
        if not (
            self or (internals.is_a(trainer.strategy, "ModelParallelStrategy") and trainer.world_size > 1)
        ):
            return []
        self.settle()
        return [
            f"{name} is not sharded by rows over all {trainer.world_size} ranks; pass every trainable weight "
            "through fully_shard with its default placement, or use strategy='ddp'"
            for name, weight in self._module.named_parameters()
            if weight.requires_grad and not (self and _spans(weight, trainer.world_size))
        ][:1]

    @contextmanager
    def lent(self) -> Iterator[None]:
        """For one pass, in which FSDP puts gradients on the real weights. The pass may end at any point."""
        if not self:
            yield
            return
        states: list[Any] = [layer._get_fsdp_state() for layer in self._layers]
        groups = [group for state in states for group in state._fsdp_param_groups]
        with ExitStack() as stack:
            for weight in self._module.parameters():
                stack.callback(setattr, weight, "grad", weight.grad)
                weight.grad = None
                # Such a hook may step an optimizer.
                if hooks := weight._post_accumulate_grad_hooks:
                    stack.callback(hooks.update, dict(hooks))
                    hooks.clear()
            ignored = {f"set_{name}": lambda *args, **kwargs: None for name in _SWITCHES}
            for layer, state in zip(self._layers, states, strict=True):
                stack.enter_context(internals.overridden(layer, **ignored))
                stack.enter_context(internals.overridden(state._state_ctx, is_last_backward=True))
            reducing = dict.fromkeys(("reduce_grads", "all_reduce_grads", "reshard_after_backward"), True)
            for group in groups:
                stack.enter_context(internals.overridden(group, **reducing))
            try:
                yield
            finally:
                for layer, state in zip(self._layers, states, strict=True):
                    if state._is_root:
                        layer.reset_iter_state()
                # A backward pass that was cut short leaves these for the next real step to add to.
                for parameter in (parameter for group in groups for parameter in group.fsdp_params):
                    if hasattr(parameter, "_unsharded_param"):
                        parameter.unsharded_param.grad = None


def _spans(weight: Tensor, ranks: int) -> bool:
    return isinstance(weight, DTensor) and is_sharded_by_rows(weight) and weight.device_mesh.size() == ranks
