"""FSDP2 for a LightningModule that was written without it."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from .callbacks import internals
from .errors import refuse

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


class FSDP2Strategy(ModelParallelStrategy):
    """Lightning's `ModelParallelStrategy`, with every rank used for data.

    A module without a `configure_model` is sharded child by child. Its steps must then call those children,
    or the module itself if it has weights of its own or children that share some.

    Args:
        least_block: A member of a `Sequential` or `ModuleList` with this many weights is gathered on its own.
        save_distributed_checkpoint: Save a folder of shards, instead of one file that loads anywhere.
        options: `process_group_backend` and `timeout`.
    """

    def __init__(
        self, *, least_block: int = 2**20, save_distributed_checkpoint: bool = False, **options: Any
    ) -> None:
        valid = type(least_block) is int and least_block > 0
        refuse(
            "FSDP2Strategy got bad arguments",
            [] if valid else [f"least_block={least_block!r} must be a number of weights, 1 or more"],
        )
        super().__init__(
            tensor_parallel_size=1, save_distributed_checkpoint=save_distributed_checkpoint, **options
        )
        self._least_block = least_block

    def setup_environment(self) -> None:
        internals.set_data_parallel_size(self, self.num_nodes * self.num_processes)
        super().setup_environment()
        module = self.lightning_module
        assert module is not None
        if not internals.defines(module, "configure_model"):
            mesh = self.device_mesh["data_parallel"]
            vars(module)["configure_model"] = partial(_shard, module, mesh, self._least_block)

    def on_exception(self, exception: BaseException) -> None:
        if "mixed torch.Tensor and DTensor" in str(exception):
            exception.add_note(
                "A step uses a sharded weight outside the forward() of the layer that holds it. Call that "
                "layer, or choose what to shard in the module's configure_model(), or use strategy='ddp'."
            )


def _shard(module: LightningModule, mesh: DeviceMesh, least_block: int) -> None:
    """Lightning calls this before every fit, validation and test."""
    if any(isinstance(layer, FSDPModule) for layer in module.modules()):
        return
    refuse(
        "FSDP2Strategy cannot shard this model",
        [
            f"{name} has no rows to share out; give it a shape, as in torch.ones(1), or use strategy='ddp'"
            for name, weight in module.named_parameters()
            if nn.parameter.is_lazy(weight) or not weight.dim()
        ],
    )
    uses = _uses(module)
    blocks = [
        block
        for parent in module.modules()
        if isinstance(parent, nn.Sequential | nn.ModuleList)
        for block in _callable_children(parent)
        if sum(weight.numel() for weight in block.parameters()) >= least_block
    ]
    # Inner layers go first. One that shares a weight with the outside is left to a layer that holds both.
    units = dict.fromkeys([*reversed(blocks), *_callable_children(module), module])
    closed = [unit for unit in units if _uses(unit).items() <= uses.items()]
    for unit in closed:
        if not all(isinstance(weight, DTensor) for weight in unit.parameters()):
            fully_shard(unit, mesh=mesh)


def _uses(layer: nn.Module) -> Counter[int]:
    return Counter(id(weight) for _, weight in layer.named_parameters(remove_duplicate=False))


def _callable_children(layer: nn.Module) -> Iterator[nn.Module]:
    for child in layer.children():
        yield from _callable_children(child) if isinstance(child, _CONTAINERS) else [child]
