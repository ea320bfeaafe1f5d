"""`STNCallback`: tuning in one run."""

import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer

from ..errors import SetupError, refuse
from ..knobs.knob import Knob
from ..knobs.panel import Panel
from ..report import tables
from ..report.schedule import Schedule
from . import internals
from .base import KnobCallback
from .loop import TuningLoop
from .options import parse_options
from .pacing import Pacing
from .preflight import Preflight
from .randomness import borrowed_randomness
from .round import Sources
from .side_passes import SidePasses
from .training_data import hold_out

FORMAT_VERSION = 1
# The papers' number of training steps for each step of the knobs.
_PAPER_EVERY = {"stn": 2, "centered": 5, "delta": 5}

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
        self._loop: TuningLoop | None = None
        self._held_out: Any = None
        self._stored: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        if self._loop is None:
            return self._stored
        return {
            "format_version": FORMAT_VERSION,
            "seed": self._seed,
            "authored_decays": self._authored_decays,
            "schedule": self.schedule.state_dict(),
            "loop": self._loop.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # The knobs are known only once there is a batch, so `_begin` applies it.
        self._stored = state_dict
        if not self.schedule and state_dict.get("format_version") == FORMAT_VERSION:
            self.schedule = Schedule.from_state_dict(state_dict["schedule"])

    def _prepare(self, trainer: Trainer) -> None:
        # Only a Trainer that fits on, with no checkpoint, continues from the last fit.
        if trainer.global_step == 0:
            self._stored = {}
        self.schedule, self.rounds, self.skipped_rounds = Schedule(), 0, 0

        def split(loader: Any) -> Any:
            assert self._options.holdout is not None
            with borrowed_randomness(trainer.strategy.root_device):
                kept, self._held_out = hold_out(loader, self._options.holdout)
            return kept

        if self._options.holdout is not None:
            self._cleanup.enter_context(internals.training_loader_changed(trainer, split))

    def _begin(self, trainer: Trainer, passes: SidePasses, batch: Any, batch_idx: int) -> Panel:
        self._began = time.perf_counter()
        options, stored = self._options, self._resumable(trainer)
        self._seed = stored.get("seed") or trainer.strategy.broadcast(torch.initial_seed() % 2**61 + 1)
        # Which groups are tuned follows from the author's decays, but a checkpoint has the tuned ones.
        groups = trainer.optimizers[0].param_groups
        for group, decay in zip(groups, stored.get("authored_decays", ()), strict=False):
            if decay is not None:
                group["weight_decay"] = decay
        self._authored_decays = [float(g["weight_decay"]) if "weight_decay" in g else None for g in groups]

        pacing = Pacing.of(
            trainer, options.every or (_PAPER_EVERY[options.method] if options.paper else None)
        )
        sources = Sources(passes, self._seed)
        found = Preflight(sources, options, batch, batch_idx).run(pacing.horizon(0), self._held_out)
        self.skipped, self.adapted = found.skipped, found.adapted
        panel = options.selection.panel(found.knobs)
        loop = TuningLoop(sources, panel, pacing, options)
        if stored:
            loop.load_state_dict(stored["loop"])
        self.schedule = Schedule.from_state_dict(stored["schedule"]) if stored else Schedule()
        self._loop = loop
        self._harness_real_steps(trainer, sources.passes.harness)

        loss = f"{sources.loss}, on {found.data}"
        pace = f"a round every {pacing.every(pacing.horizon(trainer.global_step))} optimizer steps"
        _say(trainer, tables.opening(panel.knobs.values(), panel.frozen, loss, self.skipped, pace))
        self._seconds = time.perf_counter() - self._began
        return panel

    def _resumable(self, trainer: Trainer) -> dict[str, Any]:
        if not self._stored or trainer.global_step == 0:
            return {}
        if self._stored["format_version"] > FORMAT_VERSION:
            raise SetupError(
                f"The checkpoint's tuner state has format version {self._stored['format_version']}, and this "
                f"release reads up to {FORMAT_VERSION}. Upgrade lightning-hypertune."
            )
        return self._stored if self._stored["schedule"]["steps"][-1] <= trainer.global_step else {}

    def _before_step(self, trainer: Trainer, panel: Panel, batch: Any, batch_idx: int) -> None:
        assert self._loop is not None
        began = time.perf_counter()
        if self._loop.advance(batch, batch_idx):
            self._record(trainer)
        self.rounds, self.skipped_rounds = self._loop.rounds, self._loop.skipped_rounds
        self._seconds += time.perf_counter() - began

    def _finish(self, trainer: Trainer, panel: Panel) -> None:
        share = self._seconds / (time.perf_counter() - self._began)
        start = self.schedule.at(0)
        _say(trainer, tables.closing(panel.knobs.values(), start, self.rounds, self.skipped_rounds, share))
        if self.skipped_rounds > self.rounds:
            warnings.warn(
                f"{self.skipped_rounds} of {self.skipped_rounds + self.rounds} tuning rounds were skipped. "
                "Look for NaN in the validation data, or an earlier warning of a pass that raised.",
                stacklevel=2,
            )
        elif self.rounds < 2 and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            warnings.warn(
                "The fit ended before any knob could move. Train longer, or lower every=.", stacklevel=2
            )

    def _release(self) -> None:
        self._stored, self._loop = self.state_dict(), None
        super()._release()


def _say(trainer: Trainer, text: str) -> None:
    if trainer.is_global_zero:
        print(f"\n{text}", flush=True)
