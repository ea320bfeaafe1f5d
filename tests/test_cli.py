"""The `hypertune` command, through Hydra's own entry point."""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import small
import torch
import wandb
from hydra import compose, initialize_config_module
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import OmegaConf

from lightning_hypertune.cli import main
from lightning_hypertune.mistakes import message_for
from lightning_hypertune.recipes.supervised import Classifier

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
OWN_RECIPE = "# @package _global_\nmodel: {}\ndata: {}\n"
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
        main()
        return tmp_path / folder

    # The command leaves its seed in the environment.
    with mock.patch.dict(os.environ):
        yield call


@pytest.fixture
def refusal(hypertune, capsys):
    """Run a command that must fail with a short message, and return that."""

    def call(*arguments, **options):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            hypertune(*arguments, **options)
        printed = capsys.readouterr().err
        assert stop.value.code == 1 and "Traceback" not in printed and len(printed.splitlines()) < 30
        assert "HYDRA_FULL_ERROR" not in os.environ
        return printed

    return call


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


MORE_CLASSES = """
class Tested(Model):
    def test_step(self, batch, index):
        self.log("test_loss", self.training_step(batch, index))

class Untested(Data):
    test_dataloader = None

def made():
    rows = list(torch.randn(24, 3))
    return L.LightningDataModule.from_datasets(*[torch.utils.data.Subset(rows, range(24))] * 3, batch_size=4)
"""


@pytest.mark.parametrize(
    "search", [(), ("search=random", "search.trials=1", "+search.space={model.width:[2]}")]
)
@pytest.mark.parametrize("data", ["made", "Untested"])
def test_the_loaders_that_the_data_has_are_scored(hypertune, data, search, capsys):
    Path("scored.py").write_text(OWN_CLASSES + MORE_CLASSES)
    targets = "model._target_=scored.Tested", f"data._target_=scored.{data}", "+model.width=5"
    options = (
        "trainer.accelerator=cpu",
        "trainer.max_epochs=1",
        "trainer.enable_progress_bar=false",
        "tuner=none",
    )
    hypertune("recipe=custom", *targets, *options, *search, short=False)
    assert bool(re.search(r"test_loss\W+\d", capsys.readouterr().out)) == (data == "made")


def older_classes(name):
    Path(f"{name}.py").write_text(OWN_CLASSES.replace("import lightning as", "import pytorch_lightning as"))
    return "recipe=custom", f"model._target_={name}.Model", f"data._target_={name}.Data", "+model.width=5"


def test_classes_of_pytorch_lightning_run_and_resume_as_the_others_do(hypertune, tmp_path):
    (tmp_path / "newer.py").write_text(OWN_CLASSES)
    newer = "recipe=custom", "model._target_=newer.Model", "data._target_=newer.Data", "+model.width=5"
    stop = "trainer.callbacks=[{_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:val_loss}]"
    found = []
    for name, classes in (("new", newer), ("old", older_classes("older"))):
        options = *classes, stop, "trainer.accelerator=cpu", "lr_tuner=hypergradient"
        hypertune(*options, "trainer.max_epochs=2", folder=name, short=False)
        resume = f"resume={name}/checkpoints/last.ckpt"
        folder = hypertune(*options, "trainer.max_epochs=4", resume, folder=name, short=False)
        files = {path.relative_to(folder) for path in folder.rglob("*")}
        found.append((result(folder) | {"seconds": 0}, files))
    assert found[0] == found[1] and found[1][0]["val_loss"] > 0


def test_a_search_takes_classes_of_pytorch_lightning(hypertune):
    search = "search=random", "search.trials=2", "+search.space={model.width:[2,3]}", "trainer.max_epochs=2"
    objects = (
        "+trainer.plugins=[{_target_:pytorch_lightning.plugins.precision.Precision}]",
        "~trainer.strategy",
        "~trainer.precision",
        "+trainer.strategy={_target_:lightning.pytorch.strategies.SingleDeviceStrategy}",
    )
    folder = hypertune(*older_classes("searched"), *search, *objects, "trainer.accelerator=cpu", short=False)
    assert "model.width" in (folder / "overrides.txt").read_text()


def test_the_refusals_of_pytorch_lightning_are_short_too(refusal):
    assert "monitor=NAME" in refusal(*older_classes("unlogged"), "monitor=other_loss", short=False)


def test_the_two_packages_are_not_mixed(refusal):
    classes = older_classes("mixed")
    data = "data._target_=lightning_hypertune.recipes.digits.DigitsData"
    assert "Import both from one" in refusal(*classes[:2], data, classes[3], short=False)
    assert "strategy=ddp" in refusal(*classes, "strategy=fsdp", "trainer.accelerator=cpu", short=False)


