"""Hypergradients of a model in training, by implicit differentiation or by unrolling a few steps."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..knobs.panel import Panel
from ..knobs.tensor_knob import TensorKnob
from ..stn.objective import Objective, Weights
from ..stn.perturbation import Perturbation
from .hessian import flatten, unflatten
from .solvers import conjugate_gradient, neumann, spectral_radius

METHODS = ("cg", "neumann", "unrolled")
# More knobs than this share their differences, with signs that cancel over the rounds.
_MOST_DIFFERENCES = 6
_POWER_STEPS = 4
# Conjugate gradients need the largest eigenvalue only for the damping, so one serves so many rounds.
_EIGENVALUE_ROUNDS = 8


@dataclass(frozen=True)
class Curvature:
    """Second derivatives of the training loss, averaged over the processes of the run.

    Attributes:
        hessian: v -> H v, on flat vectors over the weights.
        mixed: v -> the gradient of <training gradient, v> in the tensor knobs, as one flat vector.
    """

    hessian: Callable[[Tensor], Tensor]
    mixed: Callable[[Tensor], Tensor]


class CurvedObjective(Objective, Protocol):
    def with_curvature[T](
        self, positions: Sequence[float], weights: Weights, use: Callable[[Curvature], T]
    ) -> T:
        """Call `use` while the training loss's graph exists. If the pass fails, the products are NaN."""


class ImplicitEstimator:
    """With v the validation gradient, the hypergradient is -d/du <training gradient, z>.

    "cg" and "neumann" take z from `steps` steps on (H + damping L) z = v, where L is H's largest eigenvalue
    (Lorraine et al., 2020). "unrolled" differentiates through `steps` steps of gradient descent of length
    1 / L. H is that of one batch. Masks and the optimizer's decay are not differentiable in the knobs, so
    d/du is a central difference under one random state; for tensor knobs it is exact.

    Attributes:
        residual: ||v - (H + damping L) z|| / ||v|| in the last round; for "unrolled", the share of v's
            length that is left at the first step.
    """

    def __init__(
        self,
        model: nn.Module,
        panel: Panel,
        tensors: Sequence[TensorKnob],
        method: str,
        seed: int,
        *,
        steps: int,
        damping: float,
    ) -> None:
        self._model, self._method, self._steps, self._damping = model, method, steps, damping
        least = [max(knob.scale.least_radius for knob in group) for group in panel.groups]
        self._perturbation = Perturbation(least, seed, learned=False)
        self._tensors = tensors
        self._draws = 0
        self._largest = 0.0
        self._reached = torch.zeros(sum(knob.tensor.numel() for knob in tensors), dtype=torch.bool)
        self.residual = math.nan

    @property
    def scales(self) -> list[float]:
        return self._perturbation.scale.tolist()

    @property
    def unreached(self) -> list[int]:
        """For each tensor knob, how many of its entries no round has given a hypergradient."""
        parts = self._reached.split([knob.tensor.numel() for knob in self._tensors])
        return [int((~part).sum()) for part in parts]

    @torch.no_grad()
    def round(
        self, objective: CurvedObjective, positions: Sequence[float], gap: Sequence[float] | None
    ) -> list[float] | None:
        """There is one solve, so all knobs get the mean of `gap`. The tensor knobs get their `hypergradient`.

        With those there is no gap term, which would favour the examples that conflict with their batch.
        """
        self._draws += 1
        weights = {
            name: weight.detach().clone().requires_grad_()
            for name, weight in self._model.named_parameters()
            if weight.requires_grad and weight.is_floating_point()
        }
        passes = _Passes(objective, weights, positions, self._perturbation, self._draws - 1)
        estimate = self._unroll if self._method == "unrolled" else self._solve
        slopes, of_tensors = estimate(passes, sum(gap) / len(gap) if gap and not self._tensors else None)
        parts = unflatten(of_tensors, [knob.tensor for knob in self._tensors])
        for knob, part in zip(self._tensors, parts, strict=True):
            knob.hypergradient = part
        objective.average([slopes])
        finite = math.isfinite(self.residual) and flatten([slopes, of_tensors]).isfinite().all()
        if not finite:
            self._largest = 0.0
            return None
        self._reached = self._reached.to(of_tensors.device) | (of_tensors != 0)
        return slopes.tolist()

    def follow(self, old: Sequence[float], new: Sequence[float]) -> None:
        """Nothing is learned from round to round."""

    def state_dict(self) -> dict[str, Any]:
        return {"draws": self._draws, "reached": self._reached.cpu(), "largest": self._largest}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._draws, self._reached = state["draws"], state.get("reached", self._reached)
        self._largest = state.get("largest", 0.0)

    def _solve(self, passes: _Passes, gap: float | None) -> tuple[Tensor, Tensor]:
        target = passes.validation_gradient(gap)

        def solve(curvature: Curvature) -> tuple[Tensor, Tensor]:
            if self._method != "cg" or not self._largest or self._draws % _EIGENVALUE_ROUNDS == 0:
                self._largest = _largest_eigenvalue(curvature, target)
            largest = self._largest
            limits: dict[str, Any] = {"max_steps": self._steps, "damping": self._damping * largest}
            if self._method == "cg":
                result = conjugate_gradient(curvature.hessian, target, **limits)
            else:
                result = neumann(curvature.hessian, target, step=1 / (largest + limits["damping"]), **limits)
            self.residual = result.residual
            return result.solution, curvature.mixed(result.solution)

        solution, of_tensors = passes.with_curvature(solve)
        return -passes.differences(solution), -of_tensors

    def _unroll(self, passes: _Passes, gap: float | None) -> tuple[Tensor, Tensor]:
        path = [passes.read()]
        rate = 1 / passes.with_curvature(lambda curvature: _largest_eigenvalue(curvature, path[0]))
        for _ in range(self._steps):
            path.append(path[-1] - rate * passes.training_gradient())
            passes.write(path[-1])
        target = adjoint = passes.validation_gradient(gap)
        slopes, of_tensors = [], []
        for point in reversed(path[:-1]):
            passes.write(point)
            slopes.append(passes.differences(adjoint))
            product, mixed = passes.with_curvature(lambda c, v=adjoint: (c.hessian(v), c.mixed(v)))  # type: ignore[misc]
            of_tensors.append(mixed)
            adjoint = adjoint - rate * product
        self.residual = float(adjoint.norm() / target.norm().clamp(min=1e-30))
        return -rate * torch.stack(slopes).sum(0), -rate * torch.stack(of_tensors).sum(0)


