"""Lets user code run without leaving a trace in the model."""

import io
import random
import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import MemberDescriptorType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from ..errors import SetupError
from .write_watch import WriteWatch

# Longer containers are restored, but their items are not looked into.
_MOST_ITEMS = 1000
# Larger tensors and arrays, buffers aside, are not copied unless a step is seen to write to them.
_MOST_ELEMENTS = 2**18
_DEEPEST = 8

_ATOMS = frozenset({int, float, bool, str, bytes, type(None), torch.dtype, torch.device})
_MODULE_PLUMBING = (frozenset(vars(nn.Module())) - {"_parameters", "_buffers", "_modules"}) | {"_trainer"}
# Objects of these packages are handles on the outside world, which cannot be rolled back.
_SERVICES = (sys.stdlib_module_names - {"types", "argparse", "collections", "__main__", "test"}) | {
    *("lightning", "pytorch_lightning", "lightning_fabric", "lightning_hypertune", "omegaconf"),
    *("wandb", "mlflow", "comet_ml", "neptune", "tensorboard", "tensorboardX", "optuna"),
    *("tqdm", "rich", "matplotlib", "pandas", "datasets", "tokenizers"),
}
_MACHINERY = ("lightning.", "pytorch_lightning.", "torch.utils.", "torch._", "torch.distributed.")


@cache
def _holds_state(kind: type) -> bool:
    if issubclass(kind, type | Dataset | DataLoader | type(sys)):
        return False
    if issubclass(kind, Sampler | LRScheduler):
        return True
    bases = [base.__module__ for base in kind.__mro__[:-1]]
    if any(base.startswith(_MACHINERY) for base in bases):
        return False
    return kind.__module__.partition(".")[0] not in _SERVICES


class _Unreadable(Iterator[Any]):
    def __next__(self) -> Any:
        raise SetupError(
            "A step reads from an iterator that the module holds, so it cannot be run twice on one batch. "
            "Return that loader from train_dataloader too, in a dict or a CombinedLoader."
        )


@cache
def _slots(kind: type) -> list[Any]:
    members = [member for base in kind.__mro__ for member in vars(base).values() if "__slots__" in vars(base)]
    return [member for member in members if isinstance(member, MemberDescriptorType)]


def _refill(container: Any, saved: Any) -> None:
    if type(container) is dict or isinstance(container, set):
        container.clear()
        container.update(saved)
    elif isinstance(container, dict):
        base = OrderedDict if isinstance(container, OrderedDict) else dict
        base.clear(container)
        for key, value in saved.items():
            base.__setitem__(container, key, value)
    else:
        container.clear()
        container.extend(saved)


