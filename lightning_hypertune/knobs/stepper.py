"""The step that knobs take on their hypergradients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .panel import Panel

# How much of its branch's mean hypergradient a knob takes, for one part of its own.
_SHARED = 3.0
_POWER_MIX = 0.1
# How far the largest hypergradient, and not a knob's own, sets the size of its step.
_COMMON_POWER = 0.75
_PULL_BACK = 2.0
# A level of memorising that rules out a stalled model, as under a shifted validation set.
_FAR_APART = 0.25
_LIFT = 12.0
# Below the 1 of a hypergradient that is free of noise, so a dropout that plainly hurts still falls.
_HIGHEST_LIFT = 0.85
_LIFTED_RATE = 0.45
_BRAKE = 1.5
_CALIBRATION = 3.0


@dataclass(frozen=True)
class Signs:
    """What a round shows beside the hypergradient. See `Memorising`, `Strain` and `overconfidence`."""

    memorising: float = 0.0
    strain: float = 0.0
    overconfidence: float | None = None


class Stepper:
    """RMSprop on the knobs' positions. With `steadied`, it has guards against noise.

    Knobs of a branch can stand in for each other and would wander apart, so they share most of their
    hypergradient. A knob with little effect has a hypergradient that is mostly noise, so it takes smaller
    steps, and is pulled back when it rises above its start. A model that too much dropout or augmentation
    keeps from learning gives no hypergradient at all, so those are pulled back to moderate values.
    In a model that memorises, a little more dropout mostly makes it more confident, so the hypergradient
    would hold the rates at 0. They are lifted, the more the lower they are. Noise that costs the fit more
    than the model overfits is braked, down to its start. Label smoothing follows the model's overconfidence
    on validation data where that is known, since its own hypergradient is too small to read.
    """

    def __init__(self, panel: Panel, *, steadied: bool) -> None:
        branches = panel.branches
        self._leads = [group[0] for group in panel.groups]
        same = np.equal.outer(branches, branches).astype(float)
        self._steadied = steadied
        # A branch's hypergradient is the sum over its knobs: the slope of moving them together.
        self._mixing = _SHARED * same + np.diag(same.sum(1)) if steadied else np.eye(len(branches))
        self._start = np.array(panel.positions)
        self._power = np.zeros(len(branches))
        self._count = 0

    def step(
        self, positions: Sequence[float], hypergradient: Sequence[float], lr: float, signs: Signs
    ) -> list[float]:
        here, slope = np.array(positions), self._mixing @ np.array(hypergradient)
        if not slope.any():
            return list(positions)
        families, memorising = np.array([knob.family for knob in self._leads]), signs.memorising
        calibrating = (families == "label_smoothing") & (self._steadied and signs.overconfidence is not None)
        slope[calibrating] = 0
        self._count += 1
        self._power += (slope**2 - self._power) * max(1 / self._count, _POWER_MIX)
        power, pull = self._power, np.zeros_like(here)
        if self._steadied:
            moderate = [knob.scale.position(knob.moderate) for knob in self._leads]
            weakness = 1 - np.sqrt(power / (power.max() + 1e-300))
            augmenting = families == "augment"
            excess = np.maximum(here - moderate, 0) * (1 - augmenting * min(1.0, memorising / _FAR_APART))
            pull = _PULL_BACK * (weakness * np.maximum(here - self._start, 0) + excess)
            room = [
                max(0.0, 1 - knob.get() / _LIFTED_RATE) * (knob.family == "dropout") for knob in self._leads
            ]
            pull -= np.minimum(_LIFT * memorising * np.array(room), _HIGHEST_LIFT)
            pull += _BRAKE * signs.strain * (np.isin(families, ("dropout", "augment")) & (here > self._start))
            pull[calibrating] = np.clip(-_CALIBRATION * (signs.overconfidence or 0.0), -1, 1)
            power = power + _COMMON_POWER * (power.max() - power)
        return np.clip(here - lr * (slope / (np.sqrt(power) + 1e-300) + pull), 0, 1).tolist()

    def state_dict(self) -> dict[str, Any]:
        return {"start": self._start.tolist(), "power": self._power.tolist(), "count": self._count}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._start, self._power = np.array(state["start"]), np.array(state["power"])
        self._count = state["count"]
