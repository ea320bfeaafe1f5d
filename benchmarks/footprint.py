"""What importing the package adds to importing Lightning, and memory over a long run."""

import argparse
import contextlib
import io
import resource
import subprocess
import sys
from statistics import median
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_hypertune import LearningRateCallback, STNCallback
from lightning_hypertune.recipes.vision import MLP

from .jobs import print_table

_TIMED_IMPORTS = """
import time
began = time.perf_counter()
import lightning
between = time.perf_counter()
import lightning_hypertune
print((time.perf_counter() - between) / (between - began))
"""


class PeakMemory(L.Callback):
    def __init__(self, every: int) -> None:
        self._every = every
        self.megabytes: dict[int, float] = {}

    def on_train_batch_end(self, trainer: L.Trainer, *args: Any) -> None:
        if trainer.global_step % self._every == 0:
            self.megabytes[trainer.global_step] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory_by_step(steps: int) -> dict[int, float]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    images = torch.rand(4000, 1, 4, 4)
    train, val = (
        DataLoader(TensorDataset(part, part.flatten(1)[:, :10].argmax(1)), 8) for part in images.split(3600)
    )
    memory = PeakMemory(steps // 5)
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    callbacks = [STNCallback(), LearningRateCallback(), memory]
    trainer = L.Trainer(accelerator="cpu", max_steps=steps, callbacks=callbacks, **quiet)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(MLP(widths=[32], image_size=4), train, val)
    return memory.megabytes


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--imports", type=int, default=5)
    arguments.add_argument("--steps", type=int, default=100_000, help="0 for no run")
    options = arguments.parse_args()
    shares = [
        float(subprocess.check_output([sys.executable, "-c", _TIMED_IMPORTS])) for _ in range(options.imports)
    ]
    if shares:
        print(f"The import adds {median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})\n")
    if options.steps:
        memory = memory_by_step(options.steps)
        print_table(
            ["Step", *map(str, memory)], [["Peak memory, MB", *(f"{m:.0f}" for m in memory.values())]]
        )


if __name__ == "__main__":
    main()
