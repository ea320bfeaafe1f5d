"""The offsets by which the knobs are perturbed while the response learns."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

RADIUS = 0.12
# The weight of the entropy bonus, and the step of log(scale) (MacKay et al., 2019; Bae and Grosse, 2020).
_ENTROPY_WEIGHT = 1e-3
_SCALE_RATE = 0.01
_SCALE_LIMITS = (0.02, 0.3)


def balanced_signs(count: int, seed: int, number: int) -> Tensor:
    """Row `number` of a shuffled Hadamard design.

    Over each cycle of rows every knob's signs sum to 0 and any two knobs' signs are orthogonal, so one
    knob's effect cancels out of the others' responses exactly and not just on average.
    """
    size = 1 << count.bit_length()
    cycle, place = divmod(number, size)
    rng = np.random.default_rng([seed, cycle])
    row, columns, flips = (
        rng.permutation(size)[place],
        rng.permutation(size - 1)[:count] + 1,
        rng.integers(2, size=count),
    )
    return torch.tensor(1.0 - 2.0 * ((np.bitwise_count(row & columns) + flips) % 2))


class Perturbation:
    """Signs times a fixed scale or, if `learned`, the papers' Gaussian with a scale that is tuned too."""

    def __init__(self, least: Sequence[float], seed: int, *, learned: bool) -> None:
        self._least = torch.tensor(least, dtype=torch.float64).clamp(min=_SCALE_LIMITS[0])
        self._seed = seed
        self.learned = learned
        self.scale = self._least.clamp(min=RADIUS)
        self.power = torch.zeros_like(self.scale)

    def draw(self, number: int, stream: int = 0) -> Tensor:
        if not self.learned:
            return self.scale * balanced_signs(len(self.scale), self._seed, number)
        rng = np.random.default_rng([self._seed, number, stream])
        return self.scale * torch.tensor(rng.standard_normal(len(self.scale)))

    def learn(self, offset: Tensor, slope: Tensor) -> None:
        """Descend L(offset) - weight * sum(log scale) in log(scale), given dL/d(offset)."""
        gradient = slope * offset - _ENTROPY_WEIGHT
        self.power = torch.where(self.power > 0, self.power.lerp(gradient.square(), 0.01), gradient.square())
        scale = self.scale * torch.exp(-_SCALE_RATE * gradient / (self.power.sqrt() + 1e-30))
        self.scale = scale.clamp(max=_SCALE_LIMITS[1]).maximum(self._least)
