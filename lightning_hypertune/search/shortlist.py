"""A search's `screen` option: queue the architectures that score best with random weights."""

import math
from pathlib import Path
from typing import Any

import optuna

from ..errors import SetupError
from .fitting import Fit, Fitter, Order
from .options import Options
from .records import Records
from .screening import screen
from .space import Labels, Space

_DRAWS_PER_CANDIDATE = 20


def shortlist(records: Records, fitter: Fitter, space: Space, options: Options, folder: Path) -> None:
    """Only the screened parameters, and those that they depend on, are queued. The sampler draws the rest."""
    names = set().union(*map(space.with_parents, options.screen))
    source = optuna.create_study(sampler=optuna.samplers.RandomSampler(options.seed))
    settings: list[Labels] = []
    architectures: list[Labels] = []
    for _ in range(_DRAWS_PER_CANDIDATE * options.screen_candidates):
        labels = space.suggest(source.ask())
        if (architecture := {name: labels[name] for name in labels if name in names}) not in architectures:
            settings.append(labels)
            architectures.append(architecture)
        if len(settings) == options.screen_candidates:
            break

    def fit_of(index: int) -> Fit:
        return fitter.build(Order(settings[index], "screening", records.group, str(folder / "screening")))

    for index in range(len(settings)):  # Any candidate that can be built has the data.
        try:
            fit = fit_of(index)
            break
        except Exception:
            if index == len(settings) - 1:
                raise
    train, val = _loaders(fit)
    screening = screen(lambda i: fit_of(i).model, range(len(settings)), train, val, seed=options.seed or 0)
    for index in screening.best(options.screen_keep):
        records.study.enqueue_trial(architectures[index], skip_if_exists=True)
    scores = [score if math.isfinite(score) else None for score in screening.scores]
    records.remember("screening", list(zip(architectures, scores, strict=True)))


def _loaders(fit: Fit) -> tuple[Any, Any]:
    if fit.train is not None:
        if fit.val is None:
            raise SetupError("screen needs validation data. Pass Fit a validation loader.")
        return fit.train, fit.val
    hooks = fit.loader_hooks
    hooks.prepare_data()
    hooks.setup("fit")
    return hooks.train_dataloader(), hooks.val_dataloader()
