"""The iterations of the Krylov methods. Each improves on d = 0 for A d = r; `solvers` wraps them.

Scalars are Python floats: on small systems the cost of a step is its count of tensor operations.
"""

import math
from operator import mul

import torch
from torch import Tensor

from .linear_system import Correction, Matvec, dot, norm

_SHORT_RUN = 10  # So few residuals stay orthogonal by themselves.


def cg_cycle(
    product: Matvec, residual: Tensor, target: float, budget: int, *, trial: bool = False
) -> Correction:
    """Conjugate gradients. As a `trial`, they also stop at the first sign that A is not symmetric.

    Rounding makes CG find the largest eigenvalues again and again, and Hessians have a few very large
    ones. So each residual is made orthogonal to the earlier ones, as many as fit in 2^21 numbers.
    """
    change, residual, direction = torch.zeros_like(residual), residual.clone(), residual
    squared = dot(residual, residual)
    eps = torch.finfo(residual.dtype).eps
    steepest, previous = 0.0, None
    kept = min(budget, 2**21 // len(residual))
    history = residual.new_empty(kept, len(residual)) if kept > _SHORT_RUN else None
    for step in range(1, budget + 1):
        if history is not None and step <= kept:
            torch.div(residual, math.sqrt(squared), out=history[step - 1])
        image = product(direction)
        curvature = dot(direction, image)
        # Curvature that is lost in rounding marks a singular matrix, and would give an enormous step.
        steepest = max(steepest, curvature / squared)
        if not eps * steepest * squared < curvature < math.inf:
            return Correction(change, step, stuck=True)
        if trial and previous is not None:
            # Successive directions are conjugate both ways round only if A is symmetric.
            last_direction, last_curvature = previous
            if abs(dot(last_direction, image)) > 1e-2 * math.sqrt(curvature * last_curvature):
                return Correction(change, step, stuck=True)
        previous = direction, curvature
        length = squared / curvature
        change.add_(direction, alpha=length)
        residual.sub_(image, alpha=length)
        if history is not None:
            known = history[:step]
            residual.addmv_(known.T, known @ residual, alpha=-1)
        squared, last_squared = dot(residual, residual), squared
        if squared <= target**2:
            break
        direction = torch.add(residual, direction, alpha=squared / last_squared)
    return Correction(change, step)


def normal_cg_cycle(
    product: Matvec, residual: Tensor, target: float, budget: int, *, transposed: Matvec
) -> Correction:
    """CG on A^T A d = A^T r, in the form (CGLS) that tracks the residual of A d = r itself."""
    change, residual = torch.zeros_like(residual), residual.clone()
    direction = transposed(residual).clone()
    squared = dot(direction, direction)
    floor = squared * torch.finfo(residual.dtype).eps ** 2
    for step in range(1, budget + 1):
        image = product(direction)
        curvature = dot(image, image)
        if not (squared > floor and 0 < curvature < math.inf):
            return Correction(change, step)
        change.add_(direction, alpha=squared / curvature)
        residual.sub_(image, alpha=squared / curvature)
        if norm(residual) <= target:
            break
        descent = transposed(residual)
        squared, last_squared = dot(descent, descent), squared
        direction = torch.add(descent, direction, alpha=squared / last_squared)
    return Correction(change, step)


def gmres_cycle(
    product: Matvec, residual: Tensor, target: float, budget: int, *, restart: int | None = None
) -> Correction:
    """Minimise ||r - A d|| over a Krylov space, which Arnoldi's process builds: A Q_k = Q_{k+1} S.

    The least residual is ||r|| / ||g||, for the g with g_0 = 1 and g^T S = 0. That takes one dot product
    a step to extend, so the small least-squares problem is solved only once, at the end.
    """
    size = len(residual)
    width = min(budget, size, restart or max(30, 2**23 // size))
    basis = residual.new_empty(width, size)
    start = length = norm(residual)
    eps = torch.finfo(residual.dtype).eps
    columns: list[list[float]] = []
    null, null_size, vector = [1.0], 1.0, residual
    for step in range(1, width + 1):
        known = basis[:step]
        image = product(torch.div(vector, length, out=basis[step - 1]))
        # One pass of classical Gram-Schmidt loses orthogonality; two do not.
        first = known @ image
        vector = torch.addmv(image, known.T, first, alpha=-1)
        second = known @ vector
        vector.addmv_(known.T, second, alpha=-1)
        column, length = (first + second).tolist(), norm(vector)
        if not math.isfinite(length):
            return Correction(torch.full_like(residual, math.nan), step, stuck=True)
        columns.append([*column, length])
        if length <= eps * math.hypot(*column):
            break
        null.append(-sum(map(mul, null, column, strict=False)) / length)
        null_size = math.hypot(null_size, null[-1])
        if start / null_size <= max(target, eps * start):
            break
    padded = [column + [0.0] * (step + 1 - len(column)) for column in columns]
    hessenberg = torch.tensor(padded, dtype=torch.float64, device="cpu").T
    first_axis = torch.eye(step + 1, 1, dtype=torch.float64, device="cpu")
    weights = torch.linalg.lstsq(hessenberg, start * first_axis, rcond=eps, driver="gelsd").solution
    return Correction(weights[:, 0].to(residual) @ basis[:step], step)


def bicgstab_cycle(product: Matvec, residual: Tensor, target: float, budget: int) -> Correction:
    """BiCGSTAB. It returns on a breakdown, so that it is restarted with a new shadow vector."""
    change, direction = torch.zeros_like(residual), residual
    # The usual shadow vector, r itself, breaks down at once if r^T A r = 0, as in saddle-point systems.
    noise = torch.randn(len(residual), generator=torch.Generator().manual_seed(0), device="cpu").to(residual)
    shadow = residual / norm(residual) + noise * (0.5 / norm(noise))
    overlap = dot(shadow, residual)
    for step in range(1, budget + 1):
        image = product(direction)
        slope = dot(shadow, image)
        if not (0 < abs(slope) < math.inf and abs(overlap / slope) < torch.finfo(residual.dtype).max):
            return Correction(change, step)
        length = overlap / slope
        change.add_(direction, alpha=length)
        half_way = torch.sub(residual, image, alpha=length)
        half_size = norm(half_way)
        if half_size <= target:
            break
        second_image = product(half_way)
        image_size = norm(second_image)
        if not 0 < image_size * half_size < math.inf:
            break
        # The weight that minimises the residual can be 0, which would end the recurrence.
        cosine = dot(second_image, half_way) / (image_size * half_size)
        weight = math.copysign(max(abs(cosine), 0.7), cosine) * half_size / image_size
        change.add_(half_way, alpha=weight)
        residual = torch.sub(half_way, second_image, alpha=weight)
        overlap, last_overlap = dot(shadow, residual), overlap
        if overlap == 0 or norm(residual) <= target:
            break
        momentum = (overlap / last_overlap) * (length / weight)
        direction = residual + momentum * torch.sub(direction, image, alpha=weight)
    return Correction(change, step)
