"""`STNCallback`: the tuning loop."""

import math
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer

from ..errors import SetupError, refuse
from ..knobs.knob import Knob
from ..knobs.panel import Panel
from ..knobs.scale import Scale
from ..knobs.stepper import Stepper
from ..report import tables
from ..report.schedule import Schedule
from ..stn.estimator import Estimator
from ..stn.response import X
from . import internals
from .base import KnobCallback
from .options import parse_options
from .pacing import Pacing
from .preflight import Preflight
from .round import Round, Sources
from .sandbox import borrowed_randomness
from .training_data import hold_out

Patterns = str | Sequence[str]


class STNCallback(KnobCallback):
    """Tunes a model's regularisers while it trains, by the gradient of the validation loss.

    Args:
        knobs: `"auto"` for all that are found, or name patterns and `Knob` objects. A list may hold `"auto"`.
        method: `"delta"` (Delta-STN), `"centered"` or `"stn"`.
        paper: Use the papers' set-up, at two to three times the cost of a plain run.
        augment: `"image"`, or names of augmentations, to add to the images of each training batch.
        add: Names of regularisers to add to the model for this fit, such as `"dropout"` or `"l1"`.
        every: Optimizer steps between rounds. By default it follows the length of the run.
        lr: A knob's typical step in a round, as a share of its range. At 0 no knob moves.
        exclude: Patterns of knobs to leave alone.
        freeze: Patterns of knobs to hold at their start.
        tie: Groups of knobs that move as one. Each group is a pattern or a list of patterns.
        start: First values, by pattern.
        bounds: Ranges `(low, high)`, by pattern.
        holdout: A share of the training data to keep out of training and tune on.
        val_loader: A loader to tune on, or the index of one of the Trainer's validation loaders.
        monitor: The name under which `validation_step` logs the loss to minimise.

    Attributes:
        values: The tuned values.
        schedule: The values over the run.
        skipped: The reason for each knob that is not tuned and each weight that has no response.
        adapted: The names of the weights that have a response.
        rounds: How many rounds were completed.
        skipped_rounds: How many were dropped for non-finite values.
    """

    def __init__(
        self,
        knobs: str | Knob | Sequence[str | Knob] = "auto",
        *,
        method: Literal["delta", "centered", "stn"] = "delta",
        paper: bool = False,
        augment: Patterns | None = None,
        add: Patterns = (),
        every: int | None = None,
        lr: float | None = None,
        exclude: Patterns = (),
        freeze: Patterns = (),
        tie: str | Sequence[Patterns] = (),
        start: Mapping[str, float] | None = None,
        bounds: Mapping[str, tuple[float, float]] | None = None,
        holdout: float | None = None,
        val_loader: Iterable[Any] | int | None = None,
        monitor: str | None = None,
    ) -> None:
        self._options, problems = parse_options(
            *(knobs, augment, add, exclude, freeze, tie, start, bounds),
            method=method,
            paper=paper,
            every=every,
            lr=lr,
            holdout=holdout,
            val_loader=val_loader,
            monitor=monitor,
        )
        refuse("STNCallback got bad arguments", problems)
        super().__init__(self._options.own_knobs)
        self.skipped: dict[str, str] = {}
        self.adapted: list[str] = []
        self.rounds = 0
        self.skipped_rounds = 0
        self._held_out: Any = None
        self._stored: dict[str, Any] = {}

    def _prepare_data(self, trainer: Trainer) -> None:
        def split(loader: Any) -> Any:
            assert self._options.holdout is not None
            with borrowed_randomness(trainer.strategy.root_device):
                kept, self._held_out = hold_out(loader, self._options.holdout)
            return kept

        if self._options.holdout is not None:
            self._cleanup.enter_context(internals.training_loader_changed(trainer, split))

    def _begin(self, trainer: Trainer, batch: Any, batch_idx: int) -> Panel:
        self._began = time.perf_counter()
        options = self._options
        self._pacing = Pacing.of(trainer, options.every)
        seed = trainer.strategy.broadcast(torch.initial_seed() % 2**61 + 1)
        self._sources = Sources(self._side_passes(trainer), seed)
        found = Preflight(self._sources, options, batch, batch_idx).run(self._pacing.horizon(0), self._held_out)
        self.skipped, self.adapted = found.skipped, found.adapted
        panel = options.selection.panel(found.knobs)
        self._estimator = Estimator(trainer.lightning_module, panel, options.method, options.paper)
        self._stepper = Stepper([group[0].kind for group in panel.groups])
        self.schedule, self.rounds, self.skipped_rounds = Schedule(), 0, 0
        self._next_round = trainer.global_step + self._pacing.warm_up()
        self._peak = 0.0
        self._harness_real_steps(trainer, self._sources.passes.harness)
        loss = f"{self._sources.loss}, on {found.data}"
        pace = f"a round every {self._pacing.every(trainer.global_step)} optimizer steps"
        _say(trainer, tables.opening(panel.knobs.values(), panel.frozen, loss, self.skipped, pace))
        self._seconds = time.perf_counter() - self._began
        return panel

    def _before_step(self, trainer: Trainer, panel: Panel, batch: Any, batch_idx: int) -> None:
        step = trainer.global_step
        if step < self._next_round:
            return
        began = time.perf_counter()
        self._next_round = step + self._pacing.every(step)
        number = self.rounds + self.skipped_rounds
        generator = torch.Generator().manual_seed(self._sources.seed + number)
        p = self._pacing.progress(step)
        gap = X.get("gap", 1.0) * (1 - p) ** X.get("gappow", 1) + X.get("gap0", 0)
        with self._sources.passes.session():
            objective = Round(self._sources, panel, batch, batch_idx, number)
            hypergradient = self._estimator.round(objective, panel.positions, gap, generator)
        if hypergradient is None:
            self.skipped_rounds += 1
        else:
            self.rounds += 1
            lr = X.get("lr", 0.05) if self._options.lr is None else self._options.lr
            rate = float(trainer.optimizers[0].param_groups[0].get("lr", 1))
            self._peak = max(self._peak, rate)
            lr *= (rate / self._peak if self._peak else 1) ** X.get("lrpow", 0.5) * (1 - X.get("lrdecay", 0) * p)
            panel.move(self._stepper.step(panel.positions, hypergradient, lr))
            self._record(trainer)
        self._seconds += time.perf_counter() - began

    def _finish(self, trainer: Trainer, panel: Panel) -> None:
        share = self._seconds / (time.perf_counter() - self._began)
        start = self.schedule.at(0)
        _say(trainer, tables.closing(panel.knobs.values(), start, self.rounds, self.skipped_rounds, share))


def _say(trainer: Trainer, text: str) -> None:
    if trainer.is_global_zero:
        print(f"\n{text}", flush=True)
