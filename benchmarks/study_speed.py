"""The wall time of `search`: against a hand-written Optuna loop, and with two workers against one."""

import argparse
import multiprocessing
import time
import uuid
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from optuna.trial import FrozenTrial

from lightning_hypertune.search import SearchResult, search

from . import study_task as task
from .study_compute import SPACE, fit_of


def _search(options: argparse.Namespace, seed: int, folder: str, **others: Any) -> SearchResult:
    shared = {
        "trials": options.trials,
        "seed": seed,
        "folder": folder,
        "accelerator": "cpu",
        "progress": False,
    }
    return search(lambda params: fit_of(options.data, params), SPACE, **shared, **others)


def overhead(options: argparse.Namespace, seed: int) -> None:
    """The hand-written loop repeats each trial at once, in a study of its own, so drift hits both alike.

    It uses SQLite too. It draws nothing and writes no checkpoint, and it neither tests nor plots.
    """
    by_hand, last_trial_ended = 0.0, 0.0
    with TemporaryDirectory() as folder:
        began = time.perf_counter()
        study = task.hand_written_study("search", seed, f"sqlite:///{folder}/by_hand.db")
        objective = task.hand_written_objective(options.data, seed, task.suggest_architecture, lambda _: None)
        by_hand += time.perf_counter() - began

        def repeat(trial: FrozenTrial) -> None:
            nonlocal by_hand, last_trial_ended
            study.enqueue_trial(trial.params)
            started = time.perf_counter()
            study.optimize(objective, n_trials=1)
            last_trial_ended = time.perf_counter()
            by_hand += last_trial_ended - started
            if study.trials[-1].intermediate_values != trial.intermediate_values:
                raise RuntimeError(f"The two loops did not do the same work in trial {trial.number}.")

        _search(options, seed, folder, after_trial=repeat)
        ended = time.perf_counter()
    ours, report = ended - began - by_hand, ended - last_trial_ended
    print(
        f"seed {seed}: {ours:.2f} s against {by_hand:.2f} s by hand, {ours / by_hand:.3f}x; "
        f"{(ours - report) / by_hand:.3f}x without the final test, importance and plots ({report:.2f} s)"
    )


def _worker(options: argparse.Namespace, seed: int, folder: str, name: str, gate: Any) -> None:
    gate.wait()
    _search(options, seed, folder, method="random", storage=options.storage, name=name)


def workers(options: argparse.Namespace, seed: int) -> None:
    """A random search, whose draws follow from the trials' numbers, gives both sides the same work."""
    context, seconds = multiprocessing.get_context("fork"), []
    for count in (1, 2):
        with TemporaryDirectory() as folder:
            gate = context.Barrier(count + 1)
            arguments = options, seed, folder, f"speed-{uuid.uuid4().hex}", gate
            processes = [context.Process(target=_worker, args=arguments) for _ in range(count)]
            for process in processes:
                process.start()
            gate.wait()
            began = time.perf_counter()
            for process in processes:
                process.join()
                if process.exitcode:
                    raise RuntimeError("A worker failed.")
            seconds.append(time.perf_counter() - began)
    print(
        f"seed {seed}: one worker {seconds[0]:.1f} s, two {seconds[1]:.1f} s, {seconds[0] / seconds[1]:.2f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["overhead", "workers"])
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--storage", help="a database URL for the workers (default: a SQLite file)")
    options = parser.parse_args()
    task.prepare()
    task.plain_fit_seconds(options.data)  # Loads the data and warms torch up.
    for seed in options.seeds:
        {"overhead": overhead, "workers": workers}[options.measure](options, seed)


if __name__ == "__main__":
    main()
