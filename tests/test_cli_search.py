"""Searches through the `hypertune` command."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import optuna
import pytest
import wandb
from hydra import compose, initialize_config_module
from offline_run import OfflineRun
from test_cli import OWN_CLASSES, SHORT, hypertune, result  # noqa: F401

from lightning_hypertune.configured_space import read_space, space_around
from lightning_hypertune.credentials import PASSWORD_VARIABLE
from lightning_hypertune.search import Float, Int

# ruff: noqa: F811
ROOT = Path(__file__).parents[1]
OWN_RECIPE = """# @package _global_
model: {_target_: searched_project.Model, width: 4}
data: {_target_: searched_project.Data}
trainer: {max_epochs: 1, accelerator: cpu}
"""


def trials(folder):
    return optuna.load_study(study_name=None, storage=f"sqlite:///{folder}/study.db").trials


def rerun(hypertune, folder, *options):
    return result(
        hypertune(*(folder / "overrides.txt").read_text().split(), *options, folder="again", short=False)
    )


def test_a_search_needs_no_space_and_its_overrides_repeat_the_winner(hypertune):
    folder = hypertune("search=tpe_hyperband", "search.trials=3", "lr_tuner=none")
    found, done = result(folder), trials(folder)
    assert len(done) == 3
    assert done[0].params == {
        "model.channels": "[4]",
        "model.width": 16,
        "model.lr": 0.003,
        "data.batch_size": 8,
    }
    for name in ("schedule.csv", "schedule.png", "history.png", "importance.png", "checkpoints/best.ckpt"):
        assert (folder / name).stat().st_size > 0
    again = rerun(hypertune, folder)
    for key in ("values", "val_loss", "test_loss"):
        assert found[key] and again[key] == pytest.approx(found[key], rel=1e-5)


@pytest.mark.parametrize("recipe", sorted({path.stem for path in ROOT.glob("conf/recipe/*")} - {"custom"}))
def test_every_recipe_has_a_space_without_what_its_tuners_set(recipe):
    def space(*overrides):
        with initialize_config_module("lightning_hypertune.conf", version_base="1.3"):
            config = compose("config", [f"recipe={recipe}", *overrides])
        return space_around(config)[0].keys()

    assert {"model.lr", "data.batch_size"} <= space() and "model.weight_decay" not in space()
    untuned = space("tuner=none", "lr_tuner=hypergradient")
    assert "model.weight_decay" in untuned and "model.lr" not in untuned


def test_a_space_is_read_from_dotted_and_nested_keys():
    written = {
        "model.lr": {"low": 1e-4, "high": 1, "log": True},
        "model": {
            "width": {"low": 2, "high": 8},
            "gone": None,
            "scale": {"low": 1, "high": 2, "type": "float"},
        },
    }
    assert read_space(written) == {
        "model.lr": Float(1e-4, 1, log=True),
        "model.width": Int(2, 8),
        "model.scale": Float(1, 2),
    }


def test_own_classes_and_config_dir_are_searched_with_groups_and_conditions(hypertune, tmp_path, monkeypatch):
    (tmp_path / "searched_project.py").write_text(OWN_CLASSES)
    (tmp_path / "mine/recipe").mkdir(parents=True)
    (tmp_path / "mine/recipe/own.yaml").write_text(OWN_RECIPE)
    own = "recipe=own", f"--config-dir={tmp_path}/mine"
    folder = hypertune("search=random", "search.trials=2", "tuner=none", *own, short=False)
    assert [list(trial.params) for trial in trials(folder)] == [["model.width"]] * 2

    still = "tuner.lr:{choices:[0.0],when:{tuner:delta_stn}}"
    space = "{lr_tuner:[none,hypergradient],tuner:[none,delta_stn]," + still + "}"
    folder = hypertune("search=grid", f"+search.space={space}", *own, folder="groups", short=False)
    tuned = {
        (t.params["tuner"], t.params["lr_tuner"]): t.user_attrs["outcome"]["values"] for t in trials(folder)
    }
    assert tuned["none", "none"] == {} and tuned["delta_stn", "none"]["dropout/net.1"] == pytest.approx(0.2)
    assert tuned["delta_stn", "hypergradient"].keys() > tuned["none", "hypergradient"].keys() != set()
    assert rerun(hypertune, folder, own[1])["last_val_loss"] == pytest.approx(result(folder)["val_loss"])


def test_a_search_resumes_in_its_folder_and_refuses_other_settings(hypertune, capsys):
    job = "search=random", "tuner=none", "+search.space.model.weight_decay={low:0.01,high:1.0,log:true}"
    hypertune(*job, "search.trials=1", "search.queue=[{model.weight_decay:0.01}]")
    wider = shlex.split(re.search("To go on with wider ranges, add (.*)", capsys.readouterr().out)[1])
    with pytest.raises(SystemExit):
        hypertune(*job, "trainer.max_epochs=3")
    assert "trainer.max_epochs was 2 and is now 3" in capsys.readouterr().err
    done = trials(hypertune(*job, "search.trials=1", *wider, folder="elsewhere").with_name("run"))
    assert [trial.distributions["model.weight_decay"].low for trial in done] == [0.01, 0.001]


def test_a_group_and_its_option_are_searched_and_the_overrides_survive_a_shell(hypertune):
    rate = "+search.space.optimizer.lr={choices:[0.05],when:{optimizer:adagrad}}"
    job = (
        "search=grid",
        "tuner=none",
        "++model.channels=[4, 4]",
        "+search.space.optimizer=[own,adagrad]",
        rate,
    )
    folder = hypertune(*job)
    assert {trial.params.get("optimizer.lr") for trial in trials(folder)} == {None, 0.05}
    assert rerun(hypertune, folder)["test_loss"] == pytest.approx(result(folder)["test_loss"])


@pytest.fixture
def offline(tmp_path, hypertune, request):
    os.environ.update({f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CONFIG", "CACHE", "DATA")})
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    request.addfinalizer(wandb.teardown)
    return "logger=wandb", "logger.offline=true"


def test_each_trial_is_its_own_wandb_run_also_when_one_raises(hypertune, offline):
    space = "+search.space.trainer.val_check_interval=[4,999,8]"
    folder = hypertune("search=grid", "tuner=none", space, *offline)
    wandb.teardown()
    runs = OfflineRun.all_under(folder)
    assert len({run.id for run in runs}) == len(runs) == 3
    found = {
        run.config["trainer"]["val_check_interval"]: (run.exit_code, len(run.curve("val_loss")))
        for run in runs
    }
    assert found == {4: (0, 8), 999: (1, 0), 8: (0, 4)}
    group = result(folder)["search"]["group"].encode()
    assert all(group in path.read_bytes() for path in folder.rglob("*.wandb"))


@pytest.mark.parametrize("source", ["argument", "dict", "file"])
def test_a_storage_password_is_neither_saved_nor_printed(hypertune, offline, tmp_path, capfd, source):
    """Without a server, its socket is looked for in an empty folder."""
    url = os.environ.get("HYPERTUNE_TEST_POSTGRES", f"postgresql://me:hunter2@/db?host={tmp_path}")
    secret, given = re.search(":([^:]*)@", url)[1], [f"search.storage={url}"]
    if source == "dict":
        given = [f"search={{storage:'{url}',max_failures:2}}"]
    if source == "file":
        (tmp_path / "mine/search").mkdir(parents=True)
        (tmp_path / "mine/search/shared.yaml").write_text(f"method: random\nstorage: {url}\n")
        given = ["search=shared", f"--config-dir={tmp_path}/mine"]
    job = (
        "search=random",
        "search.trials=1",
        "tuner=none",
        f"search.name='{tmp_path.name}{os.getpid()}'",
        *offline,
    )
    if "HYPERTUNE_TEST_POSTGRES" in os.environ:
        assert result(hypertune(*job, *given))["test_loss"] > 0
    with pytest.raises(SystemExit):
        hypertune(*job, "data.split_seed=1", *given)
    wandb.teardown()
    printed = "".join(capfd.readouterr())
    assert "postgresql+psycopg://" in printed and secret not in printed
    saved = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert len(saved) > 2 and not [path for path in saved if secret.encode() in path.read_bytes()]
    assert (PASSWORD_VARIABLE in os.environ) == (source != "file")


def test_trials_run_on_ranks_that_the_command_starts(tmp_path):
    job = ["strategy=ddp", "search=random", "search.trials=2", *SHORT]
    command = [sys.executable, "-m", "lightning_hypertune", *job]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    (folder,) = tmp_path.glob("outputs/digits/*")
    assert result(folder)["search"]["counts"] == {"complete": 2} and result(folder)["values"]
    assert done.stdout.count("Results are in") == 1


def manual_commands():
    pages = "".join(
        (ROOT / "docs" / page).read_text(encoding="utf-8") for page in ("search.md", "screening.md")
    )
    lines = "".join(re.findall(r"```sh\n(.*?)```", pages, re.DOTALL)).replace("\\\n", "").splitlines()
    needs_more = ("postgresql", "strategy=", "$(")
    return [x for x in lines if x.startswith("hypertune ") and not any(word in x for word in needs_more)]


@pytest.mark.parametrize("command", manual_commands())
def test_the_commands_of_the_manual_run(hypertune, command):
    arguments = shlex.split(command, comments=True)[1:]
    quick = ["trainer.max_epochs=1", "trainer.accelerator=cpu", "data.train_size=64", "tuner=none"]
    quick += ["search.trials=1"] * any(argument.startswith("search=") for argument in arguments)
    assert result(hypertune(*arguments, *quick, "hydra.run.dir=run", short=False))["test_loss"] > 0


def test_the_package_and_a_plain_command_load_no_optuna():
    code = (
        "import sys, lightning_hypertune; assert not {'optuna', 'wandb'} & set(sys.modules);"
        "import lightning_hypertune.cli; assert 'optuna' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], timeout=300).returncode == 0
