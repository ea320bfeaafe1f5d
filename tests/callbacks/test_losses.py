"""The losses that a fit leaves in `schedule.losses`."""

from statistics import mean

import pytest
import small
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from lightning_hypertune import Schedule, ScheduleReplay, STNCallback


def replay():
    return ScheduleReplay(Schedule.constant({"weight_decay": 1e-3}))


class Noting(small.Net):
    """Notes the losses of its real steps; the tuner rolls back what side passes add."""

    def __init__(self):
        super().__init__()
        self.net[2].p, self.trained, self.validated = 0.0, {}, {}

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss)
        self.trained.setdefault(self.global_step + 1, []).append(loss.item())
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        loss = self.loss(batch)
        if not self.trainer.sanity_checking:
            self.validated.setdefault(dataloader_idx, {}).setdefault(self.global_step, []).append(loss.item())
        return self.report(loss)

    def report(self, loss):
        self.log_dict({"score": 1 - loss, "valid/loss": loss})


def means(losses):
    return pytest.approx({step: mean(values) for step, values in losses.items()})


@pytest.mark.parametrize("make", [STNCallback, replay])
def test_the_losses_are_those_of_the_real_steps(make):
    callback = make()
    model = small.fit(
        callback, model=Noting, accumulate_grad_batches=2, num_sanity_val_steps=2
    ).lightning_module
    assert callback.schedule.losses == {
        "training": means(model.trained),
        "validation": means(model.validated[0]),
    }


@pytest.mark.parametrize(
    "report", [Noting.report, lambda self, loss: loss, lambda self, loss: {"loss": loss}]
)
def test_the_validation_loss_is_the_tuners_however_it_is_reported(report, monkeypatch):
    monkeypatch.setattr(Noting, "report", report)
    tuner, (training, validation) = STNCallback(val_loader=1), small.loaders()
    model = small.fit(
        tuner, model=Noting, data=(training, [training, validation]), max_epochs=2
    ).lightning_module
    assert tuner.schedule.losses["validation"] == means(model.validated[1])


def test_a_training_metric_is_not_taken_for_the_validation_loss(monkeypatch):
    monkeypatch.setattr(Noting, "report", lambda self, loss: self.log("accuracy", 0.5))
    small.fit(callback := replay(), model=Noting, max_epochs=2)
    assert callback.schedule.losses.keys() == {"training"}


def test_ordinary_steps_read_nothing_off_the_device():
    reads = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "tolist", "cpu", "numpy", "__float__", "__bool__"):
                reads.append(function)
            return function(*args, **kwargs or {})

    class Watched(STNCallback):
        def on_train_batch_end(self, *args):
            with Watching():
                super().on_train_batch_end(*args)

    small.fit(tuner := Watched(), max_epochs=2)
    assert len(tuner.schedule.losses["training"]) == 8 and not reads


@pytest.mark.parametrize("make", [lambda: STNCallback(every=50), replay])
def test_the_record_survives_a_resume_in_the_middle_of_a_mean(make, tmp_path):
    class Plain(small.Net):
        def __init__(self):
            super().__init__(torch.nn.Linear(8, 3))

    # Of 210 steps, each point is the mean of two, and the checkpoint is after step 105.
    batches = DataLoader(small.dataset(0, 105))
    options = {
        "model": Plain,
        "data": (batches, small.loaders()[1]),
        "max_epochs": 2,
        "enable_checkpointing": True,
    }
    first, second, path = make(), make(), tmp_path / "epoch=0.ckpt"
    small.fit(first, ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), **options)
    small.fit(second, ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), ckpt_path=path, **options)

    assert list(first.schedule.losses["training"]) == list(range(2, 211, 2))
    assert second.schedule.losses == first.schedule.losses and second.schedule.steps[0] == 0
    reader = make()
    reader.load_state_dict(torch.load(path, weights_only=True)["callbacks"][reader.state_key])
    assert reader.schedule.losses["validation"] == {105: first.schedule.losses["validation"][105]}
