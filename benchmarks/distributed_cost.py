"""The time of a tuned fit over that of a plain one, on several ranks. Leave the machine otherwise idle.

The plain and the tuned fit each have their own processes, and take turns as in `cost`.
"""

import multiprocessing
import os
from argparse import Namespace
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch

from lightning_hypertune import FSDP2Strategy

from .cost import Turns
from .jobs import Job, parser, print_table
from .runs import StopAtOnce, train

STRATEGIES = {"ddp": lambda: "ddp", "fsdp": FSDP2Strategy}


def _time(
    options: Namespace, strategy: str, jobs: list[Job], store: str, rank: int, *queues: Any
) -> list[float]:
    torch.set_num_threads(1)
    os.environ["LOCAL_RANK"] = str(rank)
    backend = "gloo" if options.accelerator == "cpu" else "nccl"
    torch.distributed.init_process_group(backend, f"file://{store}", rank=rank, world_size=options.ranks)

    def fit(job: Job, callbacks: list[Any]) -> None:
        ranks = {"strategy": STRATEGIES[strategy](), "devices": options.ranks}
        train(job.task, options.data, options.accelerator, job.seed, callbacks, ranks=ranks)

    # As in `cost`, the first step and the first turn are not timed.
    fit(jobs[0], [StopAtOnce()])
    seconds = []
    for job in [None, *jobs]:
        turns = Turns(*queues)
        turns.take()
        if job is not None:
            fit(job, [*job.callbacks(), turns])
        turns.give()
        seconds.append(turns.seconds)
    torch.distributed.destroy_process_group()
    return seconds[1:]


def side_by_side(options: Namespace, task: str, strategy: str) -> list[list[float]]:
    """The seconds of rank 0 in each plain fit, and in each tuned one."""
    context = multiprocessing.get_context("spawn")
    with (
        TemporaryDirectory() as folder,
        context.Manager() as manager,
        ProcessPoolExecutor(2 * options.ranks, context) as pool,
    ):
        futures = []
        for rank in range(options.ranks):
            queues = [manager.Queue(), manager.Queue()]
            queues[0].put(None)
            for name, tuner, order in (("plain", None, queues), ("tuned", {}, queues[::-1])):
                jobs = [Job(task, seed, tuner=tuner) for seed in range(options.seeds)]
                futures.append(pool.submit(_time, options, strategy, jobs, f"{folder}/{name}", rank, *order))
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()
        return [future.result() for future in futures[:2]]


def main() -> None:
    arguments = parser(__doc__, ["mlp"])
    arguments.add_argument("--strategies", nargs="+", choices=list(STRATEGIES), default=list(STRATEGIES))
    arguments.add_argument("--ranks", type=int, default=2)
    options = arguments.parse_args()
    rows = []
    for task in options.tasks:
        for strategy in options.strategies:
            plain, tuned = side_by_side(options, task, strategy)
            ratios = [b / a for a, b in zip(plain, tuned, strict=True)]
            by_seed = ", ".join(f"{ratio:.2f}" for ratio in ratios)
            rows.append([task, strategy, f"{median(plain):.1f}", f"{median(ratios):.2f}", by_seed])
    print_table(["Task", "Strategy", "Plain fit, seconds", "Tuned over plain, median", "By seed"], rows)


if __name__ == "__main__":
    main()
