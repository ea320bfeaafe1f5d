"""Optimizers that need no learning rate, and meta-optimization."""

from .cocob import COCOB
from .controller import Controller
from .dog import DoG, LDoG
from .gpc import GPC, ConvexGPC
from .kinds import sets_its_own_rate
from .mechanic import Mechanic, MechanicScale
from .samuel import SAMUEL
lazy from .packaged import DAdaptAdam, Prodigy, ScheduleFreeAdamW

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
