"""Tune the penalty of a Crammer-Singer multiclass SVM, through the solution of its dual.

The dual has a row on the simplex for each example, so its condition is a projected gradient step.
"""

import argparse
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from lightning_hypertune.implicit import custom_fixed_point, project_simplex, projected_gradient

from .command import IMAGES, Labelled, Outcome, accuracy, image_splits, panels, run, show_images
from .minimisers import accelerate


def primal(dual: Tensor, penalty: Tensor, train: Labelled) -> Tensor:
    """The weights, from one-hot targets."""
    return train.inputs.T @ (train.targets - dual) / penalty


def objective(dual: Tensor, penalty: Tensor, train: Labelled) -> Tensor:
    return penalty / 2 * primal(dual, penalty, train).square().sum() + (dual * train.targets).sum()


@custom_fixed_point(projected_gradient(objective, lambda z, *_: project_simplex(z)))
def solve_dual(init: Tensor, penalty: Tensor, train: Labelled) -> Tensor:
    step = penalty / torch.linalg.matrix_norm(train.inputs, 2) ** 2

    def update(dual: Tensor) -> Tensor:
        return project_simplex(dual - step * (train.targets - train.inputs @ primal(dual, penalty, train)))

    return accelerate(update, init, change_below=1e-7 * step.item())


def experiment(options: argparse.Namespace) -> Outcome:
    splits = image_splits(options.data, options.train_size, 300, 300)
    # Centred, as the SVM has no intercept, and scaled so that one range of penalties suits any images.
    mean = splits[0].inputs.mean(0)
    scale = splits[0].inputs.var(0, correction=0).sum().sqrt().clamp_min(1e-6)
    train, val, test = (
        Labelled(((part.inputs - mean) / scale).double(), one_hot(part.targets, 10).double())
        for part in splits
    )

    log_penalty = torch.tensor(4.0, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Rprop([log_penalty], lr=0.5)
    dual, history = train.targets, []
    for _ in range(options.steps):
        optimizer.zero_grad()
        penalty = log_penalty.exp()
        dual = solve_dual(dual, penalty, train)
        weights = primal(dual, penalty, train)
        loss = (val.inputs @ weights - val.targets).square().sum(1).mean() / 2
        loss.backward()
        history.append((penalty.item(), loss.item()))
        optimizer.step()

    penalties, losses = zip(*history, strict=True)
    figure, (left, right) = panels("Descent on the penalty", "The weights of each class")
    left.plot(penalties, losses, "o")
    left.annotate("start", (penalties[0], losses[0]), (-30, -3), textcoords="offset points")
    left.set(xlabel="penalty", ylabel="validation squared error")
    show_images(right, weights.T)
    results = {"penalty": penalties[-1], "first_val_loss": losses[0], "val_loss": losses[-1]}
    return Outcome(figure, results | {"test_accuracy": accuracy(test.inputs @ weights, splits[2].targets)})


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    counts = {"train_size": 300, "steps": 15}
    return run("svm", experiment, arguments, description=__doc__, counts=counts, data=IMAGES)


if __name__ == "__main__":
    main()
