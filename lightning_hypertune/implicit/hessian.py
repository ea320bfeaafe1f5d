"""Second derivatives of a training loss, as products with flat vectors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .autodiff import nodes, unit_cotangent


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """One vector, in at least float32."""
    flat = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
    return flat.to(torch.promote_types(flat.dtype, torch.float32))


def unflatten(vector: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = vector.split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape).to(tensor.dtype) for part, tensor in zip(parts, like, strict=True)]


class GradientGraph:
    """The gradient g of a sum of losses in `weights`, with its graph. Every product reuses that graph."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights = list(weights)
        self._terms: list[tuple[int, Tensor]] = []

    def add(self, loss: Tensor) -> None:
        one = unit_cotangent(loss, self._weights)
        gradients = torch.autograd.grad(loss, self._weights, one, create_graph=True, allow_unused=True)
        if one.requires_grad:
            list(nodes([g for g in gradients if g is not None]))  # Raises if they have no derivative.
        self._terms += [(index, g) for index, g in enumerate(gradients) if g is not None and g.requires_grad]

    def derivative(self, vector: Tensor, inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """The gradient of <g, vector> in each of `inputs`; None for one that g does not depend on."""
        if not (self._terms and inputs):
            return [None] * len(inputs)
        parts = unflatten(vector, self._weights)
        outputs, cotangents = [g for _, g in self._terms], [parts[index] for index, _ in self._terms]
        return torch.autograd.grad(outputs, inputs, cotangents, retain_graph=True, allow_unused=True)

    def hessian_product(self, vector: Tensor) -> Tensor:
        pairs = zip(self.derivative(vector, self._weights), self._weights, strict=True)
        return flatten([torch.zeros_like(weight) if part is None else part for part, weight in pairs])
