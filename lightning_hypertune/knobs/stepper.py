"""The step that knobs take on their hypergradients."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .panel import Panel
from .priors import PULL_BACK, Priors, Signs

# How much of its branch's mean hypergradient a knob takes, for one part of its own.
_SHARED = 3.0
_POWER_MIX = 0.1
# How far the largest hypergradient, and not a knob's own, sets the size of its step.
_COMMON_POWER = 0.75


class Stepper:
    """RMSprop on the knobs' positions. With `steadied`, it has guards against noise, and the `Priors`.

    Knobs of a branch can stand in for each other and would wander apart, so they share most of their
    hypergradient. A knob with little effect has a hypergradient that is mostly noise, so it takes smaller
    steps, and is pulled back when it rises above its start. Each step is scaled by the knob's pace.
    """

    def __init__(self, panel: Panel, paces: Sequence[float] | None = None, *, steadied: bool) -> None:
        branches = panel.branches
        self._priors = Priors(
            [group[0] for group in panel.groups], np.ones(len(branches)) if paces is None else np.array(paces)
        )
        same = np.equal.outer(branches, branches).astype(float)
        self._steadied = steadied
        # A branch's hypergradient is the sum over its knobs: the slope of moving them together.
        self._mixing = _SHARED * same + np.diag(same.sum(1)) if steadied else np.eye(len(branches))
        self._start = np.array(panel.positions)
        self._power = np.zeros(len(branches))
        self._count = 0

    def start_safely(self, positions: Sequence[float]) -> list[float]:
        """Make these the first positions, with any that are ruinous brought down."""
        self._start = self._priors.safe_start(np.array(positions))
        return self._start.tolist()

    def step(
        self, positions: Sequence[float], hypergradient: Sequence[float], lr: float, signs: Signs
    ) -> list[float]:
        here, slope = np.array(positions), self._mixing @ np.array(hypergradient)
        if not slope.any():
            return np.clip(here - lr * self._steadied * self._priors.on_decay(here, signs), 0, 1).tolist()
        calibrated = self._priors.calibrated(signs) & self._steadied
        slope[calibrated] = 0
        self._count += 1
        self._power += (slope**2 - self._power) * max(1 / self._count, _POWER_MIX)
        power, pull = self._power, np.zeros_like(here)
        if self._steadied:
            weakness = (1 - np.sqrt(power / (power.max() + 1e-300))) * ~calibrated
            pull = PULL_BACK * weakness * np.maximum(here - self._start, 0)
            pull += self._priors.pull(here, self._start, signs)
            power = power + _COMMON_POWER * (power.max() - power)
        ceiling = self._priors.ceiling(np.maximum(here, self._start), signs)
        step = lr * self._priors.strides() * (slope / (np.sqrt(power) + 1e-300) + pull)
        return np.clip(here - step, 0, ceiling).tolist()

    def state_dict(self) -> dict[str, Any]:
        vectors = {"start": self._start, "power": self._power, "paces": self._priors.paces}
        return {name: vector.tolist() for name, vector in vectors.items()} | {"count": self._count}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._start, self._power = np.array(state["start"]), np.array(state["power"])
        self._count = state["count"]
        # A run that began without paces goes on without them.
        self._priors.paces = np.array(state.get("paces", np.ones_like(self._start)))
