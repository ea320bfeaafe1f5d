"""Each way of starting the ranks: spawning, torchrun, Hydra's multirun and SLURM."""

import copy
import json
import os
import socket
import subprocess
import sys
import tempfile
import warnings
from unittest import mock

import lightning as L
import pytest
import small
import torch
from hydra import compose, initialize_config_module
from lightning.pytorch.strategies import DDPStrategy
from processes import PATIENCE, Reseed, on_ranks
from torch import nn

from lightning_hypertune import (
    Augment,
    ImplicitCallback,
    Knob,
    ScheduleReplay,
    STNCallback,
    TensorKnob,
    experiment,
)
from lightning_hypertune.cli import main

SHORT = [
    *("trainer.accelerator=cpu", "trainer.max_epochs=2", "model.channels=[4]", "model.width=16"),
    *("data.train_size=64", "data.val_size=32", "data.test_size=32", "data.batch_size=8"),
]


class Picklable(small.Net):
    """Its response is larger than a pipe."""

    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(8, 2048), nn.Dropout(0.2), nn.Linear(2048, 3)))
        self.make_optimizer = torch.optim.Adam

    def setup(self, stage):
        # Pickling puts the weights in shared memory, which Lightning undoes only for the method "spawn".
        for weight in self.parameters():
            weight.data = weight.data.clone()


class Note(L.Callback):
    def __init__(self, path):
        self.path = path

    def on_fit_end(self, trainer, module):
        if trainer.is_global_zero:
            torch.save(trainer.callbacks[0].state_dict(), self.path)


def spawn(start_method, folder):
    def fit(callback):
        strategy = DDPStrategy(start_method=start_method)
        trainer = small.fit(
            callback,
            Note(folder / "note"),
            Reseed(),
            model=Picklable,
            strategy=strategy,
            devices=2,
            max_epochs=4,
        )
        return trainer, torch.load(folder / "note")

    original = STNCallback()
    tuner = copy.deepcopy(original)
    tuned, state = fit(tuner)
    assert tuner.values == state["loop"]["values"] and tuner.values["dropout/net.1"] != 0.2
    assert tuner.schedule.state_dict() == state["schedule"] and tuner.rounds == state["loop"]["rounds"] == 7
    assert tuned.lightning_module.net[1].p == tuner.values["dropout/net.1"]
    assert len(tuner.adapted) == 4 and not original.values
    torch.testing.assert_close(tuner.state_dict()["loop"]["estimator"], state["loop"]["estimator"])

    replay = ScheduleReplay(tuner.schedule)
    assert small.same_weights(fit(replay)[0], tuned) and replay.values == tuner.values


def test_the_parent_gets_the_results_of_rank_0(tmp_path):
    """A fork server gets the callback as `ddp_spawn` sends it, by pickle, and starts much sooner."""
    with mock.patch.dict(os.environ):
        spawn("forkserver", tmp_path)


