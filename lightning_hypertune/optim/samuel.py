"""SAMUEL (Lu, Xia, Arora and Hazan, 2022): multiplicative weights over runs at different rates."""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..errors import SetupError
from .base import Closure, evaluate, number_problems, scaled_rates
from .extra_passes import ExtraPasses
from .wrapper import Wrapper


class SAMUEL(ExtraPasses, Wrapper):
    """Trains an expert, a copy of the weights and of the base's state, at each multiple of the base's rate.

    Expert i has a weight w[i, q] for each mixing rate m[q], which starts at m[q]. On each step one expert is
    drawn, in proportion to its summed weights, and w[i, q] *= exp(m[q] * (loss(drawn) - loss(i))). Every
    `restart` steps a drawn expert is copied to all, and the weights start anew.

    Between steps the model holds the `leader`, the expert of most weight, and not the drawn one. `step` needs
    a closure, which it calls for each expert with the same random numbers. Time and memory grow with the
    number of experts. In a process group the losses are averaged, so that all ranks choose alike.

    Args:
        factors: What each expert multiplies the base's `lr` by.
        seed: Of the draws, which leave the global generators alone.
        buffers: `model.buffers()`, which then follow the leader alone. Lightning needs none.
    """

    def __init__(
        self,
        base_optimizer: Optimizer,
        *,
        factors: Sequence[float] = (0.1, 0.3, 1.0, 3.0, 10.0),
        mixing_rates: Sequence[float] = (1.0, 0.5, 0.25, 0.125),
        restart: int = 200,
        seed: int = 0,
        buffers: Iterable[Tensor] = (),
    ) -> None:
        problems = number_problems(counts={"restart": restart})
        for name, values, least in (("factors", factors, 2), ("mixing_rates", mixing_rates, 1)):
            if not isinstance(values, Sequence) or len(values) < least:
                problems.append(f"{name} must be a list of {least} or more numbers, not {values!r}")
            else:
                problems += number_problems(positive={f"{name}[{i}]": v for i, v in enumerate(values)})
        self._refuse(problems)
        self.factors, self.mixing_rates = list(factors), list(mixing_rates)
        self.restart, self.seed, self.buffers = restart, seed, list(buffers)
        self.steps = 0
        self.leader = self.drawn = min(range(len(factors)), key=lambda i: abs(math.log(factors[i])))
        self.log_weights = self._prior()
        # The leader's entries are out of date between steps: the model and the base hold them.
        self._weights: list[dict[int, Tensor]] = [{} for _ in factors]
        self._states: list[Any] = []
        super().__init__(base_optimizer)

    @property
    def factor(self) -> float:
        """The leader's multiple of the base's rate."""
        return self.factors[self.leader]

    @property
    def probabilities(self) -> list[float]:
        """Each expert's chance of being drawn."""
        return self.log_weights.logsumexp(1).softmax(0).tolist()

    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> Any:
        if not self._states:
            self._announce()
            self._copy_to_all()
        if closure is None:
            raise SetupError(
                "SAMUEL runs the model once for each expert. Pass step() a closure that computes the loss, "
                "calls backward and returns the loss."
            )
        self._store(self.leader)
        losses: list[Any] = [None] * len(self.factors)
        # The leader goes last, so its pass is the one that leaves its gradients and its logs.
        for expert in sorted(range(len(losses)), key=lambda expert: expert == self.leader):
            losses[expert] = self._train(expert, closure)
        loss = losses[self.leader]
        if loss is not None:
            self._reweigh(losses)
        elif any(p.grad is not None for p in self._params()):
            raise SetupError("SAMUEL compares its experts by their losses. Return the loss from the closure.")
        return loss

    def _train(self, expert: int, closure: Closure) -> Any:
        self._load(expert)
        self.zero_grad()
        with nullcontext() if expert == self.leader else self._extra_pass():
            loss = evaluate(closure)
        with scaled_rates(self, self.factors[expert]):
            self.base.step()
        self._store(expert)
        return loss

    def _reweigh(self, by_expert: list[Any]) -> None:
        losses = torch.stack([torch.as_tensor(loss, device=self._device).reshape(()) for loss in by_expert])
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.all_reduce(losses)
            losses /= torch.distributed.get_world_size()
        losses = losses.cpu().double()
        self.steps += 1
        draws = random.Random(f"{self.seed}/{self.steps}")
        experts = range(len(losses))
        # An expert that has diverged is out until the restart. If all have, there is nothing to compare.
        alive = losses.isfinite() & self.log_weights[:, 0].isfinite()
        if alive.any():
            self.log_weights[~alive] = -math.inf
            (self.drawn,) = draws.choices(experts, self.probabilities)
            regrets = torch.where(alive, losses[self.drawn] - losses, 0.0)
            self.log_weights += regrets.outer(losses.new_tensor(self.mixing_rates))
        chances, before = self.probabilities, self.leader
        if restarting := self.steps % self.restart == 0:
            (self.leader,) = draws.choices(experts, chances)
        elif max(chances) > chances[self.leader]:
            self.leader = chances.index(max(chances))
        if self.leader != before:
            self._load(self.leader)
        if restarting:
            self._copy_to_all()
            self.log_weights = self._prior()

    def _prior(self) -> Tensor:
        rates = torch.tensor(self.mixing_rates, dtype=torch.float64, device="cpu")
        return rates.log().repeat(len(self.factors), 1)

    def _copy_to_all(self) -> None:
        self._states = [
            defaultdict(dict, {p: deepcopy(state) for p, state in self.state.items()}) for _ in self.factors
        ]
        self._weights = [{} for _ in self.factors]
        self._states[self.leader] = self.state

    def _store(self, expert: int) -> None:
        """Copy the model's weights to `expert`. An expert without a copy of a weight gets it too."""
        params, own = self._params(), self._weights[expert]
        for index, p in enumerate(params):
            if p.requires_grad and index not in own:
                for weights in self._weights:
                    weights[index] = p.clone()
        if own:
            torch._foreach_copy_(list(own.values()), [params[index] for index in own])

    def _load(self, expert: int) -> None:
        params, own = self._params(), self._weights[expert]
        if own:
            torch._foreach_copy_([params[index] for index in own], list(own.values()))
        self.base.state = self._states[expert]

    def state_dict(self) -> dict[str, Any]:
        leading, states = self.base.state, []
        for state in self._states:
            self.base.state = state
            states.append(self.base.state_dict()["state"])
        self.base.state = leading
        own = {name: getattr(self, name) for name in ("steps", "leader", "drawn", "factors", "mixing_rates")}
        own |= {"log_weights": self.log_weights, "weights": self._weights, "states": states}
        return self.base.state_dict() | {"samuel": own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own = deepcopy(self._own_state(state_dict, "samuel"))
        self._states = []
        for state in own.pop("states"):
            self.base.load_state_dict(state_dict | {"state": state})
            self._states.append(self.base.state)
        params = self._params()
        self._weights = [{i: t.to(params[i]) for i, t in weights.items()} for weights in own.pop("weights")]
        self.log_weights = own.pop("log_weights").cpu()
        for name, value in own.items():
            setattr(self, name, value)
        self.base.load_state_dict(state_dict)
        if self._states:
            self._states[self.leader] = self.base.state
        self._announce()