def _largest_eigenvalue(curvature: Curvature, like: Tensor) -> float:
    """1 where there is none to find. Products that are not finite spoil the round by themselves."""
    largest = spectral_radius(curvature.hessian, like, steps=_POWER_STEPS)
    return largest if 0 < largest < math.inf else 1.0


@dataclass
class _Passes:
    """One round's passes, on flat vectors."""

    objective: CurvedObjective
    weights: Weights
    positions: Sequence[float]
    perturbation: Perturbation
    number: int

    def read(self) -> Tensor:
        return flatten(list(self.weights.values()))

    def write(self, vector: Tensor) -> None:
        weights = list(self.weights.values())
        torch._foreach_copy_(weights, unflatten(vector, weights))

    def with_curvature[T](self, use: Callable[[Curvature], T]) -> T:
        return self.objective.with_curvature(self.positions, self.weights, use)

    def validation_gradient(self, gap: float | None) -> Tensor:
        self.objective.validate(self.weights)
        gradient = self._take()
        if gap is not None:
            self.objective.validate_on_training_batch(self.weights)
            gradient.sub_(self._take(), alpha=gap)
        self.objective.average([gradient])
        return gradient

    def training_gradient(self) -> Tensor:
        self.objective.train(self.positions, self.weights)
        gradient = self._take()
        self.objective.average([gradient])
        return gradient

    def differences(self, vector: Tensor) -> Tensor:
        """The slope of <this process's training gradient, vector> in each position."""
        scale, count = self.perturbation.scale, len(self.positions)
        centre = torch.tensor(self.positions, dtype=torch.float64).clamp(scale, 1 - scale)
        offsets = self.perturbation.draw(self.number)
        slopes = vector.new_zeros(count)
        for members in torch.arange(count).tensor_split(min(count, _MOST_DIFFERENCES)) if count else ():
            offset = torch.zeros_like(centre).index_copy(0, members, offsets[members])
            self.objective.train((centre + offset).tolist(), self.weights)
            change = self._take()
            self.objective.train((centre - offset).tolist(), self.weights)
            slopes[members] = change.sub_(self._take()).dot(vector) / (2 * offsets[members].to(vector))
        return slopes

    def _take(self) -> Tensor:
        gradient = flatten([torch.zeros_like(w) if w.grad is None else w.grad for w in self.weights.values()])
        for weight in self.weights.values():
            weight.grad = None
        return gradient
