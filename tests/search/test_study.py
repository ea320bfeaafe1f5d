"""`search` on one device: what it tries, what it prunes, and what it returns."""

import json
import math
from unittest import mock

import lightning as L
import optuna
import pytest
import pytorch_lightning as pl
import small
import torch
from lightning.pytorch.callbacks import EarlyStopping
from optuna_dashboard import wsgi
from scripted import Scripted, quietly, scripted, settings, states
from torch.utils.data import DataLoader, TensorDataset

from lightning_hypertune import SetupError, STNCallback
from lightning_hypertune.search import Choice, Fit, Float, Int, SearchError, loop

X = {"x": Float(0, 1)}


def bowl(params):
    return scripted((params["x"] - 0.3) ** 2)


def queued(*values):
    return {"queue": [{"x": value} for value in values], "trials": len(values)}


def test_the_winner_alone_is_kept_and_tested(tmp_path):
    tested = []

    class Counting(Scripted):
        def on_test_start(self):
            tested.append(self.scores)

    def build(params):
        return scripted(2, params["x"], 3, model=Counting)

    result = quietly(build, X, tmp_path, method="random", **queued(0.5, 1, 0.25, 0.75))
    assert (result.trial, result.params, result.score) == (2, {"x": 0.25}, 0.25)
    assert tested == [(2, 0.25, 3)] and result.test == {"test_loss": 0.25}
    assert torch.load(result.checkpoint)["epoch"] == 1
    assert [path.parent.name for path in tmp_path.glob("trials/*/*.ckpt")] == ["2"]
    assert (tmp_path / "overrides.txt").read_text() == "x=0.25\n"
    written = json.loads((tmp_path / "result.json").read_text())
    assert (written["val_loss"], written["test_loss"], written["search"]["format"]) == (0.25, 0.25, 1)
    assert all((tmp_path / name).stat().st_size > 2000 for name in ("history.png", "importance.png"))

    again = quietly(build, X, tmp_path, method="random", **queued(0.5, 1, 0.25, 0.75))
    assert len(tested) == 1 and again.test == result.test and len(again.study.trials) == 4

    answer = wsgi(result.storage)(
        {"REQUEST_METHOD": "GET", "PATH_INFO": "/api/studies/1"}, lambda *status: tested.append(status[0])
    )
    assert tested[-1] == "200 OK" and len(json.loads(b"".join(answer))["trials"]) == 4


@pytest.mark.parametrize("method", ["gp", "tpe"])
def test_a_model_of_the_scores_closes_in_on_the_minimum(tmp_path, method):
    known = [{"x": x} for x in (0, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9, 1)]
    drawn = settings(quietly(bowl, X, tmp_path, method=method, trials=13, queue=known))
    assert sorted(abs(x - 0.3) for x in drawn[8:])[2] < 0.12  # For random draws, about 0.25.


def test_a_grid_tries_each_cell_once_after_the_queue_and_across_a_resume(tmp_path):
    space = {"kind": ["flat", "bowl"], "x": Float(0, 1, when={"kind": "bowl"})}

    def build(params):
        return scripted(params.get("x", 5))

    options = {"method": "grid", "queue": [{"kind": "bowl", "x": 0.1}]}
    assert len(states(quietly(build, space, tmp_path, trials=3, **options))) == 3
    first, *cells = settings(quietly(build, space, tmp_path, **options))
    assert first == 0.1 and sorted(cells, key=str) == [0, 0.5, 1, None]


def test_a_maximised_metric_prunes_low_scores_and_reports_its_edge(tmp_path, capsys):
    def build(params):
        return scripted(0.0, *[params["x"]] * 3, name="val_accuracy")

    options = {"monitor": "val_accuracy", "first_rung": 2, "progress": True}
    result = quietly(build, {"x": Float(0, 0.5)}, tmp_path, **options, **queued(0.375, 0.125, 0.5))
    assert states(result) == ["complete", "pruned", "complete"] and result.score == 0.5
    assert result.study.trials[1].last_step == 2 and "high edge of its range. Try 0 to 0.75" in str(result)
    printed = capsys.readouterr()
    assert "pruned at validation 2" in printed.out and "3/3" in printed.err


