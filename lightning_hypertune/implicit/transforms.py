"""Lets code that needs ordinary tensors run under `torch.func` and forward mode.

Solvers branch on values, call NumPy and use `torch.autograd.grad`, none of which transformed tensors
allow. But the forward of an autograd Function is given ordinary tensors. So the code runs there, and so
does each of its derivatives, to any order; `vmap` becomes a loop. Torch's private transform API is used
only here.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

from .autodiff import Function, jvp, vjp


def under_func() -> bool:
    return torch._C._are_functorch_transforms_active()


def transformed() -> bool:
    """Whether a tensor may carry more than `requires_grad` shows: a batch, a tangent or a level."""
    return under_func() or (forward_ad._current_level >= 0 and forward_ad._is_fwd_grad_enabled())


def needs_func() -> bool:
    """Whether a derivative must be taken with `torch.func`. In inference mode autograd records nothing."""
    return transformed() or torch.is_inference_mode_enabled()


def refuse_hidden_inference_mode() -> None:
    """`torch.func` lifts inference mode for its own tensors. For ordinary ones, autograd stays off unseen."""
    off = torch._C._dispatch_tls_is_dispatch_key_excluded(torch.DispatchKey.AutogradFunctionality)
    if off and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            "An implicit derivative cannot be taken in inference mode. Use torch.no_grad(), or "
            "Trainer(inference_mode=False)."
        )


def layers(tensor: Tensor) -> Iterator[Tensor]:
    """A tensor, and each one that `torch.func` has wrapped in it."""
    yield tensor
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
        yield tensor


def may_be_differentiated(tensor: Tensor) -> bool:
    """Whether this has a tangent, or belongs to a differentiating transform that is still running."""
    if _functorch.is_functorch_wrapped_tensor(tensor):
        finished = _functorch.is_dead_tensor_wrapper(tensor)  # type: ignore[attr-defined]
        return _functorch.is_gradtrackingtensor(tensor) and not finished
    return not under_func() and forward_ad.unpack_dual(tensor).tangent is not None


@contextmanager
def primals(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """For a Function's `jvp`: turn forward mode back on, and strip the tangents of this level.

    Torch leaves it off there, so that an enclosing `jvp` would silently get a derivative of zero.
    """
    with forward_ad._set_fwd_grad_enabled(True):
        yield [forward_ad.unpack_dual(x).primal if x.is_floating_point() else x for x in tensors]


def samples(size: int, axes: Sequence[int | None], tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """For a Function's `vmap`: the arguments of each call."""
    if size == 0:
        raise ValueError("An implicit solver cannot be mapped over an empty batch.")
    for index in range(size):
        yield [x if axis is None else x.select(axis, index) for x, axis in zip(tensors, axes, strict=True)]


def present(tensors: Sequence[Tensor | None]) -> tuple[list[int], list[Tensor]]:
    """The positions that do not hold None, and what they hold."""
    return [i for i, x in enumerate(tensors) if x is not None], [x for x in tensors if x is not None]


def scatter(size: int, positions: Sequence[int], tensors: Sequence[Tensor]) -> list[Tensor | None]:
    """The inverse of `present`."""
    found = dict(zip(positions, tensors, strict=True))
    return [found.get(index) for index in range(size)]


def call_plainly(function: Function, *tensors: Tensor) -> Sequence[Tensor]:
    """Call `function` on detached ordinary tensors, with grad mode off; the result is differentiable.

    For a derivative it is called again, with grad mode on and some inputs requiring gradients.
    """
    if transformed() or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return _Plain.apply(function, *tensors)
    with torch.no_grad():
        return _Plain.forward(function, *tensors)


def _derivative(rule: Any, function: Function, count: int, chosen: list[int], *tensors: Tensor) -> Any:
    return rule(function, tensors[:count], chosen, tensors[count:])


def _outputs_at(function: Function, positions: list[int], *tensors: Tensor) -> list[Tensor]:
    outputs = function(*tensors)
    return [outputs[index] for index in positions]


class _Plain(torch.autograd.Function):
    @staticmethod
    def forward(function: Function, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = function(*(tensor.detach() for tensor in tensors))
        # Copies: forward mode refuses views, and a solver may reuse the memory that it returns.
        return tuple(output.detach().clone() for output in outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.function = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, (used, given) = ctx.saved_tensors, present(cotangents)
        chosen = [index for index, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        pull = partial(_derivative, vjp, partial(_outputs_at, ctx.function, used), len(inputs), chosen)
        return None, *scatter(len(inputs), chosen, call_plainly(pull, *inputs, *given))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Sequence[Tensor]:
        chosen, given = present(tangents[1:])
        with primals(ctx.saved_tensors) as inputs:
            return call_plainly(partial(_derivative, jvp, ctx.function, len(inputs), chosen), *inputs, *given)

    @staticmethod
    def vmap(info: Any, axes: Any, function: Function, *tensors: Tensor) -> tuple[Any, int]:
        rows = [call_plainly(function, *sample) for sample in samples(info.batch_size, axes[1:], tensors)]
        return tuple(torch.stack(column) for column in zip(*rows, strict=True)), 0
