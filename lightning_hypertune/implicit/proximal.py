"""Proximal maps, argmin_x ||x - z||^2 / 2 + r(x), and projections onto convex sets.

Each is differentiable in z and in its other arguments, which are numbers or tensors that broadcast
against z. Those that act on vectors take them along the last axis.
"""

import torch
from torch import Tensor

from .transforms import under_func


def prox_l1(z: Tensor, strength: Tensor | float) -> Tensor:
    """The soft threshold: r = strength ||x||_1."""
    _require_non_negative("strength", strength)
    return torch.where(z.abs() < strength, 0.0, z - strength * z.sign())


def prox_elastic_net(z: Tensor, l1: Tensor | float, l2: Tensor | float) -> Tensor:
    """r = l1 ||x||_1 + (l2 / 2) ||x||^2."""
    _require_non_negative("l2", l2)
    return prox_l1(z, l1) / (1 + l2)


def prox_group_lasso(z: Tensor, strength: Tensor | float) -> Tensor:
    """r = strength ||x||_2, for each vector."""
    return z - project_ball(z, strength)


def project_box(
    z: Tensor, lower: Tensor | float | None = None, upper: Tensor | float | None = None
) -> Tensor:
    """Onto lower <= x <= upper. None is no bound."""
    if lower is not None and upper is not None:
        _require_non_negative("upper - lower", upper - lower)
    if lower is not None:
        z = torch.where(z < lower, lower, z)
    return z if upper is None else torch.where(z > upper, upper, z)


def project_simplex(z: Tensor, total: Tensor | float = 1.0) -> Tensor:
    """Onto x >= 0 with sum(x) = total: x = max(z - level, 0), with the level found by sorting."""
    _require_non_negative("total", total)
    z = z - z.detach().amax(-1, keepdim=True)  # This changes nothing, but keeps `total` from rounding away.
    ranked = z.detach().sort(descending=True).values
    ranks = torch.arange(1, z.shape[-1] + 1, device=z.device)
    count = (ranked * ranks > ranked.cumsum(-1) - total).sum(-1, keepdim=True).clamp_min(1)
    outside = z < ranked.gather(-1, count - 1)
    level = (z.masked_fill(outside, 0).sum(-1, keepdim=True) - total) / (~outside).sum(-1, keepdim=True)
    return (z - level).masked_fill(outside, 0)


def project_ball(z: Tensor, radius: Tensor | float = 1.0) -> Tensor:
    """Onto ||x||_2 <= radius."""
    _require_non_negative("radius", radius)
    squared = z.square().sum(-1, keepdim=True)
    inside = squared <= radius**2
    # The inner `where` keeps the derivative at z = 0 finite.
    return torch.where(inside, z, z * radius / torch.where(inside, 1.0, squared).sqrt())


def project_l1_ball(z: Tensor, radius: Tensor | float = 1.0) -> Tensor:
    """Onto ||x||_1 <= radius."""
    _require_non_negative("radius", radius)
    inside = z.abs().sum(-1, keepdim=True) <= radius
    return torch.where(inside, z, z.sign() * project_simplex(z.abs(), radius))


def _require_non_negative(name: str, value: Tensor | float) -> None:
    if isinstance(value, Tensor):
        if under_func() or not value.numel():
            return  # Under vmap, nothing may depend on a tensor's values.
        value = value.detach().min().item()
    if not value >= 0:
        raise ValueError(f"{name} must be 0 or more, not {value:g}. If it is learned, learn its logarithm.")
