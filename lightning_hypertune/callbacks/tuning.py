"""What the callbacks that tune share: starting, running and storing the tuning loop."""

import time
import warnings
from typing import Any

import torch
from lightning.pytorch import Trainer

from ..errors import SetupError
from ..knobs.panel import Panel
from ..report import tables
from ..report.schedule import Schedule
from . import internals
from .base import KnobCallback
from .loop import HypergradientEstimator, TuningLoop
from .options import Options
from .pacing import Pacing
from .preflight import Preflight
from .randomness import borrowed_randomness
from .round import Sources
from .side_passes import SidePasses
from .training_data import hold_out

FORMAT_VERSION = 1
# The papers' number of training steps for each step of the knobs.
_PAPER_EVERY = {"stn": 2, "centered": 5, "delta": 5}


class TuningCallback(KnobCallback):
    """Subclasses say in `_estimator` where the hypergradients come from."""

    def __init__(self, options: Options) -> None:
        super().__init__(options.own_knobs)
        self._options = options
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

    def _estimator(self, sources: Sources, panel: Panel) -> HypergradientEstimator:
        raise NotImplementedError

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
        loop = TuningLoop(sources, panel, pacing, options, self._estimator(sources, panel))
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
            self._record(trainer, self._loop.diagnostics)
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