def test_a_trial_holds_a_score_for_each_real_validation(tmp_path):
    tuner, seen = STNCallback(every=1), []

    class Real(L.Callback):
        def on_validation_end(self, trainer, module):
            seen.append(trainer.callback_metrics["val_loss"].item())

    def build(params):
        train = DataLoader(small.dataset(0), 4)
        options = {"max_epochs": 2, "val_check_interval": 0.25, "num_sanity_val_steps": 2}
        return Fit(small.Net(), train, small.loaders()[1], callbacks=[tuner, Real()], **options)

    result = quietly(build, X, tmp_path, trials=1)
    assert tuner.rounds > 0 and len(seen) == 9
    assert result.study.trials[0].intermediate_values == {n: min(seen[1 : n + 1]) for n in range(1, 9)}
    assert result.values == tuner.values and (tmp_path / "schedule.png").exists()


def test_a_metric_logged_after_the_validation_is_read_in_its_own_epoch(tmp_path):
    class Late(Scripted):
        def on_train_epoch_end(self):
            self.log("late_loss", 10 * self.scores[self.current_epoch])

    result = quietly(lambda _: scripted(3, 1, 2, model=Late), X, tmp_path, trials=1, monitor="late_loss")
    assert result.study.trials[0].intermediate_values == {1: 30, 2: 10, 3: 10}
    assert result.test == {"test_loss": 1}


def test_patience_ends_a_fit_and_a_plateau_ends_the_search(tmp_path):
    def build(params):
        return scripted(3, params["x"], 3, 3, 0)

    result = quietly(build, X, tmp_path, method="tpe", patience=2, plateau=2, **queued(0.5, 0.25, 1, 0.75, 0))
    assert states(result) == ["complete"] * 4 + ["waiting"]
    assert result.score == 0.25 and result.study.trials[0].last_step == 4


def test_no_trial_starts_after_the_timeout(tmp_path):
    clock = mock.Mock(monotonic=mock.Mock(return_value=0))

    def minute_passes(trial):
        clock.monotonic.return_value += 60

    with mock.patch.object(loop, "time", clock):
        assert len(states(quietly(bowl, X, tmp_path, timeout=150, after_trial=minute_passes))) == 3


def test_failures_are_recorded_and_the_study_goes_on(tmp_path):
    class Hungry(Scripted):
        def training_step(self, batch, index):
            raise torch.OutOfMemoryError("CUDA out of memory")

    faults = [
        lambda: 1 / 0,
        lambda: scripted(0, model=Hungry),
        lambda: scripted(0, math.nan),
        lambda: scripted(1),
    ]
    result = quietly(lambda p: faults[p["x"]](), {"x": Int(0, 3)}, tmp_path, **queued(0, 1, 2, 3))
    assert [trial.user_attrs.get("error") for trial in result.study.trials] == [
        "ZeroDivisionError: division by zero",
        "OutOfMemoryError: CUDA out of memory",
        "FloatingPointError: val_loss was nan at validation 2",
        None,
    ]
    assert result.counts == {"complete": 1, "fail": 3} and result.test == {"test_loss": 1}
    assert "in training_step" in (tmp_path / "trials/1/error.txt").read_text()


def test_a_fault_in_every_trial_stops_the_search_and_costs_no_budget(tmp_path):
    with pytest.raises(
        SearchError, match=r"5 trials in a row.*does not log 'loss'.*one of: val_loss"
    ) as stop:
        quietly(bowl, X, tmp_path, trials=100, monitor="loss")
    assert isinstance(stop.value.__cause__, SetupError)
    assert states(quietly(bowl, X, tmp_path, trials=2)) == ["complete"] * 2


class Memory(Scripted):
    """Its validation loss is the mean of the examples that it validates on."""

    def __init__(self, fits):
        super().__init__([])
        self.seen = {"train": [], "val": []}
        fits.append(self.seen)

    def training_step(self, batch, index):
        self.seen["train"] += batch[0].flatten().tolist()
        return super().training_step(batch[0] / 10, index)

    def validation_step(self, batch, index):
        self.seen["val"] += batch[0].flatten().tolist()
        self.log("val_loss", batch[0].mean())


class Numbers(L.LightningDataModule):
    def setup(self, stage):
        self.rows = TensorDataset(torch.arange(9.0)[:, None])

    def train_dataloader(self):
        return DataLoader(self.rows, 2, shuffle=True)


