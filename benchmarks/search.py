"""The rivals of one tuned run: TPE and random search with Hyperband, over the same knobs and ranges."""

import argparse
import json
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import lightning as L
import optuna

from lightning_hypertune.knobs.scale import Scale

from .jobs import KEPT, Job, schedule_of
from .runs import KeepBest, StopAtOnce, score, train
from .tasks import TASKS

SAMPLERS = {"tpe": optuna.samplers.TPESampler, "random": optuna.samplers.RandomSampler}
# Not among the seeds that contenders are compared on.
SEED = 100


def knobs_of(
    options: argparse.Namespace, task: str, **model: Any
) -> tuple[dict[str, Scale], dict[str, float]]:
    """The tuner's ranges on a task, without its bends, and the values that the untuned model has."""
    (tuner,) = Job(task, SEED, tuner={}).callbacks()
    train(task, options.data, options.accelerator, SEED, [tuner, StopAtOnce()], **model)
    scales = tuner.state_dict()["loop"]["scales"]
    added = dict.fromkeys(scales.keys() & TASKS[task].options.get("add", ()), 0.0)
    return {name: replace(Scale(*fields), bend=1.0) for name, fields in scales.items()}, tuner.values | added


class _Pruning(KeepBest):
    def __init__(self, trial: optuna.Trial) -> None:
        super().__init__()
        self.trial = trial
        self.pruned = False

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        super().on_validation_end(trainer, pl_module)
        self.trial.report(self.loss, trainer.current_epoch + 1)
        if trainer.current_epoch + 1 < (trainer.max_epochs or 0) and self.trial.should_prune():
            trainer.should_stop = self.pruned = True


def search(
    options: argparse.Namespace,
    task: str,
    sampler: str,
    model: dict[str, Any] | None = None,
    rates: Scale | None = None,
) -> None:
    """Store each trial's values, cost in steps and scores. The author's setting is tried first.

    With `rates`, the learning rate of the optimizer that `model` names is searched too.
    """
    model = model or {}
    scales, authored = knobs_of(options, task, **model)
    if rates is not None:
        scales["lr"], authored["lr"] = rates, model["lr"]
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    epochs = TASKS[task].epochs
    study = optuna.create_study(
        study_name=task,
        sampler=SAMPLERS[sampler](seed=SEED),
        pruner=optuna.pruners.HyperbandPruner(max(1, epochs // 9), epochs),
    )
    # Two hand-picked trials, as an expert would queue: the author's, and that with moderate dropout.
    first = {name: scale.position(authored[name]) for name, scale in scales.items()}
    study.enqueue_trial(first)
    study.enqueue_trial({name: 0.3 if "dropout" in name else position for name, position in first.items()})
    trials = []

    def objective(trial: optuna.Trial) -> float:
        values = {name: scale.value(trial.suggest_float(name, 0, 1)) for name, scale in scales.items()}
        best, job = _Pruning(trial), job_of(task, SEED, values, model)
        trainer, _ = train(
            task, options.data, options.accelerator, SEED, [*job.callbacks(), best], **job.model
        )
        trials.append({"values": values, "steps": trainer.global_step, "val_loss": best.loss})
        if best.loss <= min(earlier["val_loss"] for earlier in trials):
            trials[-1]["test_loss"] = score(trainer, best)["test_loss"]
        if best.pruned:
            raise optuna.TrialPruned
        return best.loss

    study.optimize(objective, TASKS[task].trials)
    _path(task, sampler, model).write_text("[\n" + ",\n".join(map(json.dumps, trials)) + "\n]\n")


def job_of(task: str, seed: int, values: dict[str, float], model: dict[str, Any]) -> Job:
    knobs = {name: value for name, value in values.items() if name != "lr"}
    rate = {"lr": values["lr"]} if "lr" in values else {}
    return Job(task, seed, model | rate, replay=schedule_of(knobs), kept=True)


def _path(task: str, sampler: str, model: dict[str, Any] | None) -> Path:
    return KEPT.with_name("-".join([task, *([model["optimizer"]] if model else []), sampler]) + ".json")


def stored(task: str, sampler: str, model: dict[str, Any] | None = None) -> list[dict[str, Any]] | None:
    """A trial has a `test_loss` if it had the best validation loss so far."""
    path = _path(task, sampler, model)
    return json.loads(path.read_text()) if path.exists() else None


def winner(trials: list[dict[str, Any]]) -> dict[str, float]:
    return min(trials, key=lambda trial: trial["val_loss"])["values"]


def curve(trials: list[dict[str, Any]]) -> list[tuple[float, float]]:
    """After each trial, the steps spent in units of a whole run, and the leading trial's test loss."""
    whole = max(trial["steps"] for trial in trials)
    spent = accumulate(trial["steps"] / whole for trial in trials)
    leading = accumulate(trials, lambda leader, trial: trial if "test_loss" in trial else leader)
    return [(cost, trial["test_loss"]) for cost, trial in zip(spent, leading, strict=True)]
