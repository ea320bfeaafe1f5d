"""The map between a knob's value and its position in [0, 1], where tuning happens."""

import math
from dataclasses import dataclass
from numbers import Real


def _bent(share: float, bend: float) -> float:
    return share if bend == 1 else 1 - (1 - share) ** bend


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    log: bool = False
    integer: bool = False
    # A log scale that starts at 0 spans this many decades below its top, and is linear beneath them.
    decades: int = 3
    # A linear scale with a bend rises so many times as fast at first, and flattens towards its top.
    bend: float = 1.0

    def problems(self) -> list[str]:
        ends = (self.low, self.high)
        if not all(isinstance(end, Real) and math.isfinite(end) for end in ends) or self.low >= self.high:
            return [f"the range {ends} must be two finite numbers, the lower one first"]
        if self.log and self.low < 0:
            return [f"a log scale cannot start at {self.low}: start at 0 or above, or use scale='linear'"]
        if self.integer and any(end != int(end) for end in ends):
            return [f"the range {ends} of an integer knob must be two whole numbers"]
        return []

    def value(self, position: float) -> float:
        if position <= 0 or position >= 1:
            value = self.low if position <= 0 else self.high
        elif self.log:
            start = self.low + self.offset
            value = start * ((self._top + self.offset) / start) ** position - self.offset
        else:
            value = self.low + _bent(position, self.bend) * (self._top - self.low)
        value = self.clip(value)
        return math.floor(value) if self.integer else float(value)

    def position(self, value: float) -> float:
        value = self.clip(value) + (0.5 if self.integer else 0.0)
        if self.log:
            start = self.low + self.offset
            return math.log((value + self.offset) / start) / math.log((self._top + self.offset) / start)
        return _bent((value - self.low) / (self._top - self.low), 1 / self.bend)

    def clip(self, value: float) -> float:
        return min(max(value, self.low), self.high)

    @property
    def least_radius(self) -> float:
        """Half the width of the widest integer: a smaller perturbation might not change the value."""
        return min(self.position(self.low), 0.5) if self.integer else 0.0

    @property
    def _top(self) -> float:
        return self.high + 1 if self.integer else self.high

    @property
    def offset(self) -> float:
        if self.low > 0:
            return 0.0
        return 1.0 if self.integer else self.high / 10**self.decades