@pytest.mark.parametrize("as_loader", [False, True])
def test_cross_validation_holds_each_example_out_once_and_refits_the_winner(tmp_path, as_loader):
    fits, data = [], Numbers()
    data.setup("fit")

    def build(params):
        source = data.train_dataloader() if as_loader else data
        return Fit(
            Memory(fits), source, max_epochs=1, num_sanity_val_steps=0, callbacks=[EarlyStopping("val_loss")]
        )

    result = quietly(build, X, tmp_path, trials=1, folds=3)
    *folds, refit, _ = fits
    assert sorted(n for fold in folds for n in fold["val"]) == list(range(9))
    assert refit["val"] == folds[0]["val"]  # There is no other validation data to stop on.
    assert all(sorted(fold["train"] + fold["val"]) == list(range(9)) for fold in folds) and len(folds) == 3
    assert result.score == pytest.approx(4) and result.checkpoint.exists()


def test_a_focused_search_spends_its_second_half_on_what_matters(tmp_path):
    space = {name: Float(0, 1) for name in "abcdefg"}
    result = quietly(
        lambda p: scripted(p["b"] + p["d"] + p["g"]), space, tmp_path, method="focused", trials=32
    )
    explored, focused = result.study.trials[:16], result.study.trials[16:]
    assert {"b", "d", "g"} <= set(result.focus) and len(result.focus) <= 5
    leader = min(explored, key=lambda trial: trial.value)
    for name in space:
        values = {trial.params[name] for trial in focused}
        assert len(values) > 1 if name in result.focus else values == {leader.params[name]}
    assert result.score < leader.value

    held = next(name for name in space if name not in result.focus)
    more = quietly(lambda p: scripted(9), space | {held: Float(0, 2)}, tmp_path, method="focused", trials=33)
    assert held in more.focus and more.study.trials[-1].params[held] != leader.params[held]


def test_a_module_of_the_other_lightning_package_is_searched(tmp_path):
    class Other(pl.LightningModule):
        def __init__(self, scores, name):
            super().__init__()
            self.scores, self.name, self.layer = scores, name, torch.nn.Linear(1, 1)
            self.register_buffer("held", torch.zeros(()))

        def on_train_epoch_end(self):
            self.log("late_loss", float(self.scores[self.current_epoch]))

        training_step, validation_step = Scripted.training_step, Scripted.validation_step
        test_step, configure_optimizers = Scripted.test_step, Scripted.configure_optimizers

    result = quietly(
        lambda p: scripted(p["x"], 9, model=Other),
        {"x": Choice([2, 1])},
        tmp_path,
        method="grid",
        monitor="late_loss",
    )
    assert result.test == {"test_loss": 1} and len(list(tmp_path.rglob("*.ckpt"))) == 2


def test_a_build_may_change_its_lists_and_prune_its_trial(tmp_path):
    def build(params):
        params["widths"].append(0)
        if params["x"] == 2:
            raise optuna.TrialPruned
        return scripted(len(params["widths"]))

    result = quietly(build, {"widths": [[8]], "x": [0, 1, 2]}, tmp_path, method="grid", progress=True)
    assert {trial.value for trial in result.study.trials} == {2, None} and result.params["widths"] == [8]


def test_weights_that_were_trained_before_are_refused(tmp_path):
    fit = scripted(1)
    with pytest.raises(SearchError, match="Make the model inside build"):
        quietly(lambda _: fit, X, tmp_path)


@pytest.mark.parametrize("folds", [None, 2])
def test_a_fault_after_the_last_trial_keeps_the_result(tmp_path, folds):
    def build(params):
        return scripted(1) if "refit" not in params.name else params["absent"]

    with pytest.warns(UserWarning, match="trial 0, has no .*test score: KeyError"):
        result = quietly(build, X, tmp_path, trials=1, folds=folds)
    assert (result.score, result.test, result.checkpoint is None) == (1, {}, folds is not None)
    assert (tmp_path / "result.json").exists()
    mended = quietly(lambda _: scripted(1), X, tmp_path, trials=1, folds=folds)
    assert mended.test == {"test_loss": 1} and "No trial ran" in str(mended)


def test_fits_that_only_early_stopping_ends_are_pruned(tmp_path):
    def build(params):
        return scripted(
            *[params["x"]] * 9, max_epochs=None, callbacks=[EarlyStopping("val_loss", patience=3)]
        )

    result = quietly(build, X, tmp_path, **queued(0, 0.25, 0.5, 0.75))
    assert result.study.user_attrs["hypertune/rungs"] == [3, 81] and "pruned" in states(result)
