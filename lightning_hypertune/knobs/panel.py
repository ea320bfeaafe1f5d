"""The knobs of one run, seen as a vector of positions in [0, 1]."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from .knob import Knob

# Dropout at exactly 0 draws no random numbers, which would put two side passes out of step.
_LEAST_POSITION = 1e-6


class Panel:
    """`groups` holds the knobs of each position (several when tied); `frozen` knobs have none."""

    def __init__(self, groups: Sequence[Sequence[Knob]], frozen: Sequence[Knob] = ()) -> None:
        self.groups = [list(group) for group in groups]
        self.frozen = list(frozen)
        self.knobs = {knob.name: knob for group in (*groups, frozen) for knob in group}
        self.positions = [group[0].scale.position(group[0].get()) for group in groups]
        self._written = self.values
        self._released: set[str] = set()

    @property
    def values(self) -> dict[str, float]:
        return {name: float(knob.get()) for name, knob in self.knobs.items()}

    @property
    def branches(self) -> list[str]:
        return [group[0].branch for group in self.groups]

    def values_at(self, positions: Sequence[float]) -> dict[str, float]:
        """The values for a side pass."""
        return {
            knob.name: knob.scale.value(max(position, _LEAST_POSITION))
            for group, position in zip(self.groups, positions, strict=True)
            for knob in group
        }

    @property
    def values_off(self) -> dict[str, float]:
        return {name: knob.off for name, knob in self.knobs.items() if knob.off is not None}

    def move(self, positions: Sequence[float]) -> None:
        """Set the real model. A knob that stays in place is not written, so it keeps its exact value."""
        self.write(
            {
                knob.name: knob.scale.value(new)
                for group, old, new in zip(self.groups, self.positions, positions, strict=True)
                for knob in group
                if new != old
            }
        )
        self.positions = list(positions)

    def write(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            knob = self.knobs[name]
            if name not in self._released and knob.get() != self._written[name]:
                self._released.add(name)
                warnings.warn(
                    f"Other code changed {name} during the fit, so the tuner leaves it alone from here on. "
                    f"Remove that code to tune it, or pass exclude=[{name!r}].",
                    stacklevel=2,
                )
            if name not in self._released:
                knob.set(value)
                self._written[name] = knob.get()

    @contextmanager
    def held_at(self, values: Mapping[str, float]) -> Iterator[None]:
        before = {name: self.knobs[name].get() for name in values}
        try:
            for name, value in values.items():
                self.knobs[name].set(value)
            yield
        finally:
            for name, value in before.items():
                self.knobs[name].set(value)
