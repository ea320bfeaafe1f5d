"""Passes knobs on to the workers of the training loader."""

import gc
import multiprocessing
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch.utils.data import get_worker_info

from ..errors import SetupError, refuse
from ..knobs.knob import Knob
from .batches import is_indexed
from .training_data import changed


def _holds(roots: list[object], wanted: object) -> bool:
    """Whether a pickle of `roots` would contain it. Classes, functions and modules travel by name."""
    seen: set[int] = set()
    while roots:
        roots = [each for each in roots if not isinstance(each, type | FunctionType | ModuleType)]
        new = {id(each): each for each in roots if id(each) not in seen}
        if id(wanted) in new:
            return True
        seen |= new.keys()
        roots = gc.get_referents(*new.values())
    return False


def _travels(target: object, loader: Any) -> bool:
    """Whether an unpickled knob sets what a worker reads, and not a copy that only the knob has."""
    if isinstance(target, partial):
        parts = [target.func, *target.args, *target.keywords.values()]
        return all(
            part is setattr or isinstance(part, str | float | int) or _travels(part, loader) for part in parts
        )
    if isinstance(target, MethodType):
        return _travels(target.__self__, loader)
    if isinstance(target, type | FunctionType):
        return "<" not in target.__qualname__
    return _holds([loader.dataset, loader.collate_fn, loader.worker_init_fn], target)


class _AfterSync:
    def __init__(self, link: WorkerLink, function: Callable[[Any], Any] | None) -> None:
        self._link, self._function = link, function

    def __call__(self, argument: Any) -> Any:
        # Side passes load batches in the main process, at strengths of their own.
        if get_worker_info() is not None:
            self._link.receive()
        return None if self._function is None else self._function(argument)


class WorkerLink:
    """Loader workers hold their own copy of the dataset, so they read its knobs from shared memory.

    A worker does so when it starts and after each batch. It gets the knobs together with the dataset,
    whether by fork or by pickle, so they refer to its copy.
    """

    def __init__(self, knobs: Sequence[Knob]) -> None:
        self._knobs = knobs
        self._values = torch.zeros(len(knobs), dtype=torch.float64).share_memory_()
        self.send()

    def send(self) -> None:
        self._values.copy_(torch.tensor([knob.get() for knob in self._knobs], dtype=torch.float64))

    def receive(self) -> None:
        for knob, value in zip(self._knobs, self._values.tolist(), strict=True):
            knob.set(value)

    def connect(self, loader: Any) -> Any:
        if not is_indexed(loader):
            raise SetupError(
                "A Knob with in_dataset=True needs one DataLoader over a map-style dataset for training, so "
                "that a batch can be loaded twice; otherwise apply that transform in training_step"
            )
        if not loader.num_workers:
            return loader
        context = loader.multiprocessing_context or multiprocessing
        # Asking for the default would fix it, and a later `set_start_method` would then fail.
        method = context.get_start_method(allow_none=True)
        refuse(
            "Workers that are not forked cannot follow a knob; keep its value in an attribute of the dataset "
            "or its transform, or pass multiprocessing_context='fork' to the DataLoader",
            [
                f"{knob.name} is set through a global, a local function or another object outside the dataset"
                for knob in self._knobs
                if method != "fork" and not _travels(knob.target, loader)
            ],
        )
        collate, start = _AfterSync(self, loader.collate_fn), _AfterSync(self, loader.worker_init_fn)
        return changed(loader, collate_fn=collate, worker_init_fn=start)
