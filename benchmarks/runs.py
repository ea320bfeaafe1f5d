"""One timed and scored fit."""

import contextlib
import copy
import io
import logging
import math
import time
import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor

from .tasks import TASKS


class KeepBest(L.Callback):
    def __init__(self) -> None:
        self.loss = math.inf
        self.weights: dict[str, Any] = {}

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        loss = trainer.callback_metrics["val_loss"].item()
        loss = math.inf if math.isnan(loss) else loss
        if loss < self.loss or not self.weights:
            self.loss, self.weights = loss, copy.deepcopy(pl_module.state_dict())


class StopAtOnce(L.Callback):
    def on_train_batch_end(self, trainer: L.Trainer, *args: Any) -> None:
        trainer.should_stop = True


@cache
def _data(task: str, root: Path) -> Any:
    data = TASKS[task].data(root)
    data.prepare_data()
    return data


def train(
    task: str,
    root: Path,
    accelerator: str,
    seed: int,
    callbacks: Sequence[L.Callback],
    ranks: Mapping[str, Any] | None = None,
    **model_options: Any,
) -> tuple[L.Trainer, float]:
    """The Trainer after its fit, and the fit's seconds. `ranks` has a `strategy` and `devices`."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    data = _data(task, root)
    L.seed_everything(seed, verbose=False)
    model = TASKS[task].model(**model_options)
    trainer = L.Trainer(
        accelerator=accelerator,
        **(ranks or {"devices": 1}),
        max_epochs=TASKS[task].epochs,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        began = time.perf_counter()
        trainer.fit(model, datamodule=data)
        return trainer, time.perf_counter() - began


@torch.no_grad()
def _predict(model: Any, loader: Any) -> tuple[Tensor, Tensor]:
    model.eval().on_test_epoch_start()
    outputs, targets = zip(*((model(*inputs), target) for *inputs, target in loader), strict=True)
    return torch.cat(outputs), torch.cat(targets)


def score(trainer: Any, best: KeepBest) -> dict[str, float | None]:
    """Test scores of the epoch with the best validation loss, and the test loss of the last epoch."""
    model, data = trainer.lightning_module.cpu(), trainer.datamodule
    last = model.loss(*_predict(model, data.test_dataloader())).item()
    model.load_state_dict(best.weights)
    outputs, targets = _predict(model, data.test_dataloader())
    scores = {"val_loss": best.loss, "test_loss": model.loss(outputs, targets).item(), "last_loss": last}
    if targets.is_floating_point():
        return scores | {"accuracy": None, "scaled_loss": None}
    held_out, labels = (part.flatten(0, targets.dim() - 1) for part in _predict(model, data.val_dataloader()))
    temperature = min(
        torch.logspace(-0.3, 0.5, 33), key=lambda t: F.cross_entropy(held_out / t, labels).item()
    )
    return scores | {
        "accuracy": (outputs.argmax(-1) == targets).float().mean().item(),
        "scaled_loss": model.loss(outputs / temperature, targets).item(),
    }
