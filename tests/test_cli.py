"""The `hypertune` command, through Hydra's own entry point."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import wandb

from lightning_hypertune.cli import main

SHORT = [
    "trainer.accelerator=cpu",
    "trainer.max_epochs=2",
    "data.train_size=128",
    "data.val_size=32",
    "data.test_size=32",
    "data.batch_size=8",
    "model.channels=[4]",
    "model.width=16",
]
OWN_CLASSES = """
import lightning as L
import torch
from torch import nn

class Model(L.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, width), nn.Dropout(0.2), nn.Linear(width, 1))

    def training_step(self, batch, index):
        return (self.net(batch) - 1).square().mean()

    def validation_step(self, batch, index):
        self.log("val_loss", self.training_step(batch, index))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

class Data(L.LightningDataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(24, 3), 4)

    def val_dataloader(self):
        return self.train_dataloader()
"""


@pytest.fixture
def hypertune(tmp_path, monkeypatch):
    """Run the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)

    def call(*arguments, folder="run", short=True):
        monkeypatch.setattr(sys, "argv", ["hypertune", f"hydra.run.dir={folder}", *SHORT * short, *arguments])
        if "--multirun" in arguments:
            sys.argv.insert(1, sys.argv.pop(sys.argv.index("--multirun")))
        main()
        return tmp_path / folder

    # The command leaves its seed in the environment.
    with mock.patch.dict(os.environ):
        yield call


def result(folder):
    return json.loads((folder / "result.json").read_text())


def test_the_default_job_fills_its_folder(hypertune, capsys):
    folder = hypertune()
    found = result(folder)
    assert {"val_loss", "test_loss", "val_accuracy", "test_accuracy", "seconds"} <= found.keys()
    assert any(name.startswith("dropout/") for name in found["values"])
    for name in ("schedule.csv", "schedule.png", "checkpoints/best.ckpt", "checkpoints/last.ckpt"):
        assert (folder / name).stat().st_size > 0
    assert "Epoch 1: 100%" in capsys.readouterr().out


@pytest.mark.parametrize("tuner", ["stn", "centered_stn", "delta_stn_paper", "implicit", "unrolled"])
def test_each_method_runs(hypertune, tuner):
    found = result(hypertune(f"tuner={tuner}", "tuner.knobs=[dropout/*]", "+tuner.start={dropout/*:0.3}"))
    assert len(found["values"]) == 2 and found["test_loss"] > 0


def test_scores_are_those_of_the_best_checkpoint(hypertune):
    folder = hypertune("tuner=none", "trainer.max_epochs=12", "data.train_size=24", "model.lr=0.03")
    with (folder / "csv/metrics.csv").open() as file:
        curve = [float(row["val_loss"]) for row in csv.DictReader(file) if row["val_loss"]]
    found = result(folder)
    assert len(curve) == 12 and min(curve) < curve[-1]
    assert (found["val_loss"], found["last_val_loss"]) == pytest.approx((min(curve), curve[-1]))
    assert torch.load(folder / "checkpoints/last.ckpt")["epoch"] == 11
    assert found["values"] == {} and not (folder / "schedule.csv").exists()


def test_seed_zero_is_a_seed(hypertune):
    first, again, other = (
        result(hypertune("tuner=none", f"seed={seed}", folder=f"run{index}"))["test_loss"]
        for index, seed in enumerate((0, 0, 1))
    )
    assert first == again != other


def test_resume_carries_on_from_a_checkpoint(hypertune):
    last = hypertune() / "checkpoints/last.ckpt"
    folder = hypertune(f"resume='{last}'", "trainer.max_epochs=3", folder="more")
    with (folder / "csv/metrics.csv").open() as file:
        assert [row["epoch"] for row in csv.DictReader(file) if row["val_loss"]] == ["2"]


