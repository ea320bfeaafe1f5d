"""Rank a dozen CNNs by a linear head on their random convolutions, and compare with training each in full."""

import argparse
import time
from collections.abc import Sequence

import numpy as np
import torch

from lightning_hypertune.recipes.vision import CNN
from lightning_hypertune.search import screen

from .command import IMAGES, Outcome, panels, run
from .fits import fit, images

CHANNELS = [
    *((1,), (4,)),
    *((1, 2), (2, 4), (4, 8), (8, 16)),
    *((2, 2, 2), (4, 4, 8), (8, 16, 32)),
    *((2, 4, 4, 4), (4, 8, 8, 16), (8, 16, 32, 32)),
]


def ranks(scores: Sequence[float]) -> np.ndarray:
    """Equal scores share the mean of their ranks."""
    ordered = np.sort(scores)
    return (ordered.searchsorted(scores, "left") + ordered.searchsorted(scores, "right")) / 2


def experiment(options: argparse.Namespace) -> Outcome:
    data, side = images(options, batch_size=64)

    def model(channels: Sequence[int]) -> CNN:
        return CNN(channels=channels, width=128, image_size=side, lr=3e-3)

    def convolutions(channels: Sequence[int]) -> torch.nn.Module:
        """Without the hidden dense layer, so that the head reads the convolutions."""
        network = model(channels)
        network.net = network.net[:-3]
        return network

    fit(model(CHANNELS[0]), data, 1)  # The first fit in a process is slow, which would flatter screening.
    began = time.process_time()
    loaders = data.train_dataloader(), data.val_dataloader()
    screening = screen(
        convolutions, CHANNELS, *loaders, draws=options.draws, examples=1000, seed=options.seed
    )
    screened = time.process_time()
    trained = [fit(model(channels), data, options.epochs).test_accuracy for channels in CHANNELS]
    ended = time.process_time()

    figure, (axes,) = panels("Screening against full training")
    axes.plot(screening.scores, trained, "o")
    for channels, x, y in zip(CHANNELS, screening.scores, trained, strict=True):
        axes.annotate("-".join(map(str, channels)), (x, y), (3, 3), textcoords="offset points", size=7)
    axes.set(xlabel="validation accuracy with random convolutions", ylabel="test accuracy after training")
    return Outcome(
        figure,
        {
            "rank_correlation": float(np.corrcoef(ranks(screening.scores), ranks(trained))[0, 1]),
            "screening_seconds": screened - began,
            "training_seconds": ended - screened,
            "best_test_accuracy": max(trained),
            "screened_best_test_accuracy": trained[CHANNELS.index(screening.best(1)[0])],
        },
    )


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    counts = {"train_size": 4000, "epochs": 8, "draws": 5}
    return run("screening", experiment, arguments, description=__doc__, counts=counts, data=IMAGES)


if __name__ == "__main__":
    main()
