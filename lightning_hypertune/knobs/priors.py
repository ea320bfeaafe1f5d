"""Pulls on the knobs where the hypergradient is blind or short-sighted. docs/method.md has the reasons.

A pull is in steps a round, towards 0. A hypergradient that is free of noise is worth 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .knob import Knob

Vector = NDArray[np.float64]

PULL_BACK = 2.0
# A regulariser can stall a model above the first share of its usual range, and is likely to above the second.
_MODERATE, _EXTREME = 0.3, 0.55
_EXTREME_PULL = 12.0
# A start above the first share can do lasting harm before the first round, which the second cannot.
_RUINOUS, _SAFE = 0.7, 0.1
_MODERATE_SMOOTHING = 0.1
# A level of memorising, and a gap in nats, that rule out a stalled model.
_FAR_APART, _LEARNING_GAP = 0.25, 0.2
_LIFT = 12.0
# Below 1, so that noise that plainly hurts still falls.
_HIGHEST_LIFT = 0.85
# The shares at which lifts end: for memorising, and for an unspent budget.
_LIFTED_DROPOUT, _LIFTED_AUGMENTATION, _SPENT = 0.5, 0.25, 0.75
_SPEND, _BRAKE = 1.5, 2.0
_CALIBRATION = 3.0
_SPARE_ROWS = 2.0


@dataclass(frozen=True)
class Signs:
    """What a round shows beside the hypergradient. See `Memorising`, `Strain` and `overconfidence`."""

    memorising: float = 0.0
    slack: float | None = None
    overconfidence: float | None = None
    gap: float = 0.0
    at_chance: bool = False

    @property
    def learning(self) -> float:
        """From 0 to 1: how far the gap rules out a stalled model."""
        return min(max(self.gap / _LEARNING_GAP, 0.0), 1.0)

    @property
    def far_apart(self) -> float:
        """The same of the level of memorising."""
        return min(1.0, self.memorising / _FAR_APART)


class Priors:
    """`knobs` and `paces` have one entry for each position."""

    def __init__(self, knobs: Sequence[Knob], paces: Vector) -> None:
        self._knobs, self.paces = knobs, paces
        families = np.array([knob.family for knob in knobs], dtype=str)
        self._dropout, self._augment = families == "dropout", families == "augment"
        self._smoothing = families == "label_smoothing"
        self._decay = np.array([knob.harmless is not None for knob in knobs], dtype=bool)
        self._wipes_rows = np.array([knob.wipes_rows for knob in knobs], dtype=bool)
        self._regularising = self._dropout | self._augment | self._decay | self._smoothing

    def calibrated(self, signs: Signs) -> NDArray[np.bool_]:
        """The knobs that follow overconfidence, and not their hypergradient."""
        return self._smoothing & (signs.overconfidence is not None)

    def safe_start(self, here: Vector) -> Vector:
        """The positions to spend the warm-up at."""
        # No decay is harmless under Adam: the least wipes out the weights that a batch does not use.
        shares = _SAFE * np.minimum(self.paces, 1) * [knob.harmless != 0 for knob in self._knobs]
        safe = [k.scale.position(k.usual.value(share)) for k, share in zip(self._knobs, shares, strict=True)]
        # Strengths near the top, such as mixup=1, are common choices in an author's own `Augment`.
        authored = self._augment & np.array([knob.start is None for knob in self._knobs], dtype=bool)
        return np.where(self._regularising & ~authored & (self._above(here, _RUINOUS) > 0), safe, here)

    def ceiling(self, reached: Vector, signs: Signs) -> Vector:
        """The highest positions. A model at chance has nothing to regularise, and would be kept there."""
        return np.where(self._regularising & signs.at_chance, reached, 1.0)

    def strides(self) -> Vector:
        """The paces, except that a slow dropout speeds up with its rate, so it can reach or leave any."""
        return np.maximum(self.paces, np.minimum(self._shares() / _MODERATE, 1))

    def on_decay(self, here: Vector, signs: Signs) -> Vector:
        """The part of `pull` that does not wait for a hypergradient, since decay wipes out weights."""
        return self._decay_at_risk(signs) * self._stalling(here)

    def pull(self, here: Vector, start: Vector, signs: Signs) -> Vector:
        unstalled = self._dropout * signs.learning / 2 + self._augment * signs.far_apart
        at_risk = (self._dropout | self._augment) * (1 - unstalled) + self._decay_at_risk(signs)
        pull = at_risk * self._stalling(here)
        if signs.slack is not None:
            pull += _SPARE_ROWS * (1 - signs.learning) * (self._wipes_rows & (here > start))

        shares = self._shares() / self.paces
        pull -= self._augment * _lift(shares, _LIFT * signs.memorising, _LIFTED_AUGMENTATION)
        if signs.slack is None:
            pull -= self._dropout * _lift(shares, _LIFT * signs.memorising, _LIFTED_DROPOUT)
        elif signs.slack > 0:
            end = _MODERATE + (_SPENT - _MODERATE) * signs.learning
            pull -= (self._dropout + self._augment / 2) * _lift(shares, _SPEND * signs.slack, end)
        else:
            noise = here / self.strides() * (self._dropout | self._augment)
            pull -= _BRAKE * signs.slack * noise / max(noise.max(), 1e-9)

        if signs.overconfidence is None:
            return pull + self._smoothing * PULL_BACK * self._above(here, _MODERATE_SMOOTHING)
        return pull - self._smoothing * np.clip(_CALIBRATION * signs.overconfidence, -1, 1)

    def _shares(self) -> Vector:
        return np.array([knob.usual.position(knob.get()) for knob in self._knobs])

    def _decay_at_risk(self, signs: Signs) -> Vector:
        # The level of memorising is mere noise in a stalled model, which a gap in nats is not.
        unstalled = signs.far_apart if signs.slack is None else min(signs.far_apart, signs.learning)
        return self._decay * (1.0 - unstalled)

    def _stalling(self, here: Vector) -> Vector:
        return PULL_BACK * self._above(here, _MODERATE) + _EXTREME_PULL * self._above(here, _EXTREME)

    def _above(self, here: Vector, share: float) -> Vector:
        limits = [k.scale.position(max(k.usual.value(share), k.harmless or 0.0)) for k in self._knobs]
        return np.maximum(here - limits, 0)


def _lift(shares: Vector, strength: float, end: float) -> Vector:
    return np.minimum(strength * np.maximum(1 - shares / end, 0), _HIGHEST_LIFT)
