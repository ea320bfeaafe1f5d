"""Checkpoints carry the tuner, and schedules carry its result."""

from pathlib import Path

import lightning as L
import numpy as np
import pytest
import small
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from processes import Reseed
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset

from lightning_hypertune import Schedule, ScheduleReplay, SetupError, STNCallback


def fit(*callbacks, folder=None, **options):
    if folder:
        callbacks += (ModelCheckpoint(folder, "{epoch}", save_top_k=-1),)
    options.setdefault("data", small.loaders(shuffle=False))
    return small.fit(*callbacks, Reseed(), enable_checkpointing=bool(folder), **options)


@pytest.mark.parametrize("epoch", [0, 5])
@pytest.mark.parametrize("options", [{}, {"method": "stn", "paper": True}], ids=["default", "paper"])
def test_a_resumed_run_equals_the_unbroken_one(epoch, options, tmp_path):
    first, second = STNCallback(**options), STNCallback(**options)
    unbroken = fit(first, folder=tmp_path)
    path = tmp_path / f"epoch={epoch}.ckpt"
    assert torch.load(path, weights_only=True)["callbacks"]["STNCallback"]["format_version"] == 2

    assert small.same_weights(fit(second, ckpt_path=path, seed=1), unbroken)
    assert (second.values, second.rounds) == (first.values, first.rounds)
    assert all(second.schedule.at(step) == first.schedule.at(step) for step in range(41))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(small.dataset(1))


VALIDATION = {
    "stream": lambda: DataLoader(Stream(), 16),
    "own generator": lambda: DataLoader(small.dataset(1), 16, True, generator=torch.Generator()),
}


@pytest.mark.parametrize("kind", VALIDATION)
def test_the_tuners_place_in_the_validation_data_is_resumed(kind, tmp_path):
    def run(**options):
        data = small.loaders(shuffle=False)[0], VALIDATION[kind]()
        return fit(STNCallback(), data=data, num_sanity_val_steps=1, **options)

    assert small.same_weights(run(folder=tmp_path), run(ckpt_path=tmp_path / "epoch=4.ckpt"))


def test_a_checkpoint_from_the_warm_up_resumes(tmp_path):
    first, second = STNCallback(every=9), STNCallback(every=9)
    unbroken = fit(first, folder=tmp_path, max_epochs=15)
    path = tmp_path / "epoch=0.ckpt"
    assert torch.load(path)["callbacks"]["STNCallback"]["loop"]["rounds"] == 0
    assert small.same_weights(fit(second, ckpt_path=path, max_epochs=15), unbroken)
    assert second.values == first.values


def test_a_stored_checkpoint_of_format_1_resumes():
    path = Path(__file__).parent / "data" / "format_1.ckpt"
    stored = torch.load(path, weights_only=True)["callbacks"]["STNCallback"]
    tuner = STNCallback()
    fit(tuner, ckpt_path=path)
    assert tuner.schedule.at(19) == stored["loop"]["values"]
    assert tuner.schedule.at(0)["dropout/net.2"] == 0.2 and tuner.rounds > stored["loop"]["rounds"]


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_with_augmentation_keeps_its_response(version):
    path = Path(__file__).parent / "data" / f"format_{version}_augment.ckpt"
    stored = torch.load(path, weights_only=True)["callbacks"]["STNCallback"]["loop"]
    tuner, shifts = STNCallback(augment="image", every=3), []
    offset = torch.linspace(-1, 1, len(stored["positions"]))

    def note(*_):
        if tuner._loop is not None and tuner.rounds == stored["rounds"]:
            shifts.append(tuner._loop.estimator.response.shift(offset)["net.2.weight"])

    small.fit(
        tuner,
        L.pytorch.callbacks.LambdaCallback(on_train_batch_end=note),
        model=lambda: small.Net(nn.Sequential(nn.Flatten(), nn.Dropout(0.2), nn.Linear(16, 3))),
        data=small.loaders((1, 4, 4)),
        ckpt_path=path,
    )
    # The knobs are dropout, smoothing, decay, rotation, translation, cutout and noise.
    responses = [0, 1, 2, 3, 3, 3, 3] if version == 1 else [0, 1, 2, 3, 3, 4, 5]
    layer = stored["estimator"]["response"]["net.2.weight"]
    expected = torch.einsum("ok,k,koi->oi", layer["gates"], offset, layer["means"][responses])
    assert expected.any()
    torch.testing.assert_close(shifts[0], expected)
    assert tuner.schedule.at(19) == stored["values"] and tuner.rounds > stored["rounds"]


