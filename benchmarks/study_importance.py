"""How far `importance` is from the known shares of two analytic functions, after a random search."""

import math
from collections.abc import Callable

import optuna

from lightning_hypertune.search import importance


def additive(trial: optuna.Trial) -> float:
    """Terms of variance 4/12, 1/12 and 1/12, and one of none. The first is linear in a logarithm."""
    rate = trial.suggest_float("rate", 1e-6, 1, log=True)
    trial.suggest_int("idle", 1, 64, log=True)
    switch = trial.suggest_categorical("switch", ["off", "on"])
    return 2 * math.log10(rate) / 6 + trial.suggest_float("x", 0, 1) + (switch == "on") / math.sqrt(3)


def ishigami(trial: optuna.Trial) -> float:
    """With a = 7 and b = 0.1. The third variable acts only together with the first."""
    x, y, z = (trial.suggest_float(name, -math.pi, math.pi) for name in "xyz")
    return math.sin(x) + 7 * math.sin(y) ** 2 + 0.1 * z**4 * math.sin(x)


# The variance of each main effect.
VARIANCES: dict[Callable[[optuna.Trial], float], dict[str, float]] = {
    additive: {"rate": 4 / 12, "x": 1 / 12, "switch": 1 / 12, "idle": 0},
    ishigami: {"x": (1 + 0.1 * math.pi**4 / 5) ** 2 / 2, "y": 7**2 / 8, "z": 0},
}


def main() -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for function, variances in VARIANCES.items():
        for trials in (100, 300, 1000):
            errors = []
            for seed in range(3):
                study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
                study.optimize(function, trials)
                shares, total = importance(study), sum(variances.values())
                errors.append(max(abs(shares[name] - part / total) for name, part in variances.items()))
            print(
                f"{function.__name__}, {trials} trials: largest error by seed", *(f"{e:.3f}" for e in errors)
            )


if __name__ == "__main__":
    main()