class Knobbed(Picklable):
    """Lightning carries none of its knobs between processes."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(Augment(noise=0.1), nn.Flatten(), nn.Linear(16, 3))
        self.gain, self.noise, self.decays = 1.0, torch.tensor(0.1), torch.full((3,), 0.1)

    def training_step(self, batch, batch_idx):
        assert not (self.noise.is_shared() or self.decays.is_shared())
        inputs = self.gain * batch[0] + self.noise * torch.randn_like(batch[0])
        return self.loss((inputs, batch[1])) + self.decays @ self.net[2].weight.square().sum(1)


def test_the_parent_gets_the_users_own_knobs_and_the_ranks_do_not_share_them(tmp_path):
    model = Knobbed()
    knobs = [Knob(model, "gain", range=(0.5, 2)), Knob(model, "noise", range=(0, 1))]
    tuner = ImplicitCallback(["augment/*", *knobs, TensorKnob(model, "decays", range=(0, 1))])
    options = {"strategy": DDPStrategy(start_method="forkserver"), "devices": 2, "max_epochs": 3}
    with mock.patch.dict(os.environ):
        small.fit(tuner, model=lambda: model, data=small.loaders((1, 4, 4)), **options)
    left = {"augment/noise": model.net[0].strengths["noise"], "gain": model.gain, "noise": model.noise.item()}
    assert left == tuner.values and all(left[name] != start for name, start in tuner.schedule.at(0).items())
    assert torch.equal(model.decays, tuner.state_dict()["loop"]["tensors"]["decays"])
    assert not torch.equal(model.decays, Knobbed().decays)


def fork(folder):
    tempfile.tempdir = str(folder)
    spawn("fork", folder)


def test_so_does_the_parent_of_forked_ranks_and_no_file_is_left(tmp_path):
    on_ranks(1, fork, tmp_path)
    assert not list(tmp_path.glob("*.pt"))


def hypertune(folder, *arguments):
    os.chdir(folder)
    sys.argv = ["hypertune", *arguments]
    main()


def results(folder):
    return {path.parent: json.loads(path.read_text()) for path in sorted(folder.rglob("result.json"))}


def test_a_multirun_on_two_ranks_gives_each_job_one_folder_and_one_log(tmp_path):
    arguments = "--multirun", "strategy=ddp_spawn", "trainer.strategy=ddp_fork", "data.batch_size=4,8"
    on_ranks(1, hypertune, tmp_path, *arguments, *SHORT[:-1])
    first, second = results(tmp_path)
    assert sorted(path.name for path in first.parent.iterdir()) == ["0", "1", "multirun.yaml"]
    for folder, steps in ((first, 16), (second, 8)):
        assert torch.load(folder / "checkpoints/last.ckpt")["global_step"] == steps
        assert results(folder)[folder]["values"] and len(list(folder.rglob("metrics.csv"))) == 1


def test_the_language_model_recipe_runs_sharded_and_resumes(tmp_path):
    for part in ("train", "valid", "test"):
        (tmp_path / f"ptb.{part}.txt").write_text("the cat sat on the mat and slept\n" * 10)
    options = [
        "recipe=ptb",
        "strategy=fsdp",
        "trainer.accelerator=cpu",
        f"data.dir={tmp_path}",
        "+data.url=null",
    ]
    options += ["data.batch_size=2", "data.bptt=10", "data.vocab_size=9", "model.width=5", "tuner.every=2"]
    on_ranks(2, hypertune, tmp_path, *options, "trainer.max_epochs=2", "hydra.run.dir=first")
    resume = "resume=first/checkpoints/last.ckpt"
    on_ranks(2, hypertune, tmp_path, *options, "trainer.max_epochs=3", "hydra.run.dir=more", resume)
    first, more = results(tmp_path).values()
    assert len(first["values"]) == 7 and more["values"] != first["values"] and more["test_loss"] > 0


def without_a_shared_folder(folder):
    if torch.distributed.get_rank():
        experiment.is_checkpoint = lambda path: False
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        hypertune(folder, "strategy=ddp", "tuner=none", "hydra.run.dir=run", *SHORT)
    return any("Not every rank can read" in str(warning.message) for warning in caught)


def test_the_final_weights_are_scored_if_a_node_cannot_read_the_best(tmp_path):
    assert on_ranks(2, without_a_shared_folder, tmp_path) == [True, False]
    assert results(tmp_path)[tmp_path / "run"]["test_loss"] > 0


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def test_two_nodes_under_torchrun_write_one_folder(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    job = ["-m", "lightning_hypertune", "strategy=fsdp", "trainer.num_nodes=2", "trainer.devices=1", *SHORT]
    nodes = []
    try:
        for rank in (0, 1):
            (tmp_path / str(rank)).mkdir()
            with (tmp_path / f"{rank}.log").open("w") as log:
                command = [*torchrun, f"--node-rank={rank}", *job]
                nodes.append(subprocess.Popen(command, cwd=tmp_path / str(rank), stdout=log, stderr=log))
        codes = [node.wait(2 * PATIENCE) for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    printed = [(tmp_path / f"{rank}.log").read_text() for rank in (0, 1)]
    assert codes == [0, 0], printed
    ((folder, result),) = results(tmp_path / "0").items()
    assert result["values"] and torch.load(folder / "checkpoints/last.ckpt")["global_step"] == 8
    assert not list((tmp_path / "1").glob("outputs/*/*"))
    assert "Validation loss:" in printed[0] and "Validation loss:" not in printed[1]


def test_the_slurm_launcher_asks_for_a_task_for_each_rank():
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    overrides = ["hydra/launcher=slurm", "strategy=fsdp", "trainer.num_nodes=3", "trainer.devices=4"]
    with initialize_config_module("lightning_hypertune.conf", version_base="1.3"):
        launcher = compose("config", overrides, return_hydra_config=True).hydra.launcher
    assert launcher._target_.endswith("SlurmLauncher")
    assert (launcher.nodes, launcher.tasks_per_node, launcher.gpus_per_node) == (3, 4, 4)
