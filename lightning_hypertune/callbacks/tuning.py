"""What the callbacks that tune share: starting, running and storing the tuning loop."""

import time
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from ..knobs.panel import Panel
from ..report import advice, tables
from . import internals
from .harnessed import HarnessedCallback
from .learning_rate import LearningRateCallback
from .loop import HypergradientEstimator, TuningLoop
from .options import Options
from .pacing import Pacing
from .preflight import Preflight
from .randomness import borrowed_randomness
from .recording import say, warn
from .round import Round, Sources
from .side_passes import SidePasses
from .training_data import hold_out

# The papers' number of training steps for each step of the knobs.
_PAPER_EVERY = {"stn": 2, "centered": 5, "delta": 5}


class TuningCallback(HarnessedCallback):
    """Subclasses say in `_estimator` where the hypergradients come from."""

    def __init__(self, options: Options) -> None:
        super().__init__(options.own_knobs)
        self._options = options
        self._regularises = options.moves_knobs and not options.tensors
        self.skipped: dict[str, str] = {}
        self.adapted: list[str] = []
        self.rounds = 0
        self.skipped_rounds = 0
        self._loop: TuningLoop | None = None
        self._held_out: Any = None
        self._validation_size: tuple[int | None, int | None] = (None, None)

    def _estimator(self, first: Round) -> HypergradientEstimator:
        """`first` has the passes of the first batch, for any check that the estimator needs."""
        raise NotImplementedError

    def _own_tensors(self) -> list[Tensor]:
        return [*super()._own_tensors(), *(knob.tensor for knob in self._options.tensors)]

    def _own_state(self) -> dict[str, Any]:
        assert self._loop is not None
        return super()._own_state() | {"seed": self._seed, "loop": self._loop.state_dict()}

    def _prepare(self, trainer: Trainer) -> None:
        super()._prepare(trainer)
        self.rounds, self.skipped_rounds = 0, 0

        def split(loader: Any) -> Any:
            assert self._options.holdout is not None
            with borrowed_randomness(trainer.strategy.root_device):
                kept, self._held_out = hold_out(loader, self._options.holdout)
            return kept

        if self._options.holdout is not None:
            self._cleanup.enter_context(internals.training_loader_changed(trainer, split))

    def _begin(self, trainer: Trainer, passes: SidePasses, batch: Any, batch_idx: int) -> Panel:
        self._began = time.perf_counter()
        options, stored = self._options, self._resume(trainer)
        self._seed = stored.get("seed") or trainer.strategy.broadcast(torch.initial_seed() % 2**61 + 1)
        pacing = Pacing.of(
            trainer, options.every or (_PAPER_EVERY[options.method] if options.paper else None)
        )
        sources = Sources(passes, self._seed)
        found = Preflight(sources, options, batch, batch_idx).run(pacing.horizon(0), self._held_out)
        self.skipped, self.adapted = found.skipped, found.adapted
        panel = options.selection.panel(found.knobs)
        estimator = self._estimator(Round(sources, panel, batch, batch_idx, 0))
        loop = TuningLoop(sources, panel, pacing, options, estimator)
        if stored:
            loop.load_state_dict(stored["loop"])
        self._loop = loop
        self._harness_real_steps(trainer, sources.passes.harness)
        self._start_record(trainer, stored, pacing.horizon(0), sources.loss.name, *passes.loader_index)
        if sources.validation and options.holdout is None and not hasattr(options.val_loader, "__iter__"):
            self._validation_size = sources.validation.examples, sources.validation.per_pass

        loss = f"{sources.loss}, on {found.data}"
        every = pacing.every(pacing.horizon(trainer.global_step) // 2)
        title = f"{type(self).__name__}: a round about every {every} optimizer steps"
        say(trainer, tables.opening(title, panel.knobs.values(), panel.frozen, loss, self.skipped))
        self._seconds = time.perf_counter() - self._began
        return panel

    def _before_step(self, trainer: Trainer, panel: Panel, batch: Any, batch_idx: int) -> None:
        assert self._loop is not None
        began = time.perf_counter()
        if lowered := self._loop.leave_ruinous_start():
            self._record(trainer)
            names = ", ".join(lowered)
            say(trainer, f"Lowered for the warm-up, as strong enough to stall a model: {names}. See freeze=.")
        if not self._awaits_rate(trainer, self._loop) and self._loop.advance(batch, batch_idx):
            self._record(trainer, self._loop.diagnostics)
        self.rounds, self.skipped_rounds = self._loop.rounds, self._loop.skipped_rounds
        self._seconds += time.perf_counter() - began

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        if self._loop is not None:
            self._loop.after_real_step()

    def _logit_sums(self) -> Tensor | None:
        return self._loop.open_round.logit_sums[2] if self._loop and self._loop.open_round else None

    def _note_loss(self, loss: Tensor) -> None:
        if self._loop and self._loop.open_round and self._loop.real_loss is None:
            self._loop.real_loss = loss.detach()

    def _awaits_rate(self, trainer: Trainer, loop: TuningLoop) -> bool:
        """Beside a `LearningRateCallback`, rounds begin once there is a rate to tune the knobs for."""
        for peer in () if loop.rounds else self._peers(trainer):
            if isinstance(peer, LearningRateCallback):
                return not loop.adopt_rate(*peer.factor())
        return False

    def _finish(self, trainer: Trainer, panel: Panel) -> None:
        share = self._seconds / (time.perf_counter() - self._began)
        lost = f" ({self.skipped_rounds} more skipped)" if self.skipped_rounds else ""
        title = (
            f"{type(self).__name__}: {self.rounds} rounds{lost}; tuning took {share:.0%} of the training time"
        )
        say(trainer, tables.closing(title, panel.knobs.values(), self.schedule.at(0), self._advice(panel)))
        super()._finish(trainer, panel)
        if self.skipped_rounds > self.rounds:
            warn(
                trainer,
                f"{self.skipped_rounds} of {self.skipped_rounds + self.rounds} tuning rounds were skipped. "
                "Look for NaN in the validation data, or an earlier warning of a pass that raised.",
            )
        elif self.rounds < 2 and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            warn(trainer, "The fit ended before any knob could move. Train longer, or lower every=.")

    def _advice(self, panel: Panel) -> list[str]:
        if not self._options.moves_knobs or self.rounds < 2:
            return []
        name, (examples, per_pass) = type(self).__name__, self._validation_size
        tuned = len(panel.groups) + sum(knob.tensor.numel() for knob in self._options.tensors)
        passes = self.rounds / per_pass if per_pass else None
        return [
            *advice.on_bounds(name, [knob for group in panel.groups for knob in group], self.schedule),
            *advice.on_validation(name, tuned, examples, passes),
        ]

    def _release(self) -> None:
        super()._release()
        self._loop = None
