"""What the loggers get. W&B is the real client in offline mode, and its runs are read back."""

import csv
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import pytorch_lightning as pl
import small
import wandb
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from offline_run import OfflineRun
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader

from lightning_hypertune import ImplicitCallback, Knob, Schedule, ScheduleReplay, STNCallback, cli

KNOBS = ["dropout/net.2", "label_smoothing", "weight_decay"]


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    home = str(tmp_path_factory.mktemp("wandb"))
    settings = {f"WANDB_{kind}_DIR": home for kind in ("CONFIG", "CACHE", "DATA")}
    settings |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"}
    with mock.patch.dict(os.environ, settings):
        yield
        wandb.teardown()


@pytest.fixture(autouse=True)
def no_open_run():
    yield
    wandb.finish()


def finished(folder):
    wandb.finish()
    (run,) = OfflineRun.all_under(folder)
    return run


def rows_of(schedule, name):
    return list(zip(schedule.steps, schedule.columns[name], strict=True))


class OldNet(pl.LightningModule):
    loss, training_step = small.Net.loss, small.Net.training_step
    validation_step, configure_optimizers = small.Net.validation_step, small.Net.configure_optimizers

    def __init__(self):
        super().__init__()
        like = small.Net()
        self.net, self.make_optimizer = like.net, like.make_optimizer


@pytest.mark.parametrize(("package", "model"), [(L.pytorch, small.Net), (pl, OldNet)])
def test_a_wandb_run_gets_panels_a_table_a_summary_and_the_schedule(package, model, tmp_path):
    tuner, logger = STNCallback(), package.loggers.WandbLogger(save_dir=tmp_path, offline=True)
    trainer = package.Trainer(callbacks=[tuner], max_epochs=10, **small.QUIET | {"logger": logger})
    trainer.fit(model(), *small.loaders())
    run, schedule = finished(tmp_path), tuner.schedule

    charts = {title: run.table(key) for title, key in run.charts()}
    assert charts.keys() == {"dropout", "label_smoothing", "weight_decay", "hypergradient", "perturbation"}
    for name in KNOBS:
        assert run.curve(f"hypertune/{name}") == rows_of(schedule, name)
        assert charts[name.split("/")[0]] == [[step, name, value] for step, value in rows_of(schedule, name)]
        for quantity in ("hypergradient", "perturbation"):
            drawn = [(step, value) for step, key, value in charts[quantity] if key == f"{quantity}/{name}"]
            assert drawn == run.curve(f"hypertune_{quantity}/{name}") and len(drawn) == tuner.rounds
        assert run.summary[f"hypertune_final/{name}"] == tuner.values[name]
    assert run.table("hypertune_panels/values") == [
        [k, schedule.at(0)[k], v] for k, v in tuner.values.items()
    ]
    assert all("trainer/global_step" in row for row in run.history)

    (artifact,) = (artifact for artifact in run.artifacts if artifact.type == "schedule")
    files = {entry.path: entry.local_path for entry in artifact.manifest.contents}
    assert artifact.name == f"schedule-{run.id}"
    assert files.keys() == {"schedule.csv", "losses.csv", "overrides.txt"}
    assert Schedule.load(files["schedule.csv"]) == schedule


def test_another_estimator_gets_its_own_name_and_diagnostics(tmp_path, capsys):
    small.fit(ImplicitCallback(every=2), logger=WandbLogger(save_dir=tmp_path, offline=True), max_epochs=2)
    run, printed = finished(tmp_path), capsys.readouterr().out
    assert run.curve("hypertune_solve/residual") and "solve" in dict(run.charts())
    assert "ImplicitCallback(holdout=0.1)" in printed and "STNCallback" not in printed


def test_csv_and_tensorboard_get_the_same_scalars(tmp_path):
    loggers = [logger(save_dir=tmp_path) for logger in (CSVLogger, TensorBoardLogger, WandbLogger)]
    small.fit(STNCallback(), logger=loggers)
    run, board = finished(tmp_path), EventAccumulator(loggers[1].log_dir).Reload()
    with Path(loggers[0].log_dir, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))

    keys = {f"hypertune{kind}/{name}" for kind in ("", "_hypergradient", "_perturbation") for name in KNOBS}
    for found in (rows[0], board.Tags()["scalars"]):
        assert {key for key in found if key.startswith("hypertune")} == keys
    for key in keys:
        assert [(int(row["step"]), float(row[key])) for row in rows if row[key]] == run.curve(key)
        assert [(event.step, pytest.approx(event.value)) for event in board.Scalars(key)] == run.curve(key)


