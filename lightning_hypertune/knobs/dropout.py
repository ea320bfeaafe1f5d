"""Dropout rates that layers hold as attributes."""

import re
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .knob import Knob

HIGHEST_RATE = 0.9
_LARGEST_LOOKED_UP = 2**18
_WINDOWS = 2**15
_CPU = torch.device("cpu")

# For each plain dropout layer, how many trailing dimensions share one draw.
_SHARED_DIMENSIONS = {nn.Dropout: 0, nn.Dropout1d: 1, nn.Dropout2d: 2, nn.Dropout3d: 3}
DROPOUT_LAYERS = (*_SHARED_DIMENSIONS, nn.AlphaDropout, nn.FeatureAlphaDropout)
_RATE_NAME = re.compile(r"dropout|pdrop|p_drop|drop_?(prob|rate|path|p$)|_drop$", re.IGNORECASE)
_ON_ATTENTION = re.compile(r"(attn|attention)_?(probs_)?p?drop", re.IGNORECASE)
_UNQUALIFIED = re.compile(r"drop(out)?(_p|_prob|_rate)?")
# An attention weight is one of many that are averaged, so dropping it costs little. See docs/method.md.
_ATTENTION_BEND = 3.0


def for_attention(knob: Knob) -> Knob:
    """Make a rate that drops attention weights move further than the model's other rates."""
    knob.scale = replace(knob.scale, bend=_ATTENTION_BEND)
    return knob


def _drops_attention(model: nn.Module, path: str) -> bool:
    """Judged by the name of the layer or attribute at `path`, and by the class that holds it."""
    owner, _, name = path.rpartition(".")
    in_attention = type(model.get_submodule(owner)).__name__.endswith(("Attention", "Attn"))
    return bool(_ON_ATTENTION.search(name) or (in_attention and _UNQUALIFIED.fullmatch(name)))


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
            on_attention = isinstance(layer, nn.MultiheadAttention) or _drops_attention(model, name)
            knobs.append(for_attention(knob) if on_attention else knob)
    return knobs


@cache
def _noise() -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.rand(_LARGEST_LOOKED_UP + _WINDOWS, generator=generator, dtype=torch.float32, device=_CPU)


@lru_cache(maxsize=16)
def _masks(rate: float, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """(_WINDOWS, *shape), as views of one table. Rates change once a round, so most steps find it made."""
    strides = [shape[axis + 1 :].numel() for axis in range(len(shape))]
    with torch.inference_mode(False):
        table = _noise()[: shape.numel() + _WINDOWS].ge(rate).to(dtype).mul_(1 / (1 - rate))
        return table.as_strided((_WINDOWS, *shape), (1, *strides))


def drop(input: Tensor, rate: float, inplace: bool = False) -> Tensor:
    """`F.dropout` in train mode, but several times faster on the CPU, where drawing is most of the cost.

    A small input takes its mask from a random place in a fixed table. Each element still gets a fresh
    draw in each call, independent of the other elements'.
    """
    if not input.is_cpu or input.is_nested:
        return functional.dropout(input, rate, inplace=inplace)
    shape = input.shape
    if shape.numel() > _LARGEST_LOOKED_UP:
        kept = torch.rand(shape, dtype=torch.float32, device=_CPU).ge_(rate)
        mask = kept.to(input.dtype).mul_(1 / (1 - rate))
    else:
        mask = _masks(rate, shape, input.dtype)[int(torch.randint(_WINDOWS, (), device=_CPU))]
    return input.mul_(mask) if inplace else input * mask


class _Swapped(nn.Dropout):
    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle made during the fit has the layer's own class."""
        state = dict(vars(self))
        shared, rate = state.pop("shared_dimensions", 0), state.pop("rate", self.p)
        kind = next(kind for kind, dimensions in _SHARED_DIMENSIONS.items() if dimensions == shared)
        return kind, (), state | {"p": float(rate)}


class _FastDropout(_Swapped):
    """Keeps a model whose rates rise from 0 from paying for torch's dropout."""

    def forward(self, input: Tensor) -> Tensor:
        return drop(input, self.p, self.inplace) if self.training and self.p else input


class _TensorRateDropout(_Swapped):
    """Inside `torch.compile`, each new float would compile the model again. A tensor's value does not."""

    rate: Tensor
    shared_dimensions: int

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return input
        drawn = input.dim() - self.shared_dimensions
        draw = torch.rand(*input.shape[:drawn], *[1] * self.shared_dimensions, device=input.device)
        mask = ((draw >= self.rate) / (1 - self.rate)).to(input.dtype)
        return input.mul_(mask) if self.inplace else input * mask


class SwappedDropout:
    """Sets a dropout layer's rate. Away from the author's rate, the layer has a class made for tuning."""

    def __init__(self, layer: Any, device: torch.device, *, compiled: bool) -> None:
        self._layer = layer
        self._class = type(layer)
        self._authored = self._value = layer.p
        self._rate = torch.zeros((), device=device) if compiled else None
        if compiled:
            vars(layer).update(rate=self._rate, shared_dimensions=_SHARED_DIMENSIONS[self._class])

    @staticmethod
    def supports(layer: nn.Module | None, *, compiled: bool) -> bool:
        return type(layer) in (_SHARED_DIMENSIONS if compiled else [nn.Dropout])

    @property
    def p(self) -> float:
        return self._layer.p if self._rate is None else self._value

    @p.setter
    def p(self, value: float) -> None:
        if self._rate is None:
            self._layer.p = value
        else:
            self._value = value
            self._rate.fill_(value)
        swapped = _FastDropout if self._rate is None else _TensorRateDropout
        self._layer.__class__ = self._class if value == self._authored else swapped

    def restore(self) -> None:
        """Give the layer back its class, with the tuned rate."""
        self._layer.__class__ = self._class
        if self._rate is not None:
            self._layer.p = self._value
            del self._layer.rate, self._layer.shared_dimensions
