"""Optimizers that need no learning rate, and meta-optimization."""

from .mechanic import MechanicScale

__all__ = ["MechanicScale"]
