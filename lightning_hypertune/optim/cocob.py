"""Continuous coin betting (Orabona and Tommasi, 2017), in its form for backpropagation."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .base import Checked, Closure, Group, decayed_gradients, evaluate, number_problems

_KEYS = ("largest", "total", "reward", "pull", "bet")
# In float32, all that a step touches of so many weights fits a CPU's second-level cache.
_PIECE = 2**15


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
        return super()._group_problems(group) + own

    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> Any:
        loss = evaluate(closure)
        for group in self.param_groups:
            rows = []
            for p, grad in zip(*decayed_gradients(group), strict=True):
                if not (state := self.state[p]):
                    state.update({key: torch.zeros_like(p) for key in _KEYS})
                    state["largest"].fill_(group["eps"])
                rows.append([p, grad, *(state[key] for key in _KEYS)])
            for batch in _batches(rows):
                _bet(group, *map(list, zip(*batch, strict=True)))
        return loss


def _batches(rows: list[list[Tensor]]) -> Iterator[list[list[Tensor]]]:
    """Cut large tensors on the CPU into pieces, so that a step's 15 passes read memory once."""
    whole = []
    for row in rows:
        weight = row[0]
        if weight.is_cpu and weight.numel() > 2 * _PIECE and not hasattr(weight, "full_tensor"):
            size = max(1, _PIECE * torch.get_num_threads() * len(weight) // weight.numel())
            yield from ([list(pieces)] for pieces in zip(*(t.split(size) for t in row), strict=True))
        else:
            whole.append(row)
    if whole:
        yield whole


def _bet(group: Group, *columns: list[Tensor]) -> None:
    weights, grads, largest, total, reward, pull, bet = columns
    sizes = torch._foreach_abs(grads)
    torch._foreach_maximum_(largest, sizes)
    torch._foreach_add_(total, sizes)
    del sizes
    torch._foreach_addcmul_(reward, grads, bet, value=-1)
    torch._foreach_clamp_min_(reward, 0)
    torch._foreach_sub_(pull, grads)
    # max(G + L, alpha * L) = max(G - (alpha - 1) * L, 0) + alpha * L
    divisors = torch._foreach_add(total, largest, alpha=1 - group["alpha"])
    torch._foreach_clamp_min_(divisors, 0)
    torch._foreach_add_(divisors, largest, alpha=group["alpha"])
    torch._foreach_mul_(divisors, largest)
    changes = torch._foreach_add(largest, reward)
    torch._foreach_mul_(changes, pull)
    torch._foreach_div_(changes, divisors)
    torch._foreach_sub_(changes, bet)
    torch._foreach_add_(bet, changes)
    torch._foreach_add_(weights, changes, alpha=group["lr"])
