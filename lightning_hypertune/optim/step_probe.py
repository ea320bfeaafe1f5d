"""Measures the loss's slope along an optimizer's step, at the start of that step and at its end."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..stn.shards import piece
from .vectors import wide

# Whole columns of a larger weight, with about so many entries, stand for all of it.
_SAMPLE = 8192


def _stride(weight: Tensor) -> int:
    return 1 if weight.dim() < 2 else max(1, min(weight.shape[1], math.ceil(weight.numel() / _SAMPLE)))


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _gradient(weight: Tensor, stride: int) -> Tensor:
    """Its `piece`. That of an embedding is made without the whole, dense gradient."""
    gradient = weight.grad
    if gradient is None:
        return torch.zeros_like(piece(weight, stride))
    if gradient.is_sparse and gradient.sparse_dim() == 1:
        rows, values = gradient._indices()[0], piece(gradient._values(), stride)
        return torch.zeros_like(piece(weight, stride)).index_add_(0, rows, values)
    return piece(gradient.to_dense() if gradient.is_sparse else gradient, stride)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    device = parts[0].device
    joined = torch.cat([_real(p if p.device == device else p.to(device)).reshape(-1) for p in parts])
    return joined.to(wide(joined.dtype))


class StepProbe:
    """It looks only at how the weights change, so it serves any optimizer. It never waits for the device.

    Call `begin` and `end` around a step, and `read` once the next step's gradients are ready. All three take
    every parameter, in one order. `loss_scale` is a factor that the gradients still carry.
    """

    def __init__(self) -> None:
        self._moving: list[int] = []
        self._strides: list[int] = []
        # How many entries each sampled one stands for.
        self._counts = torch.zeros(0)
        self._layout: list[tuple[int, ...]] = []
        self._taken: dict[str, Tensor] = {}

    @torch.no_grad()
    def begin(self, params: Sequence[Tensor], loss_scale: Tensor | float = 1.0) -> None:
        self._taken = {}
        self._choose(params, [index for index, p in enumerate(params) if p.grad is not None])
        if self._moving:
            self._start = self._weights(params), self._gradients(params) / loss_scale

    @torch.no_grad()
    def end(self, params: Sequence[Tensor], rate: float) -> None:
        """Slopes are divided by `rate`, so that those of long and short steps can be compared."""
        if not self._moving:
            return
        weights, gradients = self._start
        del self._start
        retreat = weights.sub_(self._weights(params)).mul_(self._counts).div_(rate)
        self._taken = {"retreat": retreat, "first": torch.stack([gradients @ retreat, gradients @ gradients])}

    @torch.no_grad()
    def read(self, params: Sequence[Tensor], loss_scale: Tensor | float = 1.0) -> Tensor | None:
        """How fast the loss fell at the step's end and at its start, and the squared gradient there."""
        taken, self._taken = self._taken, {}
        if not taken or self._moving[-1] >= len(params):
            return None
        self._choose(params, self._moving)
        gradients = self._gradients(params) / loss_scale
        return torch.cat([(gradients @ taken["retreat"].to(gradients))[None], taken["first"].to(gradients)])

    def state_dict(self) -> dict[str, Any]:
        return {"moving": list(self._moving), "taken": dict(self._taken)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._moving, self._taken = list(state["moving"]), dict(state["taken"])

    def _choose(self, params: Sequence[Tensor], moving: list[int]) -> None:
        self._moving = moving
        layout = [(index, *params[index].shape) for index in moving]
        if layout != self._layout and moving:
            self._layout, self._strides = layout, [_stride(params[index]) for index in moving]
            self._counts = self._weights(params)
            sizes = [_real(piece(p, stride)).numel() for p, stride in self._chosen(params)]
            for part, index in zip(self._counts.split(sizes), moving, strict=True):
                part.fill_(_real(piece(params[index])).numel() / max(1, len(part)))

    def _chosen(self, params: Sequence[Tensor]) -> list[tuple[Tensor, int]]:
        return [(params[index], stride) for index, stride in zip(self._moving, self._strides, strict=True)]

    def _weights(self, params: Sequence[Tensor]) -> Tensor:
        return _joined([piece(*each) for each in self._chosen(params)])

    def _gradients(self, params: Sequence[Tensor]) -> Tensor:
        return _joined([_gradient(*each) for each in self._chosen(params)])