def test_numbers_from_numpy_leave_a_checkpoint_that_loads_with_weights_only(tmp_path):
    tuner = STNCallback(every=np.int64(2), bounds={"dropout/*": tuple(np.linspace(0.1, 0.7, 2))})
    fit(tuner, folder=tmp_path, max_epochs=2)
    stored = torch.load(tmp_path / "epoch=1.ckpt", weights_only=True)["callbacks"]["STNCallback"]
    assert stored["loop"]["values"] == tuner.values


def test_a_plain_number_in_the_callback_metrics_is_passed_over():
    note = L.pytorch.callbacks.LambdaCallback(
        on_validation_epoch_end=lambda trainer, _: trainer.callback_metrics.update(score=0.5)
    )
    fit(tuner := STNCallback(), note, max_epochs=2)
    assert list(tuner.schedule.losses["validation"]) == [4, 8]


def test_a_plain_checkpoint_starts_tuning(tmp_path):
    fit(folder=tmp_path)
    tuner = STNCallback()
    fit(tuner, ckpt_path=tmp_path / "epoch=4.ckpt")
    assert tuner.schedule.steps[0] == 20 and tuner.values["dropout/net.2"] != 0.2


def test_a_checkpoint_with_other_knobs_is_refused(tmp_path):
    fit(STNCallback(), folder=tmp_path)
    with pytest.raises(SetupError, match=r"(?s)checkpoint has the knob weight_decay.*run has the knob l1"):
        fit(STNCallback(exclude="weight_decay", add="l1"), ckpt_path=tmp_path / "epoch=4.ckpt")


def test_the_best_checkpoint_is_tested_and_the_tuner_keeps_its_result(tmp_path):
    tuner = STNCallback()
    trainer = small.fit(tuner, ModelCheckpoint(tmp_path, monitor="val_loss"), enable_checkpointing=True)
    values, best = tuner.values, trainer.checkpoint_callback
    model, loader = trainer.lightning_module, DataLoader(small.dataset(1), batch_size=16)
    model.test_step, model.predict_step = model.validation_step, lambda batch: model.net(batch[0])
    for user, path in (
        (trainer, "best"),
        (L.Trainer(callbacks=[STNCallback()], **small.QUIET), best.best_model_path),
    ):
        for stage in (user.validate, user.test):
            (scores,) = stage(model, loader, ckpt_path=path, verbose=False)
            assert scores["val_loss"] == best.best_model_score
        logits = torch.cat(user.predict(model, loader, ckpt_path=path))
        torch.testing.assert_close(cross_entropy(logits, loader.dataset.tensors[1]), best.best_model_score)
    assert tuner.values == values


def test_a_trainer_that_fits_on_keeps_its_schedule():
    tuner = STNCallback()
    trainer = small.fit(tuner)
    before = Schedule.from_state_dict(tuner.schedule.state_dict())
    trainer.fit_loop.max_epochs = 15
    trainer.fit(trainer.lightning_module, *small.loaders())
    assert tuner.schedule.steps[-1] == 60
    assert all(tuner.schedule.at(step) == before.at(step) for step in range(40))


def test_replay_is_stretched_and_needs_no_validation_data():
    schedule = Schedule()
    for step, rate in ((0, 0.1), (5, 0.6), (10, 0.6)):
        schedule.append(step, {"dropout/net.2": rate})
    replay = ScheduleReplay(schedule)
    trainer = small.fit(replay, data=small.loaders()[:1])
    assert replay.schedule.steps == [0, 20, 40]
    assert trainer.lightning_module.net[2].p == 0.6


@pytest.mark.parametrize(
    ("row", "expected"),
    [({"dropout/other": 0.1}, "no knob 'dropout/other'"), ({"dropout/net.2": 30}, "below 1")],
)
def test_replay_refuses_a_schedule_that_does_not_fit(row, expected):
    schedule = Schedule()
    schedule.append(0, row)
    with pytest.raises(SetupError, match=expected):
        small.fit(ScheduleReplay(schedule))
