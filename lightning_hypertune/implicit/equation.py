"""An equation F(x, theta) = 0 in a flat x, its linearisation, and the checks that guard a derivative."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from .autodiff import clock, gradients, older_leaf, pull_graph, pusher, variables
from .captured import Watch, refuse_captured
from .linear_system import LinearSolver, SolveResult, dot, norm


class ConvergenceError(RuntimeError):
    """A derivative cannot be trusted: the point is no solution, or the linear solve fell short."""


class ConvergenceWarning(RuntimeWarning):
    """What `on_failure="warn"` gives in place of a `ConvergenceError`."""


@dataclass(frozen=True)
class Settings:
    linear_solver: LinearSolver
    tolerance: float
    on_failure: Literal["raise", "warn"]
    either_sign: bool  # F and -F have the same roots, and the user may have written either.

    def __post_init__(self) -> None:
        if not callable(self.linear_solver):
            raise TypeError(
                f"linear_solver must be a function such as gmres or partial(gmres, rtol=1e-6), "
                f"not {self.linear_solver!r}."
            )
        if not self.tolerance > 0:
            raise ValueError(f"tolerance must be positive, not {self.tolerance!r}.")
        if self.on_failure not in ("raise", "warn"):
            raise ValueError(f"on_failure must be 'raise' or 'warn', not {self.on_failure!r}.")

    def fail(self, message: str) -> None:
        if self.on_failure == "raise":
            raise ConvergenceError(message)
        warnings.warn(message, ConvergenceWarning, stacklevel=2)


class Equation:
    """One call's F, which takes x and then the parameters. These `inputs` are numbered from x, 0."""

    def __init__(
        self, residual: Callable[..., Tensor], settings: Settings, watch: Watch | None = None
    ) -> None:
        self.residual, self.settings, self.watch = residual, settings, watch
        self.mapped = False  # Under vmap, one equation stands for many points.
        self.kept: Linearisation | None = None

    def outputs(self, *inputs: Tensor) -> list[Tensor]:
        return [self.residual(*inputs)]

    def at(self, inputs: Sequence[Tensor], chosen: Sequence[int]) -> Linearisation:
        """The graph of F in x and the chosen parameters. It is built once, and then kept."""
        if self.mapped or self.kept is None or not set(chosen) <= set(self.kept.chosen):
            self.kept = Linearisation(self, inputs, chosen)
        return self.kept


class Linearisation:
    """One graph of F at a point, for all products with A = dF/dx and B = dF/dtheta."""

    def __init__(self, equation: Equation, inputs: Sequence[Tensor], chosen: Sequence[int]) -> None:
        self.settings, self.chosen = equation.settings, chosen
        start = next(clock)
        self.inputs = variables([tensor.detach() for tensor in inputs], [0, *chosen], tracking=False)
        with torch.enable_grad(), equation.watch or nullcontext():
            self.value = equation.residual(*self.inputs)
        if (leaf := older_leaf(self.value, start)) is not None:
            refuse_captured(leaf)

    def pull(self, chosen: Sequence[int], cotangent: Tensor) -> list[Tensor]:
        return gradients([self.value], [self.inputs[index] for index in chosen], [cotangent])

    def push(self, chosen: Sequence[int], tangents: Sequence[Tensor]) -> Tensor:
        return pusher([self.value], [self.inputs[index] for index in chosen])(tangents)[0]

    @cached_property
    def _push_unknown(self) -> Callable[[Sequence[Tensor]], list[Tensor]]:
        return pusher([self.value], self.inputs[:1])

    def product(self, vector: Tensor, transposed: bool) -> Tensor:
        """A v or A^T v. It is differentiable in v, for solvers that need the other of the two."""
        tracking = vector.requires_grad
        if transposed:
            return (pull_graph if tracking else gradients)([self.value], self.inputs[:1], [vector])[0]
        with torch.set_grad_enabled(tracking):
            return self._push_unknown([vector])[0]

    @cached_property
    def sign(self) -> float:
        """Check that x is a root, and return the sign that makes a definite A positive. One product.

        The distance to the root is about ||A^-1 F||, which is at least ||F||^2 / ||A^T F||. Unlike ||F||,
        that does not depend on the units of F.
        """
        x, value = self.inputs[0].detach(), self.value.detach()
        size = norm(value.cpu().double())  # In float32, the squares of small units would round to 0.
        probe = value / size if size else torch.linspace(1, 2, len(x), dtype=x.dtype, device=x.device)
        image = self.product(probe, transposed=True)
        slope, tolerance = norm(image), self.settings.tolerance
        distance = size and (size / slope if slope else math.inf)
        if tolerance < math.inf and not distance <= tolerance * (norm(x) + tolerance):
            self.settings.fail(
                f"The solver's result does not meet its condition: the residual is {size:.3g}, which puts it "
                f"{distance:.3g} or more from a solution, and its own norm is {norm(x):.3g}. Solve more "
                "accurately, and check that the solver and the condition describe the same problem (a "
                "mapping T(x) = x needs custom_fixed_point). To accept a rougher point, raise `tolerance` "
                f"from {tolerance:g}."
            )
        return -1.0 if self.settings.either_sign and dot(probe, image) < 0 else 1.0

    def solve(self, rhs: Tensor, transposed: bool) -> Tensor:
        """A^-1 b or A^-T b."""
        flip = self.sign < 0

        def matvec(vector: Tensor) -> Tensor:
            image = self.product(vector, transposed)
            return -image if flip else image

        result = self.settings.linear_solver(matvec, -rhs if flip else rhs)
        if not isinstance(result, SolveResult):
            raise TypeError(f"linear_solver must return a SolveResult, not {type(result).__name__}.")
        if not result.converged:
            if not rhs.isfinite().all():
                return torch.full_like(
                    rhs, math.nan
                )  # It came from upstream, where a loss scaler expects it.
            self.settings.fail(
                f"The linear solve for an implicit derivative stopped at a relative residual of "
                f"{result.residual:.3g} after {result.steps} steps in {rhs.dtype}. The system is singular or "
                "ill-conditioned, or does not suit the solver. Use float64, or change `damping`, `max_steps` "
                "or `rtol`, as in linear_solver=functools.partial(auto_solve, damping=1e-6)."
            )
        return result.solution
