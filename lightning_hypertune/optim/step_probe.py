"""Measures the loss's slope along an optimizer's step, at the start of that step and at its end."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..stn.shards import piece
from .vectors import wide

# About so many entries of a larger weight stand for all of them.
_SAMPLE = 8192


def _stride(weight: Tensor) -> int:
    return 1 if weight.dim() < 2 else max(1, min(weight.shape[1], math.ceil(weight.numel() / _SAMPLE)))


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _gradient(weight: Tensor) -> Tensor:
    if weight.grad is None:
        return torch.zeros_like(weight)
    return weight.grad.to_dense() if weight.grad.is_sparse else weight.grad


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
            chosen = [params[index] for index in moving]
            sizes = [part.numel() for part in self._parts(chosen)]
            for part, weight in zip(self._counts.split(sizes), chosen, strict=True):
                part.fill_(_real(piece(weight)).numel() / max(1, len(part)))

    def _weights(self, params: Sequence[Tensor]) -> Tensor:
        return self._sample([params[index] for index in self._moving])

    def _gradients(self, params: Sequence[Tensor]) -> Tensor:
        return self._sample([_gradient(params[index]) for index in self._moving])

    def _parts(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [_real(piece(t, stride)).reshape(-1) for t, stride in zip(tensors, self._strides, strict=True)]

    def _sample(self, tensors: Sequence[Tensor]) -> Tensor:
        parts = self._parts(tensors)
        device = parts[0].device
        joined = torch.cat([p if p.device == device else p.to(device) for p in parts])
        return joined.to(wide(joined.dtype))
