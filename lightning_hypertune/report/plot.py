"""Figures of one run's schedule, and of several runs'. They need no display, and pyplot does not own them."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from . import drawing
from .names import by_kind
lazy from .schedule import Schedule

_MOST_STACKED = 5
_MOST_COLUMNS = 5


def plot_schedule(schedule: Schedule, path: str | os.PathLike[str] | None = None) -> Figure:
    """The losses, then a panel for each kind of knob. A kind with more knobs than colours gets several."""
    _require_knobs({"This schedule": schedule})
    panels = [
        (kind if len(parts) == 1 else f"{kind} ({number} of {len(parts)})", kind, part)
        for kind, names in by_kind(schedule.names).items()
        for parts in [_split(names, len(drawing.COLOURS))]
        for number, part in enumerate(parts, 1)
    ]
    labels = dict(zip(schedule.names, drawing.shorten(schedule.names, 60), strict=True))
    count = len(panels) + bool(schedule.losses)
    # In inches. The width leaves room for the legends.
    width = 8 + 0.07 * max(map(len, labels.values()), default=0)
    figure, grid = _grid(count, *((1, width) if count <= _MOST_STACKED else (2, width - 2)), height=2.2)

    def add_legend(axes: Axes, ends: Mapping[str, float]) -> None:
        texts = [f"{label} = {value:.3g}" for label, value in ends.items()]
        drawing.legend(axes, axes.lines, texts, loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)

    if schedule.losses:
        axes = grid.pop(0)
        for index, (_, points) in enumerate(sorted(schedule.losses.items())):
            drawing.draw(axes, points, index, held=False)
        drawing.frame(axes, "loss", 10)
        drawing.scale_for_losses(axes)
        add_legend(axes, {name: points[max(points)] for name, points in sorted(schedule.losses.items())})
    for axes, (title, kind, names) in zip(grid, panels, strict=True):
        for index, name in enumerate(names):
            drawing.draw(axes, _points(schedule, name), index, held=True)
        drawing.frame(axes, title, 10)
        drawing.scale_for_knobs(axes, kind)
        add_legend(axes, {labels[name]: schedule.columns[name][-1] for name in names})
    return _saved(figure, path)


def plot_runs(runs: Mapping[str, Schedule], path: str | os.PathLike[str] | None = None) -> Figure:
    """Overlay `runs`, given by name: a panel for each loss and each knob, and a colour for each run."""
    _require_knobs({f"The schedule of {name!r}": run for name, run in runs.items()})
    schedules = list(runs.values())
    losses = sorted({name for run in schedules for name in run.losses})
    kinds = by_kind(dict.fromkeys(name for run in schedules for name in run.names))
    knobs = [(kind, name) for kind, names in kinds.items() for name in names]
    titles = [f"{name} loss" for name in losses] + [drawing.wrap(name, 36) for _, name in knobs]
    columns = min(_MOST_COLUMNS, math.ceil(math.sqrt(len(titles))))
    figure, grid = _grid(len(titles), columns, max(3.6, 7 / columns), height=2.0)

    for axes, name in zip(grid, losses, strict=False):
        for index, run in enumerate(schedules):
            if name in run.losses:
                drawing.draw(axes, run.losses[name], index, held=False)
        drawing.scale_for_losses(axes)
    for axes, (kind, name) in zip(grid[len(losses) :], knobs, strict=True):
        for index, run in enumerate(schedules):
            if name in run.columns:
                drawing.draw(axes, _points(run, name), index, held=True)
        drawing.scale_for_knobs(axes, kind)
    for axes, title in zip(grid, titles, strict=True):
        drawing.frame(axes, title, 9)

    labels = drawing.shorten(list(runs), 60)
    across = max(1, int(figure.get_figwidth() / (0.8 + 0.09 * max(map(len, labels)))))
    figure.set_figheight(figure.get_figheight() + 0.25 * math.ceil(len(labels) / across))
    lines = [Line2D([], [], **drawing.style(index)) for index in range(len(labels))]
    drawing.legend(figure, lines, labels, loc="outside upper center", ncols=across)
    return _saved(figure, path)


def _require_knobs(schedules: Mapping[str, Schedule]) -> None:
    if not schedules:
        raise ValueError("There are no runs, so there is nothing to plot. Pass {name: schedule}.")
    for subject, schedule in schedules.items():
        if not (schedule.columns or schedule.losses):
            raise ValueError(f"{subject} is empty, so there is nothing to plot. Fit a model first.")


def _split(names: Sequence[str], most: int) -> list[Sequence[str]]:
    size = math.ceil(len(names) / math.ceil(len(names) / most))
    return [names[start : start + size] for start in range(0, len(names), size)]


def _points(schedule: Schedule, name: str) -> dict[int, float]:
    return dict(zip(schedule.steps, schedule.columns[name], strict=True))


def _grid(count: int, columns: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    """`count` panels of that size in inches, row by row, on one x-axis."""
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(columns * width, rows * height + 0.5), dpi=120, layout="constrained")
    grid = list(figure.subplots(rows, columns, sharex=True, squeeze=False).flat)
    for axes in grid[count:]:
        axes.remove()
    for axes in grid[max(0, count - columns) : count]:
        axes.set_xlabel("optimizer step")
        axes.tick_params(labelbottom=True)
    return figure, grid[:count]


def _saved(figure: Figure, path: str | os.PathLike[str] | None) -> Figure:
    if path is not None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)
    return figure
