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

from lightning_hypertune import ImplicitCallback, LearningRateCallback, Schedule, ScheduleReplay, STNCallback
from lightning_hypertune.implicit.estimator import METHODS as IMPLICIT_METHODS

from .runs import KeepBest, score, train
from .tasks import TASKS

ROOT = Path(__file__).parents[1]
# Fits that no change to the default method affects are stored with the code.
KEPT = ROOT / "benchmarks" / "stored" / "fits.jsonl"
TUNERS: dict[str, dict[str, Any]] = {
    "tuned": {},
    "implicit": {"method": "cg"},
    "stn": {"method": "stn", "paper": True},
    "delta_stn": {"paper": True},
}
Result = dict[str, Any]
# A tuned fit is run anew when this code changes.
_MOVES_KNOBS = (
    "stn/*.py",
    "knobs/stepper.py",
    "knobs/priors.py",
    "knobs/pace.py",
    "knobs/decay.py",
    "knobs/knob.py",
    "knobs/scale.py",
    "knobs/dropout.py",
    "knobs/penalties.py",
    "knobs/memorising.py",
    "knobs/likelihood.py",
    "knobs/smoothing.py",
    "implicit/estimator.py",
    "callbacks/round.py",
    "callbacks/pacing.py",
    "callbacks/loop.py",
)
_MOVES_THE_RATE = ("optim/hypergradient.py", "optim/step_probe.py", "callbacks/rate_tuners.py")


@dataclass(frozen=True)
class Job:
    """A plain fit, unless it has options for a tuner or the `state_dict` of a schedule to replay."""

    task: str
    seed: int
    model: dict[str, Any] = field(default_factory=dict)
    tuner: dict[str, Any] | None = None
    replay: dict[str, Any] | None = None
    kept: bool = False
    lr_tuner: dict[str, Any] | None = None

    def callbacks(self) -> list[Any]:
        return self._knob_callbacks() + (
            [] if self.lr_tuner is None else [LearningRateCallback(**self.lr_tuner)]
        )

    def _knob_callbacks(self) -> list[Any]:
        if self.replay is not None:
            return [ScheduleReplay(Schedule.from_state_dict(self.replay))]
        if self.tuner is None:
            return []
        callback = ImplicitCallback if self.tuner.get("method") in IMPLICIT_METHODS else STNCallback
        return [callback(**TASKS[self.task].options | self.tuner)]


def schedule_of(*rows: dict[str, float]) -> dict[str, Any]:
    """A schedule that gives each row an equal share of the run."""
    schedule = Schedule()
    for step, row in enumerate([*rows, rows[-1]]):
        schedule.append(step, row)
    return schedule.state_dict()


def parser(description: str | None, tasks: Sequence[str], seeds: int = 3) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data", type=Path, default=ROOT / "data", help="holds fashion_mnist, ptb, cifar10, uci, sst2"
    )
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(tasks))
    parser.add_argument("--seeds", type=int, default=seeds)
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument(
        "--results", type=Path, default=ROOT / "outputs" / "benchmarks", help="delete to run anew"
    )
    parser.add_argument("--stored-only", action="store_true", help="report what has been run; run no more")
    return parser


@cache
def _version(*patterns: str) -> str:
    paths = sorted(path for pattern in patterns for path in (ROOT / "lightning_hypertune").glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _key(options: argparse.Namespace, job: Job) -> str:
    version = "" if job.tuner is None or job.kept else _version(*_MOVES_KNOBS)
    if job.lr_tuner is not None:
        version += f"{job.lr_tuner}{_version(*_MOVES_THE_RATE)}"
    fields = {name: value for name, value in asdict(job).items() if name not in ("kept", "lr_tuner")}
    key = json.dumps([fields, TASKS[job.task].epochs, options.accelerator, version], sort_keys=True)
    return f"{job.task}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"


def result_path(options: argparse.Namespace, job: Job, suffix: str = "") -> Path:
    options.results.mkdir(parents=True, exist_ok=True)
    return options.results / f"{_key(options, job)}{suffix}.json"


def _run(options: argparse.Namespace, job: Job) -> None:
    callbacks, best = job.callbacks(), KeepBest()
    trainer, _ = train(job.task, options.data, options.accelerator, job.seed, [*callbacks, best], **job.model)
    result: Result = {**score(trainer, best), "steps": trainer.global_step}
    if job.kept:
        with KEPT.open("a") as file:
            file.write(json.dumps([_key(options, job), result]) + "\n")
    else:
        if job.tuner is not None or job.lr_tuner is not None:
            result["schedule"] = callbacks[0].schedule.state_dict()
        result_path(options, job).write_text(json.dumps(result))


def _finished(options: argparse.Namespace, jobs: dict[Any, Job]) -> dict[Any, Result]:
    kept = dict(map(json.loads, KEPT.read_text().splitlines()))
    results = {}
    for label, job in jobs.items():
        if (key := _key(options, job)) in kept:
            results[label] = kept[key]
        elif not job.kept and (path := result_path(options, job)).exists():
            results[label] = json.loads(path.read_text())
    return results


def in_parallel(options: argparse.Namespace, calls: Iterable[Callable[[], None]]) -> None:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.processes, context, torch.set_num_threads, (1,)) as pool:
        for future in [pool.submit(call) for call in calls]:
            future.result()


def run_all(options: argparse.Namespace, jobs: dict[Any, Job]) -> dict[Any, Result]:
    finished = _finished(options, jobs)
    missing = {_key(options, job): job for label, job in jobs.items() if label not in finished}
    if not options.stored_only:
        in_parallel(options, [partial(_run, options, job) for job in missing.values()])
    return _finished(options, jobs)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Prints each row as soon as `rows` gives it."""
    for row in chain([header, ["---"] * len(header)], rows):
        cells = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
    print(flush=True)
