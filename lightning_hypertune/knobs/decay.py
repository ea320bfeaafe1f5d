"""Weight decay in the optimizer: its knobs, and the gradient that it amounts to."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..signatures import signature
from .knob import Knob
from .scale import Scale

Style = Literal["plain", "coupled", "decoupled"]
# For an optimizer that has yet to find its own rate.
_USUAL_RATES = {"plain": 0.1, "decoupled": 1e-3}
# Of the range: the decay that shrinks a weight by about exp(-10) over the run.
_HARMLESS_IN_SGD = 1 / 30


def peak_rate(group: Mapping[str, Any]) -> float:
    """A group's full rate, also when a scheduler has begun with a warm-up."""
    return max(float(group.get(key) or 0.0) for key in ("lr", "initial_lr", "max_lr"))


def _unwrapped(optimizer: Optimizer) -> Optimizer:
    """Mechanic and SAMUEL leave the decay to their base."""
    base = getattr(optimizer, "base", None)
    return base if isinstance(base, Optimizer) else optimizer


def decay_style(optimizer: Optimizer) -> Style | None:
    """Find what `weight_decay` does by stepping a toy copy of the optimizer; None if it does nothing.

    Decay acts like the gradient decay * W in SGD ("plain") and in Adam ("coupled"). It is "decoupled" if
    it bypasses an adaptive step size, as in AdamW.
    """
    optimizer = _unwrapped(optimizer)
    # An optimizer that a toy step cannot show it of may say so itself.
    if style := getattr(optimizer, "decay_style", None):
        return style
    accepted = signature(type(optimizer)).parameters
    options = {key: value for key, value in optimizer.defaults.items() if key in accepted}
    options |= {key: False for key in ("fused", "capturable") if key in options}
    if "lr" in options:
        options["lr"] = 0.01

    def step(gradient: float, decay: float) -> float:
        weight = torch.nn.Parameter(torch.ones(2, 2, dtype=torch.float64))
        weight.grad = torch.full_like(weight, gradient)
        toy = type(optimizer)([weight], **options)
        toy.param_groups[0]["weight_decay"] = decay
        getattr(toy, "train", lambda: None)()  # Schedule-Free optimizers may begin in eval mode.
        toy.step()
        return weight[0, 0].item() - 1

    try:
        small, large = step(-0.05, 0.0), step(-5.0, 0.0)
        effect_on_small, effect_on_large = step(-0.05, 0.1) - small, step(-5.0, 0.1) - large
    except Exception:  # Any optimizer may come here, including those that need a closure or a GPU.
        return None
    if effect_on_small == 0:
        return None
    if abs(large) > 10 * abs(small):
        return "plain"
    return "decoupled" if abs(effect_on_large / effect_on_small - 1) < 0.1 else "coupled"


def _steps_taken(state: Mapping[str, Any], group: Mapping[str, Any]) -> Any:
    """torch counts for each parameter, and other packages for each group. None before the first step."""
    steps = state.get("step", group.get("step", group.get("k")))
    # A fused optimizer counts on the device, where a test for 0 would wait for it.
    return steps.clamp(min=1) if isinstance(steps, Tensor) and not steps.is_cpu else steps or None


class _Group:
    """Loading an optimizer's state replaces its group dictionaries, so look the group up each time."""

    def __init__(self, optimizer: Optimizer, index: int) -> None:
        self._optimizer = optimizer
        self.index = index

    @property
    def weight_decay(self) -> float:
        return self._optimizer.param_groups[self.index]["weight_decay"]

    @weight_decay.setter
    def weight_decay(self, value: float) -> None:
        self._optimizer.param_groups[self.index]["weight_decay"] = value


