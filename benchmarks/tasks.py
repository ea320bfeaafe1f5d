"""The benchmark tasks: a model as its author would leave it, its data, and the knobs on offer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L

from lightning_hypertune.recipes.cifar10 import CIFAR10Data
from lightning_hypertune.recipes.corrupted import CorruptedData
from lightning_hypertune.recipes.fashion_mnist import FashionMNISTData
from lightning_hypertune.recipes.ptb import LanguageModel, PTBData
from lightning_hypertune.recipes.sst2 import SST2Data, TextClassifier
from lightning_hypertune.recipes.tabular import Regressor, TabularData
from lightning_hypertune.recipes.vision import CNN, MLP, AlexNet

from .models import Mixer, PatchTransformer, ResNet, RowGRU, TextCNN


@dataclass(frozen=True)
class Task:
    model: Callable[..., L.LightningModule]
    data: Callable[[Path], L.LightningDataModule]
    epochs: int
    options: dict[str, Any] = field(default_factory=dict)
    trials: int = 50


def fashion(root: Path, **sizes: Any) -> FashionMNISTData:
    return FashionMNISTData(root / "fashion_mnist", **sizes)


LSTM_KNOBS = [
    "variational_dropout",
    "embedding_dropout",
    "weight_dropout",
    "activation_penalty",
    "temporal_penalty",
]
CIFAR_KNOBS = ["scale_noise", "hue", "contrast", "saturation", "brightness", "cutout_size", "cutout_holes"]
PAPER_KNOBS_ONLY = {"exclude": ["weight_decay", "label_smoothing"]}


def corrupted(corruption: str) -> Task:
    return Task(CNN, lambda root: CorruptedData(root / "fashion_mnist", corruption=corruption), 60, IMAGE)


def treebank(root: Path, **sizes: Any) -> PTBData:
    return PTBData(root / "ptb", test_words=30_000, **sizes)


def sentences(root: Path) -> SST2Data:
    return SST2Data(root / "sst2", train_size=None, val_size=None, test_size=None, batch_size=50)


IMAGE = {"augment": "image"}
TASKS = {
    "mlp": Task(MLP, fashion, 60),
    "cnn": Task(CNN, fashion, 60),
    "cnn_augment": Task(CNN, fashion, 60, IMAGE),
    "large": Task(MLP, partial(fashion, train_size=None), 8),
    "large_cnn": Task(CNN, partial(fashion, train_size=None), 8),
    "lstm": Task(LanguageModel, treebank, 28, {"add": LSTM_KNOBS, **PAPER_KNOBS_ONLY}),
    "lstm_output": Task(LanguageModel, treebank, 28, {"knobs": "dropout/output_dropout"}),
    "tabular": Task(
        partial(Regressor, 11), lambda root: TabularData(root / "uci", file="wine-quality-red.txt"), 120
    ),
    "mlp_sgd": Task(partial(MLP, optimizer="sgd", lr=0.1, weight_decay=1e-4, schedule="cosine"), fashion, 60),
    "cifar": Task(
        AlexNet,
        lambda root: CIFAR10Data(root / "cifar10"),
        25,
        {"augment": CIFAR_KNOBS, "start": {"augment/cutout_holes": 1}, **PAPER_KNOBS_ONLY},
    ),
    "transformer": Task(PatchTransformer, fashion, 50),
    "fine_tuning": Task(TextClassifier, lambda root: SST2Data(root / "sst2"), 3, trials=12),
    "text": Task(TextCNN, sentences, 12, {"add": ["embedding_dropout"]}),
    "resnet": Task(ResNet, lambda root: CIFAR10Data(root / "cifar10"), 25, IMAGE),
    "gru": Task(RowGRU, fashion, 30),
    "mixer": Task(Mixer, lambda root: CIFAR10Data(root / "cifar10"), 25, IMAGE),
    "concrete": Task(
        partial(
            Regressor, 8, widths=(128, 128, 128), optimizer="adamw", weight_decay=0.01, schedule="cosine"
        ),
        lambda root: TabularData(root / "uci", file="concrete.txt", batch_size=32),
        150,
    ),
    "energy": Task(partial(Regressor, 8), lambda root: TabularData(root / "uci", file="energy.txt"), 200),
    "long": Task(partial(MLP, widths=(64, 64)), partial(fashion, train_size=32_000, batch_size=32), 50),
    **{f"corrupted_{name}": corrupted(name) for name in ("rotation", "noise")},
}
