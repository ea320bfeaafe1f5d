"""Tune the penalty of scikit-learn's ridge regression by gradient descent on the validation error.

The second plot shows that the Jacobian of a rough solution is about as accurate as that solution.
"""

import argparse
import math
from collections.abc import Callable, Sequence

import torch
from matplotlib.axes import Axes
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge
from torch import Tensor

from lightning_hypertune.implicit import custom_root, stationary
from lightning_hypertune.recipes.files import DataError
from lightning_hypertune.recipes.splits import draw
from lightning_hypertune.recipes.tabular import TabularData

from .command import Labelled, Outcome, panels, run


def objective(weights: Tensor, penalty: Tensor, train: Labelled) -> Tensor:
    return ((train.inputs @ weights - train.targets).square().sum() + penalty * weights.square().sum()) / 2


@custom_root(stationary(objective))
def fit(_: None, penalty: Tensor, train: Labelled) -> Tensor:
    return Ridge(penalty.item(), fit_intercept=False).fit(train.inputs.numpy(), train.targets.numpy()).coef_


def load(options: argparse.Namespace) -> list[Labelled]:
    """Standardised training and validation rows."""
    if options.data:
        if not options.data.exists():
            raise DataError(f"{options.data} does not exist. Give --data the path of a table.")
        splits = TabularData(options.data, train_size=options.train_size, url=None).splits
        return [Labelled(*(column.double() for column in rows.tensors)) for rows in splits[:2]]
    inputs, targets = ((x - x.mean(0)) / x.std(0) for x in map(torch.tensor, load_diabetes(return_X_y=True)))
    splits = draw(len(targets), options.seed, train_size=options.train_size, val_size=None)
    return [Labelled(inputs[rows], targets[rows]) for rows in splits]


def plot_errors(axes: Axes, train: Labelled) -> None:
    """Stop gradient descent early, and differentiate its result in both ways."""
    curvature = torch.linalg.matrix_norm(train.inputs, 2) ** 2
    penalty, step = curvature / 4, 0.8 / curvature
    gradient = stationary(objective)

    def descend(_: None, penalty: Tensor, train: Labelled, *, steps: int) -> Tensor:
        weights = torch.zeros_like(train.inputs[0])
        for _step in range(steps):
            weights = weights - step * gradient(weights, penalty, train)
        return weights

    def with_slope(solver: Callable[..., Tensor], **options: int) -> tuple[Tensor, ...]:
        return torch.func.jvp(
            lambda a: solver(None, a, train, **options), (penalty,), (torch.ones_like(penalty),)
        )

    exact = with_slope(fit)
    for label, solver in (
        ("implicit", custom_root(gradient, tolerance=math.inf)(descend)),
        ("unrolled", descend),
    ):
        rough = [with_slope(solver, steps=steps) for steps in (1, 4, 10, 20, 30, 45, 60)]
        errors = [[(pair[i] - exact[i]).norm() / exact[i].norm() for pair in rough] for i in (0, 1)]
        axes.loglog(*errors, "o-", label=label)
    axes.set(xlabel="relative error of the solution", ylabel="relative error of its Jacobian")
    axes.legend()


def experiment(options: argparse.Namespace) -> Outcome:
    train, val = load(options)

    def val_error(log_penalty: Tensor) -> Tensor:
        return (val.inputs @ fit(None, log_penalty.exp(), train) - val.targets).square().mean()

    log_penalty = torch.tensor(math.log(3000), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Rprop([log_penalty], lr=0.5)
    penalties, errors = [], []
    for _ in range(options.steps):
        optimizer.zero_grad()
        error = val_error(log_penalty)
        error.backward()
        penalties.append(log_penalty.exp().item())
        errors.append(error.item())
        optimizer.step()

    grid = torch.logspace(-2, 4, 60, dtype=torch.float64)
    curve = torch.vmap(val_error)(grid.log())
    figure, (left, right) = panels("Descent on the penalty", "Differentiating a rough solution")
    left.semilogx(grid, curve, color="grey", label="grid of 60")
    left.plot(penalties, errors, "o", label=f"{options.steps} hypergradient steps")
    left.set(xlabel="penalty", ylabel="validation mean squared error")
    left.legend()
    plot_errors(right, train)
    return Outcome(
        figure, {"penalty": penalties[-1], "val_error": errors[-1], "best_grid_error": curve.min().item()}
    )


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    data = "a table whose last column is the target (default: scikit-learn's diabetes data)"
    counts = {"train_size": 30, "steps": 20}
    return run("ridge", experiment, arguments, description=__doc__, counts=counts, data=data)


if __name__ == "__main__":
    main()
