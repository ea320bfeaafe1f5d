"""Which knobs a user asked for, and how they start, are bounded and are tied."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from numbers import Real

from .knob import Knob
from .panel import Panel


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


@dataclass(frozen=True)
class Selection:
    """Every field holds shell-style patterns for knob names."""

    include: Sequence[str] = ("*",)
    exclude: Sequence[str] = ()
    freeze: Sequence[str] = ()
    tie: Sequence[Sequence[str]] = ()
    start: Mapping[str, float] = field(default_factory=dict)
    bounds: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    def argument_problems(self) -> list[str]:
        problems = [
            f"{argument}= takes name patterns such as 'dropout/*', not {pattern!r}"
            for argument, pattern in self._patterns()
            if not isinstance(pattern, str)
        ]
        problems += [
            f"start[{pattern!r}] must be a number, not {value!r}"
            for pattern, value in self.start.items()
            if not isinstance(value, Real)
        ]
        problems += [
            f"bounds[{pattern!r}] must be a pair of numbers (low, high), not {pair!r}"
            for pattern, pair in self.bounds.items()
            if not (isinstance(pair, Sequence) and len(pair) == 2 and all(isinstance(x, Real) for x in pair))
        ]
        return problems

    def choose(self, found: Sequence[Knob], requested: Sequence[Knob]) -> list[Knob]:
        """Knobs that were `requested` by an argument of their own need no pattern."""
        chosen = [knob for knob in found if matches(knob.name, self.include)] + list(requested)
        return [knob for knob in chosen if not matches(knob.name, self.exclude)]

    def unmatched(self, usable: Sequence[str], skipped: Mapping[str, str], known: Sequence[str]) -> list[str]:
        """A problem for each pattern that would do nothing."""
        problems = []
        for argument, pattern in self._patterns():
            names = [*known, *skipped] if argument == "exclude" else usable
            if (argument, pattern) == ("knobs", "*") or any(matches(name, [pattern]) for name in names):
                continue
            reasons = [f"{name}: {why}" for name, why in skipped.items() if matches(name, [pattern])]
            choices = known if argument in ("knobs", "exclude") else usable
            remedy = "; ".join(reasons[:3]) or f"choose from {', '.join(choices) or '(none)'}"
            problems.append(f"{argument}={pattern!r} matches no usable knob ({remedy})")
        return problems

    def is_bounded(self, name: str) -> bool:
        return matches(name, self.bounds)

    def adjust(self, knobs: Sequence[Knob]) -> list[str]:
        """Give the knobs their bounds and starts, without setting them. Returns the problems."""
        problems = []
        for knob in knobs:
            for pattern, (low, high) in self.bounds.items():
                if not matches(knob.name, [pattern]):
                    continue
                scale = replace(knob.scale, low=low, high=high)
                faults = [*scale.problems(), *filter(None, map(knob.impossible, (low, high)))]
                problems += [f"bounds for {knob.name}: {fault}" for fault in faults]
                if not faults:
                    knob.bound(scale)
            for pattern, value in self.start.items():
                if not matches(knob.name, [pattern]):
                    continue
                knob.start = value
                if knob.scale.clip(value) != value:
                    problems.append(
                        f"start={value} for {knob.name} is outside its range, {knob.scale.low:g} to "
                        f"{knob.scale.high:g}: change it, or pass bounds="
                    )
        problems += [
            f"{knob.name} is in several tie= groups: merge them into one list"
            for knob in knobs
            if sum(matches(knob.name, patterns) for patterns in self.tie) > 1
        ]
        return problems

    def panel(self, knobs: Sequence[Knob]) -> Panel:
        """Set each knob to its start. Tied knobs take the position of the first of them."""
        groups: dict[int | str, list[Knob]] = {}
        frozen = []
        for knob in knobs:
            first = knob.scale.clip(knob.get() if knob.start is None else knob.start)
            if matches(knob.name, self.freeze):
                frozen.append(knob)
            else:
                tied = [index for index, patterns in enumerate(self.tie) if matches(knob.name, patterns)]
                group = groups.setdefault(tied[0] if tied else knob.name, [])
                if tied:  # Tied rates are equal, also where one is on attention weights.
                    knob.scale = replace(knob.scale, bend=1.0)
                if group:
                    lead = group[0]
                    same = lead.scale == knob.scale
                    first = lead.get() if same else knob.scale.value(lead.scale.position(lead.get()))
                group.append(knob)
            if first != knob.get() or knob.attribute is None:
                knob.set(first)
        return Panel(list(groups.values()), frozen)

    def _patterns(self) -> list[tuple[str, str]]:
        arguments: dict[str, Iterable[str]] = {
            "knobs": self.include,
            "exclude": self.exclude,
            "freeze": self.freeze,
            "tie": [pattern for patterns in self.tie for pattern in patterns],
            "start": self.start,
            "bounds": self.bounds,
        }
        return [(argument, pattern) for argument, patterns in arguments.items() for pattern in patterns]
