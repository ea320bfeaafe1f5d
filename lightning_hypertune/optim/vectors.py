"""Lists of tensors as one long vector."""

from collections.abc import Sequence

import torch
from torch import Tensor


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type for sums over many steps or entries, which 16 bits cannot hold."""
    return torch.promote_types(dtype, torch.float32)


def gradients(params: Sequence[Tensor]) -> list[Tensor]:
    """The gradients of parameters that have one, as dense tensors."""
    return [p.grad.to_dense() if p.grad.is_sparse else p.grad for p in params if p.grad is not None]


def _dot(left: Tensor, right: Tensor) -> Tensor:
    dtype = wide(left.dtype)
    if hasattr(left, "full_tensor"):  # A shard of FSDP2: every rank needs the sum over all of them.
        return (left.to(dtype) * right).sum().full_tensor()  # type: ignore[attr-defined]
    if left.dtype != dtype or right.dtype != dtype:
        left, right = left.to(dtype), right.to(dtype)
    return torch.dot(left.ravel(), right.ravel())


def dots(lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> list[float]:
    """The inner product of each pair, fetched from the device in one transfer."""
    products = [_dot(left, right) for left, right in zip(lefts, rights, strict=True)]
    if not products:
        return []
    device = products[0].device
    return torch.stack([p if p.device == device else p.to(device) for p in products]).tolist()


def inner(*pairs: tuple[Sequence[Tensor], Sequence[Tensor]]) -> list[float]:
    """The inner product of each pair of lists, all of one length."""
    count = len(pairs[0][0])
    products = dots([t for left, _ in pairs for t in left], [t for _, right in pairs for t in right])
    return [sum(products[index * count : (index + 1) * count]) for index in range(len(pairs))]
