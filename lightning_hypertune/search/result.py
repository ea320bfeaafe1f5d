"""What a search returns, and its forms as JSON, as Hydra overrides and as text."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import optuna

from .anova import Importance
from .edges import Edge, edges_of
from .records import FORMAT
from .space import Labels, Space

# Text that Hydra reads as itself. It would take `null`, `1e3` and the like for other types.
_BARE = re.compile(r"(?!(null|true|false|inf|nan)$)[a-z_/][\w./-]*", re.IGNORECASE | re.ASCII)


def spell(value: Any, digits: int | None = None) -> str:
    """A value in the grammar of Hydra's overrides."""
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    if isinstance(value, str):
        escaped = re.sub(r"(\\*)('|\Z)", lambda found: 2 * found[1] + (found[2] and "\\'"), value)
        return value if _BARE.fullmatch(value) else f"'{escaped}'"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{spell(item, digits)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(spell(item, digits) for item in value) + "]"
    return f"{value:.{digits}g}" if digits and isinstance(value, float) else repr(value)


def as_overrides(values: Mapping[str, Any], digits: int | None = None) -> list[str]:
    return [f"{name}={spell(value, digits)}" for name, value in values.items()]


@dataclass(frozen=True, kw_only=True)
class SearchResult:
    """`print` gives a summary.

    Attributes:
        params: The best setting. `printable` has names in place of named choices.
        trial, score: Its number in the study, and its `monitor`. None if all trials are still running.
        checkpoint: Its weights at its best validation. None while other workers have trials running.
        metrics: All that it logged at that validation.
        test: Its test scores. No other trial is tested.
        values: What its tuner ended on.
        counts: The number of trials in each state.
        ran: How many trials this call ran.
        edges: The parameters whose best value is at an end of its range.
        focus: The parameters that a focused search kept.
        group: A name for the study's W&B group.
        storage: The study's URL, without a password.
        seconds: The wall time of this call.
        study: Optuna's study. None on ranks other than 0.
    """

    params: dict[str, Any]
    printable: dict[str, Any] = field(repr=False)
    labels: Labels = field(repr=False)
    trial: int | None
    monitor: str
    score: float | None
    checkpoint: Path | None
    metrics: dict[str, float]
    test: dict[str, float]
    values: dict[str, float]
    counts: dict[str, int]
    ran: int
    importance: Importance
    edges: list[Edge]
    focus: list[str] | None
    group: str
    storage: str
    seconds: float
    folder: Path
    study: optuna.Study | None

    @property
    def overrides(self) -> list[str]:
        return as_overrides(self.printable)

    def to_json(self) -> dict[str, Any]:
        """The keys of a single run's result.json, and the rest under `search`."""
        own = {name: getattr(self, name) for name in _PLAIN} | {
            "format": FORMAT,
            "params": self.printable,
            "checkpoint": self.checkpoint and str(self.checkpoint),
            "folder": str(self.folder),
            "importance": dict(self.importance),
            "unscored": self.importance.unscored,
            "edges": {edge.name: {"side": edge.side, "wider": edge.spec} for edge in self.edges},
        }
        scores = {"val_loss": None, "test_loss": None, **self.metrics, **self.test}
        return _finite({"values": self.values, **scores, "seconds": self.seconds, "search": own})

    @classmethod
    def from_json(cls, content: Mapping[str, Any], space: Space) -> SearchResult:
        own = content["search"]
        return cls(
            **{name: own[name] for name in _PLAIN},
            params=space.values(own["labels"]),
            printable=own["params"],
            checkpoint=own["checkpoint"] and Path(own["checkpoint"]),
            values=content["values"],
            importance=Importance(own["importance"], own["unscored"]),
            edges=edges_of(space, own["labels"]),
            seconds=content["seconds"],
            folder=Path(own["folder"]),
            study=None,
        )

    def __str__(self) -> str:
        rows = [("trials", ", ".join(f"{count} {state}" for state, count in self.counts.items()))]
        if self.score is not None:
            rows.append((f"trial {self.trial}", " ".join(as_overrides(self.printable, digits=4))))
            rows.append((self.monitor, f"{self.score:.4g}"))
        rows += [(name, f"{score:.4g}") for name, score in self.test.items() if score is not None]
        if self.importance:
            rows.append(("importance", ", ".join(f"{n} {share:.0%}" for n, share in self.importance.items())))
        if self.focus:
            rows.append(("focused on", ", ".join(self.focus)))
        lines = [f"{title:<16} {text}" for title, text in rows] + [str(edge) for edge in self.edges]
        if not self.ran:
            lines.append(
                "No trial ran, as the study had spent its budget. For more, raise trials or plateau."
            )
        if "running" in self.counts:
            lines.append(
                "Trials are still running, so nothing was tested: the last worker to end does that. If their "
                "worker was killed, run the search again in two minutes."
            )
        return "\n".join([*lines, f"Results are in {self.folder}"])


_PLAIN = (
    "trial",
    "monitor",
    "score",
    "labels",
    "metrics",
    "test",
    "counts",
    "ran",
    "focus",
    "group",
    "storage",
)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
