"""Jacobian products by ordinary reverse-mode autograd. They are differentiable when grad mode is on."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import _engine_run_backward

Function = Callable[..., Sequence[Tensor]]

clock = itertools.count()


def new_leaf(tensor: Tensor) -> Tensor:
    """A leaf to differentiate by, stamped with the `clock` to tell it from tensors that were captured."""
    leaf = tensor.detach().requires_grad_()
    leaf.hypertune_stamp = next(clock)  # type: ignore[attr-defined]
    return leaf


def variables(tensors: Sequence[Tensor], chosen: Sequence[int], *, tracking: bool) -> list[Tensor]:
    """Make the chosen tensors independent variables. If `tracking`, they keep their history."""
    result = list(tensors)
    for index in chosen:
        tensor = tensors[index]
        result[index] = tensor.view_as(tensor) if tracking and tensor.requires_grad else new_leaf(tensor)
    return result


def nodes(outputs: Sequence[Tensor], until: Sequence[Tensor] = ()) -> Iterator[Any]:
    """Each node of the graph from `outputs` back to `until`. It is an error if one has no derivative."""
    waiting: list[Any] = [output.grad_fn for output in outputs]
    seen = {None, *(tensor.grad_fn for tensor in until)}
    while waiting:
        node = waiting.pop()
        if node not in seen:
            # Autograd would pass this node by, and count the derivative behind it as zero.
            if type(node).__name__ == "Error":
                raise RuntimeError(
                    "This derivative needs the backward pass of a function marked `once_differentiable` to "
                    "be differentiated. Write that function with ordinary torch operations."
                )
            seen.add(node)
            yield node
            waiting += [parent for parent, _ in node.next_functions]


def older_leaf(value: Tensor, start: int) -> Tensor | None:
    """A leaf that `value` depends on, other than those that `new_leaf` made after the time `start`."""
    leaves = [node.variable for node in nodes([value]) if hasattr(node, "variable")]
    if value.is_leaf and value.requires_grad:
        leaves.append(value)
    return next((leaf for leaf in leaves if getattr(leaf, "hypertune_stamp", -1) < start), None)


def unit_cotangent(value: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """The 1 that starts a backward pass whose result will be differentiated again.

    A `once_differentiable` function marks its result only if its cotangent requires a gradient. Without
    the mark, `nodes` would miss it, and its curvature would count as zero.
    """
    custom = any(isinstance(node, BackwardCFunction) for node in nodes([value], inputs))
    return new_leaf(torch.ones_like(value)) if custom else torch.ones_like(value)


def gradients(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    *,
    create_graph: bool = False,
) -> list[Tensor]:
    """`torch.autograd.grad` that keeps the graph, and gives zeros for inputs that have no effect."""
    pairs = [pair for pair in zip(outputs, cotangents, strict=True) if pair[0].requires_grad]
    found: Sequence[Tensor | None] = [None] * len(inputs)
    if pairs:
        outputs, cotangents = zip(*pairs, strict=True)
        # What `torch.autograd.grad` ends in. Its own checks slow each product of a small problem.
        found = _engine_run_backward(
            outputs, cotangents, True, create_graph, tuple(inputs), True, accumulate_grad=False
        )
    return [torch.zeros_like(x) if grad is None else grad for x, grad in zip(inputs, found, strict=True)]


def pull_graph(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> list[Tensor]:
    """J^T u as a graph, checked to be differentiable."""
    pulled = gradients(outputs, inputs, cotangents, create_graph=True)
    list(nodes(pulled))
    return pulled


def pusher(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    """Return v -> J v, as the derivative of J^T u by u. Many operations have no forward-mode rule."""
    probes = [new_leaf(torch.zeros_like(output)) for output in outputs]
    pulled = pull_graph(outputs, inputs, probes)
    return lambda tangents: (pull_graph if torch.is_grad_enabled() else gradients)(pulled, probes, tangents)


def _trace(
    function: Function, inputs: Sequence[Tensor], chosen: Sequence[int]
) -> tuple[Sequence[Tensor], list[Tensor]]:
    inputs = variables(inputs, chosen, tracking=torch.is_grad_enabled())
    with torch.enable_grad():
        return function(*inputs), [inputs[index] for index in chosen]


def vjp(
    function: Function, inputs: Sequence[Tensor], chosen: Sequence[int], cotangents: Sequence[Tensor]
) -> list[Tensor]:
    """J^T u, for the Jacobian by the chosen inputs."""
    outputs, moving = _trace(function, inputs, chosen)
    return (pull_graph if torch.is_grad_enabled() else gradients)(outputs, moving, cotangents)


def jvp(
    function: Function, inputs: Sequence[Tensor], chosen: Sequence[int], tangents: Sequence[Tensor]
) -> list[Tensor]:
    """J v, for the Jacobian by the chosen inputs."""
    return pusher(*_trace(function, inputs, chosen))(tangents)
