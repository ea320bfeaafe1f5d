"""A figure of a schedule, with one panel for each kind of knob."""

import math
from collections.abc import Mapping, Sequence

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_COLOURS = [colormaps["tab10"](index) for index in range(10)]
_DASHES = ["-", "--", ":", "-."]
_LONGEST_LABEL = 60
_MOST_DECADES = 10


def plot_schedule(steps: Sequence[int], columns: Mapping[str, Sequence[float]]) -> Figure:
    """Return the figure. It is unknown to pyplot, so it needs no display and no closing."""
    if not columns:
        raise ValueError("This schedule is empty, so there is nothing to plot. Fit a model first.")
    panels: dict[str, dict[str, Sequence[float]]] = {}
    for name, values in columns.items():
        kind, _, rest = name.partition("/")
        panels.setdefault(kind, {})[rest if rest and not rest.isdigit() else name] = values

    # In inches: each panel is at least as tall as its legend, and the figure is wide enough for it.
    heights = [max(2.0, 0.4 + 0.19 * len(curves)) for curves in panels.values()]
    longest = max(len(_shorten(label)) for curves in panels.values() for label in curves)
    figure = Figure(figsize=(8 + 0.07 * longest, sum(heights) + 0.5), dpi=120, layout="constrained")
    grid = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)
    for axes, (kind, curves) in zip(grid[:, 0], panels.items(), strict=True):
        _draw_panel(axes, kind, steps, curves)
    grid[-1, 0].set_xlabel("optimizer step")
    grid[-1, 0].xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    return figure


def _draw_panel(axes: Axes, kind: str, steps: Sequence[int], curves: Mapping[str, Sequence[float]]) -> None:
    lines = []
    for index, values in enumerate(curves.values()):
        dash, colour = divmod(index, len(_COLOURS))
        lines += axes.plot(
            steps,
            values,
            drawstyle="steps-post",
            color=_COLOURS[colour],
            linestyle=_DASHES[dash % len(_DASHES)],
            linewidth=1.3,
            marker="o" if len(steps) == 1 else "",
        )
    values = [value for curve in curves.values() for value in curve]
    if (kind in ("weight_decay", "l1", "jacobian") or kind.endswith("_penalty")) and max(values) > 0:
        _use_log_axis(axes, values)
    elif min(values) >= 0 and max(values) > 2 and any(max(curve) <= 1 for curve in curves.values()):
        # Degrees or pixels would flatten the fractions beside them: linear up to 1, logarithmic above.
        axes.set_yscale("symlog", linthresh=1, linscale=2)
        ticks = [0, 0.25, 0.5, 0.75, *(3 ** (power % 2) * 10 ** (power // 2) for power in range(12))]
        axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.set_ylim(-0.05, 1.3 * max(values))
    axes.set_title(kind, loc="left", fontsize=10, fontweight="bold", parse_math=False, usetex=False)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)

    labels = [f"{_shorten(label)} = {curve[-1]:.3g}" for label, curve in curves.items()]
    legend = axes.legend(
        lines, labels, loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False, borderpad=0
    )
    for text in legend.get_texts():
        text.set(parse_math=False, usetex=False)


def _use_log_axis(axes: Axes, values: Sequence[float]) -> None:
    """Use whole decades, and where a penalty is off, a linear stretch below them that reaches 0."""
    top = math.floor(math.log10(max(values))) + 1
    bottom = math.floor(math.log10(min(value for value in values if value > 0)))
    if min(values) > 0 and top - bottom <= _MOST_DECADES:
        axes.set_yscale("log")
        axes.set_ylim(0.8 * 10.0**bottom, 10.0**top)
        axes.tick_params(axis="y", which="minor", labelleft=False)
    else:
        threshold = 10.0 ** max(bottom, top - _MOST_DECADES)
        axes.set_yscale("symlog", linthresh=threshold)
        axes.set_ylim(min(0.0, *values) - 0.2 * threshold, 10.0**top)


def _shorten(label: str) -> str:
    """Cut the middle of a long module path: its ends tell it from its neighbours."""
    if len(label) <= _LONGEST_LABEL:
        return label
    return f"{label[: _LONGEST_LABEL // 3]}…{label[-2 * _LONGEST_LABEL // 3 :]}"
