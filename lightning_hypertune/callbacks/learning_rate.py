"""`LearningRateCallback`: a learned multiplier on the user's own learning rate."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer

from ..errors import is_number, refuse
from ..knobs.panel import Panel
from .base import optimizer_problems
from .pacing import Pacing
from .ranks import starting
from .rate_tuners import TUNERS, Hypergradient, Mechanic
from .recording import RecordingCallback, say, warn

_FEWEST_STEPS = 50
_PERCENT_AT_BOUND = 25


class LearningRateCallback(RecordingCallback):
    """Tunes the learning rate while the model trains. It needs no validation data and no extra passes.

    The optimizer and the scheduler stay as they are. All groups get one factor, so their ratios are kept.

    Args:
        method: `"hypergradient"` multiplies the rate of each step. `"mechanic"` scales all that the optimizer
            has moved the weights since the start.
        bounds: The lowest and highest factor.

    Attributes:
        values: The run's median factor, as `lr_multiplier` or, for Mechanic, `displacement_scale`.
        schedule: The factor over the run, and after the fit also the knobs of a tuner beside this one.
    """

    _sets = "the learning rate"

    def __init__(
        self,
        method: Literal["hypergradient", "mechanic"] = "hypergradient",
        *,
        bounds: tuple[float, float] = (1e-4, 1e4),
    ) -> None:
        super().__init__(())
        problems = []
        if not isinstance(method, str) or method not in TUNERS:
            problems.append(f"method={method!r} must be one of {', '.join(TUNERS)}")
        pair = isinstance(bounds, tuple | list) and len(bounds) == 2 and all(is_number(b) for b in bounds)
        if not (pair and 0 < bounds[0] < bounds[1] < math.inf):
            problems.append(
                f"bounds={bounds!r} must be two factors above 0, the lower first, such as (0.1, 10)"
            )
        refuse("LearningRateCallback got bad arguments", problems)
        self._method, self._bounds = method, (float(bounds[0]), float(bounds[1]))
        self._tuner: Hypergradient | Mechanic | None = None

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # Only now does a resumed Trainer know its length.
        if self._tuner is None:
            self._begin(trainer)

    def _begin(self, trainer: Trainer) -> None:
        with starting(trainer):
            self._refuse(optimizer_problems(trainer) or TUNERS[self._method].problems(trainer))
            stored = self._resume(trainer)
            if stored and stored["method"] != self._method:
                self._refuse([f"the checkpoint was tuned with method={stored['method']!r}; pass that"])
        pacing = Pacing.of(trainer)
        # A bold rate pays only once it has decayed, which a run that stops early may never reach.
        runs_to_its_end = pacing.planned is not None and not pacing.may_stop_early
        bold = runs_to_its_end and any(peer._regularises for peer in self._peers(trainer))
        moved = partial(self._moved, trainer)
        self._tuner = tuner = TUNERS[self._method](trainer, self._bounds, moved, bold=bold)
        if stored:
            tuner.load_state_dict(stored["tuner"])
        self._cleanup.enter_context(tuner.installed())
        self._panel = Panel([], [tuner.knob()])
        self._start_record(trainer, stored, pacing.horizon(0))
        if trainer.global_step and not stored:
            self.schedule.append(0, {tuner.name: 1.0})
        self._record(trainer)

    def factor(self) -> tuple[float, bool]:
        """During a fit: the present factor, and whether the first search for it is over."""
        assert self._tuner is not None
        return self._tuner.value, self._tuner.settled

    def _moved(self, trainer: Trainer, diagnostics: Mapping[str, float]) -> None:
        assert self._tuner is not None
        self._record(trainer, {**diagnostics, "learning_rate": self._tuner.value * self._tuner.own_rate})

    def _own_state(self) -> dict[str, Any]:
        assert self._tuner is not None
        return {"method": self._method, "tuner": self._tuner.state_dict()}

    def _finish(self, trainer: Trainer, panel: Panel) -> None:
        assert self._tuner is not None
        name, end = self._tuner.name, trainer.global_step
        usual = self.values[name]
        say(
            trainer,
            f"LearningRateCallback: {name} was {usual:.3g} at the median, {self._tuner.value:.3g} at the end",
        )
        super()._finish(trainer, panel)
        held = [self.schedule.at(end * share / 100)[name] for share in range(100)]
        if bounds := [bound for bound in self._bounds if held.count(bound) >= _PERCENT_AT_BOUND]:
            warn(
                trainer,
                f"{name} stayed at its bound of {bounds[0]:g}. Move the optimizer's lr that way, or "
                "widen bounds=.",
            )
        elif end < _FEWEST_STEPS and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            warn(
                trainer, f"A fit of {end} steps is too short to find a rate in. Use {_FEWEST_STEPS} or more."
            )

    def _release(self) -> None:
        super()._release()
        self._tuner = None
