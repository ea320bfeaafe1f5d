"""Lets user code run without leaving a trace in the model or in any random generator."""

import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

# Longer containers are restored, but their items are not looked into.
_MOST_ITEMS = 1000
# Larger tensors and arrays are not copied for each pass, unless a step is seen to write to them.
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


@cache
def _holds_state(kind: type) -> bool:
    if issubclass(kind, type | Dataset | DataLoader | Optimizer | LRScheduler | type(sys)):
        return False
    if issubclass(kind, Sampler):
        return True
    bases = [base.__module__ for base in kind.__mro__[:-1]]
    if any(
        base.startswith(("lightning.", "pytorch_lightning.", "torch.utils.", "torch._")) for base in bases
    ):
        return False
    return kind.__module__.partition(".")[0] not in _SERVICES


@contextmanager
def borrowed_randomness(device: torch.device) -> Iterator[None]:
    """Put the generators of Python, NumPy and torch back as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def reseed(seed: int, device: torch.device) -> None:
    """Seed what `borrowed_randomness` restores. `torch.manual_seed` would reach other devices too."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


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
        self._written: set[int] = set()
        self._backups: dict[int, tuple[Tensor, Tensor]] | None = None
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

    @contextmanager
    def learning_what_is_written(self) -> Iterator[None]:
        """Back up the large tensors in host memory; restore those that change, and copy them from now on."""
        self._backups = {}
        try:
            yield
        finally:
            backups, self._backups = self._backups, None
            for key, (tensor, backup) in backups.items():
                if not torch.equal(tensor.detach().cpu(), backup):
                    self._written.add(key)
                    tensor.data.copy_(backup)

    def _isolate(self, value: Any, depth: int, share: bool) -> Any:
        if id(value) in self._seen:
            return self._seen[id(value)]
        self._seen[id(value)] = result = value
        if isinstance(value, Tensor):
            result = self._tensor(value, share)
        elif isinstance(value, nn.Module):
            self._entries(vars(value), -2, share, skip=_MODULE_PLUMBING)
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
            result = value if share and value.size > _MOST_ELEMENTS else value.copy()
        elif isinstance(value, torch.Generator | np.random.RandomState):
            self._undo.append(partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._undo.append(partial(value.setstate, value.getstate()))
        elif isinstance(value, np.random.Generator):
            self._undo.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif hasattr(value, "__dict__") and _holds_state(type(value)):  # type: ignore[arg-type]
            self._entries(vars(value), depth, share)
        self._seen[id(value)] = result
        return result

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
        # Subclasses, such as lazy and quantised weights, may not survive a copy.
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            return tensor
        large = tensor.numel() > _MOST_ELEMENTS and not tensor.is_inference()
        if not (share and large) or id(tensor) in self._written:
            return tensor.detach().clone()
        if self._backups is not None and id(tensor) not in self._backups:
            self._backups[id(tensor)] = tensor, tensor.detach().to("cpu", copy=True)
        return tensor.detach()