def test_a_resumed_run_keeps_the_best_checkpoint_of_its_first_part(hypertune):
    overfit = "tuner=none", "data.train_size=24", "model.lr=0.03"
    first = hypertune(*overfit, "trainer.max_epochs=12")
    resume = f"resume='{first}/checkpoints/last.ckpt'"
    more = hypertune(*overfit, resume, "trainer.max_epochs=13", folder="more")
    assert result(more)["last_val_loss"] > result(more)["val_loss"] == result(first)["val_loss"]
    assert (more / "checkpoints/best.ckpt").read_bytes() == (first / "checkpoints/best.ckpt").read_bytes()

    (first / "checkpoints/best.ckpt").unlink()
    with pytest.warns(UserWarning, match="best.ckpt is missing"):
        hypertune(*overfit, resume, "trainer.max_epochs=13", folder="alone")


def test_a_tuner_that_takes_no_step_leaves_scores_and_no_schedule(hypertune):
    folder = hypertune("trainer.max_epochs=0")
    assert result(folder)["test_loss"] > 0 and not (folder / "schedule.csv").exists()


def test_a_fault_in_scoring_does_not_cost_the_schedule(hypertune, tmp_path):
    with mock.patch("lightning.Trainer.test", side_effect=KeyError), pytest.raises(SystemExit):
        hypertune("trainer.max_epochs=1")
    assert (tmp_path / "run/schedule.csv").exists()


@pytest.mark.parametrize("option", ["trainer.fast_dev_run=true", "trainer.enable_checkpointing=false"])
def test_without_a_checkpoint_the_final_weights_are_scored(hypertune, option):
    folder = hypertune(option)
    assert result(folder)["test_loss"] > 0 and not list(folder.rglob("*.ckpt"))


def test_trainer_takes_callbacks_and_further_arguments(hypertune):
    stop = "{_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:val_loss,patience:1,min_delta:99}"
    folder = hypertune(
        "tuner=none", "trainer.max_epochs=9", f"trainer.callbacks=[{stop}]", "+trainer.min_epochs=3"
    )
    assert torch.load(folder / "checkpoints/last.ckpt")["epoch"] == 2


def test_own_classes_are_found_in_the_working_directory(hypertune, tmp_path):
    (tmp_path / "my_project.py").write_text(OWN_CLASSES)
    targets = ["model._target_=my_project.Model", "data._target_=my_project.Data"]
    found = result(
        hypertune("recipe=custom", *targets, "+model.width=5", "trainer.accelerator=cpu", short=False)
    )
    assert "dropout/net.1" in found["values"] and found["val_loss"] > 0 and found["test_loss"] is None


def test_a_fault_in_the_users_code_keeps_its_traceback(hypertune, tmp_path, capsys):
    (tmp_path / "faulty.py").write_text(OWN_CLASSES.replace("self.net(batch) - 1", "int('x')"))
    targets = ["model._target_=faulty.Model", "data._target_=faulty.Data"]
    with pytest.raises(SystemExit):
        hypertune("recipe=custom", *targets, "+model.width=5", "tuner=none", short=False)
    assert "in training_step" in capsys.readouterr().err


def test_a_maximised_monitor_keeps_its_highest_checkpoint(hypertune):
    found = result(hypertune("tuner=none", "direction=maximize"))
    assert found["val_loss"] > found["last_val_loss"]


def test_tensorboard_gets_the_run(hypertune):
    assert list(hypertune("tuner=none", "logger=tensorboard").glob("tensorboard/events.*"))


