"""The optimizers of `lightning_hypertune.optim`: the cost of a step, and the test loss of a fit.

`cost` needs the authors' packages on PYTHONPATH: dog-optimizer, parameterfree, mechanic-pytorch.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import product
from statistics import mean, median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from torch import nn

from lightning_hypertune import optim
from lightning_hypertune.optimizer_choice import choose_optimizer

from .jobs import ROOT, in_parallel, parser, print_table
from .runs import KeepBest, score, train
from .tasks import TASKS

STORED = ROOT / "benchmarks" / "stored" / "optimizers.jsonl"
CHOICES = [
    "own",
    "dog",
    "ldog",
    "cocob",
    "mechanic",
    "samuel",
    "prodigy",
    "dadapt",
    "schedule_free",
    "adagrad",
    "gpc",
    "convex_gpc",
]
Step = Callable[[], object]


def wide_mlp() -> nn.Module:
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4)))


def our_step(name: str, model: nn.Module) -> Step:
    if name == "Mechanic":
        return optim.Mechanic(torch.optim.AdamW(model.parameters())).step
    return getattr(optim, name)(model.parameters()).step


def authors_step(name: str, model: nn.Module) -> Step:
    if name == "Mechanic":
        return import_module("mechanic_pytorch").mechanize(torch.optim.AdamW)(model.parameters()).step
    if name == "COCOB":
        return import_module("parameterfree").COCOB(model.parameters()).step
    dog = import_module("dog")
    optimizer, averager = getattr(dog, name)(model.parameters()), dog.PolynomialDecayAverager(model)
    return lambda: (optimizer.step(), averager.step())


def milliseconds(
    makers: list[Callable[[nn.Module], Step]], build: Callable[[], nn.Module], device: str
) -> list[float]:
    """The median time of each step. They take turns, so that a drift in speed hits all alike."""
    models = [build().to(device) for _ in makers]
    steps = [make(model) for make, model in zip(makers, models, strict=True)]
    times: list[list[float]] = [[] for _ in makers]
    synchronize = torch.get_device_module(device).synchronize
    for _ in range(25):
        gradients = [0.01 * torch.randn_like(p) for p in models[0].parameters()]
        for model, step, taken in zip(models, steps, times, strict=True):
            for p, gradient in zip(model.parameters(), gradients, strict=True):
                p.grad = gradient.clone()
            synchronize()
            began = time.perf_counter()
            step()
            synchronize()
            taken.append(1000 * (time.perf_counter() - began))
    return [median(taken[3:]) for taken in times]


def cost(options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    models = {task: TASKS[task].model for task in options.tasks} | {"4M weights": wide_mlp}

    def cell(name: str, build: Callable[[], nn.Module]) -> str:
        try:
            ours, theirs = milliseconds(
                [partial(our_step, name), partial(authors_step, name)], build, options.accelerator
            )
        except ModuleNotFoundError as error:
            return f"{error.name} is not installed"
        return f"{ours:.2f} / {theirs:.2f} = {ours / theirs:.2f}"

    rows = (
        [name, *(cell(name, build) for build in models.values())]
        for name in ("DoG", "LDoG", "COCOB", "Mechanic")
    )
    print_table(["ms a step: ours / the authors'", *models], rows)


def fit(options: argparse.Namespace, task: str, choice: str, seed: int) -> None:
    """One fit with `optimizer=choice`, as the command line would set it up."""
    with initialize_config_module("lightning_hypertune.conf", version_base="1.3"):
        settings: Any = OmegaConf.to_container(compose("config", f"optimizer={choice}".split()).optimizer)

    class Choose(KeepBest):
        def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
            choose_optimizer(pl_module, settings)

    best, began = Choose(), time.process_time()
    with TemporaryDirectory() as folder:
        if "file" in settings:
            settings["file"] = f"{folder}/controller.pt"
        trainer, _ = train(task, options.data, options.accelerator, seed, [best])
    result = {"seconds": time.process_time() - began, **score(trainer, best)}
    with STORED.open("a") as file:
        file.write(json.dumps([[task, choice, seed, options.accelerator], result]) + "\n")


def stored(options: argparse.Namespace) -> dict[tuple[Any, ...], dict[str, float]]:
    lines = map(json.loads, STORED.read_text().splitlines() if STORED.exists() else [])
    return {tuple(key[:3]): result for key, result in lines if key[3] == options.accelerator}


def quality(options: argparse.Namespace) -> None:
    seeds, done = range(options.seeds), stored(options)
    if not options.stored_only:
        cells = product(options.tasks, options.optimizers, seeds)
        in_parallel(options, [partial(fit, options, *cell) for cell in cells if cell not in done])
    done = stored(options)

    def cell(task: str, choice: str) -> str:
        results = [done.get((task, choice, seed)) for seed in seeds]
        if not all(results):
            return ""
        best, last, seconds = (mean(r[key] for r in results) for key in ("test_loss", "last_loss", "seconds"))
        return f"{best:.3f} ({last:.2f}), {seconds:.0f} s"

    rows = ([choice, *(cell(task, choice) for task in options.tasks)] for choice in options.optimizers)
    print_table(["Test loss at the best epoch (at the last), CPU time", *options.tasks], rows)


def main() -> None:
    arguments = parser(__doc__, ["mlp", "cnn", "transformer"], seeds=1)
    arguments.add_argument("table", choices=["cost", "quality"])
    arguments.add_argument(
        "--optimizers", nargs="+", default=CHOICES, help="each may be followed by overrides"
    )
    options = arguments.parse_args()
    (cost if options.table == "cost" else quality)(options)


if __name__ == "__main__":
    main()
