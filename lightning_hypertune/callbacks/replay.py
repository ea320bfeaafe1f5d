"""`ScheduleReplay`: train on a schedule that an earlier run found."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from lightning.pytorch import Trainer

from ..errors import refuse
from ..knobs.augment import AUGMENTATIONS
from ..knobs.harness import REGULARISERS
from ..knobs.knob import Knob
from ..knobs.panel import Panel
from ..report.overrides import from_overrides
from ..report.schedule import Schedule
from .batches import Batches
from .harnessed import HarnessedCallback
from .internals import callbacks, is_a
from .liveness import find_idle
from .options import as_list
from .pacing import Pacing
from .rates import STEP_SCALES, StepScale
from .recording import say, warn
from .round import Sources
from .side_passes import SidePasses

_EMPTY = "the schedule is empty; fit a tuner first. A TensorKnob is not replayed: copy its tensor"


class ScheduleReplay(HarnessedCallback):
    """Sets a model's knobs from a schedule, stretched to the length of this run. Needs no validation data.

    Args:
        path: A saved schedule, a run's folder, or a `Schedule` itself.
        knobs: The `Knob` objects of your own that the schedule names. All others are found or added.
        stretch: Fit the schedule to the run's planned length, or with False follow it step for step.
            By default it is stretched unless the run has early stopping or no limit, and so no known length.
    """

    def __init__(
        self, path: Schedule | str | PathLike[str], knobs: Sequence[Knob] = (), *, stretch: bool | None = None
    ) -> None:
        knobs = as_list(knobs)
        super().__init__(knobs)
        self._source = path if isinstance(path, Schedule) else Schedule.load(path)
        problems = [] if self._source.names else [_EMPTY]
        if not all(isinstance(knob, Knob) for knob in knobs):
            problems.append("knobs= takes Knob objects only; to leave a knob out, delete its column")
        if not isinstance(stretch, bool | None):
            problems.append(f"stretch={stretch!r} must be True, False or None")
        refuse("ScheduleReplay got bad arguments", problems)
        self._stretch = stretch
        self._columns: dict[str, str] = {}
        self._steps: int | None = None
        self._rates = [name for name in self._source.names if name.lower() in STEP_SCALES]
        self._scales: list[StepScale] = []

    def _trainer_problems(self, trainer: Trainer) -> list[str]:
        problems = super()._trainer_problems(trainer)
        if self._rates and self._peers(trainer) and not problems:
            problems.append(
                f"the schedule sets {self._rates[0]}; delete that column, or remove LearningRateCallback"
            )
        return problems

    def _own_state(self) -> dict[str, Any]:
        return super()._own_state() | {"scales": {scale.name: scale.state_dict() for scale in self._scales}}

    def _begin(self, trainer: Trainer, passes: SidePasses, batch: Any, batch_idx: int) -> Panel:
        harness, stored = passes.harness, self._resume(trainer)
        names = [name for name in self._source.names if name not in self._rates]
        pacing = Pacing.of(trainer)
        sources = Sources(passes, 0)
        with passes.trial():
            harness.find(
                lambda note: passes.train(batch, batch_idx, passes.copies(), 0, finish_loss=note),
                pacing.horizon(0),
            )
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
        self._scales = [STEP_SCALES[name.lower()](trainer.optimizers[0], 1.0) for name in self._rates]
        knobs |= {name: scale.knob() for name, scale in zip(self._rates, self._scales, strict=True)}
        problems += [problem for scale in self._scales for problem in scale.problems(trainer)]
        problems += [problem for name, knob in knobs.items() for problem in self._bad_values(name, knob)]
        refuse("ScheduleReplay cannot start", problems)

        harness.calls.keep([knob.name for knob in knobs.values()])
        self._harness_real_steps(trainer, harness)
        for scale in self._scales:
            self._cleanup.enter_context(scale.installed())
            if scale.name in stored.get("scales", {}):
                scale.load_state_dict(stored["scales"][scale.name])
        self._columns = {name: knob.name for name, knob in knobs.items()}
        self._set_pace(trainer, pacing)
        panel = Panel([], list(knobs.values()))
        panel.write(self._due(trainer))
        # The record of a checkpoint that followed other knobs cannot be continued.
        same = bool(stored) and stored["schedule"]["columns"].keys() == panel.knobs.keys()
        self._start_record(trainer, stored if same else {}, pacing.horizon(0))
        return panel

    def _bad_values(self, name: str, knob: Knob) -> list[str]:
        """The first row whose value the knob cannot take, if any."""
        for step, value in zip(self._source.steps, self._source.columns[name], strict=True):
            fraction = "it must be whole" if knob.scale.integer and value % 1 else ""
            if fault := knob.impossible(value) or fraction:
                return [f"{name} is {value:g} in the row of step {step}, but {fault}"]
        return []

    def _set_pace(self, trainer: Trainer, pacing: Pacing) -> None:
        source, end = self._source, self._source.steps[-1]
        # A run with a time limit is meant to reach its planned end, if only after a resume.
        stoppers = {
            name
            for name in ("Timer", "EarlyStopping")
            if any(is_a(callback, name) for callback in callbacks(trainer))
        }
        stretch = not pacing.may_stop_early or stoppers == {"Timer"} or (pacing.planned or end) < end
        self._steps = pacing.planned if (stretch if self._stretch is None else self._stretch) else None
        if len(source) == 1:
            say(trainer, "ScheduleReplay: constant values")
        elif self._steps is None:
            say(trainer, f"ScheduleReplay: a schedule of {end} steps, followed step for step")
        else:
            say(trainer, f"ScheduleReplay: a schedule of {end} steps, fitted to this run's {self._steps}")
            if source.at(end - 1) != source.final:
                warn(
                    trainer,
                    f"The schedule's last row, step {end}, marks the end of the run, so its values are never "
                    "used. To train with them, repeat that row at a later step.",
                )

    def _before_step(self, trainer: Trainer, panel: Panel, batch: Any, batch_idx: int) -> None:
        values = self._due(trainer)
        if values != self.schedule.final:
            panel.write(values)
            if panel.values != self.schedule.final:
                self._record(trainer)

    def _due(self, trainer: Trainer) -> dict[str, float]:
        end = self._source.steps[-1]
        step = trainer.global_step * end / self._steps if self._steps else trainer.global_step
        return {self._columns[name]: value for name, value in self._source.at(step).items()}


def fixed(values: Mapping[str, float]) -> ScheduleReplay:
    """The callback of `tuner=fixed`."""
    return ScheduleReplay(Schedule.constant(from_overrides(values)))
