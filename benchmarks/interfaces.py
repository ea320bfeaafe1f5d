"""The time of each feature through Python and through `hypertune`, on a model that defaults never saw."""

import argparse
import contextlib
import io
import logging
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_hypertune import ImplicitCallback, LearningRateCallback, ScheduleReplay, STNCallback
from lightning_hypertune.optim import DoG

from .jobs import ROOT, print_table

EPOCHS = 5
# The model's width, and the training examples.
SIZES = {"small": (32, 3200), "10x steps": (32, 32_000), "10x weights": (112, 3200)}
# Each feature's callbacks and overrides, given the schedule file of the tuned run.
FEATURES: dict[str, Callable[[Path], tuple[list[L.Callback], list[str]]]] = {
    "plain": lambda _: ([], ["tuner=none"]),
    "STNCallback": lambda _: ([STNCallback()], []),
    "LearningRateCallback": lambda _: ([LearningRateCallback()], ["tuner=none", "lr_tuner=hypergradient"]),
    "ImplicitCallback": lambda _: ([ImplicitCallback()], ["tuner=implicit"]),
    "ScheduleReplay": lambda path: ([ScheduleReplay(path)], ["tuner=replay", f"tuner.path={path}"]),
    "DoG": lambda _: ([], ["tuner=none", "optimizer=dog"]),
}


class Sequences(L.LightningDataModule):
    """Tokens, labelled by the largest of four random scores of them."""

    def __init__(self, examples: int) -> None:
        super().__init__()
        rng = torch.Generator().manual_seed(0)
        tokens = torch.randint(100, (examples + 320, 8), generator=rng)
        labels = torch.randn(100, 4, generator=rng)[tokens].sum(1).argmax(1)
        self._train = TensorDataset(tokens[:examples], labels[:examples])
        self._validation = TensorDataset(tokens[examples:], labels[examples:])

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self._train, 32, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self._validation, 32)


class Reader(L.LightningModule):
    def __init__(self, width: int, dog: bool = False) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Embedding(100, width), nn.Dropout(0.1))
        self.gru = nn.GRU(width, width, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(width, 4))
        self._dog = dog

    def training_step(self, batch: list[Tensor]) -> Tensor:
        states, _ = self.gru(self.embed(batch[0]))
        return nn.functional.cross_entropy(self.head(states.mean(1)), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return DoG(self.parameters()) if self._dog else torch.optim.AdamW(self.parameters(), 3e-3)


def through_python(feature: str, width: int, examples: int, folder: Path) -> None:
    L.seed_everything(0, verbose=False)
    callbacks, _ = FEATURES[feature](folder / "schedule.csv")
    trainer = L.Trainer(
        max_epochs=EPOCHS,
        callbacks=callbacks,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(Reader(width, dog=feature == "DoG"), datamodule=Sequences(examples))
    for callback in callbacks:
        if isinstance(callback, STNCallback):
            callback.schedule.save(folder / "schedule.csv")


def through_the_command(feature: str, width: int, examples: int, folder: Path) -> None:
    overrides = [
        *("recipe=custom", "trainer.accelerator=cpu", f"trainer.max_epochs={EPOCHS}"),
        *(f"model._target_={__spec__.name}.Reader", f"+model.width={width}"),
        *(f"data._target_={__spec__.name}.Sequences", f"+data.examples={examples}"),
        f"hydra.run.dir={folder / feature}",
        *FEATURES[feature](folder / "schedule.csv")[1],
    ]
    command = [sys.executable, "-m", "lightning_hypertune", *overrides]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=ROOT)


def rows(sizes: list[str]) -> Iterator[list[Any]]:
    for size in sizes:
        with TemporaryDirectory() as folder:
            for name, interface in (("Python", through_python), ("hypertune", through_the_command)):
                seconds = []
                for feature in FEATURES:
                    began = time.perf_counter()
                    interface(feature, *SIZES[size], Path(folder))
                    seconds.append(time.perf_counter() - began)
                plain, *others = seconds
                yield [size, name, f"{plain:.1f} s", *(f"{each / plain:.2f}" for each in others)]


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--sizes", nargs="+", choices=list(SIZES), default=list(SIZES))
    sizes = arguments.parse_args().sizes
    logging.disable(logging.INFO)
    # Loads whatever torch imports late.
    with TemporaryDirectory() as folder:
        through_python("STNCallback", 8, 64, Path(folder))
    print_table(["Size", "Through", *FEATURES], rows(sizes))


if __name__ == "__main__":
    main()
