"""The response of a whole model: how its best weights would shift if the knobs did."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .hyper_weight import HyperWeight
from .objective import Pieces
from .shards import piece

# The response may hold this many numbers, or half as many as the trainable weights if that is more.
_BUDGET = 2**23
_NEVER_THINNED = 2**14

_OUTPUTS_ON_AXIS_1 = (
    nn.Embedding,
    nn.EmbeddingBag,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


def _output_axis(layer: nn.Module, weight: Tensor) -> int:
    # GPT-2's "Conv1D" is a linear layer with a transposed weight.
    transposed = isinstance(layer, _OUTPUTS_ON_AXIS_1) or type(layer).__name__ == "Conv1D"
    return 1 if transposed and weight.dim() > 1 else 0


class Response:
    """A `HyperWeight` for each trainable weight. Nothing is registered on the model."""

    def __init__(self, model: nn.Module, families: Sequence[str], *, averaged: bool) -> None:
        self._model = model
        self._families = torch.tensor([[float(a == b) for b in dict.fromkeys(families)] for a in families])
        self._averaged = averaged
        self.layers: dict[str, HyperWeight] = {}
        self.weights()

    def weights(self) -> dict[str, Tensor]:
        """The weights that train now, by name. Those unfrozen since the last call get a response."""
        weights: dict[str, Tensor] = {
            name: weight
            for name, weight in self._model.named_parameters()
            if weight.requires_grad and weight.is_floating_point() and weight.numel()
        }
        if new := [name for name in weights if name not in self.layers]:
            total = sum(weight.numel() for weight in weights.values())
            copies = 1 + self._families.shape[1] * (2 if self._averaged else 1)
            stride = math.ceil(copies * total / max(_BUDGET, total / 2))
            for name in new:
                large = weights[name].dim() > 1 and weights[name].numel() > _NEVER_THINNED
                self._add(name, stride if large else 1)
        return weights

    @property
    def shards(self) -> int | None:
        """Among how many processes each weight is shared out, if it is."""
        rows = next(iter(self.layers.values())).rows
        return None if rows is None else rows.shards

    def parts(self) -> Pieces[str]:
        """Views of what responds in the weights that train now."""
        parts = {name: self.layers[name].part(weight) for name, weight in self.weights().items()}
        return Pieces(parts, {name: self.layers[name].stride for name in parts})

    def shift(self, offset: Tensor) -> dict[str, Tensor]:
        """D(offset) for this process's rows of each weight, as hypergradients see it."""
        shifts = {name: torch.zeros_like(piece(weight)) for name, weight in self.weights().items()}
        for name, shift in shifts.items():
            self.layers[name].add_shift(self.layers[name].part(shift), offset, averaged=True)
        return shifts

    def sent(self, numbers: Tensor) -> Tensor:
        """`numbers` as the layers take them. The copy does not wait for the device."""
        return numbers.to(next(iter(self.layers.values())).gates, non_blocking=True)

    def add_shift(self, parts: Mapping[str, Tensor], offset: Tensor) -> None:
        offset = self.sent(offset)
        for name, part in parts.items():
            self.layers[name].add_shift(part, offset)

    def state_dict(self) -> dict[str, Any]:
        return {name: layer.state_dict() for name, layer in self.layers.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, stored in state.items():
            self._add(name, stored["stride"])
            self.layers[name].load_state_dict(stored)

    def _add(self, name: str, stride: int) -> None:
        weight = self._model.get_parameter(name)
        axis = _output_axis(self._model.get_submodule(name.rpartition(".")[0]), weight)
        self.layers[name] = HyperWeight(weight, axis, self._families, stride, self._averaged)
