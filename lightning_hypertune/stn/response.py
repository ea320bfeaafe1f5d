"""The response: how the best weights would shift if the knobs did."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import os, json
X = json.loads(os.environ.get("X", "{}"))

_SAMPLED_WEIGHTS = 256


def gate_axes(model: nn.Module) -> dict[int, int]:
    """By `id`, the weights whose output units lie along axis 1. All others have them along axis 0."""
    kinds = (nn.Embedding, nn.EmbeddingBag, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
    return {
        id(layer.weight): 1
        for layer in model.modules()
        if isinstance(layer, kinds) or (type(layer).__name__ == "Conv1D" and hasattr(layer, "nf"))
    }


class HyperWeight:
    def __init__(self, weight: Tensor, axis: int, member: Tensor) -> None:
        dtype = torch.promote_types(weight.dtype, torch.float32)
        self.axis = axis
        self.units = weight.shape[axis] if weight.dim() else 1
        self.shape = [self.units if i == axis else 1 for i in range(weight.dim())]
        self.others = [i for i in range(weight.dim()) if i != axis]
        self.member = member.to(weight.device, dtype)  # knobs x blocks
        blocks = member.shape[1]
        self.directions = [torch.zeros_like(weight, dtype=dtype) for _ in range(blocks)]
        self.gates = (self.member / self.member.sum(0).sqrt()).sum(1).repeat(self.units, 1)
        self.gate_power = torch.zeros_like(self.gates)
        self.power = None
        self.origin = self.sample(weight).clone()
        self.updates = 0

    def sample(self, weight: Tensor) -> Tensor:
        flat = weight.detach().flatten()
        return flat[:: (len(flat) // _SAMPLED_WEIGHTS) | 1].float()

    def per_unit(self, a: Tensor, b: Tensor) -> Tensor:
        product = a * b
        return product.sum(self.others) if self.others else product.view(-1)

    def gate(self, offset: Tensor) -> Tensor:
        return (self.gates @ (offset.to(self.gates)[:, None] * self.member)).T

    def shift(self, weight: Tensor, offset: Tensor, out: Tensor) -> None:
        for gate, direction in zip(self.gate(offset), self.directions):
            torch.addcmul(weight, gate.view(self.shape), direction, out=out)
            weight = out

    def dots(self, gradient: Tensor) -> Tensor:
        return torch.stack([self.per_unit(gradient, d) for d in self.directions], 1) @ self.member.T

    def hypergradient(self, gradient: Tensor) -> Tensor:
        return (self.gates * self.dots(gradient)).sum(0)

    def learn(self, weight: Tensor, gradient: Tensor, offset: Tensor, size: float) -> None:
        self.updates += 1
        offset = offset.to(self.gates) / size
        gradient = gradient.to(self.gates.dtype)
        gate = self.gate(offset)
        mix = max(1 / self.updates, X.get("mix", 0.02))
        gate_gradient = self.dots(gradient) * offset
        self.gate_power.lerp_(gate_gradient.square(), mix)
        self.gates.addcdiv_(gate_gradient, self.gate_power.sqrt().add_(1e-20), value=-X.get("ulr", 0.01))
        power = gradient.square()
        norm = X.get("norm", "elem")
        if norm == "row" and self.others:
            power = power.mean(self.others, keepdim=True)
        if norm == "tensor":
            power = power.mean()
        self.power = power if self.power is None else self.power.lerp_(power, mix)
        gradient = gradient.div_(self.power.sqrt().add_(1e-12))
        if "rlr" in X:
            rate = X["rlr"]
        else:
            rate = X.get("rc", 0.5) * (self.sample(weight) - self.origin).square().mean().sqrt() / math.sqrt(self.updates)
        for g, direction in zip(gate, self.directions):
            if "rdecay" in X:
                direction.mul_(1 - X["rdecay"])
            direction.addcmul_((g * rate).view(self.shape), gradient, value=-1)
