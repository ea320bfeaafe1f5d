"""`LearningRateCallback()` against a grid of rates, and both callbacks against a search over everything."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import mean, median
from typing import Any

from lightning_hypertune.knobs.scale import Scale

from .cost import job_ratios
from .jobs import Job, Result, in_parallel, parser, print_table, run_all
from .search import job_of, knobs_of, search, stored, winner

GRIDS = {
    "adam": [3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2],
    "sgd": [1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0],
}
STARTS = {"100x too low": 0.01, "right": 1.0, "10x too high": 10.0}
POOR = STARTS["100x too low"]
# So many of the rates that do best on the first seed are run on the others.
FINALISTS = 3
Case = tuple[str, str]


def model_of(case: Case, lr: float) -> dict[str, Any]:
    return {"optimizer": case[1], "lr": lr, "weight_decay": 0.0}


def fits(options: Namespace, jobs: dict[Any, Job], seeds: int | None = None) -> dict[Any, list[Result]]:
    """Each job's results on all seeds. Jobs that lack one are left out."""
    numbers = range(seeds or options.seeds)
    results = run_all(
        options,
        {(label, n): replace(job, seed=n) for n in numbers for label, job in jobs.items()},
    )
    whole = [label for label in jobs if all((label, n) in results for n in numbers)]
    return {label: [results[label, n] for n in numbers] for label in whole}


def average(results: Sequence[Result], key: str = "test_loss") -> float:
    return mean(result[key] for result in results)


def plain(case: Case, lr: float) -> Job:
    return Job(case[0], 0, model_of(case, lr), kept=True)


def best_rates(options: Namespace, cases: Sequence[Case]) -> dict[Case, float]:
    candidates = {case: GRIDS[case[1]] for case in cases}
    for seeds, kept in ((1, FINALISTS), (options.seeds, 1)):
        runs = fits(options, {(c, lr): plain(c, lr) for c in cases for lr in candidates[c]}, seeds)
        ranked = sorted(runs, key=lambda label: average(runs[label], "val_loss"))
        candidates = {case: [lr for c, lr in ranked if c == case][:kept] for case in cases}
    return {case: rates[0] for case, rates in candidates.items() if rates}


def tuners_of(options: Namespace) -> dict[str, dict[str, Any]]:
    return {method: {} if method == "default" else {"method": method} for method in options.methods}


def against_the_grid(options: Namespace, best: dict[Case, float]) -> None:
    tuners = tuners_of(options)
    rows = list(product(tuners, STARTS))
    runs = fits(
        options,
        {(case, "grid"): plain(case, lr) for case, lr in best.items()}
        | {
            (case, row): Job(case[0], 0, model_of(case, lr * STARTS[row[1]]), lr_tuner=tuners[row[0]])
            for row in rows
            for case, lr in best.items()
        },
    )

    def cell(case: Case, row: tuple[str, str]) -> str:
        if (case, row) not in runs:
            return ""
        loss = average(runs[case, row])
        return f"{loss:.3f} ({loss / average(runs[case, 'grid']) - 1:+.1%})"

    print_table(
        ["Test loss", *map(", ".join, best)],
        [
            ["best of the grid", *(f"{average(runs[c, 'grid']):.3f} (at {lr:g})" for c, lr in best.items())],
            *([", ".join(row), *(cell(case, row) for case in best)] for row in rows),
        ],
    )


def time_over_plain(options: Namespace, best: dict[Case, float]) -> None:
    ratios = {}
    for case, lr in best.items():
        job = Job(case[0], 0, model_of(case, lr))
        tuned = {name: replace(job, lr_tuner=tuner) for name, tuner in tuners_of(options).items()}
        ratios[case] = job_ratios(options, job, tuned, options.timed_seeds)
    rows = [
        [name, *(f"{median(each[name]):.2f}" if each[name] else "" for each in ratios.values())]
        for name in options.methods
    ]
    print_table(["Time over a plain fit", *map(", ".join, best)], rows)


def against_a_search(options: Namespace, best: dict[Case, float]) -> None:
    """The search is given the grid's best rate to try first, and the grid's range."""
    models = {case: model_of(case, lr) for case, lr in best.items()}
    if not options.stored_only:
        searches = [
            partial(search, options, task, "tpe", model, Scale(GRIDS[name][0], GRIDS[name][-1], log=True))
            for (task, name), model in models.items()
            if not stored(task, "tpe", model)
        ]
        in_parallel(options, searches)
    jobs = {}
    for case, lr in best.items():
        task, poor = case[0], model_of(case, lr * POOR)
        off = dict.fromkeys(knobs_of(options, task, **poor)[0], 0.0)
        jobs[case, "untuned"] = job_of(task, 0, off, poor)
        if trials := stored(task, "tpe", poor):
            jobs[case, "search"] = job_of(task, 0, winner(trials), poor)
        if "default" in options.methods:
            jobs[case, "both callbacks"] = Job(task, 0, poor, tuner={"start": off}, lr_tuner={})
    losses = {label: average(results) for label, results in fits(options, jobs).items()}

    def share(case: Case) -> str:
        untuned, searched, ours = (losses.get((case, name)) for name in names)
        return f"{(untuned - ours) / (untuned - searched):.0%}" if untuned and searched and ours else ""

    names = ("untuned", "search", "both callbacks")
    rows = [[name, *(losses.get((case, name), "") for case in best)] for name in names]
    print_table(["Test loss", *map(", ".join, best)], [*rows, ["share of the gain", *map(share, best)]])


def main() -> None:
    arguments = parser(__doc__, ["mlp", "cnn", "transformer"])
    arguments.add_argument("--optimizers", nargs="+", choices=list(GRIDS), default=list(GRIDS))
    arguments.add_argument("--methods", nargs="*", default=["default"], help="of LearningRateCallback")
    arguments.add_argument("--no-search", action="store_true")
    arguments.add_argument("--timed-seeds", type=int, default=3, help="0 for no timing")
    options = arguments.parse_args()
    best = best_rates(options, list(product(options.tasks, options.optimizers)))
    against_the_grid(options, best)
    if options.timed_seeds and options.methods:
        time_over_plain(options, best)
    if not options.no_search:
        against_a_search(options, best)


if __name__ == "__main__":
    main()
