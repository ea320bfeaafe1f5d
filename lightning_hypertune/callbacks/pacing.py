"""When rounds run, and how far along the run is. Nothing here reads the clock, so runs repeat."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lightning.pytorch import Trainer

from .internals import callbacks, is_a, planned_steps

# A run that may stop at any time counts as half done after this many steps.
_OPEN_HALFWAY = 1000
_GAP_WEIGHT = 1.3
_MEMORISING_EPOCHS = 8
_TRAVEL = 0.85
_HIGHEST_LR = 0.15
_THINNING = 3.0
# Rounds this many steps apart cost about 1% of the time. Long runs give up rounds to get there.
_NEARLY_FREE = 300


def steps_per_epoch(trainer: Trainer) -> float:
    """Infinite for a stream of unknown length."""
    return trainer.num_training_batches / trainer.accumulate_grad_batches


@dataclass
class Pacing:
    """`planned` is the run's length in optimizer steps, or None if that is unknown.

    `epochs` is how often it shows each example, and infinite if that is unknown.
    """

    planned: int | None
    may_stop_early: bool
    fixed_every: int | None = None
    epochs: float = math.inf

    @classmethod
    def of(cls, trainer: Trainer, every: int | None = None) -> Pacing:
        steps = planned_steps(trainer)
        stoppers = any(is_a(each, "EarlyStopping") or is_a(each, "Timer") for each in callbacks(trainer))
        # 1000 epochs is what Lightning sets when the user gives no limit.
        unlimited = trainer.max_epochs == 1000 and trainer.max_steps == -1
        if not 0 < steps < math.inf:
            return cls(None, stoppers or unlimited, every)
        return cls(int(steps), stoppers or unlimited, every, steps / steps_per_epoch(trainer) or math.inf)

    @property
    def repetition(self) -> float:
        """From 0, for a run that sees each example once, to 1 for one with epochs enough to memorise them."""
        return min(max((self.epochs - 1) / (_MEMORISING_EPOCHS - 1), 0.0), 1.0)

    def risk(self, step: int) -> float:
        """How much to guard against memorising. In the first epoch every example is new."""
        is_first_epoch = self.planned is not None and step * self.epochs < self.planned
        return 0.0 if is_first_epoch else self.repetition

    def horizon(self, step: int) -> int:
        """The expected length of the run, as seen from `step`."""
        if self.planned is not None and not self.may_stop_early:
            return self.planned
        return min(self.planned or step + _OPEN_HALFWAY, step + _OPEN_HALFWAY)

    def progress(self, step: int) -> float:
        return min(1.0, step / self.horizon(step))

    def gap_weights(self, step: int, positions: Sequence[float]) -> list[float]:
        """How much of the training loss's slope to take off each knob's hypergradient.

        Less regularisation always looks better at first, but what the model then memorises cannot be undone.
        Early rounds therefore mind the gap between the losses, and late ones the validation loss alone.
        A knob that is strong already minds it less: the gap is smallest for a model that learns nothing.
        """
        weight = _GAP_WEIGHT * self.risk(step) * (1 - self.progress(step)) ** 1.25
        return [weight * (1 - 0.8 * position) for position in positions]

    def knob_lr(self, step: int) -> float:
        """Noise then moves a knob about equally far in a run of any number of rounds, and little late."""
        rounds = self.horizon(step) / self.every(step)
        # With little to memorise there is little to gain, and a few noisy rounds would lose more.
        highest = _HIGHEST_LR * max(self.repetition, 0.25)
        return min(highest, _TRAVEL / math.sqrt(rounds)) * (0.08 + 0.92 * (1 - self.progress(step)) ** 2)

    def warm_up(self) -> int:
        return max(1, min(20, self.horizon(0) // 10))

    def every(self, step: int) -> int:
        """25 steps, but fewer to fit 10 rounds into a short run, and more in one that has room for 60.

        There they also thin out with progress, since late rounds hardly move the knobs.
        """
        if self.fixed_every is not None:
            return self.fixed_every
        steps = self.horizon(step)
        # A run of unknown length may be short too.
        fitting = (step if self.planned is None else steps) // 10
        sparse = max(math.sqrt(steps) / 1.8, min(steps / 180, _NEARLY_FREE))
        roomy = min(steps / 60, sparse) * (1 + _THINNING * self.progress(step) ** 2)
        return max(1, min(fitting, max(25, round(roomy))))
