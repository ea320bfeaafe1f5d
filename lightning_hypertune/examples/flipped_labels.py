"""Find flipped labels by learned example weights and by influence scores, and undo their harm.

A fifth of the training labels are changed at random. The validation labels are clean. With one layer the
model is softmax regression.
"""

import argparse
import copy
import logging
import math
from collections.abc import Sequence

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score, roc_curve
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_hypertune import ImplicitCallback, TensorKnob
from lightning_hypertune.implicit import influence
from lightning_hypertune.recipes.splits import Rows, collate

from .command import IMAGES, Outcome, image_splits, panels, run

FLIPPED_SHARE = 0.2


class WeightedClassifier(L.LightningModule):
    """Training batches are (inputs, labels, row numbers). Keeps the weights of its best validation epoch."""

    def __init__(self, features: int, examples: int, layers: int) -> None:
        super().__init__()
        self.net = nn.Sequential()
        for _ in range(layers - 1):
            self.net.extend([nn.Linear(features, 128), nn.ReLU()])
            features = 128
        self.net.append(nn.Linear(features, 10))
        self.example_weights: Tensor
        self.register_buffer("example_weights", torch.full((examples,), 0.5))
        self._best = (math.inf, self.net.state_dict())

    def losses(self, batch: Sequence[Tensor]) -> Tensor:
        return F.cross_entropy(self.net(batch[0]), batch[1], reduction="none")

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        return (self.example_weights[batch[2]] * self.losses(batch)).mean()

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self.log("val_loss", self.losses(batch).mean())

    def on_validation_end(self) -> None:
        loss = self.trainer.callback_metrics["val_loss"].item()
        if loss < self._best[0]:
            self._best = (loss, copy.deepcopy(self.net.state_dict()))

    def on_fit_end(self) -> None:
        self.net.load_state_dict(self._best[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 3e-3)


def experiment(options: argparse.Namespace) -> Outcome:
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    train, val, test = image_splits(options.data, options.train_size, options.val_size, options.test_size)
    count = len(train.targets)
    flipped = torch.randperm(count) < FLIPPED_SHARE * count
    noisy = torch.where(flipped, (train.targets + torch.randint(1, 10, (count,))) % 10, train.targets)

    def loader(*columns: Tensor, shuffle: bool = False) -> DataLoader:
        return DataLoader(Rows(*columns), options.batch_size, shuffle=shuffle, collate_fn=collate)

    def fit(labels: Tensor, *, tuned: bool = False) -> WeightedClassifier:
        torch.manual_seed(options.seed)
        model = WeightedClassifier(train.inputs.shape[1], count, options.layers)
        knob = TensorKnob(model, "example_weights", range=(0, 1))
        trainer = L.Trainer(
            accelerator="cpu",
            max_epochs=options.epochs,
            callbacks=[ImplicitCallback(knob)] if tuned else [],
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
            num_sanity_val_steps=0,
        )
        trainer.fit(model, loader(train.inputs, labels, torch.arange(count), shuffle=True), loader(*val))
        return model

    models = {"clean": fit(train.targets), "flipped": fit(noisy), "reweighted": fit(noisy, tuned=True)}
    plain = models["flipped"]
    suspicion = {
        "example_weights": -models["reweighted"].example_weights,
        "influence": -influence(plain, plain.losses, loader(train.inputs, noisy), loader(*val)).scores,
        "training_loss": plain.losses((train.inputs, noisy)).detach(),
    }
    losses = {name: model.losses(test).mean().item() for name, model in models.items()}

    figure, (curves, bars) = panels("Finding the flipped labels", "Test loss")
    results = {f"auroc_{name}": float(roc_auc_score(flipped, scores)) for name, scores in suspicion.items()}
    for name, scores in suspicion.items():
        label = f"{name.replace('_', ' ')}: AUROC {results[f'auroc_{name}']:.3f}"
        curves.plot(*roc_curve(flipped, scores)[:2], label=label)
    curves.set(xlabel="share of clean labels flagged", ylabel="share of flipped labels flagged")
    curves.legend()
    bars.bar_label(bars.bar(list(losses), list(losses.values())), fmt="%.3f")
    results |= {f"test_loss_{name}": loss for name, loss in losses.items()}
    results["recovered"] = (losses["flipped"] - losses["reweighted"]) / (losses["flipped"] - losses["clean"])
    return Outcome(figure, results)


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    counts = {
        "train_size": 1000,
        "val_size": 400,
        "test_size": 390,
        "layers": 1,
        "epochs": 40,
        "batch_size": 250,
    }
    return run("flipped_labels", experiment, arguments, description=__doc__, counts=counts, data=IMAGES)


if __name__ == "__main__":
    main()
