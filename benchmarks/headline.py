"""One tuned run against the untuned model, blind settings, the papers' methods and 50-trial searches."""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from .cost import time_ratios
from .headline_plot import plot
from .headline_tables import Runs, print_scores, print_verdicts
from .jobs import TUNERS, Job, in_parallel, parser, run_all, schedule_of
from .search import SAMPLERS, knobs_of, search, stored, winner

# These have no part in choosing the defaults.
HELD_OUT = ["gru", "mixer", "energy"]
TASKS = ["mlp", "cnn_augment", "lstm", "tabular", "large", "mlp_sgd", "cifar", "transformer"]
TASKS += ["fine_tuning", "text", "resnet", "concrete", *HELD_OUT]
CONSTANT_RATE = 0.3
STRONG = 0.85
CONTENDERS = ("untuned", "constant", "ramp", *SAMPLERS, *TUNERS, "from_off", "from_strong", "replay", "final")


def first_jobs(options: Namespace, task: str) -> dict[str, dict[str, Any]]:
    """The arguments of the `Job` of each contender that needs no tuned run."""
    scales, _ = knobs_of(options, task)

    def dropout(rate: float) -> dict[str, float]:
        return {name: rate for name in scales if "dropout" in name}

    def start(position: float) -> dict[str, Any]:
        return {"tuner": {"start": {name: scale.value(position) for name, scale in scales.items()}}}

    fixed = {
        "untuned": None,
        "constant": schedule_of(dropout(CONSTANT_RATE)),
        "ramp": schedule_of(*(dropout(0.05 * tenth) for tenth in range(11))),
        **{name: schedule_of(winner(trials)) for name in SAMPLERS if (trials := stored(task, name))},
    }
    return {
        **{name: {"replay": schedule, "kept": True} for name, schedule in fixed.items()},
        **{name: {"tuner": tuner, "kept": "paper" in tuner} for name, tuner in TUNERS.items()},
        "from_off": start(0.0),
        "from_strong": start(STRONG),
    }


def run_contenders(options: Namespace) -> Runs:
    jobs = {
        (task, name, seed): Job(task, seed, **arguments)
        for task in options.tasks
        for name, arguments in first_jobs(options, task).items()
        if name in options.contenders
        for seed in range(options.seeds)
    }
    results = run_all(options, jobs)
    reruns = {}
    for (task, name, seed), result in results.items():
        if name == "tuned":
            # On the seed that found a schedule, replaying it would repeat the tuned run.
            fresh, schedule = (seed + 1) % max(2, options.seeds), result["schedule"]
            final = schedule_of({knob: column[-1] for knob, column in schedule["columns"].items()})
            for rerun, replay in (("replay", schedule), ("final", final)):
                if rerun in options.contenders:
                    reruns[task, rerun, fresh] = Job(task, fresh, replay=replay)
    runs: Runs = {task: {} for task in options.tasks}
    for (task, name, seed), result in (results | run_all(options, reruns)).items():
        runs[task].setdefault(name, {})[seed] = result
    return runs


def main() -> None:
    arguments = parser(__doc__, TASKS, seeds=5)
    arguments.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    arguments.add_argument("--timed-seeds", type=int, default=3, help="0 for no timing")
    arguments.add_argument("--plot", type=Path, default=Path("outputs/headline.png"))
    options = arguments.parse_args()
    searches = [(task, name) for name in SAMPLERS if name in options.contenders for task in options.tasks]
    if not options.stored_only:
        in_parallel(options, [partial(search, options, *pair) for pair in searches if not stored(*pair)])
    runs = run_contenders(options)
    timed = [name for name in TUNERS if name in options.contenders]
    costs = {task: time_ratios(options, task, timed, options.timed_seeds) for task in options.tasks}
    print_scores(runs, options.contenders)
    print_verdicts(runs, costs)
    plot(runs, costs, options.plot)


if __name__ == "__main__":
    main()
