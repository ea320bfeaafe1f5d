"""How far each dropout moves when its family moves. docs/method.md has the reasons."""

import math
from collections.abc import Sequence

import numpy as np

from .knob import Knob

# Dropping from so many units is no harsher than dropping from more.
_WIDE = 128
# In a classifier, the logarithm of the first dropout's pace over the last one's.
_TILT = 1.0
# Of a feature map, a convolution reads about so many places at once.
_WINDOW = 9


def units_of(function: str, shape: Sequence[int]) -> float:
    """About how many of the draws that a dropout `function` makes for this input reach one later unit."""
    if len(shape) < 2:
        return math.inf
    if function in ("dropout", "alpha_dropout"):
        if len(shape) < 4:
            return math.prod(shape[1:])
        has_channels_last = shape[1] == shape[2] != shape[-1]
        return _WINDOW * shape[-1 if has_channels_last else 1]
    return shape[1] if len(shape) > 2 else math.inf


def paces(groups: Sequence[Sequence[Knob]], *, classifies: bool) -> list[float]:
    """One for each position. It is 1, except among untied dropouts whose calls were seen."""
    calls = {index: call for index, group in enumerate(groups) if len(group) == 1 and (call := group[0].call)}
    result = np.ones(len(groups))
    if len(calls) > 1:
        order = sorted(calls, key=lambda index: calls[index].place)
        units = np.array([calls[index].units for index in order]).clip(1)
        by_depth = np.exp(_TILT * classifies * np.linspace(0.5, -0.5, len(order)))
        result[order] = np.minimum(by_depth, units / min(units.max(), _WIDE))
    return result.tolist()
