"""What meta-optimization learns: gains that turn the latest gradients into a correction of the step."""

import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor

from ..atomic import replacing
from ..errors import SetupError, refuse
from .base import number_problems

FORMAT_VERSION = 1
Gains = Literal["scalar", "diagonal", "matrix"]
Learner = Literal["adam", "sgd", "adagrad"]
_RANKS = {"scalar": 0, "diagonal": 1, "matrix": 2}
_LEARNERS = ("adam", "sgd", "adagrad")
_SETTINGS = ("history", "gains", "learner", "lr", "radius")
_MOST_FOR_A_MATRIX = 1024


class Controller:
    """The gains M of the correction u = sum over i of M[i] @ d[t - i]. They start at 0.

    It outlives an episode: give the same controller to each episode's optimizer.

    Args:
        history: How many of the latest gradients d it sees.
        gains: What each M[i] is. Only "scalar" carries over to a model of another size.
        learner: What steps M. "adagrad" divides by the root of the summed squared norms of M's gradients,
            which is online gradient descent without a scale to choose.
        lr: The learner's rate.
        radius: After each step M is projected into the ball of this norm.

    Attributes:
        matrix: M, with `history` rows. None until an optimizer has used the controller.
        frozen: Whether it has stopped learning.
    """

    def __init__(
        self,
        history: int = 16,
        *,
        gains: Gains = "scalar",
        learner: Learner = "adam",
        lr: float = 3e-3,
        radius: float = 1000.0,
    ) -> None:
        problems = number_problems(positive={"lr": lr, "radius": radius}, counts={"history": history})
        for name, value, choices in (("gains", gains, tuple(_RANKS)), ("learner", learner, _LEARNERS)):
            if value not in choices:
                problems.append(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        refuse("The controller cannot be made", problems)
        self.history, self.gains, self.learner, self.lr, self.radius = history, gains, learner, lr, radius
        self.matrix: Tensor | None = None
        self.frozen = False
        self.updates = 0
        self._form: str | None = None
        # The learner's memory: a mean of M's gradients, and a mean or a sum of their squares.
        self._moments: list[Tensor] = []

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SETTINGS}

    def freeze(self) -> Self:
        """Stop learning. Steps then need no extra passes for it."""
        if self.matrix is None:
            raise SetupError(
                "This controller has learned nothing, so there is nothing to freeze. Train it first."
            )
        self.frozen = True
        return self

    def claim(self, form: str) -> None:
        """Refuse an optimizer whose d means something else than the d that M was learned on."""
        if self.matrix is not None and self._form != form:
            raise SetupError(
                f"The controller was learned by {self._form}, not {form}. Use that, or a new controller."
            )
        self._form = form

    def fit_to(self, weights: Tensor) -> None:
        """Make or move M for this vector of all weights."""
        shape = (self.history, *[len(weights)] * _RANKS[self.gains])
        if self.matrix is None:
            if self.gains == "matrix" and len(weights) > _MOST_FOR_A_MATRIX:
                raise SetupError(
                    f"gains='matrix' is for up to {_MOST_FOR_A_MATRIX} weights, and the model has "
                    f"{len(weights)}. Use 'diagonal' or 'scalar'."
                )
            self.matrix, *self._moments = (weights.new_zeros(shape) for _ in range(3))
        if self.matrix.shape != shape:
            raise SetupError(
                f"The controller's {self.gains} gains are for {self.matrix.shape[1]} weights, not "
                f"{len(weights)}. Only gains='scalar' carries over to a model of another size."
            )
        self.matrix, *self._moments = (t.to(weights) for t in (self.matrix, *self._moments))

    def control(self, matrix: Tensor, ring: Tensor, rows: Tensor) -> Tensor:
        """u for the gains `matrix`, where `ring[rows[i]]` is d[t - i]."""
        if self.gains == "scalar":
            # Moving the gains to their rows is cheaper than gathering the rows.
            return matrix.new_zeros(len(ring)).index_add(0, rows, matrix) @ ring
        if self.gains == "diagonal":
            return (matrix * ring[rows]).sum(0)
        return torch.einsum("ipq,iq->p", matrix, ring[rows])

    def slope(self, direction: Tensor, ring: Tensor, windows: Tensor, weights: Tensor) -> Tensor:
        """The gradient in M of the sum over s of weights[s] * <direction, u for the rows windows[s]>."""
        if self.gains == "scalar":
            return weights @ (ring @ direction)[windows]
        mixed = torch.einsum("s,sip->ip", weights, ring[windows])
        return direction * mixed if self.gains == "diagonal" else direction[:, None] * mixed[:, None]

    def learn(self, slope: Tensor) -> None:
        """Take one projected step against `slope`, the gradient in M of the surrogate loss."""
        assert self.matrix is not None
        # One overflow must not cost what earlier episodes have learned.
        if not slope.square().sum().isfinite():
            return
        self.updates += 1
        mean, squares = self._moments
        tiny = torch.finfo(slope.dtype).tiny
        if self.learner == "adam":
            mean.lerp_(slope, 0.1)
            squares.lerp_(slope.square(), 0.001)
            slope = mean / (1 - 0.9**self.updates) / ((squares / (1 - 0.999**self.updates)).sqrt() + tiny)
        elif self.learner == "adagrad":
            slope = slope / (squares.addcmul_(slope, slope).sum().sqrt() + tiny)
        self.matrix.sub_(slope, alpha=self.lr)
        self.matrix.mul_((self.radius / self.matrix.norm()).clamp(max=1))

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "settings": self.settings,
            "form": self._form,
            "updates": self.updates,
            "tensors": [] if self.matrix is None else [t.clone() for t in (self.matrix, *self._moments)],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes the settings too, but not whether the controller is frozen."""
        if state["format_version"] > FORMAT_VERSION:
            raise SetupError(
                f"The controller has format version {state['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade lightning-hypertune."
            )
        for name in _SETTINGS:
            setattr(self, name, state["settings"][name])
        self._form, self.updates = state["form"], state["updates"]
        tensors = [t.clone() for t in state["tensors"]]
        self.matrix, self._moments = tensors[0] if tensors else None, tensors[1:]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file whole or not at all, since it may hold the work of many runs."""
        with replacing(Path(path)) as partial:
            torch.save(self.state_dict(), partial)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        controller = cls()
        try:
            controller.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
        except (OSError, EOFError, LookupError, TypeError, RuntimeError, pickle.UnpicklingError) as error:
            raise SetupError(
                f"{path} is not a saved controller ({type(error).__name__}). Give a file that "
                "Controller.save wrote, such as a run's controller.pt."
            ) from error
        return controller
