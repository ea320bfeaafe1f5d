"""What a search may vary. Optuna stores *labels*: numbers, and short names for choices of any type."""

import copy
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
from optuna import Trial
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from ..errors import SetupError, refuse

Label = None | bool | int | float | str
Labels = dict[str, Any]
Conditions = Mapping[str, Any]


@dataclass(frozen=True)
class Float:
    """A number from `low` to `high`. It is drawn only `when` other parameters have the listed values."""

    low: float
    high: float
    _: KW_ONLY
    log: bool = False
    step: float | None = None
    when: Conditions | None = None

    def __post_init__(self) -> None:
        kind = int if isinstance(self, Int) else int | float
        numbers = (self.low, self.high, *([] if self.step is None else [self.step]))
        if not all(isinstance(n, kind) and not isinstance(n, bool) and math.isfinite(n) for n in numbers):
            raise SetupError(f"{self} needs {'integers' if kind is int else 'finite numbers'}.")
        if not isinstance(self.log, bool):
            raise SetupError(f"{self} needs true or false for log.")
        try:
            self.distribution()
        except ValueError as error:
            raise SetupError(f"{self} is not a range: {error}") from None

    def distribution(self) -> FloatDistribution | IntDistribution:
        return FloatDistribution(self.low, self.high, self.log, self.step)

    def suggest(self, trial: Trial, name: str) -> Label:
        return trial.suggest_float(name, self.low, self.high, log=self.log, step=self.step)

    def points(self, count: int) -> list[Label]:
        """The values that a grid tries: every step, or else `count` of them with both ends."""
        if self.step is not None:
            steps = round((self.distribution().high - self.low) / self.step)
            return [round(self.low + index * self.step, 12) for index in range(steps + 1)]
        ends = self.low, self.high
        spaced = np.geomspace(*ends, count) if self.log else np.linspace(*ends, count)
        return list(dict.fromkeys(self.rounded(point, 12) for point in spaced))

    def rounded(self, number: float, digits: int) -> float:
        return number if number in (self.low, self.high) else float(f"{number:.{digits}g}")

    def label(self, value: Any) -> Label:
        if not (isinstance(value, int | float) and self.low <= value <= self.high):
            raise ValueError(f"{value!r} is not a number from {self.low} to {self.high}")
        return value

    def value(self, label: Any) -> Any:
        return float(label)


@dataclass(frozen=True)
class Int(Float):
    """An integer from `low` to `high`, both included."""

    low: int
    high: int
    _: KW_ONLY
    step: int | None = None

    def distribution(self) -> IntDistribution:
        return IntDistribution(self.low, self.high, self.log, 1 if self.step is None else self.step)

    def suggest(self, trial: Trial, name: str) -> Label:
        return trial.suggest_int(name, self.low, self.high, log=self.log, step=self.step or 1)

    def rounded(self, number: float, digits: int) -> int:
        return round(number)

    def label(self, value: Any) -> Label:
        if not isinstance(value, int):
            raise ValueError(f"{value!r} is not an integer")
        return super().label(value)

    def value(self, label: Any) -> Any:
        return int(label)


class Choice:
    """One of several values. Give a mapping from names to values for those that JSON cannot hold."""

    def __init__(self, choices: Sequence[Any] | Mapping[str, Any], *, when: Conditions | None = None) -> None:
        if isinstance(choices, str) or not isinstance(choices, Sequence | Mapping) or not choices:
            raise SetupError(f"A Choice needs a list of values, not {choices!r}.")
        self.named = isinstance(choices, Mapping)
        self.choices = dict(choices) if isinstance(choices, Mapping) else {_label(c): c for c in choices}
        if len(self.choices) < len(choices):
            raise SetupError(f"The choices {choices!r} hold a value twice. Remove one.")
        self.when = when

    def __repr__(self) -> str:
        return f"Choice({list(self.choices)})"

    def distribution(self) -> CategoricalDistribution:
        return CategoricalDistribution(list(self.choices))

    def suggest(self, trial: Trial, name: str) -> Label:
        return trial.suggest_categorical(name, list(self.choices))

    def points(self, count: int) -> list[Label]:
        return list(self.choices)

    def label(self, value: Any) -> Label:
        for label, choice in self.choices.items():
            if value in (label, choice):
                return label
        raise ValueError(f"{value!r} is not one of {list(self.choices)}")

    def value(self, label: Any) -> Any:
        """A model may change a list that it is given, so each gets its own."""
        choice = self.choices[label]
        return copy.deepcopy(choice) if isinstance(choice, list | tuple | dict) else choice


