"""The time of a replay over that of a plain fit, side by side. Leave the machine otherwise idle.

The floor is on the constant schedule, which gives the model the dropout rate that it has anyway. Both fits
then do the same arithmetic, and differ by the callback alone. A tuned schedule also changes the work: it adds
label smoothing and weight decay, and draws dropout masks in this package's way.
"""

from statistics import median

from lightning_hypertune import Schedule, STNCallback

from .cost import side_by_side
from .jobs import Job, parser, print_table
from .runs import train
from .tasks import TASKS

RATE = 0.3


def main() -> None:
    arguments = parser(__doc__, ["mlp", "cnn"])
    arguments.add_argument("--threads", type=int, default=1)
    arguments.add_argument(
        "--schedule", help="a tuned schedule of the one task; by default each is tuned first"
    )
    options = arguments.parse_args()

    def tuned_schedule(task: str) -> Schedule:
        if options.schedule:
            return Schedule.load(options.schedule)
        tuner = STNCallback(**TASKS[task].options)
        train(task, options.data, options.accelerator, 0, [tuner])
        return tuner.schedule

    def row(task: str) -> list[str]:
        tuned = tuned_schedule(task)
        constant = Schedule.constant({name: RATE * name.startswith("dropout/") for name in tuned.names})
        replays = {"plain": None, "constant": constant.state_dict(), "tuned": tuned.state_dict()}
        jobs = {
            name: [Job(task, seed, {"dropout": RATE}, replay=replay) for seed in range(options.seeds)]
            for name, replay in replays.items()
        }
        seconds = side_by_side(options, jobs)
        plain = seconds.pop("plain")
        ratios = [[b / a for a, b in zip(plain, times, strict=True)] for times in seconds.values()]
        cells = [f"{median(each):.3f} ({', '.join(f'{ratio:.3f}' for ratio in each)})" for each in ratios]
        return [task, f"{median(plain):.1f}", *cells]

    titles = [f"{name} schedule over plain: median (by seed)" for name in ("Constant", "Tuned")]
    print_table(["Task", "Plain fit, seconds", *titles], map(row, options.tasks))


if __name__ == "__main__":
    main()
