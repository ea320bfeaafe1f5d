"""A study's history and importance. The figures are unknown to pyplot, so they need no display."""

from itertools import accumulate

import optuna
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from optuna.trial import TrialState

from ..report.drawing import COLOURS, frame
from .anova import Importance


def _figure(title: str, height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(7, height), dpi=110, layout="constrained")
    axes = figure.subplots()
    frame(axes, title, 11)
    return figure, axes


def plot_history(study: optuna.Study, monitor: str) -> Figure:
    figure, axes = _figure(f"{monitor} of each trial", 4)
    trials = study.get_trials(deepcopy=False)
    complete, pruned, failed = (
        {trial.number: trial.value or 0.0 for trial in trials if trial.state == state}
        for state in (TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL)
    )
    better = min if study.direction == optuna.study.StudyDirection.MINIMIZE else max
    leading = list(accumulate(complete.values(), better))
    axes.plot(list(complete), list(complete.values()), "o", color=COLOURS[0], label="complete")
    axes.plot(list(complete), leading, drawstyle="steps-post", color=COLOURS[1], label="best so far")
    if pruned:
        axes.plot(list(pruned), list(pruned.values()), ".", color="grey", label="pruned")
    if failed:
        along_the_top = axes.get_xaxis_transform()
        axes.plot(
            list(failed), [0.98] * len(failed), "x", color=COLOURS[3], label="failed", transform=along_the_top
        )
    scores = [*complete.values(), *pruned.values()]
    if scores and 0 < 10 * min(scores) < max(scores):
        axes.set_yscale("log")
    axes.set_xlabel("trial")
    axes.legend(frameon=False)
    return figure


def plot_importance(shares: Importance) -> Figure:
    names = [*shares, *shares.unscored]
    figure, axes = _figure("Share of the effect on the score", 1.2 + 0.3 * len(names))
    bars = axes.barh(range(len(names)), [100 * shares.get(name, 0) for name in names], color=COLOURS[0])
    notes = [f"{shares[name]:.0%}" if name in shares else shares.unscored[name] for name in names]
    axes.bar_label(bars, notes, padding=4, parse_math=False)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set(xlim=(0, 110), xlabel="percent")
    axes.invert_yaxis()
    return figure
