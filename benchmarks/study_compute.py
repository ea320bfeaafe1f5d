"""A search with STNCallback inside, against 50 trials of TPE with Hyperband over everything.

Each search seed gets half of the compute that its baseline took. A trial counts only if it ends within that.
The baselines are read from benchmarks/stored, and run only if they are missing.
"""

import argparse
import contextlib
import io
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from matplotlib.figure import Figure
from optuna.trial import FrozenTrial, TrialState

from lightning_hypertune import STNCallback
from lightning_hypertune.search import Fit, Float, Int, Params, search

from . import study_task as task
from .study_baseline import TRIALS, Ledger, baseline, curve, save

SPACE = {
    "depth": Int(*task.RANGES["depth"]),
    "width": Int(*task.RANGES["width"], log=True),
    "batch_size": Int(*task.RANGES["batch_size"], log=True),
    "lr": Float(*task.RANGES["lr"], log=True),
}
SHARES = (0.5, 0.2)
Curve = list[tuple[float, float]]


class _Spent(Exception):
    pass


def fit_of(root: Path, params: Params, *callbacks: Any) -> Fit:
    model, data = task.model_of(params), task.data_of(root, params)
    return Fit(model, data, max_epochs=task.EPOCHS, callbacks=list(callbacks), **task.QUIET)


def with_tuner(root: Path, seed: int, budget: float) -> list[dict[str, Any]]:
    """The trials of a search that has `budget` plain fits of compute."""
    ledger = Ledger(root)

    def build(params: Params) -> Fit:
        # The same regularisers as the baseline has.
        return fit_of(root, params, STNCallback(exclude="label_smoothing"))

    def note(trial: FrozenTrial) -> None:
        def weights() -> dict[str, Any]:
            return torch.load(Path(trial.user_attrs["outcome"]["folder"], "best.ckpt"))["state_dict"]

        ledger.add(trial.params, trial.values[0], trial.state == TrialState.PRUNED, weights)
        if curve(ledger.rows)[-1][0] >= budget:
            raise _Spent

    with (
        TemporaryDirectory() as folder,
        contextlib.suppress(_Spent),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        search(
            build,
            SPACE,
            trials=TRIALS,
            queue=[task.AUTHORED],
            name=f"seed{seed}",
            seed=seed,
            folder=folder,
            accelerator="cpu",
            progress=False,
            after_trial=note,
        )
    return ledger.rows


def loss_within(points: Curve, budget: float) -> float:
    return [float("inf"), *(loss for spent, loss in points if spent <= budget)][-1]


def plot(pairs: list[tuple[Curve, Curve]], path: Path) -> None:
    figure = Figure(figsize=(6, 3.8), dpi=110, layout="constrained")
    axes = figure.subplots()
    for index, pair in enumerate(pairs):
        for points, colour, label in zip(
            pair, ("C0", "C1"), ("everything", "STNCallback inside"), strict=True
        ):
            axes.step(*zip(*points, strict=True), where="post", color=colour, label=None if index else label)
    axes.set(xlabel="compute, in plain fits", ylabel="test loss of the leader by validation")
    axes.grid(alpha=0.3)
    axes.legend(title="Search, one line a seed")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("outputs/benchmarks"))
    options = parser.parse_args()
    task.prepare()
    pairs, table = [], []
    print("| Seed | Baseline's compute | Its test loss | With half | With a fifth | Trials in half |")
    print("|---|---|---|---|---|---|")
    for seed in range(options.seeds):
        rival = curve(baseline(options.data, seed))
        whole, target = rival[-1]
        rows = with_tuner(options.data, seed, whole * max(SHARES))
        save(options.out / f"study-tuned-{seed}.json", rows)
        pairs.append((rival, ours := curve(rows)))
        losses = [loss_within(ours, whole * share) for share in SHARES]
        table.append([whole, target, *losses, sum(spent <= whole * max(SHARES) for spent, _ in ours)])
        print("| {} | {:.1f} | {:.4f} | {:.4f} | {:.4f} | {} |".format(seed, *table[-1]), flush=True)
    print(
        "| Mean | {:.1f} | {:.4f} | {:.4f} | {:.4f} | {:.0f} |".format(*map(mean, zip(*table, strict=True)))
    )
    plot(pairs, options.out / "search_compute.png")


if __name__ == "__main__":
    main()
