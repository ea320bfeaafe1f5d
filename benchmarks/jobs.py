"""Runs fits in parallel, one thread each, and keeps their results so that none is made twice."""

import argparse
import hashlib
import json
import multiprocessing
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from lightning_hypertune import Schedule, ScheduleReplay, STNCallback

from .runs import KeepBest, score, train
from .tasks import TASKS

ROOT = Path(__file__).parents[1]
Result = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """A plain fit, unless it has options for `STNCallback` or the `state_dict` of a schedule to replay."""

    task: str
    seed: int
    model: dict[str, Any] = field(default_factory=dict)
    tuner: dict[str, Any] | None = None
    replay: dict[str, Any] | None = None

    def callbacks(self) -> list[Any]:
        if self.replay is not None:
            return [ScheduleReplay(Schedule.from_state_dict(self.replay))]
        return [] if self.tuner is None else [STNCallback(**TASKS[self.task].options | self.tuner)]


def schedule_of(*rows: dict[str, float]) -> dict[str, Any]:
    """A schedule that gives each row an equal share of the run."""
    schedule = Schedule()
    for step, row in enumerate([*rows, rows[-1]]):
        schedule.append(step, row)
    return schedule.state_dict()


def parser(description: str | None, tasks: Sequence[str], seeds: int = 3) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data", type=Path, default=ROOT / "data", help="holds fashion_mnist, ptb, cifar10, uci"
    )
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(tasks))
    parser.add_argument("--seeds", type=int, default=seeds)
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument(
        "--results", type=Path, default=ROOT / "outputs" / "benchmarks", help="delete to run anew"
    )
    return parser


@cache
def _method_version() -> str:
    """Changes with the code that decides where the knobs go."""
    package = ROOT / "lightning_hypertune"
    deciding = [
        "knobs/stepper.py",
        "knobs/decay.py",
        "knobs/dropout.py",
        "callbacks/pacing.py",
        "callbacks/loop.py",
    ]
    paths = sorted([*package.glob("stn/*.py"), *(package / name for name in deciding)])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _path(options: argparse.Namespace, job: Job) -> Path:
    version = "" if job.tuner is None and job.replay is None else _method_version()
    key = json.dumps([asdict(job), TASKS[job.task].epochs, options.accelerator, version], sort_keys=True)
    return options.results / f"{job.task}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def _run(options: argparse.Namespace, job: Job, path: Path) -> None:
    callbacks, best = job.callbacks(), KeepBest()
    trainer, _ = train(job.task, options.data, options.accelerator, job.seed, [*callbacks, best], **job.model)
    result: Result = {**score(trainer, best), "steps": trainer.global_step}
    if job.tuner is not None:
        result["schedule"] = callbacks[0].schedule.state_dict()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(result))


def in_parallel(options: argparse.Namespace, calls: Iterable[Callable[[], None]]) -> None:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.processes, context, torch.set_num_threads, (1,)) as pool:
        for future in [pool.submit(call) for call in calls]:
            future.result()


def run_all(options: argparse.Namespace, jobs: dict[Any, Job]) -> dict[Any, Result]:
    paths = {key: _path(options, job) for key, job in jobs.items()}
    missing = {path: jobs[key] for key, path in paths.items() if not path.exists()}
    in_parallel(options, [partial(_run, options, job, path) for path, job in missing.items()])
    return {key: json.loads(path.read_text()) for key, path in paths.items()}


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Prints each row as soon as `rows` gives it."""
    for row in chain([header, ["---"] * len(header)], rows):
        cells = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
    print(flush=True)
