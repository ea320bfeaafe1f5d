"""`ScheduleReplay`: train on a schedule that an earlier run found."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

from lightning.pytorch import Trainer

from ..errors import refuse
from ..knobs.augment import AUGMENTATIONS
from ..knobs.harness import REGULARISERS
from ..knobs.knob import Knob
from ..knobs.panel import Panel
from ..report.schedule import Schedule
from .base import KnobCallback
from .batches import Batches
from .liveness import find_idle
from .pacing import Pacing
from .round import Sources
from .side_passes import SidePasses


class ScheduleReplay(KnobCallback):
    """Sets a model's knobs from a schedule, stretched to the length of this run. Needs no validation data.

    Args:
        path: A saved schedule, or a `Schedule` itself.
        knobs: The `Knob` objects of your own that the schedule names. All others are found or added.
    """

    def __init__(self, path: Schedule | str | PathLike[str], knobs: Sequence[Knob] = ()) -> None:
        super().__init__(knobs)
        self._source = path if isinstance(path, Schedule) else Schedule.load(path)
        refuse(
            "ScheduleReplay got bad arguments",
            [] if self._source else ["the schedule is empty; fit a tuner first"],
        )
        self._columns: dict[str, str] = {}
        self._steps: int | None = None

    def _begin(self, trainer: Trainer, passes: SidePasses, batch: Any, batch_idx: int) -> Panel:
        harness, names = passes.harness, self._source.names
        pacing = Pacing.of(trainer)
        sources = Sources(passes, 0)
        with passes.trial():
            harness.find(lambda: passes.train(batch, batch_idx, passes.copies(), 0), pacing.horizon(0))
            present = {knob.name.lower() for knob in (*harness.found, *self._own_knobs)}
            absent = [name for name in names if name.lower() not in present]
            kinds = {
                name.partition("/")[0]
                for name in absent
                if not name.startswith("dropout/") or name.endswith(".input")
            }
            harness.add_regularisers(kinds & set(REGULARISERS))
            harness.add_augmentations([op for op in AUGMENTATIONS if f"augment/{op}" in absent], batch)
            offered = {knob.name: knob for knob in (*harness.found, *harness.requested, *self._own_knobs)}
            # A spreadsheet may have changed the case of the header.
            lookup = {name.lower(): knob for name, knob in offered.items()} | offered
            knobs = {name: knob for name in names if (knob := lookup.get(name) or lookup.get(name.lower()))}
            if any(knob.in_dataset for knob in knobs.values()):
                sources.reloaded = Batches(trainer.train_dataloader, 0, workers=False)
            idle, _ = find_idle(sources, list(knobs.values()), batch, batch_idx)

        problems = [*harness.problems, *(f"{name}: {why}" for name, why in idle.items())]
        problems += [
            f"{name}: {harness.skipped[name]}"
            if name in harness.skipped
            else f"this model has no knob {name!r}; rename or delete that column, or pass it in knobs= "
            f"(it has {', '.join(offered) or 'none'})"
            for name in names
            if name not in knobs
        ]
        problems += [
            f"{name} is {value:g} at step {step}, but {fault}"
            for name, knob in knobs.items()
            for value, step in {
                f(zip(self._source.columns[name], self._source.steps, strict=True)) for f in (min, max)
            }
            if (fault := knob.impossible(value))
        ]
        refuse("ScheduleReplay cannot start", problems)

        harness.calls.keep([knob.name for knob in knobs.values()])
        self._harness_real_steps(trainer, harness)
        self._columns = {name: knob.name for name, knob in knobs.items()}
        self._steps = pacing.planned
        self.schedule = Schedule()
        panel = Panel([], list(knobs.values()))
        panel.write(self._due(trainer))
        return panel

    def _before_step(self, trainer: Trainer, panel: Panel, batch: Any, batch_idx: int) -> None:
        values = self._due(trainer)
        if values != self.values:
            panel.write(values)
            if panel.values != self.values:
                self._record(trainer)

    def _due(self, trainer: Trainer) -> dict[str, float]:
        """A run of unknown length follows the schedule step for step."""
        end = self._source.steps[-1]
        step = trainer.global_step * end / self._steps if self._steps else trainer.global_step
        return {self._columns[name]: value for name, value in self._source.at(step).items()}
