"""Whether a corrupted validation set ends with a stronger matching augmentation than a clean one."""

from .jobs import Job, parser, print_table, run_all

CLEAN = "cnn_augment"


def main() -> None:
    options = parser(__doc__, ["corrupted_rotation", "corrupted_noise"]).parse_args()
    seeds = range(options.seeds)
    tasks = [CLEAN, *options.tasks]
    results = run_all(options, {(task, seed): Job(task, seed, tuner={}) for task in tasks for seed in seeds})
    rows = []
    for task in options.tasks:
        knob = task.replace("corrupted_", "augment/")
        for source in (CLEAN, task):
            ends = [results[source, seed]["schedule"]["columns"][knob][-1] for seed in seeds]
            rows.append([knob, "none" if source == CLEAN else source.removeprefix("corrupted_"), *ends])
    print_table(["Knob", "Corruption", *(f"Seed {seed}" for seed in seeds)], rows)


if __name__ == "__main__":
    main()
