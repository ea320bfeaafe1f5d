"""The implicit function theorem: where F(x, theta) = 0, A dx = -B dtheta, with A = dF/dx and B = dF/dtheta.

The solution of that linear system is itself a root, so higher derivatives come from the same rule.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .autodiff import jvp, vjp
from .equation import Equation
from .transforms import call_plainly, present, primals, samples, scatter


def attach(equation: Equation, root: Tensor, *parameters: Tensor) -> Tensor:
    """A copy of the detached, flat `root` that is differentiable in the parameters."""
    return _Root.apply(equation, root, *parameters)


class _Root(torch.autograd.Function):
    @staticmethod
    def forward(equation: Equation, root: Tensor, *parameters: Tensor) -> Tensor:
        inputs = [root.clone(), *parameters]
        # Now, and not in the backward pass: that never runs if only captured tensors need gradients,
        # and by then a closure may hold other data.
        equation.at(inputs, [index for index, tensor in enumerate(inputs) if tensor.requires_grad])
        return inputs[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.equation = inputs[0]
        ctx.save_for_backward(output, *inputs[2:])
        ctx.save_for_forward(output, *inputs[2:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, (cotangent,) = ctx.saved_tensors, cotangents
        if cotangent is None:
            return (None,) * (1 + len(inputs))
        chosen = [index for index, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        pulled = call_plainly(partial(_pull, ctx.equation, chosen), cotangent, *inputs)
        ctx.equation.kept = None  # As autograd frees its own buffers. Another pass builds the graph again.
        return None, *scatter(len(inputs), chosen, pulled)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        chosen, given = present(tangents[1:])
        with primals(ctx.saved_tensors) as inputs:
            return call_plainly(partial(_push, ctx.equation, chosen), *given, *inputs)[0]

    @staticmethod
    def vmap(info: Any, axes: Any, equation: Equation, *inputs: Tensor) -> tuple[Tensor, int]:
        equation.mapped = True
        return torch.stack([attach(equation, *row) for row in samples(info.batch_size, axes[1:], inputs)]), 0


def _pull(equation: Equation, chosen: list[int], cotangent: Tensor, *inputs: Tensor) -> list[Tensor]:
    """-B^T A^-T u."""
    if torch.is_grad_enabled():
        return vjp(equation.outputs, inputs, chosen, [-_tracked_solve(equation, True, cotangent, inputs)])
    graph = equation.at(inputs, chosen)
    return graph.pull(chosen, -graph.solve(cotangent, transposed=True))


def _push(equation: Equation, chosen: list[int], *tensors: Tensor) -> list[Tensor]:
    """-A^-1 B v, given the tangents and then the inputs."""
    tangents, inputs = tensors[: len(chosen)], tensors[len(chosen) :]
    if torch.is_grad_enabled():
        return [_tracked_solve(equation, False, -jvp(equation.outputs, inputs, chosen, tangents)[0], inputs)]
    graph = equation.at(inputs, chosen)
    return [graph.solve(-graph.push(chosen, tangents), transposed=False)]


def _tracked_solve(equation: Equation, transposed: bool, rhs: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """A^-1 b or A^-T b, differentiable in b and in the point at which A is taken."""

    def residual(solution: Tensor, rhs: Tensor, *inputs: Tensor) -> Tensor:
        return (vjp if transposed else jvp)(equation.outputs, inputs, [0], [solution])[0] - rhs

    with torch.no_grad():
        solution = equation.at(inputs, []).solve(rhs.detach(), transposed)
    # The linear solver has vouched for this root, and any damping it adds is not part of `residual`.
    return attach(Equation(residual, replace(equation.settings, tolerance=math.inf)), solution, rhs, *inputs)
