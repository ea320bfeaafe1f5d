"""When rounds run, and how far along the run is. Nothing here reads the clock, so runs repeat."""

import math
from dataclasses import dataclass

from lightning.pytorch import Trainer

from .internals import is_a
from ..stn.response import X

# A run that may stop at any time counts as half done after this many steps.
_OPEN_HALFWAY = 1000


@dataclass
class Pacing:
    """`planned` is the run's length in optimizer steps, or None if that is unknown."""

    planned: int | None
    may_stop_early: bool
    fixed_every: int | None = None

    @classmethod
    def of(cls, trainer: Trainer, every: int | None = None) -> "Pacing":
        steps = trainer.estimated_stepping_batches
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        stoppers = any(is_a(callback, "EarlyStopping") or is_a(callback, "Timer") for callback in callbacks)
        # 1000 epochs is what Lightning sets when the user gives no limit.
        unlimited = trainer.max_epochs == 1000 and trainer.max_steps == -1
        return cls(int(steps) if 0 < steps < math.inf else None, stoppers or unlimited, every)

    def horizon(self, step: int) -> int:
        """The expected length of the run, as seen from `step`."""
        if self.planned is not None and not self.may_stop_early:
            return self.planned
        return min(self.planned or math.inf, step + _OPEN_HALFWAY)  # type: ignore[return-value]

    def progress(self, step: int) -> float:
        return min(1.0, step / self.horizon(step))

    def warm_up(self) -> int:
        return max(1, min(20, self.horizon(0) // 10))

    def every(self, step: int) -> int:
        """15 steps, but fewer to fit 20 rounds into a short run, and more in a long one."""
        if self.fixed_every is not None:
            return self.fixed_every
        steps = self.horizon(step)
        return max(1, min(steps // 20, max(X.get("k", 15), round(math.sqrt(steps) / 3))))
