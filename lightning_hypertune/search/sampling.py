"""Optuna's sampler and pruner for each trial."""

import json
import zlib
from itertools import islice
from typing import Any

import numpy as np
import optuna
from optuna import pruners, samplers
from optuna.distributions import BaseDistribution, IntDistribution, distribution_to_json
from optuna.trial import FrozenTrial, TrialState

from ..errors import SetupError
from .anova import importance
from .judging import Report
from .options import DEFAULT_TRIALS, Options
from .records import Records
from .space import Labels, Space

MOST_CELLS = 100_000
REDUCTION = 3
# A focused search explores for this share of its budget, then keeps what explains most of the variance.
EXPLORING, EXPLAINED, FEWEST_KEPT, MOST_KEPT = 0.5, 0.9, 3, 5


class _Grid(samplers.GridSampler):
    """Optuna's grid over the numbers of the cells, since its product of axes knows no conditions."""

    def __init__(self, cells: list[Labels], seed: int | None) -> None:
        self._cells = cells
        self._axis = f"cells {zlib.crc32(json.dumps(cells).encode())}"
        self._others = samplers.RandomSampler(seed)
        # All workers must shuffle the cells alike.
        super().__init__({self._axis: range(len(cells))}, seed=0)

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        if "grid_id" not in trial.system_attrs:  # What a queued setting leaves out.
            return self._others.sample_independent(study, trial, param_name, param_distribution)
        cell = super().sample_independent(study, trial, self._axis, IntDistribution(0, len(self._cells)))
        return self._cells[cell][param_name]


def grid_of(space: Space, options: Options) -> _Grid | None:
    if options.method != "grid":
        return None
    cells = list(islice(space.cells(options.points), MOST_CELLS + 1))
    if len(cells) > MOST_CELLS:
        raise SetupError(f"The grid has over {MOST_CELLS:,} cells. Use fewer points, or a random search.")
    return _Grid(cells, options.seed)


class Sampling:
    """A trial's sampler is seeded by its number, so that resumes and other workers repeat no draws."""

    def __init__(self, records: Records, space: Space, options: Options, grid: _Grid | None) -> None:
        self._records, self._space, self._options, self._grid = records, space, options, grid
        self._rungs: list[int] | None = None
        self._focus: dict[str, Any] | None = None
        if grid:
            records.study.sampler = grid

    def budget(self) -> int | None:
        """How many trials the study should hold, if that is known."""
        if self._grid is None:
            return self._options.trials or (None if self._options.timeout else DEFAULT_TRIALS)
        counted = self._records.counted()
        same_grid = [t for t in counted if self._grid._axis in t.system_attrs.get("search_space", ())]
        waiting = [t for t in self._records.trials(TrialState.WAITING) if "grid_id" not in t.system_attrs]
        whole = len(self._grid._cells) + len(counted) - len(same_grid) + len(waiting)
        return min(whole, self._options.trials or whole)

    def prepare(self, trial: optuna.Trial, spent: float) -> None:
        """`spent` is the share of the budget that earlier trials took."""
        if self._grid:
            return
        options = self._options
        seed = None
        if options.seed is not None:
            seed = int(np.random.SeedSequence([options.seed, trial.number]).generate_state(1)[0])
        if options.method == "focused" and self._focus is None:
            focus = self._records.recall("focus") or (self._narrow() if spent >= EXPLORING else None)
            self._focus = focus and self._released(focus)
        random_trials = min(10, max(4, (self.budget() or 30) // 3))
        sampler: samplers.BaseSampler
        if options.method == "random" or self._explores:
            sampler = samplers.RandomSampler(seed)
        elif options.method == "gp":
            sampler = samplers.GPSampler(seed=seed, n_startup_trials=random_trials)
        else:
            sampler = samplers.TPESampler(seed=seed, n_startup_trials=random_trials, group=True)
        if self._focus:
            sampler = samplers.PartialFixedSampler(self._focus["fixed"], sampler)
        trial.study.sampler = sampler

    @property
    def _explores(self) -> bool:
        """Importance needs scores from all over the space, so these trials are random and never pruned."""
        return self._options.method == "focused" and self._focus is None

    def _narrow(self) -> dict[str, Any] | None:
        shares, parameters = importance(self._records.study), self._space.parameters
        best = self._records.best()
        if not shares or best is None:
            return None
        kept: set[str] = set()
        for name in (name for name in shares if name in parameters):
            if len(kept) >= FEWEST_KEPT and sum(shares.get(each, 0) for each in kept) >= EXPLAINED:
                break
            if len(wider := kept | self._space.with_parents(name)) <= MOST_KEPT:
                kept = wider
        # The best trial may not have drawn a conditional parameter. The best that did decides it.
        complete = self._records.trials(TrialState.COMPLETE)
        worst_first = sorted(complete, key=lambda t: t.values[0], reverse=self._options.goal == "minimize")
        settings = {name: label for t in (*worst_first, best) for name, label in t.params.items()}
        fixed = {name: label for name, label in settings.items() if name not in kept}
        focus = {
            "kept": [name for name in parameters if name in kept],
            "fixed": fixed,
            "ranges": self._ranges(),
        }
        self._records.remember("focus", focus)
        return focus

    def _ranges(self) -> dict[str, str]:
        return {name: distribution_to_json(p.distribution()) for name, p in self._space.parameters.items()}

    def _released(self, focus: dict[str, Any]) -> dict[str, Any]:
        """Whoever changes the range of a held parameter wants it searched again."""
        ranges = self._ranges()
        if ranges == focus["ranges"]:
            return focus
        fixed = {n: label for n, label in focus["fixed"].items() if ranges.get(n) == focus["ranges"].get(n)}
        focus = {"kept": [name for name in ranges if name not in fixed], "fixed": fixed, "ranges": ranges}
        self._records.remember("focus", focus)
        return focus

    def should_prune(self, trial: optuna.Trial, count: int, report: Report) -> bool:
        """At validation `count`. The first trial to ask fixes the rungs."""
        options = self._options
        if not options.prunes or self._explores:
            return False
        if self._rungs is None:
            if (rungs := self._records.recall("rungs")) is None:
                # Under early stopping, few fits come near their planned length.
                planned = report.planned
                patience = min(filter(None, (options.patience, report.patience)), default=planned)
                first = options.first_rung or max(1, min(planned // 9, patience))
                self._records.remember("rungs", rungs := [first, max(first, planned)])
            trial.study.pruner = pruners.HyperbandPruner(rungs[0], rungs[1], REDUCTION)
            self._rungs = [rungs[0] * REDUCTION**power for power in range(32)]
        # Between rungs the answer is always no, and asking costs several queries.
        return count in self._rungs and trial.should_prune()