def test_a_fault_in_the_users_code_keeps_its_traceback(hypertune, tmp_path, capsys):
    (tmp_path / "faulty.py").write_text(OWN_CLASSES.replace("self.net(batch) - 1", "int('x')"))
    targets = ["model._target_=faulty.Model", "data._target_=faulty.Data"]
    with pytest.raises(SystemExit):
        hypertune("recipe=custom", *targets, "+model.width=5", "tuner=none", short=False)
    assert "in training_step" in capsys.readouterr().err


def test_a_maximised_monitor_keeps_its_highest_checkpoint(hypertune):
    found = result(hypertune("tuner=none", "direction=maximize"))
    assert found["val_loss"] > found["last_val_loss"]


def test_an_accuracy_is_maximised_by_its_name(hypertune):
    found = result(hypertune("tuner=none", "monitor=val_accuracy"))
    lowest = result(hypertune("tuner=none", "monitor=val_accuracy", "direction=minimize"))
    assert found["val_accuracy"] > lowest["val_accuracy"]


def test_the_last_checkpoint_has_the_epochs_after_the_last_validation(hypertune):
    folder = hypertune("tuner=none", "trainer.max_epochs=3", "trainer.check_val_every_n_epoch=2")
    assert torch.load(folder / "checkpoints/last.ckpt")["epoch"] == 2


def test_a_models_own_saver_leaves_ours_in_place(hypertune, monkeypatch):
    monkeypatch.setattr(Classifier, "configure_callbacks", lambda self: ModelCheckpoint("own"))
    folder = hypertune("tuner=none")
    assert {path.name for path in (folder / "checkpoints").iterdir()} == {"best.ckpt", "last.ckpt"}
    assert list(folder.parent.glob("own/*.ckpt"))
    assert all(
        key.startswith("ModelCheckpoint{")
        for key in torch.load(folder / "checkpoints/last.ckpt")["callbacks"]
    )


def test_resuming_in_the_same_folder_keeps_the_earlier_metrics(hypertune):
    folder = hypertune("tuner=none")
    earlier = (folder / "csv/metrics.csv").read_text()
    with pytest.warns(UserWarning, match="exists and is not empty"):
        hypertune("tuner=none", f"resume='{folder}/checkpoints/last.ckpt'", "trainer.max_epochs=3")
    assert (folder / "csv/metrics_1.csv").read_text() == earlier != (folder / "csv/metrics.csv").read_text()


@pytest.mark.parametrize("optimizer", ["mechanic", "gpc"])
def test_resuming_without_the_steering_optimizer_is_refused(hypertune, refusal, optimizer):
    last = hypertune("tuner=none", f"optimizer={optimizer}") / "checkpoints/last.ckpt"
    assert "not trained with Adam" in refusal("tuner=none", f"resume='{last}'", folder="more")


def test_fixed_values_turn_off_a_rate_tuner(hypertune):
    tuned = hypertune("lr_tuner=hypergradient")
    fixed = hypertune(
        "lr_tuner=hypergradient", *(tuned / "overrides.txt").read_text().split(), folder="fixed"
    )
    assert result(fixed)["values"] == result(tuned)["values"]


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
        ("recipe=mine", "FOLDER/recipe/mine.yaml, add --config-dir"),
        ("trainer.max_epoch=3", "Did you mean trainer.max_epochs?"),
        ("tunr=none", "Did you mean tuner?"),
        ("max_epochs=3", "Did you mean trainer.max_epochs?"),
        ("+max_epochs=3", "Nothing reads max_epochs. Did you mean trainer.max_epochs?"),
        ("+search=3", "must be a string"),
        ("~seed", "lacks seed"),
        ("~tuner", "write tuner=none"),
        ("+optimizer.lr=0.1", "Add optimizer="),
        ("+lr_tuner.bounds=[1,2]", "Add lr_tuner="),
        ("pretraining.epochs=3", "Add pretraining.method="),
        ("model.lr=abc", "model.lr must be a number"),
        ("trainer.enable_checkpointing=no", "must be true or false"),
        ("trainer.max_time=5", "DD:HH:MM:SS"),
        ("trainer.callbacks=[EarlyStopping]", "_target_:module.Class"),
        ("trainer.callbacks=[{_target_:torch.nn.ReLU}]", "not a Callback"),
        ("from_data=classes", "from_data.NAME=VALUE"),
        ("monitor=null", "monitor must name"),
        ("search=tpe +search.trails=3", "Did you mean search.trials?"),
        ("search=tpe +search.folder=here", "Set hydra.run.dir"),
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
        ("monitor=valid_loss tuner=none", "add monitor=NAME"),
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
        ("monitor=val_score", "set direction"),
        ("search=tpe search.points=4", "points has no effect"),
        ("search=tpe search.screen_keep=2", "nothing is screened"),
        ("optimizer=schedule_free lr_tuner=mechanic", "second set of weights"),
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
def test_a_mistake_gets_a_short_message(refusal, arguments, message):
    assert message in refusal(*arguments.split(), short=False)
    assert not list(Path().rglob("result.json"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {width: 4}", "# @package _global_"),
        ("model: [1\ndata: 2", 'mine.yaml", line 2'),
        (f"{OWN_RECIPE}trainr: {{max_epochs: 1}}", "Did you mean trainer?"),
        (f"{OWN_RECIPE}tuner: implicit", "override /tuner: implicit"),
    ],
)
def test_so_does_one_in_a_recipes_file(refusal, text, message):
    Path("mine/recipe").mkdir(parents=True)
    Path("mine/recipe/mine.yaml").write_text(text)
    assert message in refusal("--config-dir", "mine", "recipe=mine", short=False)


