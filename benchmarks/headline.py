"""One tuned run against the untuned model, blind settings and a 50-trial search."""

import math
from argparse import Namespace
from functools import partial
from statistics import mean, stdev
from typing import Any

from .jobs import Job, Result, in_parallel, parser, print_table, run_all, schedule_of
from .search import knobs_of, search, stored

# The defaults were chosen on the first five.
TASKS = ["mlp", "cnn_augment", "lstm", "tabular", "large", "mlp_sgd", "cifar", "transformer"]
CONSTANT_RATE = 0.3
CONTENDERS = ("untuned", "constant", "tuned", "search", "ramp", "from_off", "from_strong", "stn", "delta_stn")


def contenders(options: Namespace, task: str) -> dict[str, dict[str, Any]]:
    """The arguments of each contender's `Job`."""
    scales, _ = knobs_of(options, task)

    def dropout(rate: float) -> dict[str, float]:
        return {name: rate for name in scales if "dropout" in name}

    def start(position: float) -> dict[str, Any]:
        return {"tuner": {"start": {name: scale.value(position) for name, scale in scales.items()}}}

    jobs: dict[str, dict[str, Any]] = {
        "untuned": {},
        "constant": {"replay": schedule_of(dropout(CONSTANT_RATE))},
        "ramp": {"replay": schedule_of(*(dropout(0.05 * tenth) for tenth in range(11)))},
        "tuned": {"tuner": {}},
        "from_off": start(0.0),
        "from_strong": start(0.85),
        "stn": {"tuner": {"method": "stn", "paper": True}},
        "delta_stn": {"tuner": {"paper": True}},
    }
    if trials := stored(task):
        jobs["search"] = {"replay": schedule_of(min(trials, key=lambda trial: trial["val_loss"])["values"])}
    return {name: jobs[name] for name in options.contenders if name in jobs}


def summary(runs: list[Result], key: str) -> str:
    scores = [run[key] for run in runs if run[key] is not None]
    error = (
        f" ± {stdev(scores) / math.sqrt(len(scores)):.3f}" if key == "test_loss" and len(scores) > 1 else ""
    )
    return f"{mean(scores):.3f}{error}" if scores else ""


def against_search(task: str, runs: dict[str, list[Result]]) -> list[str]:
    untuned, tuned, winner = (
        mean(run["test_loss"] for run in runs[name]) for name in ("untuned", "tuned", "search")
    )
    trials, steps = stored(task) or [], runs["untuned"][0]["steps"]
    spent, matched = 0.0, "never"
    for trial in trials:
        spent += trial["steps"] / steps
        if matched == "never" and trial.get("test_loss", math.inf) <= tuned:
            matched = f"{spent:.0f}"
    share = (
        f"{(untuned - tuned) / (untuned - winner):.0%}"
        if winner < 0.99 * untuned
        else "the search gains under 1%"
    )
    return [task, share, f"{spent:.0f}", matched]


def main() -> None:
    arguments = parser(__doc__, TASKS)
    arguments.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS[:4]))
    arguments.add_argument("--search", action="store_true", help="first run the searches that are not stored")
    options = arguments.parse_args()
    if options.search:
        in_parallel(options, [partial(search, options, task) for task in options.tasks if not stored(task)])
    results = run_all(
        options,
        {
            (task, name, seed): Job(task, seed, **job)
            for task in options.tasks
            for name, job in contenders(options, task).items()
            for seed in range(options.seeds)
        },
    )
    runs: dict[str, dict[str, list[Result]]] = {task: {} for task in options.tasks}
    for (task, name, _), result in results.items():
        runs[task].setdefault(name, []).append(result)
    for key in ("test_loss", "last_loss", "scaled_loss", "accuracy"):
        rows = [
            [task, *(summary(runs[task].get(name, []), key) for name in options.contenders)] for task in runs
        ]
        print_table([key, *options.contenders], rows)
    print_table(
        ["Task", "Share of the search's gain", "Search's cost, in plain runs", "Its cost until it matches"],
        [
            against_search(task, runs[task])
            for task in runs
            if {"untuned", "tuned", "search"} <= set(runs[task])
        ],
    )


if __name__ == "__main__":
    main()
