"""Distil a data set into one image a class, so that a classifier trained on those ten fits all the rest.

The classifier is a logistic regression, so its condition is a stationary point. The images start as the
class means, which are also the baseline.
"""

import argparse
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from lightning_hypertune.implicit import custom_root, stationary

from .command import IMAGES, Outcome, accuracy, image_splits, panels, run, show_images
from .minimisers import lbfgs


def objective(weights: Tensor, images: Tensor) -> Tensor:
    return cross_entropy(images @ weights, torch.arange(10)) + 0.01 / 2 * weights.square().sum()


@custom_root(stationary(objective))
def train_on(init: Tensor, images: Tensor) -> Tensor:
    return lbfgs(objective, init, images, gradient_below=1e-7)


def experiment(options: argparse.Namespace) -> Outcome:
    train, _, test = image_splits(options.data, options.train_size, 1, 500)
    mean = train.inputs.mean(0).double()  # Taken off every image, as the classifier has no intercept.
    inputs, members = train.inputs - mean, one_hot(train.targets, 10).double().T
    images = (members @ inputs / members.sum(1, keepdim=True).clamp_min(1)).requires_grad_()
    optimizer = torch.optim.Adam([images], lr=0.02)
    weights, accuracies = inputs.new_zeros(inputs.shape[1], 10), []
    for _step in range(options.steps):
        optimizer.zero_grad()
        weights = train_on(weights, images)
        cross_entropy(inputs @ weights, train.targets).backward()
        accuracies.append(accuracy((test.inputs - mean) @ weights, test.targets))
        optimizer.step()

    figure, (left, right) = panels(
        "Test accuracy after training on ten images", "The ten images, less the mean image"
    )
    left.plot(accuracies, label="distilled")
    left.axhline(accuracies[0], color="grey", label="class means")
    left.set(xlabel="outer step")
    left.legend()
    show_images(right, images)
    return Outcome(figure, {"test_accuracy": accuracies[-1], "class_means_test_accuracy": accuracies[0]})


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    counts = {"train_size": 1200, "steps": 60}
    return run("distillation", experiment, arguments, description=__doc__, counts=counts, data=IMAGES)


if __name__ == "__main__":
    main()
