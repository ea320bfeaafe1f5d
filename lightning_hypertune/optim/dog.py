"""Distance over gradients (Ivgi, Hinder and Carmon, 2023), with iterate averaging."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .averaging import Averaging
from .base import Checked, Closure, decayed_gradients, evaluate, number_problems
from .vectors import dots


class DoG(Averaging, Checked):
    """SGD whose rate is the furthest distance from the start, over the size of all gradients so far.

        r = max(r, |x - x0|);  G += |g|^2;  x -= lr * r / sqrt(G) * g;  mean += (a + 1) / (t + a) * (x - mean)

    r starts at `start` * (1 + |x0|) and G at `eps`. The norms span all groups. Score and save the mean: see
    `eval`. It holds two copies of the weights, and reads two numbers for each tensor off the device a step.

    Args:
        lr: A multiplier, for groups and schedulers. Leave it at 1.
        start: The first step's length, relative to the weights. Use 1e-4 with batch normalisation.
        weight_decay: Adds weight_decay * x to the gradient.
        averaging: The a above. The mean covers about the last 1 / a of the run; at 0 it covers all alike.
    """

    works_sharded = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        start: float = 1e-6,
        weight_decay: float = 0.0,
        averaging: float = 8.0,
        eps: float = 1e-8,
    ) -> None:
        self._refuse(
            number_problems(positive={"start": start, "eps": eps}, non_negative={"averaging": averaging})
        )
        self.start, self.eps = start, eps
        defaults = {"lr": lr, "weight_decay": weight_decay, "averaging": averaging, "train_mode": True}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> Any:
        self._prepare_step(closure)
        loss = evaluate(closure)
        by_group = [decayed_gradients(group) for group in self.param_groups]
        params = [p for moving, _ in by_group for p in moving]
        if not params:
            return loss
        for p in params:
            if not self.state[p]:
                # x - x0 is kept and not x0, which saves a subtraction on every step.
                self.state[p].update(travelled=torch.zeros_like(p), average=p.clone())
        rates = self._rates(params, [g for _, grads in by_group for g in grads])
        for group, (moving, grads) in zip(self.param_groups, by_group, strict=True):
            self._descend(moving, grads, [-group["lr"] * rate for rate in rates[: len(moving)]])
            del rates[: len(moving)]
            group["step"] = group.get("step", 0) + 1
            if averaged := [p for p in group["params"] if self.state.get(p)]:
                weight = (group["averaging"] + 1) / (group["step"] + group["averaging"])
                torch._foreach_lerp_(self._all("average", averaged), averaged, weight)
        return loss

    def _rates(self, params: list[Tensor], grads: list[Tensor]) -> list[float]:
        """Advance r and G, and return r / sqrt(G) for each of `params`."""
        vectors = grads + [state["travelled"] for state in self.state.values() if state]
        squares = dots(vectors, vectors)
        rate = self._advance(
            self.param_groups[0], params, sum(squares[: len(grads)]), sum(squares[len(grads) :])
        )
        return [rate] * len(params)

    def _advance(self, record: dict[str, Any], params: list[Tensor], gradient: float, travel: float) -> float:
        """`gradient` and `travel` are squared norms. `record` keeps r and G."""
        if "distance" not in record:
            record.update(distance=self.start * (1 + sum(dots(params, params)) ** 0.5), squares=self.eps)
        record["distance"] = max(record["distance"], travel**0.5)
        record["squares"] += gradient
        return record["distance"] / record["squares"] ** 0.5

    def _descend(self, params: list[Tensor], grads: list[Tensor], factors: list[float]) -> None:
        if params:
            torch._foreach_add_(params + self._all("travelled", params), grads + grads, alpha=factors[0])

    def _all(self, key: str, params: list[Tensor]) -> list[Tensor]:
        return [self.state[p][key] for p in params]

    def _to_average(self) -> None:
        """The two trade places, so the state has the same entries in both modes, as FSDP's loader needs."""
        for p, state in self.state.items():
            if state:
                held = p.detach().clone()
                p.data.copy_(state["average"])
                state["average"] = held

    _to_iterate = _to_average


class LDoG(DoG):
    """Layer-wise DoG: each parameter tensor has its own r and G."""

    def _rates(self, params: list[Tensor], grads: list[Tensor]) -> list[float]:
        vectors = grads + self._all("travelled", params)
        squares = dots(vectors, vectors)
        return [
            self._advance(self.state[p], [p], squares[index], squares[len(params) + index])
            for index, p in enumerate(params)
        ]

    def _descend(self, params: list[Tensor], grads: list[Tensor], factors: list[float]) -> None:
        # No foreach operation takes a factor for each tensor without a scaled copy of the gradients.
        for p, grad, factor in zip(params, grads, factors, strict=True):
            super()._descend([p], [grad], [factor])
