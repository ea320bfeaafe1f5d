"""The values that each knob took during a run."""

from __future__ import annotations

import math
import operator
import os
from bisect import bisect_right
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_hypertune.report.schedule_csv import FORMAT_VERSION, RESERVED, read_csv, write_csv

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Schedule:
    """Knob values against the optimizer step, constant between rows.

    A row holds the values in force from its step on, and the last row marks the end of the run.

    Attributes:
        steps: The optimizer step of each row, strictly increasing.
        columns: For each knob, its value in each row.

    Example:
        >>> schedule = Schedule()
        >>> schedule.append(0, {"dropout/net.2": 0.1})
        >>> schedule.append(50, {"dropout/net.2": 0.3})
        >>> schedule.at(49), schedule.at(50)
        ({'dropout/net.2': 0.1}, {'dropout/net.2': 0.3})
    """

    def __init__(self) -> None:
        self.steps: list[int] = []
        self.columns: dict[str, list[float]] = {}

    @property
    def names(self) -> list[str]:
        """The knobs' names, in the order of the first row."""
        return list(self.columns)

    def __len__(self) -> int:
        return len(self.steps)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Schedule):
            return NotImplemented
        return self.steps == other.steps and self.columns == other.columns

    def __repr__(self) -> str:
        if not self.steps:
            return "Schedule(empty)"
        return f"Schedule({len(self)} rows, steps {self.steps[0]} to {self.steps[-1]}, knobs {self.names})"

    def append(self, step: int, values: Mapping[str, float]) -> None:
        """Record the values in force from `step` on. Giving the last row's step again replaces that row."""
        step = operator.index(step)
        row = {name: float(value) for name, value in values.items()}
        self._check_row(step, row)
        if self.steps and step == self.steps[-1]:
            for name, value in row.items():
                self.columns[name][-1] = value
            return
        self.steps.append(step)
        for name, value in row.items():
            self.columns.setdefault(name, []).append(value)

    def _check_row(self, step: int, row: Mapping[str, float]) -> None:
        earliest = self.steps[-1] if self.steps else 0
        if step < earliest:
            raise ValueError(f"Steps must not be negative or go back: got {step}, need {earliest} or more.")
        if self.steps and row.keys() != self.columns.keys():
            raise ValueError(
                f"Every row needs the same knobs: step {step} has {list(row)}, not {self.names}."
            )
        for name, value in row.items():
            if not name or name != name.strip() or name.lower().replace(" ", "_") in RESERVED:
                raise ValueError(
                    f"{name!r} cannot be a column of a schedule file. Give the knob a name that is not "
                    f"empty, has no spaces at its ends and is not one of {RESERVED}."
                )
            if not math.isfinite(value):
                raise ValueError(f"{name!r} is {value} at step {step}; a schedule holds finite values only.")

    def at(self, step: float) -> dict[str, float]:
        """Return the values in force at `step`; outside the run, those of the nearer end."""
        if not self.steps:
            raise ValueError("This schedule is empty. Fit a model first, or use Schedule.load(path).")
        row = max(bisect_right(self.steps, step) - 1, 0)
        return {name: column[row] for name, column in self.columns.items()}

    def state_dict(self) -> dict[str, Any]:
        """Return a copy made of primitives, which `torch.load(weights_only=True)` accepts."""
        columns = {name: list(column) for name, column in self.columns.items()}
        return {"format_version": FORMAT_VERSION, "steps": list(self.steps), "columns": columns}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Schedule:
        """Rebuild the schedule that `state_dict` described."""
        if state["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"This schedule has format version {state['format_version']}, and this release reads "
                f"up to {FORMAT_VERSION}. Upgrade lightning-hypertune."
            )
        schedule = cls()
        for step, *values in zip(state["steps"], *state["columns"].values(), strict=True):
            schedule.append(step, dict(zip(state["columns"], values, strict=True)))
        return schedule

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a CSV file, creating its folder. An existing file is replaced whole or not at all."""
        write_csv(Path(path), self.steps, self.columns)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Schedule:
        """Read a file that `save` wrote, a spreadsheet saved again, or a person typed.

        Raises:
            ValueError: The file is not a schedule, or is ambiguous. The message names the row and the remedy.
        """
        schedule = cls()
        for step, values in read_csv(Path(path)):
            schedule.append(step, values)
        return schedule

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw one panel for each kind of knob, and save the figure to `path` if one is given."""
        # Importing matplotlib is slow, and most runs never plot.
        from lightning_hypertune.report.plot import plot_schedule

        figure = plot_schedule(self.steps, self.columns)
        if path is not None:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path)
        return figure
