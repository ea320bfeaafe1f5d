"""The gradient perturbation controller in its two forms (Chen and Hazan, 2023)."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .base import number_problems
from .controller import Controller
from .meta import MetaOptimizer, Moment


class GPC(MetaOptimizer):
    """The deep-learning form: it learns a rate, a momentum and any other filter of the latest gradients.

        x = (1 - leak) * x + lr * (sum over i from 0 of M[i] @ d[t - i] - d[t])

    Before each step M descends the batch's loss at the point that the last `rollout` steps would have reached
    with the present M. It holds history + rollout + 2 copies of the weights.

    Args:
        controller: M and its learner. By default a new `Controller()`.
        normalise: Whether d is the gradient over its root mean square, as in Adam, or the gradient itself.
        clip: The greatest norm of a gradient.
        replay: Whether the rollout runs its batches again, for fresh gradients to differentiate. That
            needs `observe`, `rollout` more gradients and `rollout` - 1 Hessian products a step. Without it
            the rollout uses the stored d, and takes the step's own gradient for that at its end, which is
            exact for a rollout of 1.
        weight_decay: Adds weight_decay * x to the gradient.
        buffers: `model.buffers()`, to keep replayed batches out of them. Lightning needs none.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        *,
        controller: Controller | None = None,
        rollout: int = 2,
        normalise: bool = True,
        clip: float | None = None,
        replay: bool = False,
        leak: float = 0.0,
        weight_decay: float = 0.0,
        buffers: Iterable[Tensor] = (),
    ) -> None:
        self._refuse([] if clip is None else number_problems(positive={"clip": clip}))
        self.normalise, self.clip, self.replay = normalise, clip, replay
        self.decay_style = "coupled" if normalise else "plain"
        super().__init__(
            params,
            lr,
            Controller() if controller is None else controller,
            form=f"GPC(normalise={bool(normalise)})",
            rollout=rollout,
            leak=leak,
            weight_decay=weight_decay,
            buffers=buffers,
        )

    @property
    def makes_extra_passes(self) -> bool:
        return self.replay and not self.controller.frozen

    def _note(self, now: Moment) -> Tensor:
        """The note is what the gradient was multiplied by, which a replay holds fixed."""
        factor = now.gradient.new_ones(())
        if self.clip is not None:
            factor = (self.clip / now.gradient.norm()).clamp(max=1)
        if self.normalise:
            if "squares" not in self._memory:
                self._memory["squares"] = torch.zeros_like(now.gradient)
            squares = self._memory["squares"].lerp_((now.gradient * factor).square_(), 0.001)
            factor = factor / (squares / (1 - 0.999 ** (self.steps + 1))).sqrt_().add_(1e-8)
        now.note = factor
        ring = self._memory["ring"]
        return torch.mul(now.gradient, factor, out=ring[self.steps % len(ring)])

    def _slope(self, now: Moment) -> Tensor | None:
        if self.replay:
            return super()._slope(now)
        earlier = range(1, len(self._rates))
        if not earlier:
            return None
        # A scheduler moves all groups together, so one pass over the ring serves all steps of the rollout.
        peaks = [max(self._rates[-1 - ago]) for ago in earlier]
        top = max(peaks)
        if not top:
            return None
        direction = self._by_group(self._rates[-2 - peaks.index(top)], now.gradient)
        weights = [
            (1 - self.leak) ** (ago - 1) * peak / top for ago, peak in zip(earlier, peaks, strict=True)
        ]
        windows = torch.stack([self._rows(ago) for ago in earlier])
        return self.controller.slope(direction, self._memory["ring"], windows, direction.new_tensor(weights))

    def _roll_out(self, matrix: Tensor) -> Tensor:
        point = self._past[0].weights
        for index, moment in enumerate(self._past):
            gradient = self._tracked_gradient(moment, point) if index else moment.gradient
            point = self._advance(point, moment.note * gradient, matrix, len(self._past) - index)
        return point


class ConvexGPC(MetaOptimizer):
    """The convex form, whose surrogate loss is convex in M. Its guarantees are for quadratic losses.

        w[t] = grad f[t](x[t - 1])
        x[t + 1] = (1 - leak) * x[t] + lr * (sum over i from 1 of M[i] @ w[t - i] - grad f[t - 1](x[t - 1]))

    M descends f[t] at the point that the last `rollout` steps would have reached with the present M and the
    recorded w. That point is affine in M. It needs `observe`, even when frozen: w is an extra pass.

    Args:
        lr: Well under 1 / (the largest curvature), since the gradient comes a step late.
        controller: By default a new `Controller(4, learner="adagrad", lr=1.0)`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        *,
        controller: Controller | None = None,
        rollout: int = 2,
        leak: float = 1e-4,
        weight_decay: float = 0.0,
        buffers: Iterable[Tensor] = (),
    ) -> None:
        super().__init__(
            params,
            lr,
            Controller(4, learner="adagrad", lr=1.0) if controller is None else controller,
            form="ConvexGPC",
            rollout=rollout,
            leak=leak,
            weight_decay=weight_decay,
            buffers=buffers,
        )

    def _rows(self, ago: int) -> Tensor:
        return super()._rows(ago + 1)

    def _note(self, now: Moment) -> Tensor:
        """The note is the gradient of the step before, which this step descends."""
        memory, ring = self._memory, self._memory["ring"]
        ring[self.steps % len(ring)] = self._gradient(now, memory["weights"]) if self.steps else now.gradient
        now.note = memory["gradient"] if self.steps else torch.zeros_like(now.gradient)
        memory.update(weights=now.weights, gradient=now.gradient)
        return now.note

    def _roll_out(self, matrix: Tensor) -> Tensor:
        # With w fixed, a gradient differs from the recorded one by H times the change in the last step.
        past = self._past
        point, descent, earlier_shift = past[0].weights, past[0].note, torch.zeros_like(past[0].weights)
        for index, moment in enumerate(past):
            shift, gradient = point - moment.weights, moment.gradient
            if 0 < index < len(past) - 1:
                gradient = gradient + self._tracked_product(moment, shift - earlier_shift)
            point = self._advance(point, descent, matrix, len(past) - index)
            descent, earlier_shift = gradient, shift
        return point
