"""Greedy layer-wise pretraining against random starts, on a network of five sigmoid layers.

`random` is torch's own start. `wide_random` is the start that pretraining itself begins from, uniform in
±4 sqrt(6 / (fan_in + fan_out)), so its difference from the pretrained starts is what they learned.
"""

import argparse
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from lightning_hypertune.recipes.sigmoid import SigmoidNet
from lightning_hypertune.search import Pretraining

from .command import IMAGES, Outcome, panels, run
from .fits import Scores, fit, images

STARTS = {"random": "none", "wide_random": "none", "autoencoder": "autoencoder", "rbm": "rbm"}


def experiment(options: argparse.Namespace) -> Outcome:
    data, side = images(options, batch_size=64)

    def trained(start: str, seed: int) -> Scores:
        torch.manual_seed(seed)
        model = SigmoidNet(image_size=side)
        for layer in model.net[1:-1:2] if start == "wide_random" else ():
            nn.init.xavier_uniform_(layer.weight, gain=4)
        return fit(model, data, options.epochs, Pretraining(STARTS[start], epochs=options.pretraining_epochs))

    figure, (axes,) = panels("Five sigmoid layers, from four starts")
    results = {}
    for start in STARTS:
        runs = [trained(start, options.seed + repeat) for repeat in range(options.repeats)]
        curves, epochs = np.array([scores.curve for scores in runs]), range(1, options.epochs + 1)
        axes.plot(epochs, curves.mean(0), label=start)
        axes.fill_between(epochs, curves.min(0), curves.max(0), alpha=0.2)
        results[f"{start}_test_accuracy"] = float(np.mean([scores.test_accuracy for scores in runs]))
    axes.set(xlabel="epochs with labels", ylabel="validation accuracy")
    axes.legend()
    return Outcome(figure, results)


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    counts = {"train_size": 2000, "epochs": 20, "pretraining_epochs": 10, "repeats": 3}
    return run("pretraining", experiment, arguments, description=__doc__, counts=counts, data=IMAGES)


if __name__ == "__main__":
    main()