def test_all_values_are_on_the_trainers_step_with_accumulation_and_a_resume(tmp_path):
    class Counting(small.Net):
        def training_step(self, batch, batch_idx):
            self.log("steps_before", float(self.global_step))
            return self.loss(batch)

        def on_validation_epoch_end(self):
            self.log("steps_done", float(self.global_step))

    def fit(folder, **options):
        tuner = STNCallback(every=2)
        callbacks = tuner, LearningRateMonitor("step"), ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
        small.fit(
            *callbacks,
            model=Counting,
            data=(DataLoader(small.dataset(0), 4), small.loaders()[1]),
            logger=WandbLogger(save_dir=tmp_path / folder, id="one", offline=True),
            accumulate_grad_batches=4,
            log_every_n_steps=1,
            enable_checkpointing=True,
            **options,
        )
        return tuner, finished(tmp_path / folder)

    for folder in ("first", "second"):
        (tmp_path / folder).mkdir()
    _, first = fit("first", max_epochs=3)
    tuner, second = fit("second", max_epochs=6, ckpt_path=tmp_path / "epoch=2.ckpt")

    for run, steps in ((first, range(12)), (second, range(12, 24))):
        assert any((m.glob_name, m.step_metric) == ("*", "trainer/global_step") for m in run.metrics)
        logged = [row["trainer/global_step"] for row in run.history]
        assert logged == sorted(logged)
        assert run.curve("steps_before") == [(step, step) for step in steps]
        assert run.curve("steps_done") == [(step, step + 1) for step in steps[3::4]]
        assert sorted({step for step, _ in run.curve("lr-Adam")}) == list(steps)
    for name in KNOBS:
        key = f"hypertune/{name}"
        assert list(dict(first.curve(key) + second.curve(key)).items()) == rows_of(tuner.schedule, name)
    # The resumed run's charts reach back to the start.
    charts = {title: second.table(key) for title, key in second.charts()}
    assert charts["dropout"][0][0] == 0 and len(charts["hypergradient"]) == len(KNOBS) * tuner.rounds


def test_odd_names_and_long_schedules_reach_a_run_that_the_user_started(tmp_path):
    names = ['a"${x}: ü/1', "a'${x}: ü/1", "values"]
    model = small.Net(nn.Sequential(*(nn.Dropout(0.1) for _ in names), nn.Linear(8, 3)))
    knobs = [
        Knob(layer, "p", range=(0, 0.9), name=name) for layer, name in zip(model.net, names, strict=False)
    ]
    schedule = Schedule()
    for step in range(41):
        schedule.append(step, dict.fromkeys(names, min(step, 39) / 100))
    logger = WandbLogger(experiment=wandb.init(dir=tmp_path))
    with mock.patch.object(wandb.Table, "MAX_ROWS", 10):
        small.fit(ScheduleReplay(schedule, knobs), model=lambda: model, logger=logger)
    run = finished(tmp_path)

    assert [(m.glob_name, m.step_metric) for m in run.metrics if m.glob_name] == [
        ("hypertune*", "trainer/global_step")
    ]
    assert [row[0] for row in run.table("hypertune_panels/values")] == names
    for name, (title, key) in zip(names, run.charts(), strict=True):
        table = run.table(key)
        assert title.isidentifier() and (len(table), table[0], table[-1]) == (
            10,
            [0, name, 0],
            [40, name, 0.39],
        )


def test_a_failure_in_wandb_at_the_end_does_not_cost_the_fit(tmp_path):
    tuner = STNCallback()
    full = mock.patch.object(wandb.Artifact, "add_dir", side_effect=OSError("disk full"))
    with full, pytest.warns(UserWarning, match="disk full.*export"):
        small.fit(tuner, logger=WandbLogger(save_dir=tmp_path, offline=True))
    assert tuner.schedule.steps[-1] == 40


def test_a_disabled_wandb_is_no_failure(tmp_path, recwarn):
    small.fit(STNCallback(), logger=WandbLogger(save_dir=tmp_path, mode="disabled"))
    assert not [warning for warning in recwarn if "W&B" in str(warning.message)]


class Fragile(small.Net):
    def __init__(self, last_step):
        super().__init__()
        self.last_step = last_step

    def on_train_batch_end(self, *args):
        if self.global_step > self.last_step:
            raise RuntimeError("out of luck")


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return small.loaders()[0]

    def val_dataloader(self):
        return small.loaders()[1]


def test_each_job_of_a_multirun_has_its_own_run_also_when_one_raises(tmp_path, monkeypatch, capsys):
    arguments = f"""
        --multirun hydra.sweep.dir={tmp_path} logger=wandb logger.offline=true recipe=custom
        model._target_={__name__}.Fragile data._target_={__name__}.Data +model.last_step=98,3,99
        trainer.accelerator=cpu trainer.max_epochs=2 trainer.enable_progress_bar=false
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["hypertune", *arguments.split()])
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)
    with pytest.raises(SystemExit):
        cli.main()
    assert "out of luck" in capsys.readouterr().err

    runs = OfflineRun.all_under(tmp_path)
    assert len({run.id for run in runs}) == 3
    assert [(run.config["model"]["last_step"], run.exit_code) for run in runs] == [(98, 0), (3, 1), (99, 0)]
    assert [run.curve("hypertune/weight_decay")[-1][0] for run in runs] == [8, 3, 8]


def test_a_fit_without_wandb_loads_neither_wandb_nor_matplotlib(tmp_path):
    # Lightning itself loads matplotlib, through torchmetrics. After that, any import of it fails here.
    script = (
        "import sys, small; assert 'wandb' not in sys.modules; sys.modules['wandb'] = None;"
        "sys.modules.update({name: None for name in sys.modules if name.startswith('matplotlib')});"
        "import lightning_hypertune as h;"
        "small.fit(h.STNCallback(), logger=small.L.pytorch.loggers.CSVLogger('.'), max_epochs=2)"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(small.__file__).parent)}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
