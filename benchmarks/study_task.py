"""The task of the search benchmarks, and a hand-written Optuna loop over it.

An MLP learns 2,000 Fashion-MNIST images for 36 epochs, and overfits them unless it is regularised.
"""

import copy
import logging
import time
import warnings
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import lightning as L
import optuna
import torch
import torch.nn.functional as F

from lightning_hypertune.recipes.fashion_mnist import FashionMNISTData
from lightning_hypertune.recipes.vision import MLP

from .runs import KeepBest

EPOCHS = 36
# The ranges of what has no gradient. All but the depth are searched on a log scale.
RANGES = {"depth": (1, 3), "width": (64, 512), "batch_size": (64, 256), "lr": (3e-4, 5e-3)}
AUTHORED = {"depth": 2, "width": 256, "batch_size": 128, "lr": 1e-3}
QUIET: dict[str, Any] = {
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


def prepare() -> None:
    # Weight decay leaves denormal numbers, whose slowness would be charged to the trials that use it.
    torch.set_flush_denormal(True)
    warnings.simplefilter("ignore")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for name in ("lightning.pytorch", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.ERROR)


@cache
def _loaded(root: Path) -> FashionMNISTData:
    data = FashionMNISTData(root / "fashion_mnist", train_size=2000, val_size=2000)
    data.prepare_data()
    return data


def data_of(root: Path, params: Mapping[str, Any]) -> FashionMNISTData:
    data = copy.copy(_loaded(root))
    data.batch_size = params["batch_size"]
    return data


def model_of(params: Mapping[str, Any]) -> MLP:
    return MLP(
        widths=[params["width"]] * params["depth"],
        lr=params["lr"],
        dropout=[params.get(f"dropout_{layer}", 0.0) for layer in range(params["depth"] + 1)],
        weight_decay=params.get("weight_decay", 0.0),
    )


@torch.no_grad()
def test_loss(root: Path, params: Mapping[str, Any], weights: Mapping[str, Any]) -> float:
    model = model_of(params).eval()
    model.load_state_dict(weights)
    images, labels = _loaded(root).splits.test.tensors
    return F.cross_entropy(model(images), labels).item()


def fit(root: Path, params: Mapping[str, Any], seed: int, callbacks: list[Any], epochs: int = EPOCHS) -> None:
    L.seed_everything(seed, verbose=False)
    model, data = model_of(params), data_of(root, params)
    trainer = L.Trainer(
        accelerator="cpu", max_epochs=epochs, callbacks=callbacks, enable_checkpointing=False, **QUIET
    )
    trainer.fit(model, datamodule=data)


def plain_fit_seconds(root: Path) -> float:
    """The processor time of the author's fit at this moment, from a twelfth of its epochs."""
    began = time.process_time()
    fit(root, AUTHORED, 0, [], EPOCHS // 12)
    return 12 * (time.process_time() - began)


def suggest_architecture(trial: optuna.Trial) -> None:
    trial.suggest_int("depth", *RANGES["depth"])
    trial.suggest_int("width", *RANGES["width"], log=True)
    trial.suggest_int("batch_size", *RANGES["batch_size"], log=True)
    trial.suggest_float("lr", *RANGES["lr"], log=True)


def suggest_everything(trial: optuna.Trial) -> None:
    suggest_architecture(trial)
    for layer in range(trial.params["depth"] + 1):
        trial.suggest_float(f"dropout_{layer}", 0.0, 0.7 if layer else 0.5)
    trial.suggest_float("weight_decay", 1e-6, 3e-3, log=True)


class Pruning(KeepBest):
    def __init__(self, trial: optuna.Trial) -> None:
        super().__init__()
        self.trial, self.pruned = trial, False

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        super().on_validation_end(trainer, pl_module)
        self.trial.report(self.loss, trainer.current_epoch + 1)
        if trainer.current_epoch + 1 < EPOCHS and self.trial.should_prune():
            trainer.should_stop = self.pruned = True


def hand_written_study(name: str, seed: int, storage: str | None = None) -> optuna.Study:
    return optuna.create_study(
        storage=storage,
        study_name=name,
        sampler=optuna.samplers.TPESampler(seed=seed, group=True),
        pruner=optuna.pruners.HyperbandPruner(EPOCHS // 9, EPOCHS),
    )


def hand_written_objective(
    root: Path, seed: int, suggest: Callable[[optuna.Trial], None], done: Callable[[Pruning], None]
) -> Callable[[optuna.Trial], float]:
    def objective(trial: optuna.Trial) -> float:
        suggest(trial)
        best = Pruning(trial)
        fit(root, trial.params, seed, [best])
        done(best)
        if best.pruned:
            raise optuna.TrialPruned
        return best.loss

    return objective
