"""Mechanic (Cutkosky, Defazio and Mehta, 2023): a learned scale for the displacement of any optimizer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..errors import SetupError
from .base import Closure, evaluate
from .vectors import gradients, inner, wide
from .wrapper import Wrapper

_BETAS = tuple(1 - 10.0**-power for power in range(1, 7))
_EPS = 1e-8


class MechanicScale:
    """Holds the weights at x = x0 - S * Delta, where -Delta sums an optimizer's steps, and learns S.

    Call `before` once the gradients are ready, step the optimizer, then call `after`. Give both every
    parameter, in the same order on each step. Under Lightning the gradients are ready only after the
    closure, which is later than a step's pre-hook. A `before` without an `after` changes nothing.

    Six bettors with memories of 10 to 10^6 steps bet on h = <Delta, g + decay * S * |g| * x / |x|>, and S is
    the sum of their bets. It begins at `start` and stays within `bounds`.

    x moves by increments and x0 is not kept. So a parameter without a gradient stays where it is, and other
    code may edit the weights between steps.
    """

    def __init__(
        self, *, start: float = 1e-6, bounds: tuple[float, float] = (0.0, math.inf), decay: float = 0.01
    ) -> None:
        if not (0 < start < math.inf and 0 <= bounds[0] <= start <= bounds[1]):
            raise SetupError(f"Mechanic needs a start above 0 and within bounds={bounds}, not {start}.")
        if not 0 <= decay < math.inf:
            raise SetupError(f"Mechanic needs a decay of 0 or more, not {decay}.")
        self.start, self.bounds, self.decay = start, bounds, decay
        self.scale = start
        # For each bettor: the largest |h|, the sum of h^2, the reward and the bet.
        self._bettors = [[0.0, 0.0, 0.0, start / len(_BETAS)] for _ in _BETAS]
        self._deltas: dict[int, Tensor] = {}
        self._copies: dict[int, Tensor] = {}
        self._moving: list[int] = []
        self._outcome = 0.0

    @torch.no_grad()
    def before(self, params: Sequence[Tensor], *, learn: bool = True) -> None:
        """Note the weights and measure h. `learn=False` saves the measuring when `after` gets a scale."""
        self._moving = [index for index, p in enumerate(params) if p.grad is not None]
        self._outcome = 0.0
        if not self._moving:
            return
        for index in self._moving:
            self._make_room(index, params[index])
        weights, deltas, copies = self._lists(params)
        torch._foreach_copy_(copies, weights)
        if learn:
            grads = gradients(weights)
            if not self.decay:
                (self._outcome,) = inner((deltas, grads))
                return
            along, outward, g2, x2 = inner(
                (deltas, grads), (deltas, copies), (grads, grads), (copies, copies)
            )
            self._outcome = along + self.decay * self.scale * outward * g2**0.5 / (x2**0.5 + _EPS)

    @torch.no_grad()
    def after(self, params: Sequence[Tensor], scale: float | None = None) -> float:
        """Rescale the whole displacement, by the learned S or else by `scale`, and return that S."""
        if not self._moving:
            return self.scale
        old, self.scale = self.scale, self._bet(self._outcome) if scale is None else scale
        weights, deltas, retreats = self._lists(params)
        self._moving = []
        torch._foreach_sub_(retreats, weights)
        torch._foreach_add_(deltas, retreats)
        if old != 1:
            torch._foreach_add_(weights, retreats, alpha=1 - old)
        if old != self.scale:
            torch._foreach_add_(weights, deltas, alpha=old - self.scale)
        return self.scale

    def _make_room(self, index: int, weight: Tensor) -> None:
        if index in self._copies and self._copies[index].device == weight.device:
            return
        self._copies[index] = torch.empty_like(weight, dtype=wide(weight.dtype))
        delta = torch.zeros_like(self._copies[index])
        self._deltas[index] = delta.copy_(self._deltas[index]) if index in self._deltas else delta

    def _lists(self, params: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        moving = self._moving
        return (
            [params[i] for i in moving],
            [self._deltas[i] for i in moving],
            [self._copies[i] for i in moving],
        )

    def _bet(self, outcome: float) -> float:
        low, high = self.bounds
        total = sum(bettor[3] for bettor in self._bettors)
        # Rewards gathered beyond a bound would have to be lost again before S could leave it.
        if not math.isfinite(outcome) or (total > high and outcome > 0) or (total < low and outcome < 0):
            return self.scale
        for beta, bettor in zip(_BETAS, self._bettors, strict=True):
            largest, squares, reward, bet = bettor
            reward = beta * reward + min(max(outcome, -largest), largest) * bet
            largest = max(beta * largest, abs(outcome) + _EPS)
            squares = beta**2 * squares + outcome * outcome
            bet = (self.start * largest / len(_BETAS) + max(reward, 0.0)) / (squares**0.5 + _EPS)
            bettor[:] = largest, squares, reward, bet
        return min(max(sum(bettor[3] for bettor in self._bettors), low), high)

    def state_dict(self) -> dict[str, Any]:
        """Tensors and primitives only. The arguments of the constructor are not part of it."""
        bettors = [list(bettor) for bettor in self._bettors]
        return {"scale": self.scale, "bettors": bettors, "deltas": dict(self._deltas)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.scale = state["scale"]
        self._bettors = [list(bettor) for bettor in state["bettors"]]
        # The next `before` copies each to its parameter's device.
        self._deltas = dict(state["deltas"])
        self._copies, self._moving = {}, []


class Mechanic(Wrapper):
    """Learns how far to follow `base_optimizer`: see `MechanicScale`. It holds two copies of the weights.

    The base's `lr` then matters little, but its schedule and the ratios between its groups are kept. Give a
    scheduler this optimizer, not the base.

    Args:
        start: The first scale.
        decay: How much a step that enlarges the weights counts against the scale.
    """

    def __init__(self, base_optimizer: Optimizer, *, start: float = 1e-6, decay: float = 0.01) -> None:
        super().__init__(base_optimizer)
        self.tuner = MechanicScale(start=start, decay=decay)

    @property
    def scale(self) -> float:
        """What the base's steps are multiplied by."""
        return self.tuner.scale

    def step(self, closure: Closure | None = None) -> Any:
        loss = evaluate(closure)
        params = self._params()
        self.tuner.before(params)
        self.base.step()
        self.tuner.after(params)
        return loss

    def state_dict(self) -> dict[str, Any]:
        return self.base.state_dict() | {"mechanic": self.tuner.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own = self._own_state(state_dict, "mechanic")
        self.base.load_state_dict(state_dict)
        self.tuner.load_state_dict(own)
