"""How much of what a model has learned holds only for its training data."""

import math
from dataclasses import dataclass

_MIX = 0.2
# The first rounds count less: there is little progress yet to compare the gap with.
_SETTLING = 8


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
