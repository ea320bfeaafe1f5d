"""Trial passes that prove which knobs change the training gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import refuse
from ..knobs.knob import Knob
from ..knobs.panel import Panel
from ..stn.shards import piece
from .round import Round, Sources

# A layer may be skipped at random, as under stochastic depth.
_ATTEMPTS = 3
# These read weights, or run a backward pass, outside the layers' own forward passes.
_NEVER_SHARDED = ("l1", "jacobian")


def _jittered(sources: Sources) -> dict[str, Tensor]:
    """Weights that start at zero, such as an adapter's, would hide the knobs before them.

    The others change a little too, so that a step that averages them into a teacher is seen to write to it.
    """
    weights = {}
    for name, parameter in sources.passes.module.named_parameters():
        if parameter.requires_grad:
            weight = piece(parameter).clone()
            weights[name] = (weight.mul_(1.01) if weight.any() else weight.normal_(0, 0.02)).requires_grad_()
    return weights


def find_idle(
    sources: Sources, knobs: Sequence[Knob], batch: Any, batch_idx: int
) -> tuple[dict[str, str], set[str]]:
    """Why each knob that does not change the training gradient is idle, and which weights have a gradient."""
    passes, ranks = sources.passes, sources.passes.ranks
    refuse(
        "These knobs cannot be set under FSDP2",
        [
            f"{knob.name} needs whole weights after the forward pass; remove it, or use strategy='ddp'"
            for knob in knobs
            if passes.sharding and knob.name in _NEVER_SHARDED
        ],
    )
    # What a rank finds can depend on its batch. All must run the same passes, in the same order.
    offered = {knob.name: knob for knob in knobs}
    everyones = ranks.gather(list(offered))
    common = set(offered).intersection(*everyones)
    lone = {name: "not every rank has it" for names in everyones for name in names if name not in common}
    knobs = [offered[name] for name in everyones[0] if name in common]
    panel = Panel([[knob] for knob in knobs])
    weights = _jittered(sources)
    reached: set[str] = set()

    def gradient(number: int, values: dict[str, float]) -> Tensor:
        """A fingerprint, so that two full gradients need not be held."""
        Round(sources, panel, batch, batch_idx, number).train_at(values, weights)
        parts = []
        for name, weight in weights.items():
            part = torch.zeros((), device=weight.device) if weight.grad is None else weight.grad
            reached.update([] if weight.grad is None else [name])
            parts += [part.real.float().sum(), part.norm().float()]
            weight.grad = None
        return torch.stack(parts)

    # Weight decay was proved on a copy of the optimizer, and most dropouts while the knobs were found.
    proved = set().union(*ranks.gather({knob.name for knob in knobs if knob in passes.harness.proved}))
    unproved = [knob for knob in knobs if knob.kind != "weight_decay" and knob.name not in proved]
    for number in range(_ATTEMPTS):
        low = {knob.name: knob.scale.value(0.25) for knob in knobs}
        base = gradient(number, low)
        while not all(ranks.gather(bool(base.isfinite().all()))) and passes.lower_loss_scale():
            base = gradient(number, low)
        # Some GPU kernels do not repeat exactly.
        noise = 10 * (gradient(number, low) - base).abs() if unproved else 0.0
        # Written so that a gradient that is not finite never counts as unchanged.
        same = [
            ((gradient(number, low | {k.name: k.scale.value(0.75)}) - base).abs() <= noise).all()
            for k in unproved
        ]
        if unproved:
            live = 1 - torch.stack(same).float()
            passes.average([live])
            unproved = [knob for knob, is_live in zip(unproved, live.tolist(), strict=True) if not is_live]
        if not unproved:
            break
    return lone | {knob.name: _why_idle(knob) for knob in unproved}, reached.union(*ranks.gather(reached))


def _why_idle(knob: Knob) -> str:
    if knob.layer is not None and not knob.layer.training:
        return (
            "its layer is in eval mode, as from_pretrained leaves it; call .train() on the model before fit"
        )
    return "changing it does not change the training gradient"
