"""In a large model, side passes hold no copy of the weights and no whole gradient."""

import gc

import pytest
import small
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_hypertune import SetupError, STNCallback
from lightning_hypertune.callbacks import swap
from lightning_hypertune.stn import response

WIDTH = 150


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr(response, "_BUDGET", 2**14)
    monkeypatch.setattr(swap, "LARGE", 0)


class Wide(small.Net):
    def __init__(self):
        layers = nn.Linear(8, WIDTH), nn.Dropout(0.2), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 3)
        super().__init__(nn.Sequential(*layers), torch.optim.AdamW, lr=1e-3)


class Shrinking(Wide):
    since = 0

    def training_step(self, batch, batch_idx):
        if self.global_step >= self.since:
            self.net[2].weight.data.mul_(0.99)
        return self.loss(batch)


@pytest.mark.parametrize("options", [{}, {"paper": True}, {"method": "stn"}], ids=str)
def test_shifting_in_place_gives_the_run_that_copies_give(options, monkeypatch):
    in_place = small.fit(STNCallback(**options), model=Wide, max_epochs=4)
    monkeypatch.setattr(swap, "LARGE", 2**25)
    assert small.same_weights(in_place, small.fit(STNCallback(**options), model=Wide, max_epochs=4))


@pytest.mark.parametrize("model", [Wide, Shrinking])
def test_the_run_stays_intact(model):
    tuner = STNCallback(lr=0.0, every=2)
    assert small.same_weights(small.fit(tuner, model=model), small.fit(model=model))
    assert tuner.rounds > 10


def test_a_round_holds_nothing_of_a_weights_size_but_the_runs_own():
    def storages():
        gc.collect()
        tensors = [value for value in gc.get_objects() if type(value) in (torch.Tensor, nn.Parameter)]
        tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
        return len({tensor.data_ptr() for tensor in tensors if tensor.shape == (WIDTH, WIDTH)})

    class Counting(Wide):
        def loss(self, batch):
            loss = super().loss(batch)
            if self.global_step == 2 and loss.requires_grad and "log" in vars(self) and self.training:
                self.net[0].weight.register_hook(lambda gradient: counts.append(storages()))
            return loss

    counts, before = [], storages()
    between = LambdaCallback(on_train_epoch_end=lambda *_: counts.append(storages()))
    small.fit(STNCallback(every=1), between, model=Counting, max_epochs=1)
    # The weight, its gradient and Adam's two moments.
    assert len(counts) > 2 and max(counts) == before + 4


def test_a_step_that_begins_to_write_late_is_reported_once():
    class Late(Shrinking):
        since = 10

    with pytest.warns(UserWarning, match="began to write to net.2.weight") as caught:
        small.fit(STNCallback(), model=Late)
    assert sum("began to write" in str(warning.message) for warning in caught) == 1


def test_a_write_through_a_reference_from_outside_is_refused():
    class Clamping(Wide):
        def __init__(self):
            super().__init__()
            weight = self.net[2].weight
            self.clamp = lambda: weight.data.clamp_(-0.01, 0.01)

        def training_step(self, batch, batch_idx):
            self.clamp()
            return self.loss(batch)

    with pytest.raises(SetupError, match=r"changes net\.2\.weight through a reference"):
        small.fit(STNCallback(), model=Clamping)
