"""Meta-optimization on a sequence of random regression tasks.

Each episode fits a new linear target from zero, on noisy batches. All episodes share the inputs' covariance.
Its cost is the mean loss of its steps. The baselines are tuned in hindsight, on these very episodes.
"""

import argparse
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from lightning_hypertune.optim import GPC, Controller, ConvexGPC

from .command import Labelled, Outcome, panels, run

BATCH, NOISE, CONDITION = 64, 0.1, 100.0
Maker = Callable[[list[Tensor]], Optimizer]


def draw_tasks(episodes: int, steps: int, size: int) -> Labelled:
    """Inputs of shape (episodes, steps, BATCH, size) and their targets. The largest curvature is 1."""
    rotation, _ = torch.linalg.qr(torch.randn(size, size))
    spreads = CONDITION ** -torch.linspace(0, 0.5, size)
    inputs = torch.randn(episodes, steps, BATCH, size) * spreads @ rotation
    # Every task starts at the same expected loss, so that episodes can be compared.
    truth = torch.nn.functional.normalize(torch.randn(episodes, size), dim=1) / spreads @ rotation
    targets = torch.einsum("esbi,ei->esb", inputs, truth)
    return Labelled(inputs, targets + NOISE * torch.randn_like(targets))


def loss(weights: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
    return ((inputs @ weights[..., None]).squeeze(-1) - targets).square().mean(-1) / 2


def costs(make: Maker, tasks: Labelled) -> Tensor:
    """The cost of each task, all run side by side. An optimizer that couples its weights needs one task."""
    weights = torch.zeros_like(tasks.inputs[:, 0, 0], requires_grad=True)
    optimizer, losses = make([weights]), []
    for batch in zip(tasks.inputs.unbind(1), tasks.targets.unbind(1), strict=True):
        if isinstance(optimizer, ConvexGPC | GPC):
            optimizer.observe(lambda *batch: loss(weights, *batch).sum(), *batch)
        optimizer.zero_grad()
        losses.append(loss(weights, *batch))
        losses[-1].sum().backward()
        optimizer.step()
    return torch.stack(losses).detach().mean(0).nan_to_num(torch.inf, torch.inf)


def grids() -> dict[str, Iterable[Maker]]:
    rates, momenta = (2 ** torch.arange(-4, 2.1, 0.5)).tolist(), (0.3, 0.5, 0.7, 0.9)
    pairs = list(product(rates, momenta))
    return {
        "gradient descent": [partial(SGD, lr=lr) for lr in torch.linspace(0.05, 2, 40).tolist()],
        "momentum": [partial(SGD, lr=lr, momentum=m) for lr, m in pairs],
        "Nesterov": [partial(SGD, lr=lr, momentum=m, nesterov=True) for lr, m in pairs],
        "Adam": [partial(Adam, lr=lr, betas=(m, 0.999)) for lr, m in pairs],
    }


def meta_optimizers() -> dict[str, Maker]:
    """Each starts as gradient descent at about an eighth of the best rate."""
    return {
        "ConvexGPC, matrix gains": partial(
            ConvexGPC, lr=0.2, controller=Controller(2, gains="matrix", learner="adagrad", lr=10.0)
        ),
        "GPC, matrix gains": partial(
            GPC, lr=0.2, normalise=False, controller=Controller(2, gains="matrix", learner="adagrad", lr=6.0)
        ),
        "GPC, scalar gains": partial(
            GPC, lr=0.2, normalise=False, controller=Controller(4, learner="adagrad", lr=2.0)
        ),
    }


def by_episode(make: Maker, tasks: Labelled) -> Tensor:
    """`make` holds the controller, which goes from each episode's optimizer to the next."""
    return torch.cat([costs(make, Labelled(x[None], y[None])) for x, y in zip(*tasks, strict=True)])


def experiment(options: argparse.Namespace) -> Outcome:
    tasks = draw_tasks(options.episodes, options.steps, options.size)
    tried = {name: torch.stack([costs(make, tasks) for make in grid]) for name, grid in grids().items()}
    learned = {name: by_episode(make, tasks) for name, make in meta_optimizers().items()}
    curves = {name: table[table.sum(1).argmin()] for name, table in tried.items()} | learned
    episodes = torch.arange(1, options.episodes + 1)
    # For each number of episodes, the best single algorithm of all grids.
    least = torch.cat(list(tried.values())).cumsum(1).amin(0)
    regrets = {name: (curve.cumsum(0) - least) / episodes for name, curve in learned.items()}

    figure, (left, right) = panels(
        "Cost by episode, as a mean of the last ten", "Meta-regret per episode, against the best baseline"
    )
    for index, (name, curve) in enumerate(curves.items()):
        style: dict[str, Any] = {"color": f"C{index}", "label": name, "lw": 2 if name in learned else 0.8}
        # Tasks differ far more than optimizers do.
        left.plot(episodes, [curve[max(0, end - 10) : end].mean() for end in episodes.tolist()], **style)
        if name in learned:
            right.plot(episodes, regrets[name], **style)
    right.axhline(0, color="grey", linewidth=0.8)
    left.set(xlabel="episode", ylabel="mean loss of its steps")
    right.set(xlabel="episodes", ylabel="average meta-regret")
    left.legend(ncols=2, fontsize=8)
    right.legend()

    results = {f"last cost, {name}": curve[-1].item() for name, curve in curves.items()}
    results["last cost, gradient descent tuned on that episode"] = (
        tried["gradient descent"][:, -1].min().item()
    )
    for (name, regret), count in product(regrets.items(), (1, options.episodes // 4 or 1, options.episodes)):
        results[f"average regret after {count}, {name}"] = regret[count - 1].item()
    return Outcome(figure, results)


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    counts = {"episodes": 100, "steps": 40, "size": 8}
    return run("regression_episodes", experiment, arguments, description=__doc__, counts=counts)


if __name__ == "__main__":
    main()
