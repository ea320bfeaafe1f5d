"""What every linear solver takes and returns, and the loop that measures its true residual."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Matvec = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class SolveResult:
    """The outcome of solving (A + damping I) x = b. A solver that falls short says so here."""

    solution: Tensor
    residual: float  # ||b - (A + damping I) x|| / ||b||, measured at the returned x; 0 when b = 0.
    steps: int
    converged: bool


LinearSolver = Callable[[Matvec, Tensor], SolveResult]


class Correction(NamedTuple):
    """One run of a method on A d = r, from d = 0."""

    change: Tensor
    steps: int
    stuck: bool = False  # The method does not suit this matrix, so a restart would not help.


# Takes the product, the residual, the residual norm to stop at, and the most steps to take.
Cycle = Callable[[Matvec, Tensor, float, int], Correction]


def norm(vector: Tensor) -> float:
    return torch.linalg.vector_norm(vector).item()


def dot(left: Tensor, right: Tensor) -> float:
    return torch.dot(left, right).item()


def require_count(name: str, count: int | None) -> None:
    if count is not None and (not isinstance(count, int) or count < 1):
        raise ValueError(f"{name} must be a positive integer, not {count!r}.")


def transpose(matvec: Matvec, like: Tensor) -> Matvec:
    """Return u -> A^T u, by differentiating v -> A v. All its products share one graph."""
    with torch.enable_grad():
        probe = torch.zeros_like(like, requires_grad=True)
        image = matvec(probe)
    if not image.requires_grad:
        raise ValueError(
            "The transpose of `matvec` is found by autograd, but its result does not depend on its "
            "argument in a way autograd can see. Write it in torch, or use gmres, which needs no transpose."
        )

    def product(vector: Tensor) -> Tensor:
        return torch.autograd.grad(
            image, probe, vector, retain_graph=True, create_graph=vector.requires_grad, materialize_grads=True
        )[0]

    return product


class LinearSystem:
    """(A + damping I) x = b, with its options checked and their defaults filled in."""

    def __init__(
        self, matvec: Matvec, rhs: Tensor, rtol: float | None, max_steps: int | None, damping: float
    ) -> None:
        if not isinstance(rhs, Tensor) or rhs.ndim != 1 or not rhs.is_floating_point():
            found = f"{rhs.dtype} of shape {tuple(rhs.shape)}" if isinstance(rhs, Tensor) else type(rhs)
            raise ValueError(f"rhs must be a flat floating-point tensor, not {found}. Flatten or cast it.")
        for name, value in (("rtol", rtol), ("damping", damping)):
            if value is not None and not 0 <= value < math.inf:
                raise ValueError(f"{name} must be a finite number, 0 or more, not {value!r}.")
        require_count("max_steps", max_steps)
        self.matvec, self.rhs, self.damping = matvec, rhs.detach(), damping
        self.rtol = (1e-9 if rhs.dtype == torch.float64 else 1e-4) if rtol is None else rtol
        self.max_steps = max_steps or 2000

    def product(self, vector: Tensor, matvec: Matvec | None = None) -> Tensor:
        """(A + damping I) v. Another `matvec` stands in for A."""
        image = (matvec or self.matvec)(vector)
        if image.shape != vector.shape or image.dtype != vector.dtype:
            raise ValueError(
                f"matvec turned {vector.dtype} of shape {tuple(vector.shape)} into {image.dtype} of shape "
                f"{tuple(image.shape)}. The system must be square, and in the dtype of rhs."
            )
        if image.requires_grad:
            image = image.detach()  # Otherwise the iterates would grow a graph, step by step.
        return torch.add(image, vector, alpha=self.damping) if self.damping else image

    def solve(self, *cycles: Cycle, restart: bool = True) -> SolveResult:
        """Run each method in turn, until the true residual is small enough or the steps are spent.

        A method's own estimate of the residual drifts from the truth by rounding. So it is restarted
        from the true residual for as long as that helps. The next method then starts from the better
        of where this one began and ended.
        """
        largest = self.rhs.abs().max().item() if len(self.rhs) else 0.0
        if largest == 0:
            return SolveResult(torch.zeros_like(self.rhs), 0.0, 0, True)
        if not math.isfinite(largest):
            return SolveResult(torch.full_like(self.rhs, math.nan), math.nan, 0, False)
        # Gradients can be so small or large that their squares leave the range of the dtype.
        rhs = self.rhs / largest
        size = rhs_size = norm(rhs)
        target = self.rtol * rhs_size
        solution, residual, steps, waiting = torch.zeros_like(rhs), rhs, 0, list(cycles)
        while waiting and size > target and steps < self.max_steps:
            correction = waiting[0](self.product, residual, target, self.max_steps - steps)
            candidate = solution + correction.change
            new_residual = rhs - self.product(candidate)
            new_size = norm(new_residual)
            # A truncated run is kept even if its residual is larger: CG lowers the error, not the residual.
            truncated = steps == 0 and (len(waiting) == 1 or correction.steps >= self.max_steps)
            steps += correction.steps
            if correction.stuck or not restart or not new_size < 0.999 * size:
                waiting.pop(0)
            if new_size < size or truncated:
                solution, residual, size = candidate, new_residual, new_size
        return SolveResult(solution * largest, size / rhs_size, steps, size <= target)
