"""Hypergradient descent on a multiplier of the learning rate (Baydin et al., 2018), made less greedy."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# At the greedy rate the loss is flat where a step ends. Aim for it to rise by this share of its first fall.
_OVERSHOOT = 0.25
# The rate rises more slowly than it falls: with momentum, a rate that is too high shows only steps later.
_SIGNALS = (-1.5, 0.7)
_LARGEST_CHANGE = 0.35
_SLOPE_MIX = 0.2
_GAIN = 0.12
# Counts of steps that were too long. After the first the gain has halved; after the second, measuring thins.
_SETTLED, _SEARCHED = 5, 20
_LONGEST_SEARCH = 1000
# So many more uphill ends than downhill ones mark the greedy rate.
_GREEDY = 8
_DEEPEST_FALL = 30.0
# However late, a signal of 1 would move the multiplier by this many factors of e over a run's length.
_TRAVEL = 10.0
# A bold run raises the rate until a step lowers its own batch's loss so many times as much as a greedy one.
_HEAT = 1.4
_HIGHEST_BOOST = 5.0
_BOLD_OVERSHOOT = 0.5
# The shares of the run between which it does so, and its factors of e over a run's length, at most.
_HEATING, _HEATING_TRAVEL = (0.1, 0.3), 60.0
# So many readings give the heat of the greedy rate.
_COOL_READINGS = 20
_UPDATES, _LONGEST_WINDOW = 125, 200


def first_multiplier(horizon: int) -> float:
    """Low enough to survive a rate that is far too high, but a short run has few steps to climb in."""
    return _within(5 / horizon, 0.01, 0.05)


@dataclass
class RateDescent:
    """Each measured step has a signal: (fall of the loss at its end) / (usual fall at its start) + overshoot.

    The first term is the hypergradient, free of any scale. It is near 1 for a rate that is far too low, and 0
    for the rate that is best for one step. That rate shrinks with the noise until learning stops, so the
    overshoot holds the multiplier up, though not above the first greedy rate: beyond that the slope says
    little. No slope shows what a late decay gains, so the second half of a run has a falling ceiling.

    Attributes:
        greedy: The multiplier at which steps began to end uphill, or 0 until then.
        turn: The multiplier at which the present run of uphill ends began.
        level: The multiplier before the ceiling began to fall.
        ceiling: The share of `level` that the multiplier may have now.
        bold: Go on past the greedy rate, which pays when the model is regularised too.
        cool: The usual heat of greedy steps, over `cooled` readings. Heat is how far a step lowers the
            loss of its own batch, to first order and at the user's peak rate.
        boost: The factor on `greedy` up to which the overshoot holds.
        rate, peak: The user's own rate, and its highest so far, which it reached on step `risen`.
    """

    low: float
    high: float
    multiplier: float
    greedy: float = 0.0
    turn: float = 0.0
    level: float = 0.0
    usual_fall: float = 0.0
    trend: float = 0.0
    measured: int = 0
    uphill: int = 0
    too_long: int = 0
    rate: float = 0.0
    peak: float = 0.0
    steps: int = 0
    risen: int = 0
    warming: bool = False
    ceiling: float = 1.0
    bold: bool = False
    cool: float = 0.0
    cooled: int = 0
    boost: float = 1.0

    @property
    def settled(self) -> bool:
        return self.too_long >= _SETTLED

    def pace(self, horizon: int) -> tuple[int, int]:
        """Steps between measurements, and measurements for each update, in a run of `horizon` steps."""
        if self.too_long < _SEARCHED and self.measured < _LONGEST_SEARCH:
            return 1, 1
        every = min(max(4, horizon // 1000), 25)
        return every, max(1, min(horizon // _UPDATES, _LONGEST_WINDOW) // every)

    def follow(self, rate: float, full_rate: float = 0.0, patience: float = 0) -> None:
        """Take the user's own rate for the coming step.

        A warm-up is not to be cancelled by a multiplier that makes up for it, nor multiplied by one that did.
        One that is below `full_rate` may pause for `patience` steps, as when it rises once an epoch.
        """
        self.steps += 1
        # A warm-up that is set after each step leaves the first at the full rate.
        if self.steps == 2 and rate < self.peak / 2:
            self.peak = 0.0
        if rate > self.peak:
            self.risen = self.steps
        paused = self.peak == rate < 0.99 * full_rate and self.steps - self.risen <= patience
        self.warming = rate > self.peak or paused
        if self.warming and self.multiplier > 1 and self.peak:
            lowered = max(self.multiplier * self.peak / rate, 1.0, self.low)
            self.greedy *= lowered / self.multiplier
            self.multiplier = lowered
        self.rate, self.peak = rate, max(self.peak, rate)

    def update(self, readings: Iterable[Sequence[float]], horizon: int, progress: float) -> float:
        """Move the multiplier on readings of a `StepProbe`, and return their mean hypergradient."""
        every, _ = self.pace(horizon)
        relative = [self._relative_fall(*reading) for reading in readings if math.isfinite(sum(reading))]
        falls = [fall for fall in relative if fall is not None]
        if not falls or self.rate <= 0:
            return 0.0
        if self.bold and self.greedy and not self.warming:
            self._heat_up(len(falls), every, horizon)
        overshoot = _BOLD_OVERSHOOT if self.cooled else _OVERSHOOT * self.rate / self.peak
        if self.greedy and self.multiplier > self.greedy * self.boost:
            overshoot = 0.0
        signal = sum(_within(fall + overshoot, *_SIGNALS) for fall in falls)
        first_gain = _within(30 / horizon, _GAIN, _LARGEST_CHANGE)
        gain = _within(_TRAVEL * every / horizon, first_gain / (1 + self.too_long / _SETTLED), first_gain)
        wanted = self.multiplier * math.exp(_within(gain * signal, -_LARGEST_CHANGE, _LARGEST_CHANGE))
        self._move(wanted, progress)
        for fall in falls:
            self._count(fall, overshoot, wanted > self.high)
        return -sum(falls) / len(falls)

    def _heat_up(self, readings: int, every: int, horizon: int) -> None:
        """Where the loss flattens as the rate rises, as behind a LayerNorm, the rate goes furthest."""
        heat, (first, last) = self.usual_fall * self.multiplier, _HEATING
        if self.steps < first * horizon or self.cooled < _COOL_READINGS:
            self.cooled += readings
            self.cool += (heat - self.cool) * min(1.0, readings / min(self.cooled, _COOL_READINGS))
        elif self.steps < last * horizon and self.cool:
            change = _HEATING_TRAVEL * readings * every / horizon * (1 - heat / (_HEAT * self.cool))
            factor = math.exp(_within(change, -_LARGEST_CHANGE, _LARGEST_CHANGE))
            boost = _within(self.boost * factor, 1.0, _HIGHEST_BOOST)
            self.multiplier *= boost / self.boost
            self.boost = boost

    def _count(self, fall: float, overshoot: float, at_bound: bool) -> None:
        """On a running mean, since noise alone turns many a single slope."""
        self.trend += _SLOPE_MIX * (_within(fall, _SIGNALS[0], -_SIGNALS[0]) - self.trend)
        if not self.uphill:
            self.turn = self.multiplier
        self.uphill = max(0, self.uphill + (1 if self.trend < 0 else -1))
        self.too_long += self.trend + overshoot < 0 or at_bound
        if not self.greedy and self.uphill >= _GREEDY:
            self.greedy = self.turn

    def _move(self, wanted: float, progress: float) -> None:
        if self.warming:
            wanted = min(wanted, max(1.0, self.multiplier))
        # It is 1 wherever the user's schedule falls at least as fast.
        share = ((1 - progress) / (1 - _HEATING[1])) ** 2 if self.boost > 1 else 2 * (1 - progress)
        ceiling = _within(share * self.peak / self.rate, 1e-6, 1.0)
        if not (self.level and (self.settled or self.greedy)):
            ceiling = 1.0
        # The ceiling rises when a finished run is given more epochs, and takes the multiplier with it.
        if min(ceiling, self.ceiling) < 1:
            wanted = min(wanted * max(1.0, ceiling / self.ceiling), ceiling * self.level)
        self.ceiling = ceiling
        self.multiplier = _within(max(wanted, self.greedy / _DEEPEST_FALL), self.low, self.high)
        if ceiling == 1:
            self.level = self.multiplier

    def _relative_fall(self, at_end: float, at_start: float, squared_gradient: float) -> float | None:
        if not at_start:
            # A step too short for 16-bit weights moves none of them.
            return 1.0 if squared_gradient else None
        self.measured += 1
        self.usual_fall += (abs(at_start) - self.usual_fall) * max(_SLOPE_MIX, 1 / self.measured)
        return at_end / self.usual_fall


def _within(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
