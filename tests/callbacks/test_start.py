"""How knobs are proved before the first step, where they start, and how rounds are paced."""

import math

import pytest
import small
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader

from lightning_hypertune import Augment, LearningRateCallback, STNCallback
from lightning_hypertune.callbacks.pacing import Pacing
from lightning_hypertune.knobs.decay import WeightDecay
from lightning_hypertune.knobs.likelihood import Strain
from lightning_hypertune.knobs.memorising import Repeats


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


STRONG = {"dropout/net.2": 0.8, "weight_decay": 0.3, "label_smoothing": 0.09}


def warm_up_values(*peers, **options):
    tuner = STNCallback(**options)
    small.fit(tuner, *peers)
    return tuner.schedule.at(0), tuner.schedule.at(1)


@pytest.mark.parametrize("peers", [[], [LearningRateCallback()]])
def test_a_ruinous_start_lasts_one_step(peers):
    first, second = (
        {name: values[name] for name in STRONG} for values in warm_up_values(*peers, start=STRONG)
    )
    assert first == STRONG
    assert second == pytest.approx(
        {"dropout/net.2": 0.09, "weight_decay": 0.0, "label_smoothing": 0.01}, rel=0.01
    )


@pytest.mark.parametrize(
    "options",
    [
        {"start": {"dropout/net.2": 0.6, "weight_decay": 0.01}},
        {"start": STRONG, "lr": 0.0},
        {"start": STRONG, "paper": True},
        {"start": {"dropout/net.2": 0.8}, "freeze": "dropout/*"},
        {"start": {"dropout/net.2": 0.8}, "bounds": {"dropout/*": (0.8, 0.9)}},
    ],
)
def test_any_other_start_lasts_until_a_round(options):
    first, second = warm_up_values(**options)
    assert first == second and first["dropout/net.2"] == options["start"]["dropout/net.2"]


@pytest.mark.parametrize(("start", "after"), [({}, 1.0), ({"augment/mixup": 1.0}, 0.1)])
def test_an_authors_own_augmentation_is_spared_and_a_lowered_knob_is_named(start, after, capsys):
    net = nn.Sequential(Augment(mixup=1.0), nn.Flatten(), nn.Linear(48, 3))
    tuner = STNCallback("augment/*", start=start)
    small.fit(tuner, model=lambda: small.Net(net), data=small.loaders((3, 4, 4)))
    assert tuner.schedule.at(1)["augment/mixup"] == pytest.approx(after)
    assert ("stall a model: augment/mixup" in capsys.readouterr().out) == bool(start)


def test_the_decay_that_sgd_is_spared_follows_a_tuned_learning_rate():
    decay = WeightDecay(torch.optim.SGD(nn.Linear(2, 2).parameters(), 0.3))
    (knob,), _ = decay.find(1000)
    assert knob.harmless == pytest.approx(1 / 30)
    knob.scale = decay.scales([knob], 1000, 100.0)[knob.name]
    assert knob.harmless == pytest.approx(0.01 / 30)


def test_sgd_is_spared_a_crushing_decay_unless_it_is_the_authors():
    def after_one_step(authored, **options):
        tuner = STNCallback(**options)
        small.fit(tuner, model=lambda: small.Net(optimizer=torch.optim.SGD, lr=0.5, weight_decay=authored))
        return tuner.schedule.at(1)["weight_decay"]

    assert after_one_step(0.0, start={"weight_decay": 0.3}) < 0.001
    assert after_one_step(0.3) == 0.3


@pytest.mark.parametrize(
    ("planned", "epochs", "step", "risk"),
    [(1000, 1, 999, 0), (1000, 10, 99, 0), (1000, 10, 100, 1), (900, 4.5, 200, 0.5), (None, math.inf, 20, 1)],
)
def test_the_gap_counts_only_once_examples_repeat(planned, epochs, step, risk):
    pacing, repeating = Pacing(planned, False, epochs=epochs), Pacing(planned, False)
    assert pacing.gap_weights(step, [0.2]) == pytest.approx([risk * repeating.gap_weights(step, [0.2])[0]])


def longest_step(data, epochs):
    tuner = STNCallback("dropout/*", every=10)
    loaders = DataLoader(data, 16), DataLoader(small.dataset(1, 320), 16)
    small.fit(tuner, data=loaders, max_epochs=epochs)
    return torch.tensor(tuner.schedule.columns["dropout/net.2"]).diff().abs().max(), tuner


def test_a_run_that_sees_each_example_once_takes_small_steps():
    once, tuner = longest_step(small.dataset(0, 3200), 1)
    assert 0 < 2 * once < longest_step(small.dataset(0, 320), 10)[0]
    assert not tuner.state_dict()["loop"]["repeats"]["found"]


def test_one_epoch_that_repeats_its_examples_is_found_out():
    _, tuner = longest_step(ConcatDataset([small.dataset(0, 32)] * 100), 1)
    assert tuner.state_dict()["loop"]["repeats"]["found"]


def is_found(gaps):
    repeats = Repeats()
    for gap in gaps.tolist():
        repeats.observe(2.0, 2.0 - gap)
    return repeats.found


def test_a_gap_of_mere_noise_is_rarely_taken_for_repeats():
    noise = torch.randn(500, 100, generator=torch.Generator().manual_seed(0))
    assert sum(map(is_found, noise)) < 15 and all(map(is_found, noise + 1))


def test_a_harder_validation_set_is_not_taken_for_repeats():
    assert not is_found(0.4 + 0.05 * torch.randn(1000, generator=torch.Generator().manual_seed(0)))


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


def guessing(temperature):
    """Its logits are divided by `temperature`, so that it stays at chance if that is high."""
    model = small.Net()
    model.net.register_forward_hook(lambda net, inputs, logits: logits / temperature)
    return model


@pytest.mark.parametrize(("temperature", "rises"), [(1000.0, False), (1.0, True)])
def test_regularisers_rise_only_in_a_model_that_has_left_chance(temperature, rises):
    tuner = STNCallback(every=2)
    small.fit(tuner, model=lambda: guessing(temperature), max_epochs=25)
    columns = tuner.schedule.columns
    assert len(set(columns["dropout/net.2"])) > 1
    assert any(max(column) > column[0] + 1e-9 for column in columns.values()) == rises


@pytest.mark.parametrize(
    ("share", "gap", "expected"),
    [(1.0, 0.0, True), (0.9, 0.0, False), (0.97, 0.05, False), (math.nan, 0, False)],
)
def test_a_model_that_fits_a_little_but_only_its_training_data_is_not_at_chance(share, gap, expected):
    strain = Strain(gap=gap)
    strain.observe_share(share)
    assert strain.at_chance == expected
