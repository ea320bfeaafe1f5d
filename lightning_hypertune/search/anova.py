"""Which parameters matter: Optuna's fANOVA and PED-ANOVA, on a study's own scales."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import optuna
from optuna.distributions import (
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.importance import FanovaImportanceEvaluator, PedAnovaImportanceEvaluator, get_param_importances
from optuna.trial import FrozenTrial, TrialState

FEWEST_TRIALS = 3


class Importance(dict[str, float]):
    """Shares that sum to 1, largest first. `unscored` has the reason for each name that has none."""

    def __init__(self, shares: Mapping[str, float], unscored: Mapping[str, str]) -> None:
        super().__init__(shares)
        self.unscored = dict(unscored)


def importance(
    study: optuna.Study, *, method: Literal["fanova", "ped_anova"] = "fanova", seed: int = 0
) -> Importance:
    """Return each parameter's share of the effect on the objective, from the study's completed trials.

    fANOVA fits a random forest f to the trials, and gives parameter j the share Var(E[f | x_j]) / Var(f)
    under the uniform measure, scaled to a sum of 1. PED-ANOVA asks instead how far the best tenth of the
    trials differ from all of them in x_j, and wants 50 trials or more.

    Optuna's fANOVA measures every range linearly, and drops a parameter that some trial lacks or whose range
    changed. Here log ranges are measured by their logarithms, and a changed range is the union of its forms.
    Where a conditional parameter was not drawn it had no effect, so it gets a random value. Choices are
    numbered: over Optuna's one-hot columns the measure takes in impossible corners, which halves their share.
    """
    if method not in ("fanova", "ped_anova"):
        raise ValueError(f"method must be 'fanova' or 'ped_anova', not {method!r}.")
    if len(study.directions) > 1:
        raise ValueError("importance takes a study with one objective. Copy the trials into one that has.")
    everything = study.get_trials(deepcopy=False)
    trials = [t for t in everything if t.state == TrialState.COMPLETE and math.isfinite(t.values[0])]
    names = dict.fromkeys(name for trial in everything for name in trial.params)
    unscored = {name: reason for name in names if (reason := _reason_for_no_score(name, trials))}
    columns = {name: _column(name, trials, method) for name in names if name not in unscored}
    if not columns:
        return Importance({}, unscored)

    rng = np.random.default_rng(seed)
    copies = []
    for trial in trials:
        params = {name: values[trial.number] for name, (_, values) in columns.items() if name in trial.params}
        for name, (distribution, _) in columns.items() if method == "fanova" else ():
            if name not in params:
                params[name] = rng.uniform(distribution.low, distribution.high)
        distributions = {name: columns[name][0] for name in params}
        copies.append(optuna.create_trial(params=params, distributions=distributions, value=trial.value))
    evaluator = FanovaImportanceEvaluator(seed=seed) if method == "fanova" else PedAnovaImportanceEvaluator()
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        shares = get_param_importances(_study_of(copies, study), evaluator=evaluator, normalize=False)
    if not (total := sum(shares.values())) > 0:
        return Importance({}, unscored | dict.fromkeys(shares, "no parameter has an effect of its own"))
    return Importance({name: float(share / total) for name, share in shares.items()}, unscored)


def _study_of(trials: Sequence[FrozenTrial], like: optuna.Study) -> optuna.Study:
    # `create_study` would log a line.
    storage = optuna.storages.InMemoryStorage()
    study_id = storage.create_new_study(like.directions, like.study_name)
    for trial in trials:
        storage.create_new_trial(study_id, trial)
    return optuna.load_study(study_name=like.study_name, storage=storage)


def _reason_for_no_score(name: str, trials: Sequence[FrozenTrial]) -> str | None:
    values = [trial.params[name] for trial in trials if name in trial.params]
    if len(values) < FEWEST_TRIALS:
        return f"it is in {len(values)} completed trials, and needs {FEWEST_TRIALS}"
    if len(set(values)) == 1:
        return f"it was {values[0]!r} in every completed trial"
    if np.ptp([trial.values[0] for trial in trials]) == 0:
        return "all completed trials have the same score"
    return None


def _column(name: str, trials: Sequence[FrozenTrial], method: str) -> tuple[Any, dict[int, Any]]:
    """One distribution for all of a parameter's forms, and its value on that scale by trial number."""
    values = {trial.number: trial.params[name] for trial in trials if name in trial.params}
    forms = {trial.distributions[name] for trial in trials if name in trial.params}
    ranges = [form for form in forms if isinstance(form, FloatDistribution | IntDistribution)]
    if len(ranges) < len(forms):
        choices = list(dict.fromkeys(values.values()))
        if method == "ped_anova":
            return CategoricalDistribution(choices), values
        places = {number: choices.index(value) for number, value in values.items()}
        return FloatDistribution(-0.5, len(choices) - 0.5), places
    scale = math.log if all(form.log for form in ranges) else float
    # A stepped value stands for the half step on either side of it.
    ends = [end for f in ranges for end in (f.low - (f.step or 0) / 2, f.high + (f.step or 0) / 2)]
    reach = [scale(number) for number in (*ends, *values.values())]
    return FloatDistribution(min(reach), max(reach)), {number: scale(v) for number, v in values.items()}
