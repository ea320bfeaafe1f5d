"""A best value at an end of its range, and a range that reaches past it."""

import math
from dataclasses import dataclass, replace
from typing import Any

from .space import Choice, Float, Int, Labels, Parameter, Space

# The share of a range, on its own scale, that counts as its edge.
MARGIN = 0.05


@dataclass(frozen=True)
class Edge:
    """`side` is "low" or "high". `wider` is None if the range cannot grow that way, as below 0."""

    name: str
    value: float
    side: str
    wider: Parameter | None

    @property
    def spec(self) -> dict[str, Any] | None:
        """The wider range, as the command line takes it."""
        if self.wider is None:
            return None
        fields = {"choices": list(self.wider.choices)} if isinstance(self.wider, Choice) else vars(self.wider)
        return {
            k: v for k, v in (fields | {"when": self.wider.when}).items() if v is not None and v is not False
        }

    def __str__(self) -> str:
        if isinstance(self.wider, Float):
            advice = f"Try {self.wider.low:g} to {self.wider.high:g}."
        elif self.wider is not None:
            advice = f"Try {list(self.wider.choices)} in a new study."
        else:
            advice = "It can hardly go further."
        return f"{self.name}={self.value:.4g} is at the {self.side} edge of its range. {advice}"


def edges_of(space: Space, labels: Labels) -> list[Edge]:
    found = (
        (_of_choices if isinstance(parameter, Choice) else _of_range)(name, parameter, labels[name])  # type: ignore[arg-type]
        for name, parameter in space.parameters.items()
        if name in labels
    )
    return [edge for edge in found if edge is not None]


def _of_range(name: str, span: Float, value: float) -> Edge | None:
    """The wider range is half as long again. It keeps its sign, and one inside [0, 1] stays there."""
    scale, back = (math.log, math.exp) if span.log else (float, float)
    low, high = scale(span.low), scale(span.distribution().high)
    if low == high:
        return None
    position, growth = (scale(value) - low) / (high - low), (high - low) / 2
    if MARGIN < position < 1 - MARGIN:
        return None
    step = span.step or (1 if isinstance(span, Int) and not span.log else None)
    if step:
        growth = step * math.ceil(growth / step)
    is_int = isinstance(span, Int)
    if position <= MARGIN:
        side, end = "low", back(low - growth)
        if span.low >= 0 and not span.log:
            least = min(span.low, 1) if is_int else 0
            end = max(end, least + (span.low - least) % step if step else least)
        end = max(1, math.floor(end)) if is_int and span.log else end
    else:
        side, end = "high", back(high + growth)
        if not is_int and span.low >= 0 and span.high <= 1 <= end and not span.log:
            room = (1 - span.high) / 2
            end = span.high + (step * math.floor(room / step + 1e-9) if step else room)
        end = math.ceil(end) if is_int else end
    end = span.rounded(end, 12 if step else 3)
    grows = end < span.low if side == "low" else end > span.high
    change: dict[str, Any] = {side: end}
    return Edge(name, value, side, replace(span, **change) if grows else None)


def _of_choices(name: str, choice: Choice, value: Any) -> Edge | None:
    """Three or more positive numbers have an order. The next one keeps the last ratio."""
    numbers: list[Any] = list(choice.choices)
    if len(numbers) < 3 or not all(type(n) in (int, float) and n >= 0 for n in numbers):
        return None
    numbers.sort()
    if value not in (numbers[0], numbers[-1]):
        return None
    side, neighbour = ("low", numbers[1]) if value == numbers[0] else ("high", numbers[-2])
    beyond = value * value / neighbour
    beyond = round(beyond) if all(type(n) is int for n in numbers) else float(f"{beyond:.3g}")
    if beyond in (0, value) or value <= 1 <= beyond:
        return Edge(name, value, side, None)
    return Edge(name, value, side, Choice(sorted([*numbers, beyond]), when=choice.when))
