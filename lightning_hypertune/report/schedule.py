"""The values that each knob took during a run."""

import math
import operator
import os
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

lazy from matplotlib.figure import Figure

from .curves import Curves
from .names import DISPLACEMENT_SCALE, LR_MULTIPLIER
from .overrides import to_overrides
from .schedule_csv import FORMAT_VERSION, RESERVED, read_csv, write_csv
lazy from .plot import plot_schedule

SCHEDULE_FILE, LOSSES_FILE, OVERRIDES_FILE = "schedule.csv", "losses.csv", "overrides.txt"


class Schedule:
    """Knob values against the optimizer step, constant between rows.

    A row holds the values in force from its step on, and the last row marks the end of the run.

    Attributes:
        steps: The optimizer step of each row, strictly increasing.
        columns: For each knob, its value in each row.
        losses: The run's `"training"` and `"validation"` loss by step, where known. They are for plots,
            and no part of `==`, `state_dict` or `save`.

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
        self.losses = Curves()

    @classmethod
    def constant(cls, values: Mapping[str, float]) -> Schedule:
        """Return a schedule that holds `values` through a run of any length."""
        schedule = cls()
        schedule.append(0, values)
        return schedule

    @property
    def names(self) -> list[str]:
        """The knobs' names, in the order of the first row."""
        return list(self.columns)

    @property
    def final(self) -> dict[str, float]:
        """The values of the last row."""
        return self.at(math.inf)

    @property
    def tuned(self) -> dict[str, float]:
        """The final values, but the median of a learning rate's factor, which ends too low to train with."""
        rates = [name for name in self.names if name in (LR_MULTIPLIER, DISPLACEMENT_SCALE)]
        return self.final | {name: self._median(name) for name in rates}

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

    def _median(self, name: str) -> float:
        """Return the value that a knob was at or below for half of the run's steps."""
        spans = [
            later - step for step, later in zip(self.steps, [*self.steps[1:], self.steps[-1]], strict=True)
        ]
        values, lengths = zip(*sorted(zip(self.columns[name], spans, strict=True)), strict=True)
        totals = list(accumulate(lengths))
        return values[bisect_left(totals, totals[-1] / 2)]

    def joined(self, other: Schedule) -> Schedule:
        """Return a schedule with the knobs of both, and a row wherever either has one."""
        parts, joined = [part for part in (self, other) if part], Schedule()
        for step in sorted({*self.steps, *other.steps}):
            joined.append(step, {name: value for part in parts for name, value in part.at(step).items()})
        joined.losses = self.losses or other.losses
        return joined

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

    def overrides(self) -> list[str]:
        """Return the arguments that make `hypertune` train with the tuned values held constant."""
        return to_overrides(self.tuned)

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write `schedule.csv`, `overrides.txt` and, if there are losses, `losses.csv` into `folder`."""
        folder, overrides = Path(folder), " ".join(self.overrides())
        self.save(folder / SCHEDULE_FILE)
        (folder / OVERRIDES_FILE).write_text(overrides + "\n", encoding="utf-8")
        if self.losses:
            self.losses.save(folder / LOSSES_FILE)
        else:
            (folder / LOSSES_FILE).unlink(missing_ok=True)  # An earlier run's would pass for this one's.

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, losses: bool = False) -> Schedule:
        """Read a file that `save` wrote, a spreadsheet saved again, or a person typed.

        A folder stands for its `schedule.csv`. `losses` also reads the `losses.csv` beside that file, if any.

        Raises:
            ValueError: The file is not a schedule, or is ambiguous. The message names the row and the remedy.
        """
        file = Path(path, SCHEDULE_FILE) if Path(path).is_dir() else Path(path)
        schedule = cls()
        for step, values in read_csv(file):
            schedule.append(step, values)
        if losses and file.name == SCHEDULE_FILE and file.with_name(LOSSES_FILE).is_file():
            schedule.losses = Curves.load(file.with_name(LOSSES_FILE))
        return schedule

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw the losses and each kind of knob, and save the figure to `path` if one is given."""
        return plot_schedule(self, path)
