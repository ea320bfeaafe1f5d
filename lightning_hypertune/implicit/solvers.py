"""Matrix-free solvers of (A + damping I) x = b, given only v -> A v on flat tensors.

All are called as `solver(matvec, rhs, *, rtol, max_steps, damping)` and return a `SolveResult`. They
stop when ||b - (A + damping I) x|| <= rtol ||b||, by default 1e-9 in float64 and otherwise 1e-4, or
after `max_steps`, by default 2,000. None raises for falling short: the caller decides what that is
worth. Measuring the residual costs one product beyond those of the steps.
"""

import math
from functools import partial

import torch
from torch import Tensor

from .krylov import bicgstab_cycle, cg_cycle, gmres_cycle, normal_cg_cycle
from .linear_system import Correction, LinearSystem, Matvec, SolveResult, norm, require_count, transpose


def auto_solve(
    matvec: Matvec,
    rhs: Tensor,
    *,
    rtol: float | None = None,
    max_steps: int | None = None,
    damping: float = 0.0,
) -> SolveResult:
    """Solve any non-singular system: by CG while A acts symmetric and positive definite, then by GMRES."""
    return LinearSystem(matvec, rhs, rtol, max_steps, damping).solve(
        partial(cg_cycle, trial=True), gmres_cycle
    )


def conjugate_gradient(
    matvec: Matvec,
    rhs: Tensor,
    *,
    rtol: float | None = None,
    max_steps: int | None = None,
    damping: float = 0.0,
) -> SolveResult:
    """Solve a symmetric positive definite system, at one product a step.

    On meeting a direction d with d^T A d <= 0 it returns the iterate it had, which is 0 in the first step.
    """
    return LinearSystem(matvec, rhs, rtol, max_steps, damping).solve(cg_cycle)


def normal_cg(
    matvec: Matvec,
    rhs: Tensor,
    *,
    rtol: float | None = None,
    max_steps: int | None = None,
    damping: float = 0.0,
) -> SolveResult:
    """Solve any system by CG on A^T A x = A^T b, which squares the condition number.

    A step takes one product with A and one with A^T, which comes from differentiating `matvec`.
    """
    system = LinearSystem(matvec, rhs, rtol, max_steps, damping)
    transposed = partial(system.product, matvec=transpose(matvec, rhs))
    return system.solve(partial(normal_cg_cycle, transposed=transposed))


def gmres(
    matvec: Matvec,
    rhs: Tensor,
    *,
    rtol: float | None = None,
    max_steps: int | None = None,
    damping: float = 0.0,
    restart: int | None = None,
) -> SolveResult:
    """Solve any non-singular system, at one product a step, keeping up to `restart` vectors.

    Short restarts can stall, so the default is as many vectors as fit in 2^23 numbers, and at least 30.
    """
    require_count("restart", restart)
    return LinearSystem(matvec, rhs, rtol, max_steps, damping).solve(partial(gmres_cycle, restart=restart))


def bicgstab(
    matvec: Matvec,
    rhs: Tensor,
    *,
    rtol: float | None = None,
    max_steps: int | None = None,
    damping: float = 0.0,
) -> SolveResult:
    """Solve a non-symmetric system at two products a step, with less memory than GMRES and less surely."""
    return LinearSystem(matvec, rhs, rtol, max_steps, damping).solve(bicgstab_cycle)


def neumann(
    matvec: Matvec,
    rhs: Tensor,
    *,
    rtol: float | None = None,
    max_steps: int | None = None,
    damping: float = 0.0,
    step: float | None = None,
) -> SolveResult:
    """Sum x = step * sum_k (I - step A)^k b over k < max_steps, at one product a term in all.

    It converges if I - step A is a contraction: for positive definite A, if step < 2 / lambda_max.
    The default step is 1 / lambda_max, which takes ten more products to estimate. A series that
    diverges is cut off while it is still finite, with a residual far above 1.
    """
    return lissa(matvec, rhs, rtol=rtol, max_steps=max_steps, damping=damping, step=step)


def lissa(
    matvec: Matvec,
    rhs: Tensor,
    *,
    rtol: float | None = None,
    max_steps: int | None = None,
    damping: float = 0.0,
    step: float | None = None,
    sample: Matvec | None = None,
    repeats: int = 1,
) -> SolveResult:
    """Average `repeats` Neumann series whose products come from `sample`, each on a new minibatch.

    `sample` must be an unbiased estimate of `matvec`, which then only measures the residual. The series
    share `max_steps`. In the usual notation, step = 1 / scale, and damping = scale * that notation's damping.
    """
    system = LinearSystem(matvec, rhs, rtol, max_steps, damping)
    require_count("repeats", repeats)
    if repeats > system.max_steps:
        raise ValueError(f"{repeats} repeats cannot share max_steps={system.max_steps}. Raise max_steps.")
    if step is not None and not 0 < step < math.inf:
        raise ValueError(f"step must be a positive number, not {step!r}.")
    sampled = partial(system.product, matvec=sample)

    def cycle(_: Matvec, residual: Tensor, target: float, budget: int) -> Correction:
        length = step or 1 / (spectral_radius(sampled, residual) or 1.0)
        runs = [_series(sampled, residual, length, target, budget // repeats) for _ in range(repeats)]
        return Correction(torch.stack([run.change for run in runs]).mean(0), sum(run.steps for run in runs))

    return system.solve(cycle, restart=False)


def direct(
    matvec: Matvec,
    rhs: Tensor,
    *,
    rtol: float | None = None,
    max_steps: int | None = None,
    damping: float = 0.0,
) -> SolveResult:
    """Build the matrix from n products, in n^2 memory, and solve by LU. Further steps refine the result."""
    system = LinearSystem(matvec, rhs, rtol, max_steps, damping)
    factors: list[Tensor] = []

    def cycle(product: Matvec, residual: Tensor, target: float, budget: int) -> Correction:
        if not factors:
            axes = torch.eye(len(rhs), dtype=rhs.dtype, device=rhs.device)
            factors.extend(torch.linalg.lu_factor_ex(torch.stack([product(axis) for axis in axes], 1))[:2])
        change = torch.linalg.lu_solve(*factors, residual[:, None])[:, 0]
        return Correction(change if change.isfinite().all() else torch.zeros_like(change), 1)

    return system.solve(cycle)


def spectral_radius(matvec: Matvec, like: Tensor, *, steps: int = 10) -> float:
    """Estimate the largest |eigenvalue| by power iteration; from below, if A is symmetric.

    It starts from a fixed pseudo-random vector shaped as `like`, and leaves the global random state alone.
    """
    vector = torch.randn(like.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(like)
    size = norm(vector)
    for _ in range(steps):
        if not 0 < size < math.inf:
            break
        vector = matvec(vector / size).detach()
        size = norm(vector)
    return size


def _series(product: Matvec, rhs: Tensor, step: float, target: float, terms: int) -> Correction:
    total, limit = step * rhs, norm(rhs) / torch.finfo(rhs.dtype).eps
    for count in range(1, terms):
        residual = rhs - product(total)
        if not target < norm(residual) < limit:
            return Correction(total, count)
        total = torch.add(total, residual, alpha=step)
    return Correction(total, terms)