def _label(value: Any) -> Any:
    if isinstance(value, Label):
        return value
    try:
        return json.dumps(value, separators=(",", ":"))
    except TypeError:
        raise SetupError(
            f"A study cannot store the choice {value!r}. Name each, as in Choice({{'relu': nn.ReLU}})."
        ) from None


Parameter = Float | Choice


class Space:
    """Parameters by name, each after those that it depends on. A plain list stands for a `Choice`."""

    def __init__(self, parameters: Mapping[str, Parameter | Sequence[Any]]) -> None:
        if not isinstance(parameters, Mapping) or not parameters:
            raise SetupError("A search needs a space, such as {'lr': Float(1e-4, 1e-2, log=True)}.")
        given = {name: Choice(p) if isinstance(p, list) else p for name, p in parameters.items()}
        known = {name: p for name, p in given.items() if isinstance(p, Parameter)}
        problems = [
            f"{name} is {p!r}; give a Float, an Int, a Choice or a list of choices"
            for name, p in given.items()
            if name not in known
        ]
        self.conditions: dict[str, dict[str, list[Label]]] = {name: {} for name in known}
        for name, parameter in known.items():
            for parent, wanted in (parameter.when or {}).items():
                if not isinstance(known.get(parent), Int | Choice):
                    problems.append(f"{name} depends on {parent}, which must be a searched choice or integer")
                    continue
                try:
                    values = wanted if isinstance(wanted, list | tuple | range) else [wanted]
                    self.conditions[name][parent] = [known[parent].label(value) for value in values]
                except ValueError as error:
                    problems.append(f"{name} depends on {parent}, but {error}")
        refuse("The search space has faults", problems)
        try:
            order = list(TopologicalSorter(self.conditions).static_order())
        except CycleError as error:
            circle = " -> ".join(error.args[1])
            raise SetupError(f"The conditions {circle} form a circle. Remove one.") from None
        self.parameters = {name: known[name] for name in order}

    def is_active(self, name: str, labels: Labels) -> bool:
        conditions = self.conditions[name].items()
        return all(parent in labels and labels[parent] in wanted for parent, wanted in conditions)

    def with_parents(self, name: str) -> set[str]:
        return {name}.union(*map(self.with_parents, self.conditions[name]))

    def suggest(self, trial: Trial) -> Labels:
        labels: Labels = {}
        for name, parameter in self.parameters.items():
            if self.is_active(name, labels):
                labels[name] = parameter.suggest(trial, name)
        return labels

    def cells(self, points: int, chosen: Labels | None = None, depth: int = 0) -> Iterator[Labels]:
        """Every setting of a grid. A parameter that is not drawn does not multiply them."""
        chosen, names = chosen or {}, list(self.parameters)
        if depth == len(names):
            yield chosen
        elif not self.is_active(name := names[depth], chosen):
            yield from self.cells(points, chosen, depth + 1)
        else:
            for label in self.parameters[name].points(points):
                yield from self.cells(points, chosen | {name: label}, depth + 1)

    def values(self, labels: Labels) -> dict[str, Any]:
        """A parameter that has left the space since its trial keeps its label."""
        return {
            name: self.parameters[name].value(label) if name in self.parameters else label
            for name, label in labels.items()
        }

    def printable(self, labels: Labels) -> dict[str, Any]:
        """The values, with named choices left as their names."""
        named = {name for name, p in self.parameters.items() if isinstance(p, Choice) and p.named}
        return self.values(labels) | {name: labels[name] for name in labels if name in named}

    def labels(self, values: Mapping[str, Any]) -> Labels:
        """Check a hand-picked setting, which may leave parameters out."""
        labels, problems = {}, []
        for name, value in values.items():
            if name not in self.parameters:
                problems.append(f"{name} is not searched; the space has {', '.join(self.parameters)}")
                continue
            try:
                labels[name] = self.parameters[name].label(value)
            except ValueError as error:
                problems.append(f"for {name}, {error}; change the value or the space")
        problems += [
            f"{name} is drawn only when {self.conditions[name]}; set those too, or leave it out"
            for name in labels
            if not self.is_active(name, labels)
        ]
        refuse(f"The queued setting {dict(values)} cannot be tried", problems)
        return labels
