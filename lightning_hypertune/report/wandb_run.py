"""What a Weights & Biases run gets beside its scalars. Importing this module imports wandb."""

import re
from collections.abc import Mapping, Sequence
from tempfile import TemporaryDirectory
from typing import Any

import wandb

from .curves import Curves
from .names import PREFIX, WANDB_STEP, by_kind, final_key, side_key
from .schedule import Schedule

VALUES_TABLE = side_key("panels/values")

Series = Mapping[str, Sequence[tuple[int, float]]]


def use_trainer_step(run: wandb.Run) -> None:
    """Lightning sets the x-axis only for a run that it started itself."""
    if not run.settings.sync_tensorboard:
        run.define_metric(f"{PREFIX}*", step_metric=WANDB_STEP)


def panels(schedule: Schedule, diagnostics: Curves) -> dict[str, Any]:
    """The table of start and final values, a chart for each kind of knob and one for each diagnostic."""
    rows = [[name, column[0], column[-1]] for name, column in schedule.columns.items()]
    logged: dict[str, Any] = {VALUES_TABLE: wandb.Table(columns=["knob", "start", "final"], data=rows)}
    values = {name: list(zip(schedule.steps, held, strict=True)) for name, held in schedule.columns.items()}
    observed = {name: list(points.items()) for name, points in diagnostics.items()}
    for series in (values, observed):
        for kind, names in by_kind(series).items():
            # A key becomes the name of a file and of an artifact, and a title is pasted into a Vega spec.
            title = _plain(kind)
            key = side_key(f"panels/{title}")
            while key.lower() in map(str.lower, logged):
                key += "_"
            logged[key] = _chart(title, {name: series[name] for name in names})
    return logged


def store(run: wandb.Run, schedule: Schedule) -> None:
    """Put the final values in the run's summary, and the schedule's files in an artifact."""
    run.summary.update({final_key(name): value for name, value in schedule.tuned.items()})
    artifact = wandb.Artifact(f"schedule-{_plain(run.id)}", type="schedule")
    with TemporaryDirectory() as folder:
        schedule.export(folder)
        artifact.add_dir(folder, policy="mutable")  # This policy copies the files.
    run.log_artifact(artifact)


def _plain(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", text)[:64]


def _chart(title: str, series: Series) -> Any:
    thinned = [_thin(points, max(2, wandb.Table.MAX_ROWS // len(series))) for points in series.values()]
    return wandb.plot.line_series(
        xs=[[step for step, _ in points] for points in thinned],
        ys=[[value for _, value in points] for points in thinned],
        keys=list(series),
        title=title,
        xname="optimizer step",
    )


def _thin(points: Sequence[tuple[int, float]], most: int) -> Sequence[tuple[int, float]]:
    """Evenly spaced points with both ends. W&B would cut a longer table off, and lose its last knobs."""
    if len(points) <= most:
        return points
    return [points[index * (len(points) - 1) // (most - 1)] for index in range(most)]
