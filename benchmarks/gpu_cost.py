"""Time and peak memory of each callback over a plain fit, on models that keep a GPU busy.

The data are random and lie on the GPU, so no loader hides the callbacks' cost. Precision is bf16-mixed.
"""

import argparse
import contextlib
import gc
import io
import logging
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_hypertune import ImplicitCallback, LearningRateCallback, STNCallback

from .jobs import print_table
from .models import Block, normed

_WORDS = 8192
_BATCHES = 100


class Fitted(L.LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]).flatten(0, -2), batch[1].flatten())

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-4)


class Recurrent(nn.LSTM):
    def forward(self, words: Tensor) -> Tensor:
        return super().forward(words)[0]


def resnet() -> nn.Module:
    widths = pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512])
    blocks = [Block(inputs, outputs, outputs // inputs) for inputs, outputs in widths]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(512, 10)
    return nn.Sequential(normed(3, 64, 3, 1), nn.ReLU(), *blocks, *head)


def transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True, norm_first=True)
    encoder = nn.TransformerEncoder(layer, 12, nn.LayerNorm(768), enable_nested_tensor=False)
    return nn.Sequential(nn.Embedding(_WORDS, 768), encoder, nn.Linear(768, _WORDS))


def lstm() -> nn.Module:
    body = Recurrent(1024, 1024, 2, batch_first=True, dropout=0.2)
    return nn.Sequential(nn.Embedding(_WORDS, 1024), body, nn.Dropout(0.2), nn.Linear(1024, _WORDS))


@dataclass(frozen=True)
class Model:
    net: Callable[[], nn.Module]
    batch: tuple[int, ...]
    options: dict[str, Any] = field(default_factory=dict)

    def loader(self, batches: int, device: str) -> DataLoader:
        if self.options:
            inputs = torch.rand(batches, *self.batch, device=device)
            labels = torch.randint(10, (batches, self.batch[0]), device=device)
        else:
            inputs, labels = torch.randint(_WORDS, (2, batches, *self.batch), device=device)
        return DataLoader(list(zip(inputs, labels, strict=True)), None)


MODELS = {
    "resnet18": Model(resnet, (256, 3, 32, 32), {"augment": "image"}),
    "transformer": Model(transformer, (32, 256)),
    "lstm": Model(lstm, (128, 70)),
}
CALLBACKS: dict[str, Callable[..., L.Callback]] = {
    "STNCallback": STNCallback,
    "LearningRateCallback": lambda **_: LearningRateCallback(),
    "ImplicitCallback": ImplicitCallback,
}


def fit(model: Model, callback: str | None, steps: int, seed: int) -> tuple[float, float]:
    """Seconds, and the peak in MB."""
    gc.collect()
    L.seed_everything(seed, verbose=False)
    module, loaders = Fitted(model.net()), [model.loader(count, "cuda") for count in (_BATCHES, 10)]
    trainer = L.Trainer(
        accelerator="cuda",
        devices=1,
        precision="bf16-mixed",
        max_steps=steps,
        callbacks=[CALLBACKS[callback](**model.options)] if callback else [],
        barebones=True,
    )
    torch.cuda.reset_peak_memory_stats()
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        began = time.perf_counter()
        trainer.fit(module, *loaders)
        torch.cuda.synchronize()
    return time.perf_counter() - began, torch.cuda.max_memory_allocated() / 1e6


def row(name: str, options: argparse.Namespace) -> list[str]:
    model, contenders = MODELS[name], [None, *options.callbacks]
    # Loads the kernels of each.
    for callback in contenders:
        fit(model, callback, 30, 0)
    seeds = [[fit(model, each, options.steps, seed) for each in contenders] for seed in range(options.seeds)]
    cells = [name, f"{median(fits[0][0] for fits in seeds):.1f} s, {seeds[0][0][1]:.0f} MB"]
    for index in range(1, len(contenders)):
        times = ", ".join(f"{fits[index][0] / fits[0][0]:.2f}" for fits in seeds)
        cells.append(f"{times} ({seeds[0][index][1] / seeds[0][0][1]:.2f})")
    return cells


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    arguments.add_argument("--callbacks", nargs="+", choices=list(CALLBACKS), default=list(CALLBACKS))
    arguments.add_argument("--steps", type=int, default=1000)
    arguments.add_argument("--seeds", type=int, default=2)
    options = arguments.parse_args()
    logging.disable(logging.INFO)
    header = ["Time by seed (memory)", "Plain", *options.callbacks]
    print_table(header, (row(name, options) for name in options.models))


if __name__ == "__main__":
    main()
