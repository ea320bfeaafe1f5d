"""A hyperparameter that can be read and set while a model trains."""

import re
from collections.abc import MutableMapping
from dataclasses import replace
from numbers import Real
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import refuse
from .scale import Scale

# Noise does not make a model robust to rotation, so these cannot stand in for each other.
_AUGMENT_BRANCHES = {
    **dict.fromkeys(("rotation", "translation"), "augment/geometry"),
    **dict.fromkeys(("cutout", "cutout_size", "cutout_holes"), "augment/occlusion"),
    "noise": "augment/noise",
}


class DropoutCall(NamedTuple):
    """Where a training step first uses a rate, and the fewest units that it drops from."""

    place: int
    units: float


class Knob:
    """Make an attribute, a dictionary entry or a setter function tunable.

    >>> from types import SimpleNamespace
    >>> Knob(SimpleNamespace(noise_std=0.1), "noise_std", range=(0, 1)).get()
    0.1

    Args:
        target: The object or dictionary that holds the value, or a function that sets it.
        attribute: The attribute or key. Leave it out when `target` is a setter.
        range: The lowest and highest value.
        name: The name in `values`, logs and schedules. Defaults to `attribute`.
        scale: `"log"` for strengths that span decades. A log range may start at 0.
        integer: Give the target whole numbers only.
        start: The first value. Defaults to the present one; a setter needs it.
        off: The value in the tuner's validation passes. Defaults to 0 if the range starts there;
            otherwise the knob keeps its value in them.
        in_dataset: The value is read while training examples are loaded, not in `training_step`.
    """

    def __init__(
        self,
        target: Any,
        attribute: str | None = None,
        *,
        range: tuple[float, float],
        name: str | None = None,
        scale: Literal["linear", "log"] = "linear",
        integer: bool = False,
        start: float | None = None,
        off: float | None = None,
        in_dataset: bool = False,
    ) -> None:
        self.target = target
        self.attribute = attribute
        self.name: str = name or attribute or getattr(target, "__name__", "")
        if not isinstance(range, tuple | list) or len(range) != 2:
            refuse(f"Cannot make the knob {self.name!r}", [f"range={range!r} must be a pair (low, high)"])
        self.scale = Scale(range[0], range[1], scale == "log", integer)
        self.start = start
        self.off = 0 if off is None and range[0] == 0 else off
        self.in_dataset = in_dataset
        # The layer that reads the value in its forward pass, where that is known.
        self.layer: nn.Module | None = None
        self.call: DropoutCall | None = None
        self._last_set = start
        problems = self._problems()
        if scale not in ("linear", "log"):
            problems.append(f"scale={scale!r} must be 'linear' or 'log'")
        refuse(f"Cannot make the knob {self.name!r}", problems)
        # Set for an optimizer's weight decay, which is taken not to stall a model up to the larger of
        # a value and a share of the highest.
        self.spared: tuple[float, float] | None = None
        # Set for Adam's decay of an embedding, which takes the rows that a batch does not use to 0.
        self.wipes_rows = False
        self._unbounded: Scale | None = None

    def bound(self, scale: Scale) -> None:
        """Take the user's range."""
        self._unbounded, self.scale = self._unbounded or self.scale, scale

    @property
    def usual(self) -> Scale:
        """The tuner's priors go by this, whatever bounds the user gives."""
        scale = self._unbounded or self.scale
        return scale if scale.log else Scale(0.0, scale.high if scale.high > 0 else 1.0, bend=self.scale.bend)

    @property
    def harmless(self) -> float | None:
        """The value that `spared` amounts to in the present range."""
        return self.spared and max(self.spared[0], self.spared[1] * self.usual.high)

    @property
    def kind(self) -> str:
        """Knobs of one kind do the same job in different places."""
        return self.name.partition("/")[0]

    @property
    def family(self) -> str:
        """Kinds that act alike."""
        return next((end for end in ("dropout", "penalty") if self.kind.endswith(end)), self.kind)

    @property
    def branch(self) -> str:
        """The knobs of a family that share a response and most of their step."""
        operation = self.name.partition("/")[2].partition("@")[0]
        return _AUGMENT_BRANCHES.get(operation, self.family) if self.kind == "augment" else self.family

    def impossible(self, value: float) -> str:
        """Why the knob cannot take a value under any bounds, or the empty string."""
        if value < 0 <= self.scale.low:
            return "it cannot be negative"
        if value >= 1 and self.family in ("dropout", "label_smoothing"):
            return "a rate must stay below 1"
        if self.kind == "augment" and value > self.scale.high:
            return f"it cannot exceed {self.scale.high:g}"
        return ""

    def get(self) -> float:
        value = self._held()
        return value.item() if isinstance(value, Tensor) else value

    def set(self, value: float) -> None:
        value = int(value) if self.scale.integer else value
        if self.attribute is None:
            self.target(value)
            self._last_set = value
        elif isinstance(held := self._held(), Tensor):
            with torch.no_grad():
                held.fill_(value)
        elif isinstance(self.target, MutableMapping):
            self.target[self.attribute] = value
        else:
            setattr(self.target, self.attribute, value)

    def __repr__(self) -> str:
        return f"Knob({self.name!r}, range=({self.scale.low:g}, {self.scale.high:g}))"

    def _held(self) -> Any:
        if self.attribute is None:
            return self._last_set
        if isinstance(self.target, MutableMapping):
            return self.target.get(self.attribute)
        return getattr(self.target, self.attribute, None)

    def _problems(self) -> list[str]:
        problems = self.scale.problems()
        held = self._held()
        if self.attribute is None and (not callable(self.target) or isinstance(self.target, nn.Module)):
            problems.append("give an object and the name of its attribute, or a setter function")
        elif self.attribute is None and held is None:
            problems.append("a setter cannot be read, so give the first value as start=")
        elif not (isinstance(held, Real) or (isinstance(held, Tensor) and held.numel() == 1)):
            problems.append(
                f"{type(self.target).__name__} has no number called {self.attribute!r} (found {held!r}): "
                "check the name, or pass a setter function"
            )
        elif not problems:
            first = self.get() if self.start is None else self.start
            if not isinstance(first, Real) or self.scale.clip(float(first)) != first:
                problems.append(f"it starts at {first!r}, outside its range: widen range=, or pass start=")
        # Names head the columns of a CSV file, where a leading = + - or @ would be a formula.
        if not re.match(r"[^\W\d]", self.name) or self.name.lower() in ("step", "format_version"):
            problems.append("give it a name= that starts with a letter and is not 'step' or 'format_version'")
        return problems


class Setting:
    """Holds the value of a regulariser that the tuner adds to a model."""

    def __init__(self, value: float = 0.0) -> None:
        self.value = value

    def knob(self, name: str, high: float, *, layer: nn.Module | None = None, decades: int = 0) -> Knob:
        """A knob from 0 to `high`: linear, or logarithmic over the top `decades`."""
        knob = Knob(self, "value", name=name, range=(0.0, max(high, self.value)))
        knob.scale = replace(knob.scale, log=decades > 0, decades=decades)
        knob.layer = layer
        return knob
