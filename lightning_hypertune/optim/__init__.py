"""Optimizers that need no learning rate, and meta-optimization."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .cocob import COCOB
from .controller import Controller
from .dog import DoG, LDoG
from .gpc import GPC, ConvexGPC
from .kinds import sets_its_own_rate
from .mechanic import Mechanic, MechanicScale
from .samuel import SAMUEL

if TYPE_CHECKING:
    from .packaged import DAdaptAdam, Prodigy, ScheduleFreeAdamW

__all__ = [
    "COCOB",
    "GPC",
    "SAMUEL",
    "Controller",
    "ConvexGPC",
    "DAdaptAdam",
    "DoG",
    "LDoG",
    "Mechanic",
    "MechanicScale",
    "Prodigy",
    "ScheduleFreeAdamW",
    "sets_its_own_rate",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module(".packaged", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
