"""Hypergradient descent on a multiplier of the learning rate (Baydin et al., 2018), made less greedy."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# Training begins at this share of the author's rate, which is safe even if that is far too high.
START = 0.01
# At the greedy rate the loss is flat where a step ends. Aim at where it rises by this share of its first fall.
_OVERSHOOT = 0.3
_LARGEST_SIGNAL = 1.5
_SLOPE_MIX = 0.2
_GAIN, _LARGEST_CHANGE = 0.12, 0.35
# The gain halves after this many steps that were too long, and by then the rate counts as found.
_SETTLED = 5
_SEARCHED, _LONGEST_SEARCH = 20, 1000
# Late in a run the multiplier can still change by this many factors of e, over the length of the run.
_TRAVEL = 10.0
_UPDATES, _LONGEST_WINDOW = 125, 200
_HEADROOM, _DEEPEST_FALL = 2.0, 30.0
_ANNEAL = 2.0
_OPEN_FROM = 0.25


@dataclass
class RateDescent:
    """Each measured step has a signal: (fall of the loss at its end) / (usual fall at its start) + overshoot.

    The first term is the hypergradient, free of any scale. It is 1 for a rate that is far too low and 0 for
    the rate that is best for one step. That rate shrinks with the noise until learning stops, hence the
    overshoot, which fades with the user's schedule and towards the end of the run.

    Attributes:
        found: The multiplier when the first search ended, or 0 until then.
    """

    low: float
    high: float
    multiplier: float
    found: float = 0.0
    usual_fall: float = 0.0
    measured: int = 0
    reversals: int = 0
    peak: float = 0.0
    rate: float = 0.0
    warming: bool = False

    @property
    def settled(self) -> bool:
        return self.reversals >= _SETTLED

    def pace(self, horizon: int) -> tuple[int, int]:
        """Steps between measurements, and measurements for each update, in a run of `horizon` steps."""
        if not self.found and self.measured < _LONGEST_SEARCH:
            return 1, 1
        every = min(max(4, horizon // 1000), 25)
        return every, max(1, min(horizon // _UPDATES, _LONGEST_WINDOW) // every)

    def follow(self, rate: float) -> None:
        """Take the user's own rate for the coming step.

        A warm-up is not to be cancelled by a multiplier that makes up for it, nor multiplied by one that did.
        """
        self.warming = rate > self.peak
        if self.warming and self.multiplier > 1 and self.peak:
            lowered = max(self.multiplier * self.peak / rate, 1.0, self.low)
            self.found *= lowered / self.multiplier
            self.multiplier = lowered
        self.rate, self.peak = rate, max(self.peak, rate)

    def update(self, readings: Iterable[Sequence[float]], horizon: int, progress: float) -> float:
        """Move the multiplier on readings of a `StepProbe`, and return their mean hypergradient."""
        falls = [self._relative_fall(*reading) for reading in readings if math.isfinite(sum(reading))]
        slopes = [fall for fall in falls if fall is not None]
        if not slopes:
            return 0.0
        every, _ = self.pace(horizon)
        overshoot = _OVERSHOOT * min(self.rate / self.peak, 1 - progress**_ANNEAL)
        signals = [_clip(slope + overshoot, _LARGEST_SIGNAL) for slope in slopes]
        first_gain = min(max(_GAIN, 30 / horizon), _LARGEST_CHANGE)
        gain = max(first_gain / (1 + self.reversals / _SETTLED), _TRAVEL * every / horizon)
        wanted = self.multiplier * math.exp(_clip(min(gain, first_gain) * sum(signals), _LARGEST_CHANGE))
        low, high = self._limits(progress)
        self.multiplier = min(max(wanted, low), high)
        if not self.warming:
            self.reversals += max(sum(signal < 0 for signal in signals), wanted > self.high)
        if not self.found and self.reversals >= _SEARCHED:
            self.found = self.multiplier
        return -sum(slopes) / len(slopes)

    def _limits(self, progress: float) -> tuple[float, float]:
        high = max(1.0, self.multiplier) if self.warming else math.inf
        if self.found:
            high = min(high, _HEADROOM * self.found)
        return max(self.low, self.found / _DEEPEST_FALL), max(self.low, min(self.high, high))

    def _relative_fall(self, at_end: float, at_start: float, squared_gradient: float) -> float | None:
        if not at_start:
            # A step too short for 16-bit weights moves none of them.
            return 1.0 if squared_gradient else None
        self.measured += 1
        self.usual_fall += (abs(at_start) - self.usual_fall) * max(_SLOPE_MIX, 1 / self.measured)
        return at_end / self.usual_fall


def _clip(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)
