"""Implicit MAML: learn the weights to which a network is tied while it fits a few points of a sine wave.

A task minimises its own loss plus (kappa / 2) ||weights - anchor||^2. The anchor's gradient needs only
that minimum, and nothing of the path to it. All tasks of a batch are solved as one problem.
"""

import argparse
import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from lightning_hypertune.implicit import auto_solve, custom_root, stationary

from .command import Labelled, Outcome, panels, run
from .minimisers import lbfgs

WIDTH, FEATURES, KAPPA = 24, 4, 1.0
LAYERS = [WIDTH, WIDTH, FEATURES * WIDTH, FEATURES]
GRID = torch.linspace(-5, 5, 50, dtype=torch.float64)


def predict(weights: Tensor, inputs: Tensor) -> Tensor:
    """A network for each task, with a tanh layer and then a linear one. A row of each argument is a task."""
    slope, offset, mixing, output = weights[:, None].split(LAYERS, -1)
    hidden = torch.addcmul(offset, slope, inputs[..., None]).tanh()
    return (hidden * (output @ mixing.view(-1, FEATURES, WIDTH))).sum(-1)


def errors(weights: Tensor, points: Labelled) -> Tensor:
    return (predict(weights, points.inputs) - points.targets).square().mean(1)


def objective(weights: Tensor, anchor: Tensor, seen: Labelled) -> Tensor:
    return errors(weights, seen).sum() + KAPPA / 2 * (weights - anchor).square().sum()


# The tasks are a sample, so their gradient is noisy anyway: a rough solve is enough.
@custom_root(stationary(objective), linear_solver=partial(auto_solve, rtol=1e-2))
def adapt(_: None, anchor: Tensor, seen: Labelled) -> Tensor:
    return lbfgs(objective, anchor.expand(len(seen.inputs), -1), anchor, seen, gradient_below=1e-3)


def waves(tasks: int, shots: int) -> list[Labelled]:
    """The points that each task sees, and its whole curve."""
    amplitude, phase = torch.rand(2, tasks, 1, dtype=torch.float64)
    inputs = 10 * torch.rand(tasks, shots, dtype=torch.float64) - 5, GRID.expand(tasks, -1)
    return [Labelled(x, (0.5 + 1.5 * amplitude) * (x + 2 * math.pi * phase).sin()) for x in inputs]


def experiment(options: argparse.Namespace) -> Outcome:
    scales = torch.tensor([1.0, 3.0, 0.2, 0.2], dtype=torch.float64).repeat_interleave(torch.tensor(LAYERS))
    start = scales * torch.randn_like(scales)
    test_seen, test_curves = waves(50, options.shots)
    anchor = start.clone().requires_grad_()
    optimizer, history = torch.optim.Adam([anchor], lr=0.05), []
    for _ in range(options.steps):
        seen, curves = waves(options.tasks, options.shots)
        optimizer.zero_grad()
        loss = errors(adapt(None, anchor, seen), curves).mean()
        loss.backward()
        optimizer.step()
        history.append(loss.item())

    fits = {"learned": adapt(None, anchor.detach(), test_seen), "random": adapt(None, start, test_seen)}
    shown = errors(fits["learned"], test_curves).median(0).indices
    figure, (left, right) = panels("Error after adapting to new waves", "The test wave of median error")
    left.semilogy(history)
    left.set(xlabel="outer step", ylabel="mean squared error")
    right.plot(GRID, test_curves.targets[shown], color="grey", label="truth")
    right.plot(test_seen.inputs[shown], test_seen.targets[shown], "ko", label="points seen")
    results = {}
    for name, weights in fits.items():
        results[f"{name}_anchor_test_error"] = errors(weights, test_curves).mean().item()
        right.plot(GRID, predict(weights, test_curves.inputs)[shown], label=f"from the {name} anchor")
    right.legend(fontsize=8)
    return Outcome(figure, results)


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    counts = {"shots": 5, "tasks": 16, "steps": 150}
    return run("imaml", experiment, arguments, description=__doc__, counts=counts)


if __name__ == "__main__":
    main()
