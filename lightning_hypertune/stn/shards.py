"""The piece of a weight that one process holds, and that responds."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard


def piece(tensor: Tensor, stride: int = 1) -> Tensor:
    """A view of this process's rows of a tensor, at every `stride`-th slice of axis 1."""
    local = (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()
    return local if stride == 1 else local[:, ::stride]


def is_sharded_by_rows(weight: Tensor) -> bool:
    """Whether axis 0 is split along one axis of the device mesh, as `fully_shard` does by default."""
    return isinstance(weight, DTensor) and [p for p in weight.placements if p != Replicate()] == [Shard(0)]


@dataclass(frozen=True)
class Rows:
    """This process's share of the `total` rows of a sharded weight."""

    mesh: DeviceMesh
    mesh_axis: int
    total: int

    @classmethod
    def of(cls, weight: Tensor) -> Rows | None:
        if not isinstance(weight, DTensor):
            return None
        return cls(weight.device_mesh, weight.placements.index(Shard(0)), len(weight))

    @property
    def shards(self) -> int:
        return self.mesh.size(self.mesh_axis)

    @property
    def first(self) -> int:
        return min(self.total, self.mesh.get_local_rank(self.mesh_axis) * math.ceil(self.total / self.shards))

    def add_up(self, tensor: Tensor) -> None:
        """Replace a tensor by its sum over the shards."""
        total = tensor.to(self.mesh.device_type)
        torch.distributed.all_reduce(total, group=self.mesh.get_group(self.mesh_axis))
        tensor.copy_(total)

    def labelled(self, local: Tensor, axis: int) -> DTensor:
        """A tensor that has these rows on `axis`, as its share of a whole one. Nothing is sent."""
        placements: list[Placement] = [Replicate()] * self.mesh.ndim
        placements[self.mesh_axis] = Shard(axis)
        whole = torch.empty(*local.shape[:axis], self.total, *local.shape[axis + 1 :], device="meta")
        return DTensor.from_local(local, self.mesh, placements, shape=whole.shape, stride=whole.stride())
