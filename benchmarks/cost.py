"""The time of a tuned fit over that of a plain one. Fits run in turn: leave the machine otherwise idle."""

from statistics import median

import torch

from .jobs import Job, parser, print_table
from .runs import train


def main() -> None:
    arguments = parser(__doc__, ["mlp", "cnn"])
    arguments.add_argument("--threads", type=int, default=1)
    options = arguments.parse_args()
    torch.set_num_threads(options.threads)
    rows = []
    for task in options.tasks:
        plain, tuned = [], []
        for seed in range(options.seeds):
            # Whichever runs first in the process pays for warming it up, so take turns.
            for times, tuner in [(plain, None), (tuned, {})][:: 1 if seed % 2 else -1]:
                callbacks = Job(task, seed, tuner=tuner).callbacks()
                times.append(train(task, options.data, options.accelerator, seed, callbacks)[1])
        ratios = [b / a for a, b in zip(plain, tuned, strict=True)]
        rows.append(
            [task, f"{median(plain):.1f}", f"{median(ratios):.2f}", ", ".join(f"{r:.2f}" for r in ratios)]
        )
    print_table(["Task", "Plain fit, seconds", "Tuned over plain, median", "By seed"], rows)


if __name__ == "__main__":
    main()
