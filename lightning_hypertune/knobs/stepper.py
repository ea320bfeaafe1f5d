"""The step that knobs take on their hypergradients."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

# How much of its family's mean hypergradient a knob takes, for one part of its own.
_SHARED = 3.0
_POWER_MIX = 0.1


class Stepper:
    """RMSprop on the knobs' positions. With `steadied`, it has two guards against noise.

    Knobs of a family can stand in for each other and would wander apart, so they share most of their
    hypergradient. And a knob with little effect has a hypergradient that is mostly noise, so all steps are
    measured against the largest hypergradient as well as their own.
    """

    def __init__(self, families: Sequence[str], *, steadied: bool) -> None:
        same = np.array([[a == b for b in families] for a in families], dtype=float)
        self._steadied = steadied
        # A family's hypergradient is the sum over its knobs: the slope of moving them together.
        self._mixing = _SHARED * same + np.diag(same.sum(1)) if steadied else np.eye(len(families))
        self._power = np.zeros(len(families))
        self._count = 0

    def step(self, positions: Sequence[float], hypergradient: Sequence[float], lr: float) -> list[float]:
        slope = self._mixing @ np.array(hypergradient)
        if not slope.any():
            return list(positions)
        self._count += 1
        self._power += (slope**2 - self._power) * max(1 / self._count, _POWER_MIX)
        power = (self._power + self._power.max()) / 2 if self._steadied else self._power
        return np.clip(np.array(positions) - lr * slope / (np.sqrt(power) + 1e-300), 0, 1).tolist()

    def state_dict(self) -> dict[str, Any]:
        return {"power": self._power.tolist(), "count": self._count}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._power, self._count = np.array(state["power"]), state["count"]