def test_each_job_of_a_multirun_is_its_own_wandb_run(hypertune, tmp_path, request):
    os.environ.update({f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CONFIG", "CACHE", "DATA")})
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    request.addfinalizer(wandb.teardown)
    hypertune(
        "--multirun", "tuner=none,delta_stn", "hydra.sweep.dir=sweep", "logger=wandb", "logger.offline=true"
    )
    runs = tmp_path.glob("sweep/*/wandb/offline-run-*/*.wandb")
    assert sorted(path.relative_to(tmp_path).parts[1] for path in runs) == ["0", "1"]


def test_two_ranks_write_one_folder(tmp_path):
    command = [sys.executable, "-m", "lightning_hypertune", "strategy=ddp", *SHORT]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    (folder,) = tmp_path.glob("outputs/digits/*")
    assert result(folder)["values"]
    assert torch.load(folder / "checkpoints/last.ckpt")["global_step"] == 16
    assert [path.name for path in folder.glob("*.log")] == ["hypertune.log"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("recipe=imagenet", "fashion_mnist"),
        ("tuner=replay", "tuner.path=..."),
        ("tuner=replay tuner.path=absent.csv", "absent.csv"),
        ("tuner.knobs=[nothing/*]", "nothing/*"),
        ("tuner.every=0", "every"),
        ("+tuner.evry=3", "It takes: knobs"),
        ("model.optimizer=lion", "adam, adamw, sgd"),
        ("model.dropout=1.5", "dropout must be"),
        ("model._target_=absent.Model", "absent.Model"),
        ("model._target_=torch.nn.Flatten", "recipe=custom"),
        ("recipe=custom", "data._target_=... and model._target_=..."),
        ("recipe=ptb model=cnn", "model"),
        ("data.train_size=99999", "too few"),
        ("recipe=tabular data.file=absent.csv", "data.file"),
        ("seed=abc", "seed must be"),
        ("resume=absent.ckpt", "absent.ckpt"),
        ("monitor=val_los tuner=none", "val_los"),
        ("trainer.max_epochs=abc", "trainer.max_epochs must be"),
        ("trainer.val_check_interval=999", "val_check_interval"),
        ("trainer.precision=7", "Precision"),
        ("+trainer.epochs=3", "max_epochs"),
        ("trainer.max_epochs=${absent}", "absent"),
        ("--multirun seed=0,1 strategy=ddp trainer.accelerator=cpu", "strategy=ddp_spawn"),
        ("--multirun seed=0,1 strategy=fsdp trainer.accelerator=cpu", "strategy=single"),
        ("strategy=fsdp trainer.strategy.least_block=0", "least_block=0"),
        ("direction=up", "minimize or maximize"),
        ("pretraining.method=rbm", "Name the layers"),
        ("search.trials=3", "Add search=tpe_hyperband"),
        ("search=tpe search.trials=0", "trials=0"),
        ("search=tpe search.auto=false", "nothing to search"),
        ("search=tpe monitor=val_score", "set direction"),
        ("search=tpe resume=last.ckpt", "hydra.run.dir"),
        ("search=tpe +trainer.epochs=3", "max_epochs"),
        ("search=tpe search.queue=[{model.lr:5}]", "from 0.0003 to 0.03"),
        ("search=tpe search.storage=nosuchdb://localhost/a", "cannot be opened"),
        ("search=tpe +search.space.model.lr=0.1", "neither a range nor a list"),
        ("search=tpe +search.space.model.lr={low:1,hihg:2}", "takes low and high"),
        ("search=tpe +search.space.model.lr={low:0.0,high:1,log:true}", "search.space.model.lr"),
        ("search=tpe +search.space.model.dropout={low:0,high:1}", "Write 0.0 and 1.0"),
        ("search=tpe +search.space.modle.lr=[1,2]", "no such key"),
        ("search=tpe +search.space.model.widht=[1,2] search.trials=2", "It takes: dropout"),
        ("search=tpe +search.space.trainer.devices=[1,2]", "same for all trials"),
        ("search=tpe +search.space.tuner=[none,best]", "tuner/best"),
        ("search=tpe +search.space.tuner.lr=[0.1] tuner=none", "does not use it"),
        ("search=tpe +search.space.model.lr=[0.1] optimizer=dog", "search optimizer.lr"),
        ("search=tpe +search.space.model.weight_decay=[0.1] optimizer=prodigy", "optimizer.weight_decay"),
        ("search=tpe +search.space.model.learning_rate=[0.1] optimizer=prodigy", "search optimizer.lr"),
        ("--multirun search=tpe strategy=ddp trainer.accelerator=cpu", "strategy=ddp_spawn"),
    ],
)
def test_a_mistake_gets_a_short_message(hypertune, capsys, arguments, message):
    with pytest.raises(SystemExit) as stop:
        hypertune(*arguments.split(), short=False)
    printed = capsys.readouterr().err
    assert stop.value.code == 1 and message in printed
    assert "Traceback" not in printed and len(printed.splitlines()) < 30
    assert not list(Path().rglob("result.json"))