class Sandbox:
    """Inside `with sandbox(model, stand_ins)`, a step can change anything that the model holds.

    Containers and objects are noted, and later refilled in place. Tensors are swapped for copies, which
    also leaves their graphs and version counters alone, and frees them from inference mode.
    """

    def __init__(self) -> None:
        self.watch = WriteWatch()
        self._undo: list[Callable[[], object]] = []
        self._seen: dict[int, Any] = {}

    @contextmanager
    def __call__(self, root: Any, stand_ins: Mapping[int, Tensor] | None = None) -> Iterator[None]:
        """`stand_ins` replace the tensors with those `id`s wherever the model refers to them."""
        outer = self._undo, self._seen
        self._undo, self._seen = [], dict(stand_ins or {})
        try:
            self._isolate(root, 0, share=True)
            yield
        finally:
            for undo in reversed(self._undo):
                undo()
            self._undo, self._seen = outer

    def protect(self, batch: Any) -> Any:
        """The batch to give a step, which may change it in place. Call it inside the sandbox."""
        return self._isolate(batch, 0, share=False)

    def _isolate(self, value: Any, depth: int, share: bool) -> Any:
        if id(value) in self._seen:
            return self._seen[id(value)]
        self._seen[id(value)] = result = value
        if isinstance(value, Tensor):
            result = self._tensor(value, share)
        elif isinstance(value, nn.Module):
            self._isolate(value._buffers, -1, share=False)
            self._entries(vars(value), -2, share, skip=_MODULE_PLUMBING)
        elif isinstance(value, Optimizer):
            self._entries(vars(value), -4, share, skip=frozenset({"state", "_strategy"}))
        elif depth > _DEEPEST:
            pass
        elif isinstance(value, dict):
            self._entries(value, depth, share)
        elif isinstance(value, list | deque | set):
            saved = list(value)
            self._undo.append(partial(_refill, value, saved))
            if not isinstance(value, set) and (items := self._items(saved, depth, share)):
                _refill(value, items)
        elif isinstance(value, tuple):
            if items := self._items(value, depth, share):
                result = tuple.__new__(type(value), items) if hasattr(value, "_fields") else tuple(items)
        elif isinstance(value, np.ndarray):
            result = value if self._is_shared(value, value.size, share) else value.copy()
        elif isinstance(value, weakref.ref) and isinstance(value(), Tensor):
            result = weakref.ref(self._isolate(value(), depth, share))
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            result = _Unreadable()
        elif isinstance(value, torch.Generator | np.random.RandomState):
            self._undo.append(partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._undo.append(partial(value.setstate, value.getstate()))
        elif isinstance(value, np.random.Generator):
            self._undo.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif _holds_state(type(value)):  # type: ignore[arg-type]
            self._object(value, depth, share)
        self._seen[id(value)] = result
        return result

    def _object(self, value: Any, depth: int, share: bool) -> None:
        if hasattr(value, "__dict__"):
            self._entries(vars(value), depth, share)
        for slot in _slots(type(value)):  # type: ignore[arg-type]
            with suppress(AttributeError):  # An empty slot.
                item = slot.__get__(value)
                slot.__set__(value, self._isolate(item, depth + 1, share))
                self._undo.append(partial(slot.__set__, value, item))

    def _entries(
        self, entries: dict[Any, Any], depth: int, share: bool, skip: frozenset[str] = frozenset()
    ) -> None:
        saved = dict(entries.items())
        self._undo.append(partial(_refill, entries, saved))
        # A module's tables of parameters, buffers and children are looked into at any length.
        if len(saved) > _MOST_ITEMS and depth >= 0:
            return
        for key, item in saved.items():
            if type(item) not in _ATOMS and key not in skip:
                stand_in = self._isolate(item, depth + 1, share)
                if stand_in is not item:
                    dict.__setitem__(entries, key, stand_in)

    def _items(self, items: Any, depth: int, share: bool) -> list[Any] | None:
        """The stand-ins for a sequence's items, or None if they need none."""
        if len(items) > _MOST_ITEMS:
            return None
        stand_ins = [
            item if type(item) in _ATOMS else self._isolate(item, depth + 1, share) for item in items
        ]
        return stand_ins if any(new is not old for new, old in zip(stand_ins, items, strict=True)) else None

    def _tensor(self, tensor: Tensor, share: bool) -> Tensor:
        # FSDP keeps its own reference to a weight, which a copy would not replace.
        if isinstance(tensor, DTensor):
            rows = tensor._local_tensor
            if not self._is_shared(rows, rows.numel(), share):
                self._undo.append(partial(rows.data.copy_, rows.detach().clone()))
            return tensor
        # Subclasses, such as lazy and quantised weights, may not survive a copy.
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            return tensor
        # FSDP has freed the memory of this gathered weight.
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            return tensor
        if tensor.is_inference() or not self._is_shared(tensor, tensor.numel(), share):
            return tensor.detach().clone()
        self._undo.append(partial(self.watch.check, tensor, tensor._version))
        return tensor.detach()

    def _is_shared(self, data: Any, size: int, share: bool) -> bool:
        if not share or size <= _MOST_ELEMENTS or id(data) in self.watch.written:
            return False
        self.watch.share(data)
        return True
