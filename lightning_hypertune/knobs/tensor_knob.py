"""A tensor of hyperparameters that the training loss reads."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from ..errors import refuse
from .scale import Scale

# One entry's step is at most this many typical steps.
_CLIP = 3.0


class TensorKnob:
    """Make every entry of a tensor tunable by `ImplicitCallback`, such as a weight for each example.

    The module must hold the tensor, best as a buffer, and compute its training loss from it. The tuner
    writes to it in place.

    Args:
        target: The object or dictionary that holds the tensor.
        attribute: The attribute or key.
        range: The lowest and highest value of an entry.
        name: The name in logs and checkpoints. Defaults to `attribute`.
        scale: `"log"` for strengths that span decades. A log range may start at 0.
    """

    def __init__(
        self,
        target: Any,
        attribute: str,
        *,
        range: tuple[float, float],
        name: str | None = None,
        scale: Literal["linear", "log"] = "linear",
    ) -> None:
        self.target, self.attribute, self.name = target, attribute, name or attribute
        # Set by the estimator in each round, as `.grad` is on a weight.
        self.hypergradient = torch.zeros(())
        title = f"Cannot make the knob {self.name!r}"
        if not isinstance(range, tuple | list) or len(range) != 2:
            refuse(title, [f"range={range!r} must be a pair (low, high)"])
        self.scale = Scale(range[0], range[1], scale == "log")
        unknown: list[str] = (
            [] if scale in ("linear", "log") else [f"scale={scale!r} must be 'linear' or 'log'"]
        )
        refuse(title, unknown + (self.scale.problems() or self._tensor_problems()))

    @property
    def tensor(self) -> Tensor:
        """Looked up each time, since moving a module replaces its buffers."""
        holder = self.target
        held: Any = (
            holder.get(self.attribute)
            if isinstance(holder, Mapping)
            else getattr(holder, self.attribute, None)
        )
        return held

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Move the entries that have a hypergradient in proportion to it, by about `lr` of their range."""
        tensor, scale = self.tensor, self.scale
        hypergradient = self.hypergradient.to(tensor.device)
        if scale.log:
            hypergradient = hypergradient * (tensor + scale.offset)
        reached = int(hypergradient.count_nonzero())
        if not (lr and reached):
            return
        unit = hypergradient / hypergradient.abs().max()
        step = lr * (unit * (math.sqrt(reached) / unit.norm())).clamp(-_CLIP, _CLIP)
        if scale.log:
            ratio = (scale.high + scale.offset) / (scale.low + scale.offset)
            change = (tensor + scale.offset) * torch.expm1(-step * math.log(ratio))
        else:
            change = -step * (scale.high - scale.low)
        tensor.add_(change).clamp_(scale.low, scale.high)

    def _tensor_problems(self) -> list[str]:
        tensor = self.tensor
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.numel()):
            return [
                f"{type(self.target).__name__} has no floating-point tensor called {self.attribute!r}: "
                "check the name, or use Knob for a single number"
            ]
        if tensor.requires_grad:
            return ["it requires gradients, so training would move it too; make it with register_buffer"]
        if not torch.equal(tensor.clamp(self.scale.low, self.scale.high), tensor):
            return [f"it holds {tensor.min():g} to {tensor.max():g}, outside its range: widen range="]
        return []
