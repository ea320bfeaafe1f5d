"""The rival of a search with STNCallback inside: 50 trials of TPE with Hyperband over everything."""

import json
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import mean
from typing import Any

from . import study_task as task

STORED = Path(__file__).parent / "stored"
TRIALS = 50


class Ledger:
    """Each trial's processor time, sampling included, and the test loss of each new leader.

    Short plain fits between the trials give the unit of compute, so that searches run on different days
    and machines can be compared. Neither they nor the test scores are charged to the search.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.rows: list[dict[str, Any]] = []
        self._best = math.inf
        task.plain_fit_seconds(root)  # Loads the data and warms torch up.
        self._since = time.process_time()

    def add(
        self, params: Mapping[str, Any], loss: float, pruned: bool, weights: Callable[[], Mapping[str, Any]]
    ) -> None:
        row = {"params": dict(params), "seconds": time.process_time() - self._since, "val_loss": loss}
        if not pruned and loss < self._best:
            self._best = loss
            row["test_loss"] = task.test_loss(self.root, params, weights())
        self.rows.append(row | {"pruned": pruned, "plain_seconds": task.plain_fit_seconds(self.root)})
        self._since = time.process_time()


def curve(rows: list[dict[str, Any]]) -> list[tuple[float, float]]:
    """After each trial, the compute so far in plain fits, and the test loss of the leader by validation."""
    unit = mean(row["plain_seconds"] for row in rows)
    points, spent, loss = [], 0.0, math.inf
    for row in rows:
        spent, loss = spent + row["seconds"] / unit, row.get("test_loss", loss)
        points.append((spent, loss))
    return points


def save(path: Path, rows: list[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")


def baseline(root: Path, seed: int) -> list[dict[str, Any]]:
    """The trials of one search seed. They are run only if they are not stored."""
    path = STORED / f"study-everything-{seed}.json"
    if not path.exists():
        study, ledger = task.hand_written_study(f"seed{seed}", seed), Ledger(root)
        # As an expert would: the author's setting first, then that with the usual dropout.
        for inputs, hidden in ((0.0, 0.0), (0.2, 0.4)):
            rates = {"dropout_0": inputs, "dropout_1": hidden, "dropout_2": hidden}
            study.enqueue_trial(task.AUTHORED | rates | {"weight_decay": 1e-5})

        def done(best: task.Pruning) -> None:
            ledger.add(best.trial.params, best.loss, best.pruned, lambda: best.weights)

        study.optimize(task.hand_written_objective(root, seed, task.suggest_everything, done), TRIALS)
        save(path, ledger.rows)
    return json.loads(path.read_text())
