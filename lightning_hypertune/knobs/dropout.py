"""Dropout rates that layers hold as attributes."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from .knob import Knob

HIGHEST_RATE = 0.9

# For each plain dropout layer, how many trailing dimensions share one draw.
_SHARED_DIMENSIONS = {nn.Dropout: 0, nn.Dropout1d: 1, nn.Dropout2d: 2, nn.Dropout3d: 3}
DROPOUT_LAYERS = (*_SHARED_DIMENSIONS, nn.AlphaDropout, nn.FeatureAlphaDropout)
_RATE_NAME = re.compile(r"dropout|pdrop|p_drop|drop_?(prob|rate|path|p$)|_drop$", re.IGNORECASE)


def find_dropout(model: nn.Module) -> list[Knob]:
    """Every attribute that looks like a dropout rate. The caller proves which ones matter."""
    knobs = []
    for path, layer in model.named_modules():
        if isinstance(layer, DROPOUT_LAYERS):
            rates = {"p": path}
        elif isinstance(layer, nn.RNNBase):
            rates = {"dropout": path} if layer.num_layers > 1 else {}
        elif isinstance(layer, nn.MultiheadAttention):
            rates = {"dropout": path}
        else:
            rates = {
                key: f"{path}.{key}".lstrip(".")
                for key, value in vars(layer).items()
                if type(value) in (float, int) and 0 <= value < 1 and _RATE_NAME.search(key)
            }
        for attribute, name in rates.items():
            high = max(HIGHEST_RATE, getattr(layer, attribute))
            knob = Knob(layer, attribute, name=f"dropout/{name}", range=(0.0, high))
            knob.layer = layer
            knobs.append(knob)
    return knobs


class _TensorRateDropout(nn.Dropout):
    rate: Tensor
    shared_dimensions: int

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return input
        drawn = input.dim() - self.shared_dimensions
        draw = torch.rand(*input.shape[:drawn], *[1] * self.shared_dimensions, device=input.device)
        return input * ((draw >= self.rate) / (1 - self.rate)).to(input.dtype)


class CompiledDropout:
    """Sets a dropout layer inside `torch.compile`, where each new float would compile the model again.

    Away from the author's rate the layer's class is swapped for one that reads the rate from a tensor.
    """

    def __init__(self, layer: Any, device: torch.device) -> None:
        self._layer = layer
        self._class = type(layer)
        self._value = layer.p
        self._rate = torch.zeros((), device=device)

    @staticmethod
    def supports(layer: nn.Module | None) -> bool:
        return type(layer) in _SHARED_DIMENSIONS

    @property
    def p(self) -> float:
        return self._value

    @p.setter
    def p(self, value: float) -> None:
        self._value = value
        self._rate.fill_(value)
        self._layer.__class__ = self._class if value == self._layer.p else _TensorRateDropout
        vars(self._layer).update(rate=self._rate, shared_dimensions=_SHARED_DIMENSIONS[self._class])

    def restore(self) -> None:
        """Give the layer back its class, with the tuned rate."""
        self._layer.__class__ = self._class
        self._layer.p = self._value
        for added in ("rate", "shared_dimensions"):
            vars(self._layer).pop(added, None)
