"""How knobs are proved before the first step, and how many rounds follow."""

import pytest
import small
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_hypertune import STNCallback
from lightning_hypertune.callbacks.pacing import Pacing


def stack(depth, block):
    return nn.Sequential(nn.Linear(8, 8), *(block() for _ in range(depth)), nn.Linear(8, 3))


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (2, 4)), layer, nn.Flatten())


@pytest.mark.parametrize(("block", "knobs"), [(lambda: nn.Dropout(0.0), 1), (encoder, 4)])
def test_the_passes_before_the_first_step_do_not_grow_with_the_dropouts(block, knobs):
    def passes(depth):
        net, tuner, calls = stack(depth, block), STNCallback("dropout/*"), []
        net.register_forward_hook(lambda *args: calls.append(1))
        small.fit(tuner, model=lambda: small.Net(net), max_steps=1, limit_val_batches=1)
        assert len(tuner.values) == depth * knobs
        return len(calls)

    with pytest.warns(UserWarning, match="before any knob could move"):
        assert passes(1) == passes(6)


class Beside(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.drop, self.drop_rate, self.use = nn.Dropout(0.2), 0.2, use

    def forward(self, hidden):
        return self.use(self, hidden)


@pytest.mark.parametrize(
    "use",
    [
        lambda self, hidden: (self.drop(hidden), hidden)[1],
        lambda self, hidden: hidden + 0 * self.drop(hidden),
        lambda self, hidden: F.dropout(hidden, self.drop_rate, False),
        lambda self, hidden: F.dropout1d(hidden, self.drop_rate, training=False),
        lambda self, hidden: F.alpha_dropout(hidden, self.drop_rate),
        lambda self, hidden: hidden + self.drop(hidden * 0),
    ],
    ids=["unused", "times zero", "not training", "unbatched", "off by default", "of zeros"],
)
def test_a_dropout_that_is_called_to_no_effect_is_not_a_knob(use):
    tuner = STNCallback()
    small.fit(tuner, model=lambda: small.Net(stack(1, lambda: Beside(use))))
    assert set(tuner.values) == {"label_smoothing", "weight_decay"}
    assert "does not change" in tuner.skipped["dropout/net.1.drop"]


@pytest.mark.parametrize("layer", [nn.Dropout(0.1, inplace=True), nn.Dropout(0.1)])
def test_a_dropout_that_one_pass_cannot_show_gets_a_trial_of_its_own(layer):
    def model():
        net = nn.Sequential(nn.Dropout(0.1), nn.Linear(8, 8), layer, nn.Linear(8, 3))
        torch.nn.init.zeros_(net[3].weight)
        return small.Net(net)

    tuner = STNCallback("dropout/*")
    small.fit(tuner, model=model)
    assert set(tuner.values) == {"dropout/net.0", "dropout/net.2"}


def test_a_tuned_dropout_stays_in_place():
    dropped = []

    def use(self, hidden):
        self.drop.inplace = True
        self.drop(hidden)
        dropped.append(((hidden == 0).float().mean().item(), self.drop.p * self.training))
        return hidden

    tuner = STNCallback("dropout/net.1.drop")
    small.fit(tuner, model=lambda: small.Net(stack(1, lambda: Beside(use))))
    shares, rates = torch.tensor(dropped).mean(0).tolist()
    assert tuner.values["dropout/net.1.drop"] != 0.2 and shares == pytest.approx(rates, abs=0.02)


def test_a_step_may_take_batched_gradients_through_a_dropout():
    class Penalised(small.Net):
        def training_step(self, batch, batch_idx):
            inputs = batch[0].clone().requires_grad_()
            sums = self.net(inputs).sum(0)
            (slopes,) = torch.autograd.grad(
                sums, inputs, torch.eye(3), create_graph=True, is_grads_batched=True
            )
            return self.loss(batch) + slopes.square().mean()

    tuner = STNCallback()
    small.fit(tuner, model=Penalised)
    assert "dropout/net.2" in tuner.values


def rounds_in(steps):
    pacing = Pacing(steps, may_stop_early=False)
    step, rounds = pacing.warm_up(), 0
    while step < steps:
        step, rounds = step + pacing.every(step), rounds + 1
    return rounds


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.integers(100, 10**7))
def test_every_run_has_rounds_enough_to_tune_and_few_enough_to_be_cheap(steps):
    share = 0.11 if steps < 250 else 0.041 if steps < 50_000 else 0.0025
    assert 9 <= rounds_in(steps) <= share * steps
