"""Using random generators without the run noticing."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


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


def generators_in(root: Any) -> list[Any]:
    """The generators that a dataset, its transforms or a collator hold, outside long containers."""
    found, seen, level = [], set(), [root]
    for _ in range(12):
        level = [value for value in {id(value): value for value in level}.values() if id(value) not in seen]
        seen |= {id(value) for value in level}
        found += [value for value in level if isinstance(value, _GENERATORS)]
        level = [member for value in level for member in _members(value)]
    return found


def _members(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | dict):
        return [] if len(value) > 100 else list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, type | ModuleType):
        return []
    return (
        [value.__self__] if isinstance(value, MethodType) else list(getattr(value, "__dict__", {}).values())
    )
