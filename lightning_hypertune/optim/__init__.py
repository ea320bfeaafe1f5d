"""Optimizers that need no learning rate, and meta-optimization."""

from .kinds import sets_its_own_rate
from .mechanic import MechanicScale

__all__ = ["MechanicScale", "sets_its_own_rate"]
