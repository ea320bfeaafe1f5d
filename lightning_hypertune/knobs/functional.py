"""Knobs for arguments of function calls: `F.dropout(x, p)` and `F.cross_entropy(label_smoothing=...)`.

The functions are replaced while a training step or its backward pass runs. A `TorchFunctionMode` would
tax every other operation too, and is off while activation checkpointing recomputes a block.
"""

import inspect
import math
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .dropout import DROPOUT_LAYERS, HIGHEST_RATE, for_attention
from .knob import DropoutCall, Knob, Setting
from .likelihood import read_logits
from .pace import units_of
from .smoothing import CROSS_ENTROPY, Smoothing

HIGHEST_SMOOTHING = 0.1

_DROPOUTS = [
    getattr(functional, name)
    for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
]
_ATTENTION = functional.scaled_dot_product_attention
_CROSS_ENTROPY_ARGUMENTS = list(inspect.signature(CROSS_ENTROPY).parameters)


def in_compiled_code() -> bool:
    """Whether the caller runs inside a `torch.compile` region that was forced to run eagerly."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "compile_wrapper":
            return True
        frame = frame.f_back
    return False


def _called_by_dispatch(caller: FrameType) -> bool:
    return caller.f_code.co_name == "__torch_function__"


def _is_ordinary(tensor: Tensor) -> bool:
    """Not sharded, nested or under vmap, so that its numbers can be read."""
    return type(tensor) is Tensor and not (
        tensor.is_nested
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch._C._functorch.is_legacy_batchedtensor(tensor)
    )


def _read(sums: Tensor, input: Tensor, target: Tensor, **options: Any) -> bool:
    # The caller of an unreduced loss may mask it.
    reduced = options.get("reduction") != "none" and options.get("reduce") is not False
    if is_readable := reduced and _is_ordinary(input):
        read = read_logits(input.detach(), target, options.get("weight"), options.get("ignore_index", -100))
        sums += read.to(sums.device)
    return is_readable


@dataclass
class _Site:
    name: str
    authored: float
    rate: Setting
    layer: nn.Module | None
    compiled: bool
    on_attention: bool

    def knob(self) -> Knob:
        knob = self.rate.knob(self.name, HIGHEST_RATE, layer=self.layer)
        return for_attention(knob) if self.on_attention else knob


class _Patched:
    """The context of every step and backward pass, so it is kept cheaper than a generator."""

    def __init__(self, patches: list[Any]) -> None:
        self._patches = patches

    def __enter__(self) -> None:
        self._before = [(namespace, key, namespace[key]) for namespace, key, _, _ in self._patches]
        for namespace, key, _, wrapper in self._patches:
            namespace[key] = wrapper

    def __exit__(self, *exception: object) -> None:
        for namespace, key, function in self._before:
            namespace[key] = function


class FunctionalCalls:
    """Records the calls of one training step, then overrides the arguments of those that are tuned."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._paths = {id(layer): path for path, layer in model.named_modules()}
        self._device = device
        self._sites: dict[tuple[int, CodeType, int], _Site] = {}
        self._smoothing: Smoothing | None = None
        self.skipped: dict[str, str] = {}
        # The dropout layers that the recorded step used, though the model did not hold them before it.
        self.strays: list[Any] = []
        self._recording = False
        self._sums: Tensor | None = None
        # Whether the latest `reading` read anything.
        self.has_read = False
        self._rates_of_attributes: Collection[float] = ()
        # Those of them whose dropout passed a gradient on, in the recorded step.
        self.felt_rates: set[float] = set()
        # The recorded step's dropouts, by an attribute's rate or a site's name.
        self.dropouts: dict[float | str, DropoutCall] = {}

        wrappers = {id(function): self._wrap_dropout(function) for function in _DROPOUTS}
        wrappers[id(_ATTENTION)] = self._wrap_attention()
        wrappers[id(CROSS_ENTROPY)] = self._wrap_cross_entropy()
        # The files that define the layers may have imported the functions by name.
        files = {base.__module__ for layer in model.modules() for base in type(layer).__mro__}
        namespaces = [vars(functional), *(vars(sys.modules[file]) for file in files if file in sys.modules)]
        self._patches = [
            (namespace, key, value, wrappers[id(value)])
            for namespace in namespaces
            for key, value in list(namespace.items())
            if id(value) in wrappers
        ]
        self._for_reading: list[Any] = []

    def active(self) -> _Patched:
        return _Patched(self._patches if self._sums is None else self._patches + self._for_reading)

    @contextmanager
    def recording(self, rates_of_attributes: Collection[float]) -> Iterator[None]:
        """Note each call, except those whose rate comes from an attribute that is a knob already."""
        self._recording, self._rates_of_attributes = True, rates_of_attributes
        try:
            yield
        finally:
            self._recording = False

    @contextmanager
    def reading(self, sums: Tensor) -> Iterator[None]:
        """Add `read_logits` of each cross-entropy to `sums`. Compiled code is not read."""
        self._sums, self.has_read = sums, False
        try:
            yield
        finally:
            self._sums = None

    def knobs(self) -> list[Knob]:
        knobs = [site.knob() for site in self._sites.values()]
        if self._smoothing is not None and "label_smoothing" not in self.skipped:
            high = max(HIGHEST_SMOOTHING, min(2 * self._smoothing.authored, 0.9), self._smoothing.authored)
            knobs.append(Knob(self._smoothing, "value", name="label_smoothing", range=(0.0, high)))
        return knobs

    @property
    def has_cross_entropy(self) -> bool:
        """Whether the recorded step called it. Ask before `keep`."""
        return self._smoothing is not None

    @property
    def compiled(self) -> set[str]:
        return {site.name for site in self._sites.values() if site.compiled}

    def keep(self, names: Collection[str]) -> None:
        """Leave alone all calls but those of the knobs named."""
        self._sites = {key: site for key, site in self._sites.items() if site.name in names}
        if "label_smoothing" not in names:
            self._smoothing = None
            self._for_reading = [patch for patch in self._patches if patch[2] is CROSS_ENTROPY]
        self._patches = [
            patch
            for patch in self._patches
            if (self._smoothing if patch[2] is CROSS_ENTROPY else self._sites)
        ]

    def _wrap_dropout(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        trains_by_default = inspect.signature(function).parameters["training"].default

        def dropout(input: Tensor, p: float = 0.5, *args: Any, **kwargs: Any) -> Tensor:
            if torch.compiler.is_compiling():
                return function(input, p, *args, **kwargs)
            is_seen = self._recording and not input.is_nested
            units = units_of(function.__name__, input.shape) if is_seen else math.inf
            output = function(input, self._rate(sys._getframe(1), p, units), *args, **kwargs)
            training = args[0] if args else kwargs.get("training", trains_by_default)
            return self._watched(output, p) if training else output

        return dropout

    def _wrap_attention(self) -> Callable[..., Tensor]:
        def attention(
            query: Tensor,
            key: Tensor,
            value: Tensor,
            attn_mask: Tensor | None = None,
            dropout_p: float = 0.0,
            *args: Any,
            **kwargs: Any,
        ) -> Tensor:
            # A rate of 0 may well mean eval mode, and lets torch use faster kernels.
            if not dropout_p or torch.compiler.is_compiling():
                return _ATTENTION(query, key, value, attn_mask, dropout_p, *args, **kwargs)
            rate = self._rate(sys._getframe(1), dropout_p, math.inf, on_attention=True)
            return self._watched(_ATTENTION(query, key, value, attn_mask, rate, *args, **kwargs), dropout_p)

        return attention

    def _watched(self, output: Tensor, rate: float) -> Tensor:
        def note(gradient: Tensor | None) -> None:
            if gradient is not None and _is_ordinary(gradient) and gradient.any():
                self.felt_rates.add(rate)

        wanted = self._recording and rate in self._rates_of_attributes and output.requires_grad
        if wanted and _is_ordinary(output) and output.any():
            output.register_hook(note)
        return output

    def _rate(self, caller: FrameType, rate: float, units: float, *, on_attention: bool = False) -> float:
        if self._recording and rate in self._rates_of_attributes:
            self._note_call(rate, units)
        if caller.f_globals.get("__name__", "").startswith("torch.nn."):
            if self._recording and rate not in self._rates_of_attributes:
                self._note_stray(caller.f_locals.get("self"))
            return rate
        layer = caller.f_locals.get("self")
        if id(layer) not in self._paths:
            layer = None
        # The place in the code, not the order of calls, so that a recomputed block finds its site again.
        key = (id(layer), caller.f_code, caller.f_lasti)
        if self._recording and key not in self._sites and rate not in self._rates_of_attributes:
            prefix = f"dropout/{self._paths.get(id(layer)) or caller.f_code.co_name}:"
            number = sum(site.name.startswith(prefix) for site in self._sites.values())
            name = f"{prefix}{number}"
            self._sites[key] = _Site(
                name, rate, Setting(float(rate)), layer, in_compiled_code(), on_attention
            )
        site = self._sites.get(key)
        if self._recording and site is not None:
            self._note_call(site.name, units)
        # A caller that passes another rate than it did at first follows a schedule of its own.
        return site.rate.value if site is not None and rate == site.authored else rate

    def _note_stray(self, layer: object) -> None:
        if isinstance(layer, DROPOUT_LAYERS) and layer.training and id(layer) not in self._paths:
            self.strays.append(layer)

    def _note_call(self, key: float | str, units: float) -> None:
        first = self.dropouts.get(key, DropoutCall(len(self.dropouts), units))
        self.dropouts[key] = DropoutCall(first.place, min(first.units, units))

    def _wrap_cross_entropy(self) -> Callable[..., Tensor]:
        def cross_entropy(*args: Any, **kwargs: Any) -> Tensor:
            # Under a tracing mode the real function calls itself again, by the name that is patched.
            if not torch.compiler.is_dynamo_compiling() and _called_by_dispatch(sys._getframe(1)):
                return CROSS_ENTROPY(*args, **kwargs)
            kwargs.update(zip(_CROSS_ENTROPY_ARGUMENTS, args, strict=False))
            given = kwargs.pop("label_smoothing", 0.0)
            if not torch.compiler.is_compiling() and self._sums is not None:
                self.has_read |= _read(self._sums, **kwargs)
            if self._recording and (self._smoothing is None or given > self._smoothing.authored):
                self._smoothing = Smoothing(float(given), self._device)
            if self._recording and not given and kwargs["input"].min() < -1e3:
                self.skipped["label_smoothing"] = (
                    "some logits are masked, and would get a share of the target"
                )
            smoothing = self._smoothing
            # Of several losses, tune those that the author smooths most.
            if smoothing is None or given != smoothing.authored or not smoothing.moved:
                return CROSS_ENTROPY(**kwargs, label_smoothing=given)
            return smoothing.cross_entropy(**kwargs)

        return cross_entropy
