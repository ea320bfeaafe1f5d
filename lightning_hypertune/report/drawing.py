"""The parts of a figure: lines, scales and labels. All text is drawn as typed, never as TeX."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from .names import DISPLACEMENT_SCALE, LR_MULTIPLIER

COLOURS = [colormaps["tab10"](index) for index in range(10)]
_DASHES = ["-", "--", ":", "-."]
_AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}
_MOST_DECADES = 10
_LOGARITHMIC = ("weight_decay", "l1", "jacobian", LR_MULTIPLIER, DISPLACEMENT_SCALE)


def style(index: int) -> dict[str, Any]:
    dash, colour = divmod(index, len(COLOURS))
    return {"color": COLOURS[colour], "linestyle": _DASHES[dash % len(_DASHES)], "linewidth": 1.3}


def draw(axes: Axes, points: Mapping[int, float], index: int, *, held: bool) -> Line2D:
    """A knob's value is `held` until its next step; a loss is not."""
    (line,) = axes.plot(
        list(points),
        list(points.values()),
        drawstyle="steps-post" if held else "default",
        marker="o" if len(points) == 1 else "",
        **style(index),
    )
    return line


def frame(axes: Axes, title: str, size: int) -> None:
    axes.set_title(title, loc="left", fontsize=size, fontweight="bold", **_AS_TYPED)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def legend(owner: Axes | Figure, lines: Sequence[Line2D], labels: Sequence[str], **place: Any) -> None:
    for text in owner.legend(lines, labels, frameon=False, borderpad=0, **place).get_texts():
        text.set(**_AS_TYPED)


def shorten(labels: Sequence[str], most: int) -> list[str]:
    """Cut the middle of long labels, unless that would make two of them alike."""
    cut = [text if len(text) <= most else f"{text[: most // 3]}…{text[-2 * most // 3 :]}" for text in labels]
    return [short if cut.count(short) == 1 else text for short, text in zip(cut, labels, strict=True)]


def wrap(name: str, most: int) -> str:
    """Break a module path into lines of at most that many characters, after a dot or a slash if it can."""
    return "\n".join(re.findall(rf".{{1,{most}}}(?:$|(?<=[./]))|.{{1,{most}}}", name))


def scale_for_losses(axes: Axes) -> None:
    """A loss that starts far above its end would flatten the rest."""
    values = [value for curve in _curves(axes) for value in curve]
    if 0 < 100 * min(values) < max(values):
        axes.set_yscale("log")


def scale_for_knobs(axes: Axes, kind: str) -> None:
    curves = _curves(axes)
    values = [value for curve in curves for value in curve]
    if (kind in _LOGARITHMIC or kind.endswith("_penalty")) and max(values) > 0:
        _use_log_axis(axes, values)
    elif min(values) >= 0 and max(values) > 2 and any(max(curve) <= 1 for curve in curves):
        # Degrees or pixels would flatten the fractions beside them: linear up to 1, logarithmic above.
        axes.set_yscale("symlog", linthresh=1, linscale=2)
        ticks = [0, 0.25, 0.5, 0.75, *(3 ** (power % 2) * 10 ** (power // 2) for power in range(12))]
        axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.set_ylim(-0.05, 1.3 * max(values))


def _curves(axes: Axes) -> list[Any]:
    return [line.get_ydata() for line in axes.lines]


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
