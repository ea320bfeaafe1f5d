"""A cross-entropy whose label smoothing is tuned."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

CROSS_ENTROPY = functional.cross_entropy
_FEW_CLASSES = 32


class Smoothing:
    def __init__(self, authored: float, device: torch.device) -> None:
        self.authored = authored
        self._tensor = torch.zeros((), device=device)
        self.value = authored

    @property
    def value(self) -> float:
        return self._value

    @value.setter
    def value(self, value: float) -> None:
        self._value = value
        self.moved = value != self.authored
        self._tensor.fill_(value)

    def cross_entropy(self, input: Tensor, target: Tensor, **options: Any) -> Tensor:
        """`F.cross_entropy` at the present smoothing."""
        if torch.compiler.is_compiling():
            # The loss is linear in the smoothing, and a tensor changes without recompiling.
            hard = CROSS_ENTROPY(input, target, **options)
            return hard + self._tensor * (CROSS_ENTROPY(input, target, **options, label_smoothing=1.0) - hard)
        share = self._value
        if not (0 < share < 1 and options.get("weight") is None and _can_mix(input, target)):
            return CROSS_ENTROPY(input, target, **options, label_smoothing=share)
        # The same loss in three operations, where torch takes about ten.
        mixing = _mixing(share, input.shape[1], input.dtype)
        return functional.nll_loss(input.log_softmax(1).mm(mixing), target, **options)


@lru_cache(maxsize=4)
def _mixing(share: float, classes: int, dtype: torch.dtype) -> Tensor:
    """Column c is the smoothed target of class c."""
    with torch.inference_mode(False):
        return torch.eye(classes, dtype=dtype, device="cpu").mul_(1 - share).add_(share / classes)


def _can_mix(logits: Tensor, target: Tensor) -> bool:
    """Whether a matrix product would be both cheap and at full precision."""
    return (
        type(logits) is Tensor
        and logits.is_cpu
        and logits.dtype in (torch.float32, torch.float64)
        and (logits.dim(), target.dim()) == (2, 1)
        and 0 < logits.shape[1] <= _FEW_CLASSES
        and not torch.is_autocast_enabled("cpu")
        and torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    )
