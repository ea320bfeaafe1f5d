"""Finds tensors whose gradient would be lost: those that a condition captures, or reads past autograd."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .autodiff import nodes
from .transforms import layers, may_be_differentiated
from .trees import tensors_in


def refuse_captured(tensor: Tensor) -> NoReturn:
    raise ValueError(
        f"The condition uses a tensor that needs a gradient but is not one of its arguments (it is, or comes "
        f"from, one of shape {tuple(tensor.shape)}). Pass it in as a parameter, or detach it. For a module, "
        "pass dict(module.named_parameters()) and use torch.func.functional_call. For a gradient "
        "inside the condition, use `stationary`, or differentiate by x itself and not by a detached copy."
    )


class Watch(TorchFunctionMode):
    """Notes the tensors that are used. Under `torch.func` and forward mode, no graph shows them."""

    def __init__(self) -> None:
        super().__init__()
        self.used: dict[int, Tensor] = {}

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (Tensor.detach, torch.detach) and tensors_in(result):
            self.used |= {id(layer): layer for x in tensors_in((args, kwargs)) for layer in layers(x)}
        return result

    def refuse_differentiated(self) -> None:
        """Call this where the solver was called, with the caller's transforms in force."""
        used, self.used = self.used, {}
        for tensor in filter(may_be_differentiated, used.values()):
            _Tripwire.apply(tensor)


class Leaks(TorchFunctionMode):
    """Notes the graph nodes behind each tensor whose value leaves autograd, as by `item()` or `float()`."""

    _EXITS = frozenset({"item", "__float__", "tolist", "numpy", "detach", "tensor", "new_tensor"})

    def __init__(self) -> None:
        super().__init__()
        self.nodes: set[Any] = set()

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", None)) in self._EXITS:
            values = tensors_in(args[1:] if name == "new_tensor" else args)
            with torch.enable_grad():
                self.nodes.update(nodes([value.view_as(value) for value in values if value.requires_grad]))
        return func(*args, **(kwargs or {}))


class _Tripwire(torch.autograd.Function):
    """Raises if any transform differentiates its input. Constants made inside a transform pass."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        if inputs[0].requires_grad:
            refuse_captured(inputs[0])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        refuse_captured(tangents[0])


@contextmanager
def explaining_escapes() -> Iterator[None]:
    """Add the remedy to torch's error about a captured tensor that has left its transform."""
    try:
        yield
    except RuntimeError as error:
        if "escaped" in str(error):
            error.add_note("The solver or condition captures a torch.func tensor. Pass it in as a parameter.")
        raise
