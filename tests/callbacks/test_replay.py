"""Replaying a schedule, and training with its final values."""

import json
import os
import subprocess
import sys
from unittest import mock

import lightning as L
import pytest
import small
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn

from lightning_hypertune import Schedule, ScheduleReplay, SetupError, STNCallback, cli

RATE = "dropout/net.2"


def schedule_of(*rows, name=RATE):
    schedule = Schedule()
    for step, value in rows:
        schedule.append(step, {name: value})
    return schedule


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"val_check_interval": 2, "num_sanity_val_steps": 2},
        {"accumulate_grad_batches": 3, "check_val_every_n_epoch": 3},
        {"max_steps": 27},
    ],
    ids=str,
)
def test_replay_gives_the_tuned_runs_weights(options, tmp_path):
    tuner = STNCallback()
    tuned = small.fit(tuner, **options)
    tuner.schedule.export(tmp_path)
    replay = ScheduleReplay(tmp_path)
    assert small.same_weights(small.fit(replay, **options), tuned)
    assert replay.schedule.losses == tuner.schedule.losses
    assert not small.same_weights(small.fit(**options), tuned)


def test_so_it_does_after_early_stopping():
    def fit(callback):
        return small.fit(callback, EarlyStopping("val_loss", min_delta=99, patience=6), max_epochs=30)

    tuned = fit(tuner := STNCallback(every=2))
    assert tuned.global_step == 28 and small.same_weights(fit(ScheduleReplay(tuner.schedule)), tuned)


@pytest.mark.parametrize(
    ("end", "stretch", "stoppers", "change"),
    [(10, None, 0, 20), (10, False, 0, 5), (10, None, 1, 5), (10, True, 1, 20), (100, None, 1, 20)],
)
def test_the_pace_follows_what_is_known_of_the_runs_length(end, stretch, stoppers, change):
    replay = ScheduleReplay(schedule_of((0, 0.1), (end // 2, 0.6), (end, 0.6)), stretch=stretch)
    small.fit(replay, *[EarlyStopping("val_loss", patience=99)] * stoppers)
    assert replay.schedule.steps == [0, change, 40]


def test_a_time_limit_leaves_the_schedule_stretched():
    small.fit(replay := ScheduleReplay(schedule_of((0, 0.1), (5, 0.6), (10, 0.6))), max_time={"days": 1})
    assert replay.schedule.steps == [0, 20, 40]


def test_a_resumed_replay_finds_its_decay_groups_again(tmp_path):
    class Grouped(small.Net):
        def configure_optimizers(self):
            return torch.optim.Adam([{"params": self.net[index].parameters()} for index in (0, 3)])

    def fit(**options):
        replay = ScheduleReplay(Schedule.constant({"weight_decay/0": 0.0, "weight_decay/1": 0.01}))
        saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
        return small.fit(replay, saver, model=Grouped, enable_checkpointing=True, max_epochs=2, **options)

    fit()
    groups = fit(ckpt_path=tmp_path / "epoch=0.ckpt").optimizers[0].param_groups
    assert [group["weight_decay"] for group in groups] == [0.0, 0.01]


def test_a_schedule_from_a_spreadsheet_replays_the_same(tmp_path):
    text = "My edit;\r\n;\r\nDROPOUT/NET.2;STEP\r\n60%;10\r\n0,1;0\r\n0,6;5\r\n"
    (tmp_path / "edited.csv").write_text(text, encoding="utf-8-sig", newline="")
    sources = tmp_path / "edited.csv", schedule_of((0, 0.1), (5, 0.6), (10, 0.6))
    assert small.same_weights(*(small.fit(ScheduleReplay(source), max_epochs=2) for source in sources))


def test_a_last_row_that_would_never_be_used_is_pointed_out():
    with pytest.warns(UserWarning, match="step 9, marks the end.*repeat that row"):
        small.fit(ScheduleReplay(schedule_of((0, 0.1), (9, 0.5))), max_epochs=1)


def test_an_edit_that_a_knob_cannot_take_names_its_row():
    schedule = Schedule()
    for step, holes in ((0, 1), (7, 1.5), (9, 2)):
        schedule.append(step, {"augment/cutout_holes": holes, "augment/cutout_size": 0.2})
    with pytest.raises(SetupError, match=r"1\.5 in the row of step 7, but it must be whole"):
        model = small.Net(nn.Sequential(nn.Flatten(), nn.Linear(64, 3)))
        small.fit(ScheduleReplay(schedule), model=lambda: model, data=small.loaders((1, 8, 8)))


def test_bad_arguments_are_listed_together():
    with pytest.raises(SetupError, match=r"(?s)is empty.*Knob objects only.*stretch='no'"):
        ScheduleReplay(Schedule(), "dropout/*", stretch="no")


ODD = ["a b", "${seed}", "x:1,y=2", "'\"\\", "*?[~]", "$(exit 1);`x`", "%41", "{ü}\n#"]


class OddlyNamed(small.Net):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(8, 3)))
        for name in ODD:
            self.net.add_module(name, nn.Dropout(0.1))


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return small.loaders()[0]

    def val_dataloader(self):
        return small.loaders()[1]


@pytest.fixture
def hypertune(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)
    job = ["recipe=custom", f"model._target_={__name__}.OddlyNamed", f"data._target_={__name__}.Data"]

    def call(folder, *arguments):
        short = ["trainer.accelerator=cpu", "trainer.max_epochs=4", f"hydra.run.dir={folder}"]
        monkeypatch.setattr(sys, "argv", ["hypertune", *job, *short, *arguments])
        with mock.patch.dict(os.environ):
            cli.main()
        return json.loads((tmp_path / folder / "result.json").read_text())

    return call


def test_a_runs_folder_replays_and_its_overrides_hold_the_final_values(hypertune, tmp_path):
    tuned = hypertune("tuned")
    assert {f"dropout/net.{name}" for name in ODD} < tuned["values"].keys()
    assert hypertune("replayed", "tuner=replay", "tuner.path=tuned")["val_loss"] == tuned["val_loss"]

    pasted = (tmp_path / "tuned/overrides.txt").read_text()
    substituted, typed = (
        subprocess.check_output(["bash", "-c", f"printf '%s\\n' {words}"], text=True).splitlines()
        for words in ("$(cat tuned/overrides.txt)", pasted)
    )
    assert substituted == typed == pasted.split()
    hypertune("fixed", *typed)
    held = Schedule.load(tmp_path / "fixed")
    assert held.steps == [0, 16] and held.at(0) == held.final == tuned["values"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "overrides.txt"),
        (["+tuner.values={weight_decay:high}"], "Give a finite number"),
        # Hydra would take these names for something else, so they must arrive as they left.
        *(
            (Schedule.constant({name: 1}).overrides()[1:], f"no knob {name!r}")
            for name in ("null", "Inf", "_target_", "1e3")
        ),
    ],
)
def test_fixed_values_that_cannot_work_get_a_short_message(hypertune, capsys, arguments, message):
    with pytest.raises(SystemExit):
        hypertune("fixed", "tuner=fixed", *arguments)
    printed = capsys.readouterr().err
    assert message in printed and "Traceback" not in printed
