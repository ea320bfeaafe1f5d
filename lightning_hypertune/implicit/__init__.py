"""Differentiate through any solver, from the condition that its solution meets."""

from .influence import Influence, influence
from .linear_system import LinearSolver, SolveResult
from .solvers import (
    auto_solve,
    bicgstab,
    conjugate_gradient,
    direct,
    gmres,
    lissa,
    neumann,
    normal_cg,
    spectral_radius,
)

__all__ = [
    "Influence",
    "LinearSolver",
    "SolveResult",
    "auto_solve",
    "bicgstab",
    "conjugate_gradient",
    "direct",
    "gmres",
    "influence",
    "lissa",
    "neumann",
    "normal_cg",
    "spectral_radius",
]
