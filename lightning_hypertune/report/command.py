"""The `hypertune-report` command: plots, overrides and a W&B workspace from finished runs."""

import argparse
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from .schedule import SCHEDULE_FILE, Schedule
lazy from .plot import plot_runs

_RUN = "a run's folder, or a schedule's CSV file"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        print(options.action(options))
    except FileNotFoundError as error:
        parser.exit(1, f"{error.filename} does not exist. Give {_RUN}; an untuned run has no schedule.\n")
    except (ValueError, OSError) as error:
        parser.exit(1, f"{error}\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hypertune-report", description="Look at finished tuning runs.")
    commands = parser.add_subparsers(required=True)

    plot = commands.add_parser("plot", help="plot one run, or overlay several")
    plot.add_argument("runs", nargs="+", type=Path, metavar="RUN", help=_RUN)
    plot.add_argument("-o", "--output", default="schedules.png", help="default: %(default)s")
    plot.add_argument("--labels", nargs="+", help="a name for each run; default: from the paths")
    plot.set_defaults(action=_plot)

    overrides = commands.add_parser("overrides", help="print the final values as arguments for hypertune")
    overrides.add_argument("run", metavar="RUN", help=_RUN)
    overrides.set_defaults(action=lambda options: " ".join(Schedule.load(options.run).overrides()))

    workspace = commands.add_parser("workspace", help="save a W&B workspace that compares runs")
    workspace.add_argument("project", metavar="ENTITY/PROJECT")
    workspace.add_argument(
        "runs", nargs="*", metavar="RUN", help=f"{_RUN}, for its knobs; default: the project's latest runs"
    )
    workspace.add_argument("--name", default="Schedules", help="default: %(default)s")
    workspace.add_argument(
        "--metrics", nargs="+", default=["train_loss", "val_loss"], help="default: train_loss val_loss"
    )
    workspace.set_defaults(action=_workspace)
    return parser


def _plot(options: argparse.Namespace) -> str:
    # A pattern such as outputs/digits/* also takes in the runs that failed, or had no tuner.
    bare = [path for path in options.runs if path.is_dir() and not (path / SCHEDULE_FILE).exists()]
    if options.labels or bare == options.runs:
        bare = []
    runs = [path for path in options.runs if path not in bare]
    schedules = [Schedule.load(path, losses=True) for path in runs]
    if len(schedules) == 1 and not options.labels:
        schedules[0].plot(options.output)
    else:
        labels = options.labels or _labels(runs)
        if not len(set(labels)) == len(labels) == len(schedules):
            raise ValueError(
                f"Each of the {len(schedules)} runs needs its own name, not {labels}. Set --labels."
            )
        plot_runs(dict(zip(labels, schedules, strict=True)), options.output)
    return "\n".join(
        [*(f"Left out {path}, which has no schedule." for path in bare), f"Wrote {options.output}"]
    )


def _labels(paths: Sequence[Path]) -> list[str]:
    """The part of each path that tells it from the others."""
    runs = [path.parent if path.name == SCHEDULE_FILE else path for path in map(Path.resolve, paths)]
    shared = os.path.commonpath([run.parent for run in runs])
    return [str(run.relative_to(shared)) for run in runs]


def _workspace(options: argparse.Namespace) -> str:
    entity, _, project = options.project.partition("/")
    if not entity or not project or "/" in project:
        raise ValueError(f"{options.project!r} is not ENTITY/PROJECT. Take both from the project's address.")
    knobs = list(dict.fromkeys(name for path in options.runs for name in Schedule.load(path).names))
    if find_spec("wandb_workspaces") is None:
        raise ValueError("This needs wandb-workspaces. Run: pip install 'lightning-hypertune[workspace]'")
    from . import workspace  # Not lazy: help() would import it, and fail without the extra.

    with _asking_wandb(options.project):
        knobs = knobs or workspace.logged_knobs(entity, project)
    if not knobs:
        raise ValueError(
            f"The latest runs of {options.project} have no knobs. Tune with a WandbLogger first, or add "
            f"{_RUN} to the command."
        )
    described = workspace.build(entity, project, options.name, knobs, options.metrics)
    with _asking_wandb(options.project):
        return str(described.save().url)


@contextmanager
def _asking_wandb(project: str) -> Iterator[None]:
    try:
        yield
    except (
        Exception
    ) as error:  # The client's errors have no common class; a refused request is no wandb.Error.
        raise ValueError(
            f"W&B failed: {error}\nRun `wandb login`, and check that you can write to {project}."
        ) from error
