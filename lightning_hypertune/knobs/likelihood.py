"""What a model's calls of `F.cross_entropy` show of its fit, where the hypergradient is blind."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_MIX = 0.2
# Of more logits than this, every nth position is read.
_MOST_LOGITS = 2**20


@torch.no_grad()
def read_logits(
    logits: Tensor, target: Tensor, weight: Tensor | None = None, ignore_index: int = -100
) -> Tensor:
    """Sums over the positions: of the plain cross-entropy, of the predictions' entropy, and of 1.

    A position counts as much as the `weight` of its class.
    """
    rows = torch.atleast_2d(logits).movedim(1, -1).flatten(0, -2)
    stride = math.ceil(max(1, rows.numel()) / _MOST_LOGITS)
    # A masked class has a logit of -inf and no share of either sum.
    logs = rows[::stride].float().log_softmax(1).clamp(min=-1e4)
    if target.is_floating_point():
        shares = torch.atleast_2d(target).movedim(1, -1).flatten(0, -2)[::stride]
        shares = shares.float() if weight is None else shares * weight.float()
        surprise, counted = -(shares * logs).sum(1), shares.sum(1)
    else:
        labels = target.reshape(-1)[::stride].long()
        kept = labels != ignore_index
        labels = labels * kept
        counted = kept.float() if weight is None else kept * weight.float()[labels]
        surprise = -counted * logs.gather(1, labels[:, None])[:, 0]
    return torch.stack([surprise, -counted * (logs.exp() * logs).sum(1), counted]).sum(1)


@dataclass
class Strain:
    """Running means of two differences in cross-entropy.

    Attributes:
        gap: A validation batch's minus a training batch's, both with every knob off.
        cost: That training batch's in its real step minus its own with every knob off.
    """

    gap: float = 0.0
    cost: float = 0.0

    def observe(self, validation: float, training: float, real: float) -> None:
        if math.isfinite(validation + training + real):
            self.gap += _MIX * (validation - training - self.gap)
            self.cost += _MIX * (real - training - self.cost)

    @property
    def level(self) -> float:
        """From 0, where the model overfits by as much as noise costs it, to 1, where it does not overfit."""
        return min(max(1 - self.gap / self.cost, 0.0), 1.0) if self.cost > 0 else 0.0


def overconfidence(cross_entropy: float, entropy: float) -> float | None:
    """For a calibrated model the two are equal on new data. None if either is unknown."""
    return (
        1 - entropy / cross_entropy if cross_entropy > 0 and math.isfinite(cross_entropy + entropy) else None
    )
