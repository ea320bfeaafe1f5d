"""Differentiate through any solver, from the condition that its solution meets."""

from .conditions import (
    block_coordinate,
    kkt,
    mirror_descent,
    newton,
    projected_gradient,
    proximal_gradient,
    stationary,
)
from .equation import ConvergenceError, ConvergenceWarning
from .influence import Influence, influence
from .linear_system import LinearSolver, SolveResult
from .proximal import (
    project_ball,
    project_box,
    project_l1_ball,
    project_simplex,
    prox_elastic_net,
    prox_group_lasso,
    prox_l1,
)
from .root import custom_fixed_point, custom_root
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
    "ConvergenceError",
    "ConvergenceWarning",
    "Influence",
    "LinearSolver",
    "SolveResult",
    "auto_solve",
    "bicgstab",
    "block_coordinate",
    "conjugate_gradient",
    "custom_fixed_point",
    "custom_root",
    "direct",
    "gmres",
    "influence",
    "kkt",
    "lissa",
    "mirror_descent",
    "neumann",
    "newton",
    "normal_cg",
    "project_ball",
    "project_box",
    "project_l1_ball",
    "project_simplex",
    "projected_gradient",
    "prox_elastic_net",
    "prox_group_lasso",
    "prox_l1",
    "proximal_gradient",
    "spectral_radius",
    "stationary",
]
