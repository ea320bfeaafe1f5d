"""The response of one weight tensor."""

import math
from typing import Any

import torch
from torch import Tensor

# The step of R, relative to how far the weight itself has travelled.
_DIRECTION_RATE = 0.3
_GATE_RATE = 0.01
# The running mean of R weights update t by about t ** 3, so it forgets the first ones.
_AVERAGING = 4
_POWER_MIX = 0.02
_SAMPLED_WEIGHTS = 256
_STATE = ("gates", "gate_power", "directions", "means", "power", "origin")


class HyperWeight:
    """A weight W that moves to W + D(e) when the knobs move by e, with D(e) = sum_f diag(U_f e_f) R_f.

    Each family f of knobs has its own direction R_f, shaped like W. U has a gate for each output unit and
    knob (MacKay et al., 2019, who share one R among all knobs).

    Args:
        weight: W at the start of tuning.
        axis: The axis of W's output units.
        families: (knobs, families), 1 where the knob belongs to the family.
        stride: Only every `stride`-th slice of axis 1 responds, which bounds memory.
        averaged: Take hypergradients from a running mean of R. Most of R's noise then cancels.
    """

    def __init__(self, weight: Tensor, axis: int, families: Tensor, stride: int, averaged: bool) -> None:
        self.stride = stride
        part = self.part(weight)
        self._families = families.to(weight.device, torch.promote_types(weight.dtype, torch.float32))
        self._shape = [size if index == axis else 1 for index, size in enumerate(part.shape)]
        self._summed = [index for index in range(part.dim()) if index != axis]
        self.gates = (self._families / self._families.sum(0).sqrt()).sum(1).repeat(math.prod(self._shape), 1)
        self.gate_power = torch.zeros_like(self.gates)
        self.directions = self.gates.new_zeros(families.shape[1], *part.shape)
        self.means = torch.zeros_like(self.directions) if averaged else self.directions
        self.power = self.gates.new_zeros(part.shape)
        self.origin = self._sample(weight).clone()
        self.updates = 0

    def part(self, tensor: Tensor) -> Tensor:
        """The view of a tensor shaped like W that responds."""
        return tensor if self.stride == 1 else tensor[:, :: self.stride]

    def add_shift(self, weight: Tensor, offset: Tensor, *, averaged: bool = False) -> None:
        """weight += D(offset)."""
        part = self.part(weight)
        for gate, direction in zip(
            self._gates(offset), self.means if averaged else self.directions, strict=True
        ):
            part.addcmul_(gate, direction)

    def hypergradient(self, gradient: Tensor) -> Tensor:
        """The slope in e of <gradient, D(e)>."""
        return (self.gates * self._overlaps(self.part(gradient), self.means)).sum(0)

    def learn(self, weight: Tensor, gradient: Tensor, offset: Tensor) -> None:
        """Take an RMSprop step on U and R, given the `part` of a loss's gradient at W + D(offset).

        The size of `offset` does not matter, except that it should be near 1 and about the same each time.
        The gradient is overwritten.
        """
        self.updates += 1
        mix = max(1 / self.updates, _POWER_MIX)
        gradient = gradient.to(self.gates.dtype)
        gates = self._gates(offset)

        gate_gradient = self._overlaps(gradient, self.directions) * offset.to(self.gates)
        self.gate_power.lerp_(gate_gradient.square(), mix)
        self.gates.addcdiv_(gate_gradient, self.gate_power.sqrt().add_(1e-20), value=-_GATE_RATE)

        self.power.mul_(1 - mix).addcmul_(gradient, gradient, value=mix)
        gradient.div_(self.power.sqrt().add_(1e-12))
        # The distance from the start suits any optimizer, learning rate and scale of weights, as in DoG.
        sample = self._sample(weight)
        distance = torch.maximum((sample - self.origin).norm(), 0.01 * sample.norm())
        rate = distance * (_DIRECTION_RATE / math.sqrt(len(sample) * self.updates))
        self.directions.addcmul_(gates * rate, gradient, value=-1)
        if self.means is not self.directions:
            self.means.lerp_(self.directions, _AVERAGING / (self.updates + _AVERAGING - 1))

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "stride": self.stride} | {
            key: getattr(self, key).cpu() for key in _STATE
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        for key in _STATE:
            getattr(self, key).copy_(state[key])

    def _gates(self, offset: Tensor) -> Tensor:
        """U_f e_f for each family, shaped to multiply R."""
        by_family = self._families.T * offset.to(self.gates)
        return (by_family @ self.gates.T).view(len(by_family), *self._shape)

    def _overlaps(self, gradient: Tensor, directions: Tensor) -> Tensor:
        """(units, knobs): each unit's inner product of the gradient with the R of the knob's family."""
        products = (gradient * direction for direction in directions)
        sums = [product.sum(self._summed) if self._summed else product.view(-1) for product in products]
        return torch.stack(sums, 1) @ self._families.T

    def _sample(self, weight: Tensor) -> Tensor:
        flat = weight.detach().flatten()
        return flat[:: (len(flat) // _SAMPLED_WEIGHTS) | 1].to(self.gates.dtype)
