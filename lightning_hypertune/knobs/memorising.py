"""How much of what a model has learned holds only for its training data."""

import math
from dataclasses import dataclass

_MIX = 0.2
# The first rounds count less: there is little progress yet to compare the gap with.
_SETTLING = 8
# A gap is real if it is so many standard errors over so many rounds.
_SURE, _LEAST_ROUNDS = 4.0, 6
# A validation set that is small, or a little harder, has a steady gap too: under this share of its loss.
_WIDE = 1 / 3


@dataclass
class Memorising:
    """Running means of a round's two losses, both taken with every knob off."""

    count: int = 0
    first: float = 0.0
    training: float = 0.0
    gap: float = 0.0

    def observe(self, validation: float, training: float) -> None:
        if not math.isfinite(validation - training):
            return
        if not self.count:
            self.first, self.training = (validation + training) / 2, training
        self.count += 1
        self.training += _MIX * (training - self.training)
        self.gap += _MIX * (validation - training - self.gap)

    @property
    def level(self) -> float:
        """(gap / (gap + the fall of the training loss))^2, which no scale or offset of the loss changes."""
        if self.gap <= 0:
            return 0.0
        share = self.gap / (self.gap + max(self.first - self.training, 0.0))
        return share**2 * min(1.0, self.count / _SETTLING)


@dataclass
class Repeats:
    """Finds out that a first epoch repeats its examples, as a loader made for `max_steps` often does.

    Otherwise its batches are as new to the model as the validation batches, and there is no gap.
    """

    count: int = 0
    total: float = 0.0
    squares: float = 0.0
    validation: float = 0.0
    found: bool = False

    def observe(self, validation: float, training: float) -> None:
        gap = validation - training
        if self.found or not math.isfinite(gap):
            return
        self.count, self.total, self.squares = self.count + 1, self.total + gap, self.squares + gap**2
        self.validation += abs(validation)
        if self.count >= _LEAST_ROUNDS:
            mean = self.total / self.count
            error = math.sqrt(max(self.squares / self.count - mean**2, 0.0) / (self.count - 1))
            self.found = mean > _SURE * error and self.total > _WIDE * self.validation
