"""Under `ddp_spawn` and its relatives the fit runs on copies of a callback. This brings its results home."""

import os
import tempfile
import uuid
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn

from ..knobs.added_dropout import layers_of
from ..knobs.augment import Augment
from ..knobs.dropout import find_dropout
from ..knobs.knob import Knob
from . import internals

_BY_ADDRESS: WeakValueDictionary[str, SpawnableCallback] = WeakValueDictionary()


class SpawnableCallback(Callback):
    """A copy in a child process shares the original's address, and can send it its state."""

    def __init__(self, own_knobs: Sequence[Knob]) -> None:
        self._own_knobs = list(own_knobs)
        self._address = uuid.uuid4().hex
        _BY_ADDRESS[self._address] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A copy beside the original is a callback of its own.
        if self._address in _BY_ADDRESS:
            self._address = uuid.uuid4().hex
        _BY_ADDRESS[self._address] = self

    def _own_tensors(self) -> list[Tensor]:
        """The tensors that the user's knobs write to."""
        return [held for knob in self._own_knobs if isinstance(held := knob._held(), Tensor)]

    def _stop_sharing(self, trainer: Trainer) -> None:
        """Pickling gives all ranks one memory for a tensor. Lightning undoes that for weights and buffers."""
        for tensor in self._own_tensors() if internals.spawns(trainer) else ():
            tensor.data = tensor.data.clone()

    def _report_to_parent(self, trainer: Trainer) -> None:
        internals.send_to_parent(trainer, self._address, lambda: self._pack(trainer.lightning_module))

    def _settings(self, module: nn.Module) -> dict[str, Any]:
        """What a fit leaves in the model and in the user's knobs, and no `state_dict` is sure to hold."""
        return {
            "rates": {knob.name: knob.get() for knob in find_dropout(module)},
            "strengths": {path: layer.strengths for path, layer in layers_of(module, Augment).items()},
            "values": [knob.get() for knob in self._own_knobs],
            "tensors": self._own_tensors(),
        }

    @torch.no_grad()
    def _take_settings(self, module: nn.Module, settings: dict[str, Any]) -> None:
        rates = [(knob, settings["rates"].get(knob.name, knob.get())) for knob in find_dropout(module)]
        for knob, value in (*rates, *zip(self._own_knobs, settings["values"], strict=True)):
            if value != knob.get():
                knob.set(value)
        for path, layer in layers_of(module, Augment).items():
            layer.strengths.update(settings["strengths"].get(path, {}))
        for tensor, tuned in zip(self._own_tensors(), settings["tensors"], strict=True):
            tensor.copy_(tuned)

    def _pack(self, module: nn.Module) -> _Parcel:
        # Lightning puts the module's `log` methods on every callback.
        public = {k: v for k, v in vars(self).items() if not k.startswith("_") and not callable(v)}
        # The parent reads its pipe only once the children have ended, so a full pipe would block for ever.
        handle, path = tempfile.mkstemp(suffix=".pt")
        with os.fdopen(handle, "wb") as file:
            torch.save((public, self.state_dict(), self._settings(module)), file)
        return _Parcel(self._address, path)


class _Parcel:
    """Lightning calls no hook in the parent, so unpickling this is what delivers it."""

    def __init__(self, address: str, path: str) -> None:
        self._arguments = address, path

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._arguments


def _deliver(address: str, path: str) -> None:
    try:
        # A callback that the module makes in configure_callbacks has no original.
        if (callback := _BY_ADDRESS.get(address)) is not None:
            public, state, settings = torch.load(path, map_location="cpu", weights_only=False)
            vars(callback).update(public)
            callback.load_state_dict(state)
            if (module := internals.waiting_module()) is not None:
                callback._take_settings(module, settings)
    finally:
        os.remove(path)