class WeightDecay:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._has_option = all("weight_decay" in group for group in optimizer.param_groups)
        self.style = decay_style(optimizer) if self._has_option else None

    def find(self, steps: int, embeddings: Iterable[Any] = ()) -> tuple[list[Knob], dict[str, str]]:
        """The knobs for a run of about `steps` steps, and the groups left out, with reasons."""
        if self.style is None:
            fault = "could not be shown to use its" if self._has_option else "has no"
            return [], {"weight_decay": f"{type(self.optimizer).__name__} {fault} weight_decay option"}
        groups = dict(enumerate(self.optimizer.param_groups))
        training = {i: g for i, g in groups.items() if any(p.requires_grad for p in g["params"])}
        is_sparse = {
            id(p): layer.sparse for layer in embeddings for p in layer.parameters() if p.requires_grad
        }
        barred = [i for i, g in training.items() if any(is_sparse.get(id(p)) for p in g["params"])]
        # An author who decays some groups has chosen to spare the rest. One who decays none has not chosen.
        tuned = (
            [i for i, group in training.items() if group["weight_decay"] > 0]
            or [i for i, group in training.items() if any(p.dim() > 1 for p in group["params"])]
            or list(training)
        )
        tuned = [index for index in tuned if index not in barred]
        knobs = []
        for index in tuned:
            name, scale = "weight_decay" + f"/{index}" * (len(tuned) > 1), self._scale(index, steps)
            knobs.append(
                Knob(_Group(self.optimizer, index), "weight_decay", name=name, range=(0.0, scale.high))
            )
            knobs[-1].scale = scale
            # A long run under SGD or AdamW may well want its author's decay, however strong.
            authored = 0.0 if self.style == "coupled" else knobs[-1].get()
            knobs[-1].spared = authored, _HARMLESS_IN_SGD * (self.style == "plain")
            has_rows = any(id(p) in is_sparse for p in groups[index]["params"])
            knobs[-1].wipes_rows = has_rows and self.style == "coupled"
        skipped = {
            f"weight_decay/{index}": "a no-decay group stays at zero" if index in training else "frozen group"
            for index in groups
            if index not in tuned
        }
        reason = "torch's optimizers cannot decay weights with sparse gradients"
        return knobs, skipped | {f"weight_decay/{index}": reason for index in barred}

    def scales(self, knobs: Iterable[Knob], steps: int, multiplier: float) -> dict[str, Scale]:
        """The ranges of those `knobs` that `find` gave, under a `multiplier` on the optimizer's `lr`."""
        own = (knob for knob in knobs if isinstance(knob.target, _Group))
        return {knob.name: self._scale(knob.target.index, steps, multiplier) for knob in own}

    def _scale(self, index: int, steps: int, multiplier: float = 1.0) -> Scale:
        group = self.optimizer.param_groups[index]
        high, decades = self._span(group, steps, multiplier)
        return Scale(0.0, max(high, 4 * float(group["weight_decay"])), log=True, decades=decades)

    def _span(self, group: Mapping[str, float], steps: int, multiplier: float) -> tuple[float, int]:
        """The highest decay, and how many decades below it still have an effect."""
        if self.style == "coupled":
            return 1.0, 4
        # The other two shrink the weights by exp(-decay * summed rates) over the run.
        rate = peak_rate(group)
        if "initial_lr" not in group:
            # A warm-up written by hand leaves no other trace of the full rate.
            rate = max(rate, float(self.optimizer.defaults.get("lr") or 0.0))
        # D-Adaptation and Prodigy learn d, and Mechanic a scale. Their `lr` may be a mere multiplier.
        if "d" in group or hasattr(self.optimizer, "scale"):
            rate = min(rate, _USUAL_RATES[self.style or "plain"])
        rate *= multiplier
        rate /= max(1 - group.get("momentum", 0.0), 0.01)
        exponent, decades = (10.0, 2) if self.style == "decoupled" else (300.0, 3)
        highest = min(10.0, exponent / max(rate * max(steps, 1000), 1e-12))
        return float(f"{highest:.1g}"), decades

    @torch.no_grad()
    def add_gradient(
        self,
        stand_ins: Mapping[int, Tensor],
        piece: Callable[[int, Tensor], Tensor] = lambda key, tensor: tensor,
    ) -> None:
        """Add the decay's gradient to the stand-in of each parameter, which is looked up by `id`.

        Where a stand-in is a piece of its parameter, `piece(id, tensor)` cuts the same piece from a tensor.

        AdamW comes to rest where g / (sqrt(v) + eps) + decay * W = 0, so its decay is worth the
        gradient decay * W * (sqrt(v) + eps).
        """
        if self.style is None:
            return
        for group in self.optimizer.param_groups:
            decay = float(group["weight_decay"])
            for parameter in group["params"] if decay else ():
                weight = stand_ins.get(id(parameter))
                if weight is None or weight.grad is None:
                    continue
                state = self.optimizer.state.get(parameter, {})
                steps = _steps_taken(state, group)
                if self.style != "decoupled":
                    weight.grad.add_(weight, alpha=decay)
                elif "exp_avg_sq" in state and "betas" in group and steps is not None:
                    correction = 1 - group["betas"][1] ** steps
                    if "d0" in group and "d_max" in group:  # Prodigy averages (d * g)^2.
                        correction *= group["d"] ** 2
                    power = piece(id(parameter), state["exp_avg_sq"]) / correction
                    size = power.sqrt_().add_(group.get("eps", 0.0))
                    weight.grad.addcmul_(weight, size, value=decay)
                elif parameter.grad is not None:
                    # Other adaptive optimizers also divide by about the size of a gradient.
                    size = piece(id(parameter), parameter.grad).square().mean().sqrt()
                    weight.grad.addcmul_(weight, size, value=decay)
