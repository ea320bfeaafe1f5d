"""The time of a tuned fit over that of a plain one. Leave the machine otherwise idle.

Each contender has a process of its own, and they take turns every few batches. Only one runs at a time, so
a machine whose speed drifts slows them all alike.
"""

import json
import multiprocessing
import time
from argparse import Namespace
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from dataclasses import replace
from statistics import median
from typing import Any

import lightning as L
import torch

from .jobs import TUNERS, Job, parser, print_table, result_path
from .runs import StopAtOnce, train

_BATCHES_IN_A_TURN = 50
_LONGEST_WAIT = 600


class Turns(L.Callback):
    """Adds up the seconds in which this process had the machine."""

    def __init__(self, mine: Any, following: Any) -> None:
        self._mine, self._following = mine, following
        self.seconds = 0.0

    def take(self) -> None:
        self._mine.get(timeout=_LONGEST_WAIT)
        self.seconds -= time.perf_counter()

    def give(self) -> None:
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        self.seconds += time.perf_counter()
        self._following.put(None)

    def on_train_batch_end(self, trainer: L.Trainer, *args: Any) -> None:
        if trainer.global_step % _BATCHES_IN_A_TURN == 0:
            self.give()
            self.take()


def _time(options: Namespace, jobs: list[Job], mine: Any, following: Any) -> list[float]:
    torch.set_num_threads(1)
    # One step loads the data and whatever torch imports late, and one idle turn waits for the others' steps.
    train(jobs[0].task, options.data, options.accelerator, 0, [StopAtOnce()])
    idle = Turns(mine, following)
    idle.take()
    idle.give()
    seconds = []
    for job in jobs:
        turns = Turns(mine, following)
        turns.take()
        train(job.task, options.data, options.accelerator, job.seed, [*job.callbacks(), turns], **job.model)
        turns.give()
        seconds.append(turns.seconds)
    return seconds


def side_by_side(options: Namespace, contenders: Mapping[str, list[Job]]) -> dict[str, list[float]]:
    """The seconds that each job took. All are of one task, and every contender has equally many."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(contenders), context) as pool:
        queues = [manager.Queue() for _ in contenders]
        futures = [
            pool.submit(_time, options, jobs, mine, following)
            for jobs, mine, following in zip(
                contenders.values(), queues, queues[1:] + queues[:1], strict=True
            )
        ]
        queues[0].put(None)
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()
        return {name: future.result() for name, future in zip(contenders, futures, strict=True)}


def time_ratios(options: Namespace, task: str, tuners: Sequence[str], seeds: int) -> dict[str, list[float]]:
    """For each of the `TUNERS` named, its time over a plain fit's on each seed."""
    return job_ratios(
        options, Job(task, 0), {name: Job(task, 0, tuner=TUNERS[name]) for name in tuners}, seeds
    )


def job_ratios(
    options: Namespace, plain: Job, tuners: Mapping[str, Job], seeds: int
) -> dict[str, list[float]]:
    """Each job's time over the plain one's on each seed. None is measured twice."""
    jobs = {name: [replace(job, seed=seed) for seed in range(seeds)] for name, job in tuners.items()}
    paths = {name: [result_path(options, job, "-seconds") for job in jobs[name]] for name in tuners}
    missing = [name for name in tuners if not all(path.exists() for path in paths[name])]
    left = [seed for seed in range(seeds) if not all(paths[name][seed].exists() for name in missing)]
    if missing and not options.stored_only:
        contenders = {name: [jobs[name][seed] for seed in left] for name in missing}
        seconds = side_by_side(options, {"plain": [replace(plain, seed=seed) for seed in left], **contenders})
        for name in missing:
            for seed, *pair in zip(left, seconds["plain"], seconds[name], strict=True):
                paths[name][seed].write_text(json.dumps(pair))
    pairs = {name: [json.loads(path.read_text()) for path in paths[name] if path.exists()] for name in tuners}
    return {name: [ours / theirs for theirs, ours in pairs[name]] for name in tuners}


def main() -> None:
    arguments = parser(__doc__, ["mlp", "cnn"])
    arguments.add_argument("--tuners", nargs="+", choices=list(TUNERS), default=["tuned"])
    options = arguments.parse_args()
    rows = (
        [task, name, f"{median(ratios):.2f}", ", ".join(f"{ratio:.2f}" for ratio in ratios)]
        for task in options.tasks
        for name, ratios in time_ratios(options, task, options.tuners, options.seeds).items()
        if ratios
    )
    print_table(["Task", "Tuner", "Time over a plain fit, median", "By seed"], rows)


if __name__ == "__main__":
    main()
