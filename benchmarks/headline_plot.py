"""Test loss against compute, with a panel for each task."""

import math
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from .headline_tables import Costs, Runs, loss
from .search import curve, stored

_SEARCHES = {"tpe": ("TPE with Hyperband", "tab:blue"), "random": ("random search", "tab:cyan")}
_POINTS = {
    "untuned": ("untuned", "black", "o"),
    "constant": ("constant dropout", "tab:gray", "s"),
    "ramp": ("blind ramp", "tab:gray", "^"),
    "delta_stn": ("the papers' Delta-STN", "tab:green", "v"),
    "implicit": ("ImplicitCallback()", "tab:purple", "D"),
    "tuned": ("STNCallback()", "tab:red", "*"),
}


def plot(runs: Runs, costs: Costs, path: Path) -> None:
    """A tuner that was not timed is a level line."""
    across = min(4, len(runs))
    down = math.ceil(len(runs) / across)
    figure = Figure((4 * across, 2.7 * down + 0.6), dpi=100, layout="constrained")
    legend = {}
    for place, (task, contenders) in enumerate(runs.items(), 1):
        axes = figure.add_subplot(down, across, place, xscale="log", xlim=(0.8, 50), title=task)
        for name, (label, colour) in _SEARCHES.items():
            if trials := stored(task, name):
                points = curve(trials)
                (legend[label],) = axes.step(*zip(*points, strict=True), where="post", color=colour)
                if name in contenders:
                    retrained = axes.plot(points[-1][0], loss(contenders[name]), "o", color=colour)
                    legend[f"{label}, winner retrained"] = retrained[0]
        for name, (label, colour, marker) in _POINTS.items():
            ratios = [1.0] if name in ("untuned", "constant", "ramp") else costs[task].get(name)
            if name in contenders and ratios:
                point, size = (median(ratios), loss(contenders[name])), 14 if name == "tuned" else 6
                (legend[label],) = axes.plot(*point, marker, color=colour, markersize=size)
            elif name in contenders:
                legend[f"{label}, not timed"] = axes.axhline(loss(contenders[name]), color=colour, ls=":")
        axes.set_xticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
        axes.grid(alpha=0.3)
        axes.set(xlabel="compute, in plain runs", ylabel="test loss")
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=5, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
