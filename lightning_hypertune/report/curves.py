"""Numbers that were observed during a run, such as its losses."""

import math
from collections.abc import Mapping
from pathlib import Path

from .schedule_csv import read_csv, write_csv

TRAINING, VALIDATION = "training", "validation"


class Curves(dict[str, dict[int, float]]):
    """For each name, its value by optimizer step. Unlike a schedule's columns, each has its own steps."""

    def add(self, name: str, step: int, value: float) -> None:
        """A value that is not finite is left out: neither a file nor an axis has a place for it."""
        if math.isfinite(value):
            self.setdefault(name, {})[step] = value

    def state_dict(self) -> dict[str, dict[int, float]]:
        return {name: dict(points) for name, points in self.items()}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Mapping[int, float]]) -> Curves:
        return cls({name: dict(points) for name, points in state.items()})

    def save(self, path: Path) -> None:
        """Write a table like a schedule's, with an empty cell where a curve has no value."""
        steps = sorted(set().union(*self.values()))
        write_csv(path, steps, {name: [points.get(step) for step in steps] for name, points in self.items()})

    @classmethod
    def load(cls, path: Path) -> Curves:
        curves = cls()
        for step, values in read_csv(path, gaps=True):
            for name, value in values.items():
                curves.add(name, step, value)
        return curves
