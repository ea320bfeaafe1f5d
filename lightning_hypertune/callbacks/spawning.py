"""Under `ddp_spawn` and its relatives the fit runs on copies of a callback. This brings its results home."""

import os
import tempfile
import uuid
from typing import Any
from weakref import WeakValueDictionary

import torch
from lightning.pytorch import Callback, Trainer

from . import internals

_BY_ADDRESS: WeakValueDictionary[str, "SpawnableCallback"] = WeakValueDictionary()


class SpawnableCallback(Callback):
    """A copy in a child process shares the original's address, and can send it its state."""

    def __init__(self) -> None:
        self._address = uuid.uuid4().hex
        _BY_ADDRESS[self._address] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A copy beside the original is a callback of its own.
        if self._address in _BY_ADDRESS:
            self._address = uuid.uuid4().hex
        _BY_ADDRESS[self._address] = self

    def _report_to_parent(self, trainer: Trainer) -> None:
        internals.send_to_parent(trainer, self._address, self._pack)

    def _pack(self) -> "_Parcel":
        # Lightning puts the module's `log` methods on every callback.
        public = {k: v for k, v in vars(self).items() if not k.startswith("_") and not callable(v)}
        # The parent reads its pipe only once the children have ended, so a full pipe would block for ever.
        handle, path = tempfile.mkstemp(suffix=".pt")
        with os.fdopen(handle, "wb") as file:
            torch.save((public, self.state_dict()), file)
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
            public, state = torch.load(path, map_location="cpu", weights_only=False)
            vars(callback).update(public)
            callback.load_state_dict(state)
    finally:
        os.remove(path)
