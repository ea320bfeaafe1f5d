"""Trial passes before the first step: which knobs are live, and where the validation loss comes from."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import SetupError
from ..knobs.knob import Knob
from ..knobs.panel import Panel
from . import internals
from .round import Round, Sources
from .validation_loss import LossSource, StepResult, choose_loss

# A layer may be skipped at random, as under stochastic depth.
_ATTEMPTS = 3


def _jittered(sources: Sources) -> dict[str, Tensor]:
    """Weights that start at zero, such as an adapter's, would hide the knobs before them."""
    weights = {}
    for name, parameter in sources.passes.module.named_parameters():
        if parameter.requires_grad:
            weight = parameter.detach().clone()
            weights[name] = (weight if weight.any() else weight.normal_(0, 0.02)).requires_grad_()
    return weights


def find_idle(
    sources: Sources, knobs: Sequence[Knob], batch: Any, batch_idx: int
) -> tuple[dict[str, str], set[str]]:
    """Why each knob that does not change the training gradient is idle, and which weights have a gradient."""
    passes = sources.passes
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
        return torch.stack(parts).nan_to_num()

    # Weight decay was proved on a copy of the optimizer.
    unproved = [knob for knob in knobs if knob.kind != "weight_decay"]
    for number in range(_ATTEMPTS):
        low = {knob.name: knob.scale.value(0.25) for knob in knobs}
        base = gradient(number, low)
        # Some GPU kernels do not repeat exactly.
        noise = 4 * (gradient(number, low) - base).abs().max() if unproved else 0.0
        changes = [
            (gradient(number, low | {k.name: k.scale.value(0.75)}) - base).abs().max() for k in unproved
        ]
        if unproved:
            live = (torch.stack(changes) > noise).float()
            passes.average([live])
            unproved = [knob for knob, is_live in zip(unproved, live.tolist(), strict=True) if not is_live]
        if not unproved:
            break
    return {knob.name: _why_idle(knob) for knob in unproved}, reached


def _why_idle(knob: Knob) -> str:
    if knob.layer is not None and not knob.layer.training:
        return (
            "its layer is in eval mode, as from_pretrained leaves it; call .train() on the model before fit"
        )
    return "changing it does not change the training gradient"


def _has_gradient(stand_ins: dict[int, Tensor]) -> bool:
    return any(weight.grad is not None for weight in stand_ins.values())


def find_loss(sources: Sources, batch: Any, batch_idx: int, monitor: str | None) -> None:
    """Fill in the loss sources. Call it with every knob off."""
    passes = sources.passes
    assert sources.validation is not None
    held_out = sources.validation.draw(0)
    carries_state = passes.note_hidden_state(batch, batch_idx)

    def run(source: LossSource, *, training_batch: bool = False) -> tuple[StepResult, bool]:
        stand_ins = passes.copies()
        data = batch if training_batch else held_out
        result = passes.evaluate(data, source, stand_ins, sources.seed, on_device=training_batch)
        return result, _has_gradient(stand_ins)

    def works(source: LossSource, *, training_batch: bool = False) -> bool:
        try:
            return run(source, training_batch=training_batch)[1]
        except Exception:  # The caller has another way, and reports the error if that fails too.
            return False

    source, names = LossSource(), []
    if internals.defines(passes.module, "validation_step"):
        names = list(run(LossSource("validation_step"))[0].losses())
        callbacks = passes.trainer.callbacks  # type: ignore[attr-defined]
        minimised = [getattr(c, "monitor", "") for c in callbacks if getattr(c, "mode", None) == "min"]
        name = choose_loss(names, minimised) if monitor is None else monitor
        if name in names:
            source = LossSource("validation_step", name)
    if monitor is not None and source.name != monitor:
        raise SetupError(
            f"monitor={monitor!r} is not a differentiable scalar that validation_step logs or returns; "
            f"choose from {[name for name in names if name]}, or log the loss tensor itself under that name"
        )
    if not run(source)[1]:
        raise SetupError(
            f"the validation loss ({source}) has no gradient; return or log it from validation_step as a "
            "tensor, outside torch.no_grad()"
        )
    # Steps often do something slow on batch 0, such as plotting. Some reset their hidden state on it.
    if not carries_state and works(replace(source, batch_idx=1)):
        source = replace(source, batch_idx=1)
    sources.loss = source
    same = works(source, training_batch=True)
    sources.loss_on_training_batch = source if same else LossSource(batch_idx=source.batch_idx)
