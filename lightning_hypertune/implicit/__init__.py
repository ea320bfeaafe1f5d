"""Differentiate through any solver, from the condition that its solution meets."""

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
    "LinearSolver",
    "SolveResult",
    "auto_solve",
    "bicgstab",
    "conjugate_gradient",
    "direct",
    "gmres",
    "lissa",
    "neumann",
    "normal_cg",
    "spectral_radius",
]
