"""What a layer of a model receives, for screening and pretraining."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..callbacks import internals
from ..errors import SetupError


class _Reached(Exception):
    """Ends a forward pass at the layer in question."""


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


def first_examples(batches: Iterable[Any], most: int) -> list[Any]:
    """Whole batches, until they hold `most` examples. A batch is `(*inputs, target)`, or one tensor."""
    taken, count = [], 0
    for batch in batches:
        parts = [batch] if isinstance(batch, Tensor) else batch
        if isinstance(parts, Mapping) or not all(isinstance(part, Tensor) for part in parts):
            raise SetupError(
                f"A batch is a {type(batch).__name__} that is not (*inputs, target) in tensors. Pass batches "
                "of that form, whose inputs the model's forward() takes."
            )
        taken.append(tuple(parts))
        if (count := count + len(parts[0])) >= most:
            break
    if not taken:
        raise SetupError("The loader gave no batches. Give one that has some.")
    return taken


@torch.no_grad()
def inputs_of(layer: nn.Linear, model: nn.Module, batches: Iterable[Any]) -> Tensor:
    """The rows that reach `layer` when `model` runs in eval mode on each batch's inputs."""
    rows: list[Tensor] = []

    def keep(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        rows.append(arguments[0].reshape(-1, layer.in_features))
        raise _Reached

    # Many LightningModules have no forward() of their own, and call their one network.
    while not internals.defines(cast(Any, model), "forward") or type(model).forward is nn.Module.forward:
        networks = [child for child in model.children() if list(child.parameters())]
        if len(networks) != 1:
            raise SetupError(f"{type(model).__name__} has no forward(). Add one that takes a batch's inputs.")
        model = networks[0]
    with _in_eval_mode(model), layer.register_forward_pre_hook(keep):
        for batch in batches:
            with suppress(_Reached):
                inputs = (
                    x.to(layer.weight.dtype) if x.is_floating_point() else x for x in batch[:-1] or batch
                )
                model(*(x.to(layer.weight.device) for x in inputs))
    if not rows:
        raise SetupError(f"The model's forward() never calls {layer}. Name a layer that it does call.")
    return torch.cat(rows)


def linear_layer(model: nn.Module, path: str) -> nn.Linear:
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    if path not in layers:
        raise SetupError(f"{path!r} is not an nn.Linear of the model. It has: {', '.join(layers) or 'none'}.")
    return layers[path]
