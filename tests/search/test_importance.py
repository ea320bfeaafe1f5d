"""Importance, against functions whose shares are known."""

import math

import optuna
import pytest

from lightning_hypertune.search import importance


def study_of(objective, trials, seed=0, direction="minimize"):
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed), direction=direction)
    study.optimize(objective, trials)
    return study


def additive(trial):
    """Terms of variance 4/12, 1/12 and 1/12, and one of none. The first is linear in a logarithm."""
    rate = trial.suggest_float("rate", 1e-6, 1, log=True)
    trial.suggest_int("idle", 1, 64, log=True)
    switch = trial.suggest_categorical("switch", ["off", "on"])
    return 2 * math.log10(rate) / 6 + trial.suggest_float("x", 0, 1) + (switch == "on") / math.sqrt(3)


@pytest.mark.parametrize("seed", range(3))
def test_fanova_recovers_known_shares(seed):
    shares = importance(study_of(additive, 100, seed))
    assert shares == pytest.approx({"rate": 4 / 6, "x": 1 / 6, "switch": 1 / 6, "idle": 0}, abs=0.1)
    assert list(shares.values()) == sorted(shares.values(), reverse=True) and not shares.unscored


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
def test_ped_anova_finds_what_sets_the_best_trials_apart(direction):
    shares = importance(study_of(additive, 200, direction=direction), method="ped_anova")
    assert next(iter(shares)) == "rate" and min(shares, key=shares.get) == "idle"
    assert sum(shares.values()) == pytest.approx(1)


@pytest.mark.parametrize("method", ["fanova", "ped_anova"])
def test_each_name_has_a_score_or_a_reason(method):
    def objective(trial):
        moved = trial.suggest_float("moved", 0, 1 if trial.number < 30 else 2)
        trial.suggest_int("constant", 3, 3)
        if trial.number == 7:
            trial.suggest_float("pruned", 0, 1)
            raise optuna.TrialPruned
        is_on = trial.suggest_categorical("switch", [False, True])
        return moved + (4 * trial.suggest_float("conditional", -1, 1) if is_on else 0)

    shares = importance(study_of(objective, 60), method=method)
    assert shares.keys() == {"moved", "switch", "conditional"} and next(iter(shares)) == "conditional"
    assert shares.unscored == {
        "constant": "it was 3 in every completed trial",
        "pruned": "it is in 0 completed trials, and needs 3",
    }


def test_a_study_without_differences_has_reasons_and_no_shares():
    shares = importance(study_of(lambda trial: 0 * trial.suggest_float("x", 0, 1), 5))
    assert shares == {} and "same score" in shares.unscored["x"]
    with pytest.raises(ValueError, match="ped_anova"):
        importance(study_of(additive, 1), method="shap")
