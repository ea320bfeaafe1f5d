"""The images and the quiet Trainer of the examples that fit Lightning modules."""

import argparse
import logging
import warnings
from typing import Any

import lightning as L
import torch

from lightning_hypertune.recipes.digits import DigitsData
from lightning_hypertune.recipes.fashion_mnist import FashionMNISTData

from .command import accuracy

QUIET: dict[str, Any] = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}
MOST_DIGITS = 900


def images(options: argparse.Namespace, batch_size: int) -> tuple[Any, int]:
    """A loaded data module, and the side of its images. There are digits for only 900 training images."""
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", r".*(does not have many workers|LeafSpec)")
    if options.data is None:
        size = min(options.train_size, MOST_DIGITS)
        data = DigitsData(train_size=size, val_size=400, test_size=497, batch_size=batch_size)
    else:
        data = FashionMNISTData(
            options.data, train_size=options.train_size, val_size=1000, batch_size=batch_size
        )
    return data, data.splits.train.tensors[0].shape[-1]


class Scores(L.Callback):
    """The validation accuracy at each validation, and the test accuracy at the best of them."""

    def __init__(self) -> None:
        self.curve: list[float] = []
        self._weights: dict[str, torch.Tensor] = {}
        self.test_accuracy = torch.nan

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        score = trainer.callback_metrics["val_accuracy"].item()
        if score > max(self.curve, default=-1):
            self._weights = {name: value.clone() for name, value in pl_module.state_dict().items()}
        self.curve.append(score)

    @torch.no_grad()
    def on_train_end(self, trainer: Any, pl_module: L.LightningModule) -> None:
        pl_module.load_state_dict(self._weights)
        inputs, labels = trainer.datamodule.splits.test.tensors
        outputs = [pl_module.eval()(part.to(pl_module.device)).cpu() for part in inputs.split(500)]
        self.test_accuracy = accuracy(torch.cat(outputs), labels)


def fit(model: L.LightningModule, data: Any, epochs: int, *callbacks: L.Callback) -> Scores:
    scores = Scores()
    L.Trainer(max_epochs=epochs, devices=1, callbacks=[*callbacks, scores], **QUIET).fit(
        model, datamodule=data
    )
    return scores
