"""Random against grid search over seven hyperparameters of an MLP (Bergstra and Bengio, 2012).

The grid has two values on each axis, at a quarter and three quarters of its range, and depths 1 and 2:
128 trials. The random trials are cut into experiments of 1, 2, 4, ... trials, and each experiment's winner by
validation is tested.
"""

import argparse
import copy
from collections.abc import Mapping, Sequence
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from lightning_hypertune.recipes.vision import MLP
from lightning_hypertune.search import Choice, Fit, Float, Int, Params, SearchResult, search

from .command import IMAGES, Outcome, panels, run
from .fits import QUIET, Scores, images

RANGES = {
    "lr": Float(1e-4, 1e-1, log=True),
    "width": Int(16, 256, log=True),
    "depth": Int(1, 3),
    "batch_size": Int(32, 256, log=True),
    "input_dropout": Float(0.0, 0.5),
    "hidden_dropout": Float(0.0, 0.6),
    "weight_decay": Float(1e-7, 1e-2, log=True),
}
GRID = {name: Choice(span.points(5)[1::2]) for name, span in RANGES.items()} | {"depth": Choice([1, 2])}


def explore(
    options: argparse.Namespace, method: str, space: Mapping[str, Any], trials: int
) -> tuple[SearchResult, np.ndarray]:
    """The result, and the validation and test accuracy of each trial."""
    loaded, side = images(options, batch_size=1)
    scored: dict[str, Scores] = {}

    def build(params: Params) -> Fit:
        depth, data = params["depth"], copy.copy(loaded)
        data.batch_size = params["batch_size"]
        model = MLP(
            widths=[params["width"]] * depth,
            dropout=[params["input_dropout"], *[params["hidden_dropout"]] * depth],
            lr=params["lr"],
            weight_decay=params["weight_decay"],
            image_size=side,
        )
        scores = scored.setdefault(params.name, Scores())
        epochs = options.epochs
        return Fit(
            model, data, max_epochs=epochs, check_val_every_n_epoch=epochs, callbacks=[scores], **QUIET
        )

    with TemporaryDirectory() as folder:
        result = search(
            build,
            space,
            method=method,
            trials=trials,
            monitor="val_accuracy",
            seed=options.seed,
            folder=folder,
            progress=False,
        )
    return result, np.array([(s.curve[-1], s.test_accuracy) for s in scored.values() if s.curve])


def winners(scores: np.ndarray, size: int) -> np.ndarray:
    """The test accuracy of each experiment's best trial by validation."""
    experiments = scores[: len(scores) // size * size].reshape(-1, size, 2)
    return experiments[range(len(experiments)), experiments[..., 0].argmax(1), 1]


def experiment(options: argparse.Namespace) -> Outcome:
    _, grid = explore(options, "grid", GRID, options.grid_trials)
    result, random = explore(options, "random", RANGES, options.random_trials)
    (grid_accuracy,) = winners(grid, len(grid))
    sizes = [2**power for power in range(len(random).bit_length())]
    medians = {size: float(np.median(winners(random, size))) for size in sizes}

    figure, (left, right) = panels("The winner of a random search", "Share of the effect, by fANOVA")
    for size in sizes:
        accuracies = winners(random, size)
        left.plot([size] * len(accuracies), accuracies, ".", color="C0", alpha=0.4)
    left.plot(sizes, list(medians.values()), color="C0", label="random: median")
    left.axhline(grid_accuracy, color="C1", label=f"grid of {len(grid)}")
    left.set_xscale("log", base=2)
    left.set(xlabel="trials", ylabel="test accuracy", ylim=(medians[1] - 0.03, None))
    left.legend(loc="lower right")
    right.barh(list(result.importance)[::-1], list(result.importance.values())[::-1])
    results = {f"random_{size}_test_accuracy": median for size, median in medians.items()}
    return Outcome(figure, {"grid_test_accuracy": float(grid_accuracy), **results})


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    counts = {"train_size": 1000, "epochs": 5, "grid_trials": 128, "random_trials": 128}
    return run("random_search", experiment, arguments, description=__doc__, counts=counts, data=IMAGES)


if __name__ == "__main__":
    main()
