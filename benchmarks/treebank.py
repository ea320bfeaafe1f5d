"""Whether schedules of an LSTM's output dropout meet from five starts, and how they score against a grid.

In the task `lstm` all five dropouts start at the rate, or are fixed at it. `lstm_output` has one knob.
"""

import math
from argparse import Namespace
from statistics import mean

from lightning_hypertune import Schedule

from .jobs import Job, parser, print_table, run_all, schedule_of

RATES = (0.05, 0.3, 0.5, 0.7, 0.9)
GRID = (0.05, 0.2, 0.3, 0.4, 0.5, 0.7)
DROPOUTS = [
    "variational_dropout/lstm2.output",
    "variational_dropout/lstm1.output",
    "variational_dropout/lstm1.input",
    "embedding_dropout/embedding",
    "weight_dropout",
]


def job(task: str, seed: int, rate: float, tuned: bool) -> Job:
    if task == "lstm_output":
        return Job(task, seed, {"output_dropout": rate}, {} if tuned else None)
    rates = dict.fromkeys(DROPOUTS, rate)
    return (
        Job(task, seed, tuner={"start": rates})
        if tuned
        else Job(task, seed, replay=schedule_of(rates), kept=True)
    )


def report(options: Namespace, task: str, seed: int) -> None:
    contenders = [(rate, False) for rate in GRID] + [(rate, True) for rate in RATES]
    results = run_all(options, {contender: job(task, seed, *contender) for contender in contenders})
    perplexity = {key: math.exp(result["test_loss"]) for key, result in results.items()}
    best = min(perplexity[rate, False] for rate in GRID)
    knob = "dropout/output_dropout" if task == "lstm_output" else DROPOUTS[0]
    tails = {}
    for rate in RATES:
        schedule = Schedule.from_state_dict(results[rate, True]["schedule"])
        tails[rate] = [
            schedule.at(step)[knob] for step in range(2 * schedule.steps[-1] // 3, schedule.steps[-1])
        ]
    spread = max(max(rates) - min(rates) for rates in zip(*tails.values(), strict=True))
    means = [mean(tail) for tail in tails.values()]
    print(f"{task}, seed {seed}. In the last third the means are {max(means) - min(means):.3f} apart,")
    print(f"and the widest gap at any one step is {spread:.3f}.\n")
    print_table(
        ["Fixed rate", *map(str, GRID)], [["Perplexity", *(f"{perplexity[r, False]:.1f}" for r in GRID)]]
    )
    rows = [
        [
            str(rate),
            f"{mean(tail):.2f} ({min(tail):.2f} to {max(tail):.2f})",
            f"{perplexity[rate, True]:.1f} ({perplexity[rate, True] / best - 1:+.1%})",
        ]
        for rate, tail in tails.items()
    ]
    print_table(["Start", "Output dropout in the last third", "Perplexity"], rows)


def main() -> None:
    options = parser(__doc__, ["lstm"], seeds=1).parse_args()
    for task in options.tasks:
        for seed in range(options.seeds):
            report(options, task, seed)


if __name__ == "__main__":
    main()
