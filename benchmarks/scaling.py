"""Peak memory and time of a tuned fit over a plain one, by the number of weights and of knobs.

Every fit has a process of its own, so its peak includes the tuner's trial passes. They take turns as in
`cost`. The model is a residual MLP under Adam, on random data in batches of 32, so that activations take
little memory. Rounds come every 15 steps, which is denser than the default in a run of over 150 steps.
"""

import argparse
import contextlib
import io
import logging
import multiprocessing
import resource
import sys
import warnings
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_hypertune import STNCallback

from .cost import Turns
from .jobs import print_table

_EVERY = 15
_BATCH = 32


class Residual(L.LightningModule):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Dropout(0.1)) for _ in range(depth)
        )
        self.head = nn.Linear(width, 10)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        hidden, labels = batch
        for block in self.blocks:
            hidden = hidden + block(hidden) / len(self.blocks)
        return F.cross_entropy(self.head(hidden), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-4)


class ShortTurns(Turns):
    """Turns of 5 steps. `first_step` is the time until the end of the first."""

    first_step = 0.0

    def on_train_batch_end(self, trainer: L.Trainer, *args: Any) -> None:
        if trainer.global_step % 5 == 1:
            self.give()
            self.first_step = self.first_step or self.seconds
            self.last_step = self.seconds
            self.take()


@dataclass(frozen=True)
class Cost:
    """`step` is the mean over whole periods of rounds; `first_step` includes the start of the tuner."""

    peak: float
    peak_at_import: float
    first_step: float
    step: float


def _peak_megabytes(accelerator: str) -> float:
    if accelerator == "cuda":
        return torch.cuda.max_memory_allocated() / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e6 / 1024
    )


def _fit(accelerator: str, weights: int, depth: int, knobs: int, *queues: Any) -> Cost:
    """With 0 knobs, a plain fit."""
    turns = ShortTurns(*queues)
    turns.take()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    at_import, width = _peak_megabytes(accelerator), round((weights / depth) ** 0.5)
    rounds = max(2, 12_000_000 // weights)
    data = TensorDataset(torch.randn(_BATCH * 8, width), torch.randint(10, (_BATCH * 8,)))
    names = ["weight_decay", "label_smoothing", *(f"dropout/blocks.{index}.2" for index in range(knobs - 2))]
    tuners = [STNCallback(names, every=_EVERY, val_loader=DataLoader(data, _BATCH))] if knobs else []
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        trainer = L.Trainer(
            accelerator=accelerator,
            devices=1,
            max_steps=1 + rounds * _EVERY,
            callbacks=[*tuners, turns],
            barebones=True,
        )
        trainer.fit(Residual(width, depth), DataLoader(data, _BATCH))
    turns.give()
    assert all(len(tuner.values) == knobs and tuner.rounds >= 2 for tuner in tuners)
    step = (turns.last_step - turns.first_step) / (rounds * _EVERY)
    return Cost(_peak_megabytes(accelerator), at_import, turns.first_step, step)


def side_by_side(accelerator: str, weights: int, depth: int, counts: list[int]) -> list[Cost]:
    """A fit for each number of knobs in `counts`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["lightning_hypertune", "torch._dynamo", "benchmarks.cost"])
    with context.Manager() as manager, ProcessPoolExecutor(len(counts), context) as pool:
        queues = [manager.Queue() for _ in counts]
        futures = [
            pool.submit(_fit, accelerator, weights, depth, count, queues[place - 1], queues[place])
            for place, count in enumerate(counts)
        ]
        queues[-1].put(None)
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()
        return [future.result() for future in futures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", nargs="*", type=int, default=[1, 10, 30, 100], help="with 3 knobs")
    parser.add_argument("--knobs", nargs="*", type=int, default=[3, 10, 30, 100], help="with 3M weights")
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    if any(not 3 <= count <= 100 for count in options.knobs):
        parser.error("--knobs takes numbers from 3 to 100")
    models = [(millions, 24, [3]) for millions in options.millions] + [(3, 98, options.knobs)] * bool(
        options.knobs
    )
    rows = []
    for millions, depth, counts in models:
        plain, *others = side_by_side(options.accelerator, millions * 10**6, depth, [0, *counts])
        for count, tuned in zip(counts, others, strict=True):
            above = (tuned.peak - tuned.peak_at_import) / (plain.peak - plain.peak_at_import)
            ratios = tuned.peak / plain.peak, above, tuned.step / plain.step
            start = (tuned.first_step - plain.first_step) / plain.step
            rows.append(
                [f"{millions}M", count, round(plain.peak), *(f"{r:.2f}" for r in ratios), round(start)]
            )
    header = ["Weights", "Knobs", "Plain peak, MB", "Peak", "Peak above the imports", "Time"]
    print_table([*header, "Start, in plain steps"], rows)


if __name__ == "__main__":
    main()
