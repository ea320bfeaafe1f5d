"""Continuous coin betting (Orabona and Tommasi, 2017), in its form for backpropagation."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .base import Checked, Closure, Group, decayed_gradients, evaluate, number_problems

_KEYS = ("largest", "total", "reward", "pull", "bet")
_CPU_BATCH, _GPU_BATCH = 2**16, 2**26


class COCOB(Checked):
    """Each weight bets a share of its winnings on the sign of its next gradient.

        L = max(L, |g|);  G += |g|;  R = max(R - g * b, 0);  S -= g
        b = S * (L + R) / (L * max(G + L, alpha * L))

    L starts at `eps`, and x = x0 + b. It holds five copies of the weights.

    Args:
        lr: Multiplies each change of b on its way to x, for groups and schedulers. Leave it at 1.
        alpha: The first step moves every weight by 1 / alpha.
        weight_decay: Adds weight_decay * x to the gradient.
    """

    works_sharded = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        alpha: float = 100.0,
        weight_decay: float = 0.0,
        eps: float = 1e-8,
    ) -> None:
        super().__init__(params, {"lr": lr, "alpha": alpha, "weight_decay": weight_decay, "eps": eps})

    def _group_problems(self, group: Group) -> list[str]:
        own = number_problems(positive={name: group[name] for name in ("alpha", "eps")})
        if not own and group["alpha"] <= 1:
            own.append(f"alpha must be over 1, not {group['alpha']}")
        return super()._group_problems(group) + own

    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> Any:
        loss = evaluate(closure)
        for group in self.param_groups:
            for weights, grads in _batches(*decayed_gradients(group)):
                self._bet(group, weights, grads)
        return loss

    def _bet(self, group: Group, weights: list[Tensor], grads: list[Tensor]) -> None:
        states, alpha = [self.state[p] for p in weights], group["alpha"]
        for p, state in zip(weights, states, strict=True):
            if not state:
                state.update({key: torch.zeros_like(p) for key in _KEYS})
                state["largest"].fill_(group["eps"])
        largest, total, reward, pull, old = ([state[key] for state in states] for key in _KEYS)
        # `total` is G / (alpha - 1) and `pull` S / alpha, which saves two passes over the weights.
        scratch = torch._foreach_abs(grads)
        torch._foreach_maximum_(largest, scratch)
        torch._foreach_add_(total, scratch, alpha=1 / (alpha - 1))
        torch._foreach_addcmul_(reward, grads, old, value=-1)
        torch._foreach_clamp_min_(reward, 0)
        torch._foreach_add_(pull, grads, alpha=-1 / alpha)
        del scratch  # Each temporary can then take the memory of the last, which is still in the cache.
        scratch = torch._foreach_maximum(total, largest)
        torch._foreach_lerp_(scratch, largest, 1 / alpha)  # max(G + L, alpha * L) / alpha
        bets = torch._foreach_div(pull, scratch)
        del scratch
        torch._foreach_addcmul_(bets, bets, torch._foreach_div(reward, largest))
        torch._foreach_sub_(old, bets)
        torch._foreach_add_(weights, old, alpha=-group["lr"])
        for state, bet in zip(states, bets, strict=True):
            state["bet"] = bet


def _batches(weights: list[Tensor], grads: list[Tensor]) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """Few enough weights at a time to stay in a CPU's cache, or to keep a GPU's temporaries small."""
    first = size = 0
    for end, weight in enumerate(weights, start=1):
        size += weight.numel()
        if end == len(weights) or size >= (_CPU_BATCH if weight.is_cpu else _GPU_BATCH):
            yield weights[first:end], grads[first:end]
            first, size = end, 0
