"""What a model's calls of `F.cross_entropy` show of its fit, where the hypergradient is blind."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import Node

_MIX = 0.2
# The cost is taken on one batch twice, so it is less noisy, and it must keep up with the knobs.
_COST_MIX = 0.35
_GAP_SHARE = 0.3
# In nats, and as a share of the validation loss.
_INSURANCE, _INSURED_SHARE = 0.05, 0.12
_MANY_EPOCHS = 25
# What the validation loss counts as, where it is not a cross-entropy.
_USUAL_NATS = 0.4
# A model has learned nothing yet above this share of a guess's cross-entropy, and below this gap in nats.
_NEAR_CHANCE, _NO_GAP = 0.95, 0.02
# Of more logits than this, every nth position is read.
_MOST_LOGITS = 2**20
_OF_CLASSES = re.compile("LogSoftmax|LogSigmoid|Logsumexp|NllLoss|CrossEntropy|CtcLoss|MarginLoss")
_KEEPS_A_PROBABILITY = re.compile(
    "(Log|Add|Rsub|Clamp(Min)?|Gather|Index|Select|View|Squeeze|Unsqueeze|ToCopy)Backward"
)


def _behind(roots: Iterable[Node | None], passes: Callable[[Node], object] = bool) -> set[Node]:
    """The nodes of an autograd graph that lead to `roots` through those that `passes` accepts."""
    seen, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions if passes(node)]
    return seen


def is_of_classes(loss: Tensor) -> bool:
    """Whether a log-probability or a margin of classes went into the loss, judged by its autograd graph."""
    nodes = _behind([loss.grad_fn])
    logarithms = (node for node in nodes if node.name() == "LogBackward0")
    logged = _behind(logarithms, lambda node: _KEEPS_A_PROBABILITY.match(node.name()))
    by_hand = any(node.name() in ("SoftmaxBackward0", "SigmoidBackward0") for node in logged)
    return by_hand or any(_OF_CLASSES.search(node.name()) for node in nodes)


@torch.no_grad()
def read_logits(
    logits: Tensor, target: Tensor, weight: Tensor | None = None, ignore_index: int = -100
) -> Tensor:
    """Sums over the positions: of the plain cross-entropy, of the predictions' entropy, of 1, and of
    the cross-entropy of a uniform guess.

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
    entropy, chance = -counted * (logs.exp() * logs).sum(1), counted * math.log(max(1, rows.shape[1]))
    return torch.stack([surprise, entropy, counted, chance]).sum(1)


def as_cross_entropies(losses: Tensor, quiet: Tensor, real: Tensor, usual: float) -> Tensor:
    """What `Strain.observe` takes, from losses in any unit. NaN unless all are positive.

    Args:
        losses: The validation loss of a validation batch and of a training batch, with every knob off.
        quiet: The latter batch's training loss, which may be another function, with every knob off.
        real: The same in its real step.
        usual: A running mean of the validation loss.
    """
    three = torch.cat([losses, losses[1:] * real / quiet])
    return (three * _USUAL_NATS / usual).where((three.min() > 0) & (quiet > 0) & (usual > 0), torch.nan)


@dataclass
class Strain:
    """Running means of the validation batch's cross-entropy, and of two differences in it.

    Attributes:
        gap: A validation batch's minus a training batch's, both with every knob off.
        cost: That training batch's in its real step minus its own with every knob off.
        unlearned: The training batch's with every knob off, as a share of a uniform guess's.
    """

    gap: float = 0.0
    cost: float = 0.0
    validation: float = 0.0
    unlearned: float = 0.0

    @property
    def at_chance(self) -> bool:
        return self.unlearned > _NEAR_CHANCE and self.gap < _NO_GAP

    def observe_share(self, unlearned: float) -> None:
        if math.isfinite(unlearned):
            self.unlearned += (_MIX if self.unlearned else 1) * (unlearned - self.unlearned)

    def observe(self, validation: float, training: float, real: float) -> None:
        if math.isfinite(validation + training + real):
            self.validation += (_MIX if self.validation else 1) * (validation - self.validation)
            self.gap += _MIX * (validation - training - self.gap)
            self.cost += _COST_MIX * (real - training - self.cost)

    def slack(self, epochs: float) -> float | None:
        """From 1, where noise costs none of its budget, through 0 to -1. None until something is observed.

        The budget is a share of the gap and, in a run of many `epochs`, a little for the gap that is to come.
        """
        if not self.validation:
            return None
        insurance = min(_INSURANCE, _INSURED_SHARE * self.validation) * min(1.0, epochs / _MANY_EPOCHS)
        budget, cost = _GAP_SHARE * max(self.gap, 0.0) + insurance, max(self.cost, 0.0)
        return (budget - cost) / (budget + cost) if budget + cost else 0.0


def overconfidence(cross_entropy: float, entropy: float) -> float | None:
    """For a calibrated model the two are equal on new data. None if either is unknown."""
    return (
        1 - entropy / cross_entropy if cross_entropy > 0 and math.isfinite(cross_entropy + entropy) else None
    )
