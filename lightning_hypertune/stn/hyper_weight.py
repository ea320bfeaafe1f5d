"""The response of one weight tensor."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .shards import Rows, piece

# The step of R, relative to how far the weight itself has travelled.
_DIRECTION_RATE = 0.3
_GATE_RATE = 0.01
# The running mean of R weights update t by about t ** 3, so it forgets the first ones.
_AVERAGING = 4
_POWER_MIX = 0.02
_SAMPLED_WEIGHTS = 256


@dataclass(frozen=True)
class Reading:
    """What a step of the response needs besides the gradient.

    Attributes:
        sample: Some of the weights.
        overlaps: (units, knobs), the gradient's inner products with R.
        partial: Those of the two that must first be summed over the shards, in place.
    """

    sample: Tensor
    overlaps: Tensor
    partial: list[Tensor]


class HyperWeight:
    """A weight W that moves to W + D(e) when the knobs move by e, with D(e) = sum_f diag(U_f e_f) R_f.

    Each family f of knobs has its own direction R_f, shaped like W. U has a gate for each output unit and
    knob (MacKay et al., 2019, who share one R among all knobs). Of a sharded W, each process holds the
    response of its own rows. Weights and gradients are given as their `part`, unless a method says otherwise.

    Args:
        weight: W at the start of tuning.
        axis: The axis of W's output units.
        families: (knobs, families), 1 where the knob belongs to the family.
        stride: Only every `stride`-th slice of axis 1 responds, which bounds memory.
        averaged: Take hypergradients from a running mean of R. Most of R's noise then cancels.
    """

    def __init__(self, weight: Tensor, axis: int, families: Tensor, stride: int, averaged: bool) -> None:
        self.stride = stride
        self.rows = Rows.of(weight)
        part = self.part(weight)
        self._families = families.to(part.device, torch.promote_types(weight.dtype, torch.float32))
        self._shape = [size if index == axis else 1 for index, size in enumerate(part.shape)]
        self._summed = [index for index in range(part.dim()) if index != axis]
        self.gates = (self._families / self._families.sum(0).sqrt()).sum(1).repeat(math.prod(self._shape), 1)
        self.gate_power = torch.zeros_like(self.gates)
        self.directions = self.gates.new_zeros(families.shape[1], *part.shape)
        self.means = torch.zeros_like(self.directions) if averaged else self.directions
        self.power = self.gates.new_zeros(part.shape)
        self.origin = self._sample(weight).clone()
        if self.rows is not None:
            self.rows.add_up(self.origin)
        self.updates = 0
        self._axis = axis

    def part(self, tensor: Tensor) -> Tensor:
        """The view of a tensor shaped like W that responds, in this process."""
        return piece(tensor, self.stride)

    def add_shift(self, part: Tensor, offset: Tensor, *, averaged: bool = False) -> None:
        """part += D(offset)."""
        for gate, direction in zip(
            self._gates(offset), self.means if averaged else self.directions, strict=True
        ):
            part.addcmul_(gate, direction)

    def hypergradient(self, gradient: Tensor) -> Tensor:
        """The slope in e of <gradient, D(e)>."""
        return (self.gates * self._overlaps(gradient, self.means)).sum(0)

    def read(self, weight: Tensor, gradient: Tensor) -> Reading:
        """The first half of `learn`. `weight` is all of W."""
        sample, overlaps = (
            self._sample(weight),
            self._overlaps(gradient.to(self.gates.dtype), self.directions),
        )
        partial = [] if self.rows is None else [sample] if self._axis == 0 else [sample, overlaps]
        return Reading(sample, overlaps, partial)

    def learn(self, reading: Reading, gradient: Tensor, offset: Tensor) -> None:
        """Take an RMSprop step on U and R, given a loss's gradient at W + D(offset).

        The size of `offset` does not matter, except that it should be near 1 and about the same each time.
        The gradient is overwritten.
        """
        self.updates += 1
        mix = max(1 / self.updates, _POWER_MIX)
        gradient = gradient.to(self.gates.dtype)
        gates = self._gates(offset)

        gate_gradient = reading.overlaps * offset.to(self.gates)
        self.gate_power.lerp_(gate_gradient.square(), mix)
        self.gates.addcdiv_(gate_gradient, self.gate_power.sqrt().add_(1e-20), value=-_GATE_RATE)

        self.power.mul_(1 - mix).addcmul_(gradient, gradient, value=mix)
        gradient.div_(self.power.sqrt().add_(1e-12))
        # The distance from the start suits any optimizer, learning rate and scale of weights, as in DoG.
        sample = reading.sample
        distance = torch.maximum((sample - self.origin).norm(), 0.01 * sample.norm())
        rate = distance * (_DIRECTION_RATE / math.sqrt(len(sample) * self.updates))
        self.directions.addcmul_(gates * rate, gradient, value=-1)
        if self.means is not self.directions:
            self.means.lerp_(self.directions, _AVERAGING / (self.updates + _AVERAGING - 1))

    def state_dict(self) -> dict[str, Any]:
        """The tensors that are sharded are `DTensor`s, and no process waits for another."""
        state: dict[str, Any] = {"updates": self.updates, "stride": self.stride}
        for key, axis in self._row_axes().items():
            tensor = getattr(self, key)
            state[key] = (
                tensor.cpu() if self.rows is None or axis is None else self.rows.labelled(tensor, axis)
            )
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Whole tensors can come from a run on any number of processes."""
        self.updates = state["updates"]
        for key, axis in self._row_axes().items():
            tensor, stored = getattr(self, key), state[key]
            if self.rows is not None and axis is not None and not isinstance(stored, DTensor):
                stored = stored.narrow(axis, self.rows.first, tensor.shape[axis])
            tensor.copy_(piece(stored))

    def _row_axes(self) -> dict[str, int | None]:
        """Each tensor of the state, with the axis on which it has W's rows."""
        gates = 0 if self._axis == 0 else None
        return {"gates": gates, "gate_power": gates, "directions": 1, "means": 1, "power": 0, "origin": None}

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
        """Evenly spaced numbers of all of W, with 0 for those that another process holds."""
        flat, step = piece(weight).flatten(), (weight.numel() // _SAMPLED_WEIGHTS) | 1
        if self.rows is None:
            return flat[::step].to(self.gates.dtype)
        start = self.rows.first * (weight.numel() // self.rows.total)
        own, place = flat[-start % step :: step], math.ceil(start / step)
        sample = self.gates.new_zeros(math.ceil(weight.numel() / step))
        sample[place : place + len(own)] = own
        return sample