@pytest.mark.parametrize(
    ("name", "right", "wrong", "message"),
    [
        ("no_file", "torch.randn(24, 3)", "open('absent.txt')", r"absent.txt' \(.*no_file.py, line 22"),
        ("no_layer", "Linear(3,", "Linear('3',", r"Cannot build the model.*no_layer.py, line 9"),
    ],
)
def test_a_bad_path_or_constructor_of_the_users_is_located(refusal, name, right, wrong, message):
    Path(f"{name}.py").write_text(OWN_CLASSES.replace(right, wrong))
    targets = f"model._target_={name}.Model", f"data._target_={name}.Data"
    assert re.search(message, refusal("recipe=custom", *targets, "+model.width=5", short=False))


def test_a_checkpoint_that_cannot_be_resumed_is_explained(hypertune, refusal):
    last = hypertune("tuner=none") / "checkpoints/last.ckpt"
    resume = "tuner=none", f"resume='{last}'"
    with pytest.warns(UserWarning, match="nothing was trained"):
        hypertune(*resume, folder="again")
    assert "size mismatch" in refusal(*resume, "model.width=8")
    assert "not trained with DoG" in refusal(*resume, "optimizer=dog")
    assert "not trained with SGD" in refusal(*resume, "model.optimizer=sgd")
    whole = last.read_bytes()
    torch.save(torch.load(last) | {"hyper_parameters": {"dir": Path()}}, last)
    assert "If you trust the file" in refusal(*resume)
    for content in (whole[:999], b"", b"hello"):
        last.write_bytes(content)
        assert "is damaged" in refusal(*resume)


def test_a_spawned_ranks_refusal_is_as_short():
    def raised(last_lines):
        trace = 'Traceback (most recent call last):\n  File "a.py", line 1, in f'
        return torch.multiprocessing.ProcessRaisedException(f"-- Process 1:\n{trace}\n{last_lines}\n", 1, 1)

    assert message_for(raised("lightning_hypertune.errors.SetupError: No:\n  - why"), None) == "No:\n  - why"
    assert message_for(raised("KeyError: 'x'"), None) is None


def test_options_that_a_choice_ignores_get_a_warning(hypertune):
    with pytest.warns(UserWarning, match="tuner.lr has no effect"):
        hypertune("tuner=none", "tuner.lr=0.1", "+_label=a", "trainer.callbacks=null")
    with pytest.warns(UserWarning, match="model.lr has no effect with the chosen optimizer"):
        hypertune("tuner=none", "optimizer=adagrad", "model.lr=0.1", folder="other")


def test_runs_that_start_in_one_second_have_their_own_folders():
    with initialize_config_module("lightning_hypertune.conf", version_base="1.3"):
        run = compose("config", return_hydra_config=True).hydra.run
    assert "%S_%f" in OmegaConf.to_container(run)["dir"]


def test_a_step_whose_annotation_lightning_cannot_read_is_explained():
    class Annotated(small.Net):
        def training_step(self, batch: Batch, batch_idx):  # noqa: F821
            return self.loss(batch)

    with pytest.raises(TypeError) as raised:
        small.fit(model=Annotated)
    assert "'Batch' is not defined. Import it" in message_for(raised.value, None)
