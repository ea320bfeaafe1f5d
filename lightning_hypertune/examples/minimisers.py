"""Ordinary inner solvers for the examples. They know nothing of derivatives by theta."""

from collections.abc import Callable

import torch
from torch import Tensor


def lbfgs(objective: Callable[..., Tensor], init: Tensor, *theta: object, gradient_below: float) -> Tensor:
    """Minimise `objective(x, *theta)` until no entry of its gradient exceeds `gradient_below`."""
    x = init.detach().clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [x],
        max_iter=5000,
        history_size=10,
        tolerance_grad=gradient_below,
        tolerance_change=0,
        line_search_fn="strong_wolfe",
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = objective(x, *theta)
        loss.backward()
        return loss

    optimizer.step(closure)
    return x.detach()


def accelerate(update: Callable[[Tensor], Tensor], init: Tensor, *, change_below: float) -> Tensor:
    """Iterate a (proximal) gradient `update` with Nesterov's momentum, restarted when it points uphill."""
    x = ahead = init
    streak = 0
    for _ in range(50_000):
        new = update(ahead)
        change, move = new - ahead, new - x
        if change.abs().max() < change_below:
            break
        streak = streak + 1 if (change * move).sum() > 0 else 0
        x, ahead = new, new + streak / (streak + 3) * move
    return new
