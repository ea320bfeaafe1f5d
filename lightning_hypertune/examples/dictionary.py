"""Task-driven dictionary learning: choose a few atoms whose sparse codes classify images well.

The codes solve an elastic net, so their condition is a proximal gradient step. The dictionary starts
from the principal components, which are also the baseline.
"""

import argparse
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from lightning_hypertune.implicit import custom_fixed_point, prox_elastic_net, proximal_gradient

from .command import IMAGES, Labelled, Outcome, accuracy, image_splits, panels, run, show_images
from .minimisers import accelerate

L1, L2 = 0.1, 0.05


def reconstruction(codes: Tensor, atoms: Tensor, images: Tensor) -> Tensor:
    return (images - codes @ atoms).square().sum() / 2


def shrink(codes: Tensor, step: float, *_: Tensor) -> Tensor:
    return prox_elastic_net(codes, step * L1, step * L2)


@custom_fixed_point(proximal_gradient(reconstruction, shrink))
def encode(_: None, atoms: Tensor, images: Tensor) -> Tensor:
    gram, overlaps = atoms @ atoms.T, images @ atoms.T
    step = 1 / torch.linalg.matrix_norm(gram, 2).item()
    return accelerate(lambda z: shrink(z - step * (z @ gram - overlaps), step), overlaps, change_below=1e-6)


def learn(
    start: Tensor, train: Labelled, test: Labelled, steps: int, *, fixed: bool
) -> tuple[Tensor, list[float]]:
    """Train a classifier of the codes, and the atoms unless `fixed`. Returns them and the test accuracies."""
    atoms = start.clone().requires_grad_(not fixed)
    classifier = torch.nn.Linear(len(atoms), 10, dtype=atoms.dtype)
    groups = [{"params": classifier.parameters(), "weight_decay": 1e-3}, {"params": [atoms], "lr": 0.01}]
    optimizer, accuracies = torch.optim.Adam(groups, lr=0.1), []
    for _ in range(steps):
        optimizer.zero_grad()
        cross_entropy(classifier(encode(None, atoms, train.inputs)), train.targets).backward()
        optimizer.step()
        with torch.no_grad():
            atoms.copy_(normalize(atoms))
            accuracies.append(accuracy(classifier(encode(None, atoms, test.inputs)), test.targets))
    return atoms, accuracies


def experiment(options: argparse.Namespace) -> Outcome:
    splits = image_splits(options.data, options.train_size, 1, 500)[::2]
    mean = splits[0].inputs.mean(0)
    train, test = (Labelled((part.inputs - mean).double(), part.targets) for part in splits)
    components = torch.linalg.svd(train.inputs, full_matrices=False).Vh[: options.atoms]
    _, baseline = learn(components, train, test, options.steps, fixed=True)
    atoms, accuracies = learn(components, train, test, options.steps, fixed=False)

    figure, (left, right) = panels("Test accuracy", "Principal components (top) and learned atoms")
    left.plot(accuracies, label="task-driven atoms")
    left.plot(baseline, label="principal components")
    left.set(xlabel="outer step")
    left.legend()
    show_images(right, torch.cat([components, atoms]), across=len(atoms))
    return Outcome(figure, {"test_accuracy": accuracies[-1], "unsupervised_test_accuracy": baseline[-1]})


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    counts = {"train_size": 1000, "atoms": 4, "steps": 200}
    return run("dictionary", experiment, arguments, description=__doc__, counts=counts, data=IMAGES)


if __name__ == "__main__":
    main()
