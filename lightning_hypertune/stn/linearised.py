"""Delta-STN's exact linearisation: the network's output to first order in a shift of its weights."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

from ..kernels import twice_differentiable


def collapse(dual: Tensor) -> Tensor:
    """value + tangent, as an ordinary tensor."""
    value, tangent = forward_ad.unpack_dual(dual)
    return value if tangent is None else value + tangent


def output_layer(model: nn.Module, run_step: Callable[[], object]) -> nn.Module | None:
    """The last layer with weights to finish in a step. What follows it counts as the loss."""
    finished: list[nn.Module] = []
    with ExitStack() as hooks:
        for layer in model.modules():
            if layer is not model and list(layer.parameters(recurse=False)):
                hooks.enter_context(layer.register_forward_hook(lambda done, *_: finished.append(done)))
        run_step()
    return finished[-1] if finished else None


@contextmanager
def forward_mode() -> Iterator[None]:
    """Forward-mode differentiation, on the kernels that support it."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(twice_differentiable())
        stack.enter_context(torch.autograd.graph.allow_mutation_on_saved_tensors())
        stack.enter_context(forward_ad.dual_level())
        yield


@contextmanager
def linearised_up_to(layer: nn.Module, model: nn.Module, shifted: Mapping[int, Tensor]) -> Iterator[None]:
    """Turn `layer`'s dual output into f(W) + f'(W) D, so that the loss itself is not linearised.

    The model holds dual weights; `shifted` maps the `id` of each to W + D, which is what a penalty or a
    tied decoder after that layer gets. The caller restores the model's parameters.
    """

    def finish(layer: nn.Module, args: Any, output: Any) -> Any:
        for module in model.modules():
            for name, weight in module._parameters.items():
                module._parameters[name] = shifted.get(id(weight), weight)  # type: ignore[assignment]
        return tree_map_only(Tensor, collapse, output)

    with layer.register_forward_hook(finish, prepend=True):
        yield
