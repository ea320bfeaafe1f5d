"""The last epoch's test loss after tuning from no dropout and from 0.8, against a grid of fixed rates."""

from statistics import mean

from .jobs import Job, parser, print_table, run_all

GRID = (0.0, 0.2, 0.4, 0.6, 0.8)
STARTS = (0.0, 0.8)


def main() -> None:
    options = parser(__doc__, ["mlp", "cnn", "large", "large_cnn"]).parse_args()
    seeds = range(options.seeds)
    contenders = [(rate, False) for rate in GRID] + [(rate, True) for rate in STARTS]
    results = run_all(
        options,
        {
            (task, rate, tuned, seed): Job(
                task, seed, {"dropout": rate} if rate else {}, {} if tuned else None, kept=not tuned
            )
            for task in options.tasks
            for rate, tuned in contenders
            for seed in seeds
        },
    )
    rows = []
    for task in options.tasks:
        losses = [
            mean(results[task, *contender, seed]["last_loss"] for seed in seeds) for contender in contenders
        ]
        grid, tuned = losses[: len(GRID)], losses[len(GRID) :]
        rows.append([task, *grid, *(f"{loss:.3f} ({loss / min(grid) - 1:+.1%})" for loss in tuned)])
    print_table(["Task", *(f"{rate:g}" for rate in GRID), *(f"Tuned from {rate:g}" for rate in STARTS)], rows)


if __name__ == "__main__":
    main()
