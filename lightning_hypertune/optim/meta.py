"""What both forms of the gradient perturbation controller share: episodes, histories and stored losses."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..errors import SetupError
from ..kernels import twice_differentiable
from .base import Checked, Closure, evaluate, number_problems
from .controller import Controller
from .extra_passes import ExtraPasses, RandomState, random_state


@dataclass
class Moment:
    """One step. The tensors are vectors over all weights, and `note` is the subclass's own."""

    weights: Tensor
    gradient: Tensor
    loss: Callable[[], Tensor | None] | None
    randomness: RandomState | None
    note: Any = None


class _Through(torch.autograd.Function):
    """A function of one vector, given with its vector-Jacobian product."""

    @staticmethod
    def forward(ctx: Any, vector: Tensor, value: Callable[[Tensor], Tensor], vjp: Any) -> Tensor:
        ctx.vjp = vjp
        return value(vector)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        return ctx.vjp(cotangent), None, None


class MetaOptimizer(ExtraPasses, Checked):
    """Steps x to (1 - leak) * x + lr * (u - d), where a `Controller` gives u and a subclass d."""

    # How `weight_decay` acts, for `STNCallback`.
    decay_style = "plain"

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        controller: Controller,
        *,
        form: str,
        rollout: int,
        leak: float,
        weight_decay: float,
        buffers: Iterable[Tensor],
    ) -> None:
        problems = number_problems(counts={"rollout": rollout}, non_negative={"leak": leak})
        if not problems and leak >= 1:
            problems.append(f"leak must be under 1, not {leak}")
        if not isinstance(controller, Controller):
            problems.append(f"controller must be a Controller, not {controller!r}; see Controller.load")
        self._refuse(problems)
        controller.claim(form)
        self.controller, self.rollout, self.leak, self.buffers = controller, rollout, leak, list(buffers)
        self._form = form
        self.reset()
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    def reset(self) -> None:
        """Begin an episode: forget the gradients and keep the controller. Resetting the weights is yours."""
        self.steps = 0
        # Row t % len(ring) of `ring` is the disturbance of step t.
        self._memory: dict[str, Tensor] = {}
        # Each group's `lr`: of the latest steps, and last of the present one.
        self._rates: deque[list[float]] = deque(maxlen=self.rollout + 1)
        # Batches are not saved, so after a resume the rollouts start short again.
        self._past: deque[Moment] = deque(maxlen=self.rollout)
        self._observed: tuple[Any, Any] = None, None

    def observe(self, loss: Callable[..., Tensor | None], *batch: Any) -> None:
        """Call it before each forward pass. `loss(*batch)` must return that pass's loss, with its graph."""
        self._observed = partial(loss, *batch), random_state(self._device)

    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> Any:
        if not self.steps:
            self._announce()
        loss = evaluate(closure)
        params = self._trained()
        if all(p.grad is None for p in params):
            return loss
        (observed, randomness), self._observed = self._observed, (None, None)
        if observed is None and self.makes_extra_passes:
            raise SetupError(
                f"{type(self).__name__} runs batches again at other weights. Before each forward pass, call "
                "observe(loss_function, batch). Under Lightning, make the optimizer in configure_optimizers."
            )
        weights = self._flat(params)
        self._make_room(weights)
        gradient = self._decayed(self._flat([p.grad for p in params]), weights)
        now = Moment(weights, gradient, observed, randomness)
        self._rates.append([group["lr"] for group in self.param_groups])
        try:
            descent = self._note(now)
            if not self.controller.frozen and (slope := self._slope(now)) is not None:
                self.controller.learn(slope)
        finally:
            if self.makes_extra_passes:
                self._assign(weights, params)
        assert self.controller.matrix is not None
        moved = self._advance(weights, descent, self.controller.matrix, 0)
        self._assign(moved, [p for p in params if p.grad is not None])
        if self.makes_extra_passes:
            self._past.append(now)
        self.steps += 1
        return loss

    def _note(self, now: Moment) -> Tensor:
        """Write the step's disturbance to its row of the ring, and return the step's d."""
        raise NotImplementedError

    def _roll_out(self, matrix: Tensor) -> Tensor:
        """Where the stored steps would have led with the gains `matrix`."""
        raise NotImplementedError

    def _slope(self, now: Moment) -> Tensor | None:
        """The gradient in M of this step's loss at the end of the rollout."""
        if not self._past:
            return None
        assert self.controller.matrix is not None
        with torch.enable_grad():
            matrix = self.controller.matrix.detach().requires_grad_()
            end = self._roll_out(matrix)
        return torch.autograd.grad(end, matrix, self._gradient(now, end.detach()))[0]

    def _rows(self, ago: int) -> Tensor:
        """Where the ring has what the controller saw `ago` steps back, latest first."""
        ring = self._memory["ring"]
        return (self.steps - ago - torch.arange(self.controller.history, device=ring.device)) % len(ring)

    def _advance(self, weights: Tensor, descent: Tensor, matrix: Tensor, ago: int) -> Tensor:
        """The step of `ago` steps back, taken from `weights` with the gains `matrix`."""
        control = self.controller.control(matrix, self._memory["ring"], self._rows(ago))
        change = self._by_group(self._rates[-1 - ago], control.sub_(descent))
        return change.add_(weights, alpha=1 - self.leak)

    def _make_room(self, weights: Tensor) -> None:
        self.controller.fit_to(weights)
        shape = (self.controller.history + self.rollout + 1, len(weights))
        if "ring" not in self._memory or self._memory["ring"].shape != shape:
            # Also when weights have been frozen or thawed, which shifts their places in the vector.
            self.reset()
            self._memory["ring"] = weights.new_zeros(shape)
        self._memory = {name: tensor.to(weights) for name, tensor in self._memory.items()}

    def _trained(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"] if p.requires_grad]

    def _flat(self, tensors: Sequence[Tensor | None]) -> Tensor:
        pairs = zip(tensors, self._trained(), strict=True)
        return torch.cat([p.new_zeros(p.numel()) if t is None else t.to_dense().flatten() for t, p in pairs])

    def _assign(self, vector: Tensor, targets: list[Tensor]) -> None:
        params = self._trained()
        pieces = dict(zip(params, vector.split([p.numel() for p in params]), strict=True))
        torch._foreach_copy_(targets, [pieces[p].view(p.shape) for p in targets])

    def _by_group(self, factors: Sequence[float], vector: Tensor) -> Tensor:
        if len(set(factors)) == 1:
            return vector * factors[0]
        sizes = [sum(p.numel() for p in group["params"] if p.requires_grad) for group in self.param_groups]
        return torch.cat(
            [piece * factor for piece, factor in zip(vector.split(sizes), factors, strict=False)]
        )

    def _decayed(self, gradient: Tensor, weights: Tensor) -> Tensor:
        decays = [group["weight_decay"] for group in self.param_groups]
        return gradient + self._by_group(decays, weights) if any(decays) else gradient

    def _gradient(self, moment: Moment, at: Tensor, along: Tensor | None = None) -> Tensor:
        """The gradient of that step's loss at the weights `at`, or its Hessian there times `along`."""
        assert moment.loss is not None
        with torch.no_grad():
            self._assign(at, self._trained())
        with (
            self._extra_pass(moment.randomness),
            nullcontext() if along is None else twice_differentiable(),
        ):
            result = self._derivative(moment.loss(), None, create_graph=along is not None)
            if along is not None:
                result = self._derivative(result, along)
        return self._decayed(result, at if along is None else along)

    def _derivative(self, output: Tensor | None, along: Tensor | None, create_graph: bool = False) -> Tensor:
        params = self._trained()
        # A step may skip its batch, and the gradient of a linear loss is a constant.
        if output is None or not output.requires_grad:
            return self._flat([None] * len(params))
        return self._flat(
            torch.autograd.grad(output, params, along, create_graph=create_graph, allow_unused=True)
        )

    def _tracked_gradient(self, moment: Moment, at: Tensor) -> Tensor:
        """`_gradient` as a differentiable function of `at`."""
        return _Through.apply(
            at, partial(self._gradient, moment), partial(self._gradient, moment, at.detach())
        )

    def _tracked_product(self, moment: Moment, vector: Tensor) -> Tensor:
        """The Hessian of that step's loss times `vector`, as a differentiable function of `vector`."""
        product = partial(self._gradient, moment, moment.weights)
        return _Through.apply(vector, product, product)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_past": deque(maxlen=self.rollout), "_observed": (None, None)}

    def state_dict(self) -> dict[str, Any]:
        own = {"steps": self.steps, "memory": dict(self._memory), "controller": self.controller.state_dict()}
        own["rates"] = list(self._rates)
        return super().state_dict() | {"meta": own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own = self._own_state(state_dict, "meta")
        self.controller.load_state_dict(own["controller"])
        self.controller.claim(self._form)
        self.reset()
        self.steps, self._memory = own["steps"], {name: t.clone() for name, t in own["memory"].items()}
        self._rates.extend(own["rates"])
        super().load_state_dict(state_dict)
