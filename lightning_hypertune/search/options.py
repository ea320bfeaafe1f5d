"""The options of a search, checked before it starts."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from optuna.trial import FrozenTrial

from ..errors import refuse
from ..report.names import direction_of

METHODS = ("grid", "random", "gp", "tpe", "tpe_hyperband", "focused")
DEFAULT_TRIALS = 20
_LEAST = {
    **dict.fromkeys(("trials", "patience", "plateau", "first_rung", "max_failures"), 1),
    **dict.fromkeys(("screen_candidates", "screen_keep"), 1),
    **dict.fromkeys(("folds", "points"), 2),
    "seed": 0,
}
_NEVER_NONE = ("max_failures", "screen_candidates", "screen_keep", "points")


class SearchError(RuntimeError):
    """The search has stopped without a result. Its finished trials stay in the study."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `search`.

    Attributes:
        method: `"grid"`, `"random"`, `"gp"`, `"tpe"`, `"tpe_hyperband"` or `"focused"`.
        trials: How many trials the study should hold, over all workers and resumes. By default 20, a whole
            grid, or as many as `timeout` allows.
        timeout: Seconds after which this call starts no new trial.
        monitor: The logged metric. A trial's score is its best value over the validations.
        direction: `"minimize"` or `"maximize"`. By default it follows from the name, if that is clear.
        queue: Settings to try first. What one leaves out is drawn.
        prune: Whether Hyperband stops weak trials. By default only under `"tpe_hyperband"` and `"focused"`.
        first_rung: Validations before a trial can be pruned. By default a ninth of them.
        patience: End a fit after this many validations without a gain.
        plateau: End the search after this many trials without a new best.
        folds: Score by cross-validation on the training set.
        points: Values that a grid takes from a range without a step.
        screen: Parameters of the architecture, to choose first by random-weight screening.
        screen_candidates: How many of their settings are screened.
        screen_keep: How many of those are queued.
        max_failures: Stop after this many failures in a row, or four times as many once a trial has worked.
        folder: Where results go. Give an earlier search's to resume it.
        storage: A database URL, or the path of a SQLite file. By default `study.db` in `folder`.
        name: The study's name in that database.
        context: Whatever else decides a score. A study that was made with other values is not resumed.
        seed: Seeds the sampler and every fit. None leaves both unseeded.
        progress: Show a progress bar, and a line for each trial.
        after_trial: Called with each trial that this worker ends.
        accelerator, strategy, devices, num_nodes: Where every fit runs, as for the Trainer.
    """

    method: str = "tpe_hyperband"
    trials: int | None = None
    timeout: float | None = None
    monitor: str = "val_loss"
    direction: str | None = None
    queue: Sequence[Mapping[str, Any]] = ()
    prune: bool | None = None
    first_rung: int | None = None
    patience: int | None = None
    plateau: int | None = None
    folds: int | None = None
    points: int = 3
    screen: Sequence[str] = ()
    screen_candidates: int = 12
    screen_keep: int = 3
    max_failures: int = 5
    folder: str | os.PathLike[str] | None = None
    storage: str | os.PathLike[str] | None = field(default=None, repr=False)
    name: str = "search"
    context: Mapping[str, Any] = field(default_factory=dict, repr=False)
    seed: int | None = 0
    progress: bool = True
    after_trial: Callable[[FrozenTrial], None] | None = None
    accelerator: Any = "auto"
    strategy: Any = "auto"
    devices: Any = 1
    num_nodes: int = 1

    def __post_init__(self) -> None:
        problems = [
            f"{name}={count!r} must be an integer, {least} or more"
            for name, least in _LEAST.items()
            if (count := getattr(self, name)) is not None or name in _NEVER_NONE
            if type(count) is not int or count < least
        ]
        if self.method not in METHODS:
            problems.append(f"method={self.method!r} must be one of {', '.join(METHODS)}")
        if self.timeout is not None and not (type(self.timeout) in (int, float) and self.timeout > 0):
            problems.append(f"timeout={self.timeout!r} must be a positive number of seconds")
        if self.direction is None and not self.goal:
            problems.append(
                f"it is not clear whether a higher {self.monitor} is better; set direction to minimize or "
                "maximize"
            )
        elif self.goal not in ("minimize", "maximize"):
            problems.append(f"direction={self.direction!r} must be minimize or maximize")
        if not _is_list_of(self.queue, Mapping):
            problems.append(f"queue={self.queue!r} must be a list of settings, each a mapping")
        if not _is_list_of(self.screen, str):
            problems.append(f"screen={self.screen!r} must be a list of searched names")
        if not isinstance(self.prune, bool | None):
            problems.append(f"prune={self.prune!r} must be true or false")
        if self.first_rung is not None and not self.prunes:
            problems.append(f"first_rung has no effect, as {self.method} does not prune; set prune to true")
        if self.points != Options.points and self.method != "grid":
            problems.append(f"points has no effect, as {self.method} is not a grid; remove it")
        problems += [
            f"{name} has no effect, as nothing is screened; set screen"
            for name in ("screen_candidates", "screen_keep")
            if getattr(self, name) != getattr(Options, name) and not self.screen
        ]
        if not (isinstance(self.name, str) and self.name):
            problems.append(f"name={self.name!r} must be text")
        if not isinstance(self.storage, str | os.PathLike | None):
            problems.append("storage must be a database URL or the path of a file")
        refuse("The search got bad options", problems)

    @property
    def goal(self) -> str:
        """The direction, or "" if it is neither given nor clear."""
        return self.direction or direction_of(self.monitor)

    @property
    def prunes(self) -> bool:
        return self.method in ("tpe_hyperband", "focused") if self.prune is None else self.prune

    @property
    def worst(self) -> float:
        return math.inf if self.goal == "minimize" else -math.inf

    @property
    def placement(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in PLACEMENT}

    def beats(self, score: float, other: float) -> bool:
        return score < other if self.goal == "minimize" else score > other


PLACEMENT = ("accelerator", "strategy", "devices", "num_nodes")


def _is_list_of(items: Any, kind: type) -> bool:
    return isinstance(items, list | tuple) and all(isinstance(item, kind) for item in items)
