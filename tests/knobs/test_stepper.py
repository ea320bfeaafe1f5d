"""The knobs' step, and the measure of memorising that lifts dropout."""

import math

import pytest
import small
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

from lightning_hypertune import Knob, STNCallback
from lightning_hypertune.knobs.decay import WeightDecay
from lightning_hypertune.knobs.likelihood import Strain, read_logits
from lightning_hypertune.knobs.memorising import Memorising
from lightning_hypertune.knobs.panel import Panel
from lightning_hypertune.knobs.priors import Signs
from lightning_hypertune.knobs.stepper import Stepper


def level(pairs):
    memorising = Memorising()
    for pair in pairs:
        memorising.observe(*pair)
    return memorising.level


def test_the_level_is_the_squared_share_of_progress_that_validation_missed():
    assert level([(2.0, 2.0)] + [(1.5, 1.0)] * 200) == pytest.approx((0.5 / 1.5) ** 2)
    assert level([(2.0, 2.0)] + [(1.0, 1.1)] * 200) == 0
    assert level([(math.nan, 1.0)] * 20) == 0


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), min_size=1, max_size=20),
    st.sampled_from([1e-3, 1.0, 1e4]),
    st.sampled_from([-500.0, 0.0, 7.0]),
)
def test_the_level_ignores_the_scale_and_offset_of_the_loss(pairs, scale, offset):
    moved = [(scale * (a + offset), scale * (b + offset)) for a, b in pairs]
    assert 0 <= level(pairs) <= 1
    assert level(moved) == pytest.approx(level(pairs), abs=1e-6)


def settled(name, start, slope, *signs):
    knob = Knob({name: start}, name, range=(0, 0.9 if "dropout" in name else 0.1))
    panel = Panel([[knob]])
    stepper = Stepper(panel, steadied=True)
    for number in range(400):
        panel.move(stepper.step(panel.positions, [slope(number)], 0.02, Signs(*signs)))
    return knob.get()


def noise(number):
    return (-1) ** number


def test_memorising_lifts_dropout_alone_and_not_against_a_clear_hypergradient():
    assert settled("dropout/a", 0.0, noise, 0.0) < 0.03
    assert 0.3 < settled("dropout/a", 0.0, noise, 0.3) < 0.45
    assert settled("dropout/a", 0.3, lambda number: 1.0, 1.0) == 0
    assert settled("own", 0.0, noise, 1.0) < 0.005


def test_smoothing_without_a_signal_sinks_to_a_tenth_of_its_range():
    assert settled("label_smoothing", 0.09, noise, 0.0) < 0.013


def test_an_overspent_budget_brakes_noise_alone():
    assert settled("dropout/a", 0.2, noise, 0.3, -0.5) < 0.03
    assert settled("own", 0.05, lambda number: -1.0, 0.0, -1.0) == 0.1


def test_an_unspent_budget_lifts_dropout_far_only_in_a_model_that_learns():
    assert 0.2 < settled("dropout/a", 0.0, noise, 0.0, 1.0, None, 0.0) < 0.3
    assert 0.45 < settled("dropout/a", 0.0, noise, 0.0, 1.0, None, 0.3) < 0.6
    assert settled("dropout/a", 0.3, lambda number: 1.0, 0.0, 1.0, None, 0.3) == 0


def test_a_stalled_model_is_freed_within_two_rounds():
    panel = Panel([[Knob({"p": 0.8}, "p", name="dropout/a", range=(0, 0.9))]])
    stepper = Stepper(panel, steadied=True)
    for number in range(2):
        panel.move(stepper.step(panel.positions, [noise(number + 1)], 0.1, Signs(slack=1.0)))
    assert panel.values["dropout/a"] < 0.35


@pytest.mark.parametrize(("overconfidence", "end"), [(0.2, 0.1), (-0.2, 0.0), (0.0, 0.05)])
def test_smoothing_follows_overconfidence_and_not_its_hypergradient(overconfidence, end):
    assert settled("label_smoothing", 0.05, lambda number: 1.0, 0.0, 0.0, overconfidence) == end


@pytest.mark.parametrize(
    ("training", "gap", "cost", "epochs", "expected"),
    [
        (1, 0, 0.2, 0, -1),
        (1, 1, 0.1, 0, 0.5),
        (1, 0, 0.05, 50, 0),
        (1, 0, 0.03, 5, -0.5),
        (0.1, 0, 0.012, 50, 0),
        (1, -0.5, 0, 0, 0),
    ],
)
def test_slack_compares_the_cost_of_noise_with_its_budget(training, gap, cost, epochs, expected):
    strain = Strain()
    strain.observe(1, 1, math.nan)
    assert strain.slack(epochs) is None
    for _ in range(200):
        strain.observe(training + gap, training, training + cost)
    assert strain.slack(epochs) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("shape", [(5,), (7, 5), (3, 5, 4), (2, 5, 3, 2)])
@pytest.mark.parametrize("soft", [False, True])
def test_logits_are_read_as_torch_reads_them(shape, soft):
    torch.manual_seed(0)
    logits, axis = torch.randn(shape, dtype=torch.float64), min(1, len(shape) - 1)
    target = torch.randn_like(logits).softmax(axis) if soft else torch.randn_like(logits).argmax(axis)
    options = {} if soft or len(shape) == 1 else {"ignore_index": 2}
    counted = target != 2 if options else torch.ones_like(logits.sum(axis), dtype=torch.bool)
    entropy = torch.distributions.Categorical(logits=logits.movedim(axis, -1)).entropy()[counted].sum()
    real, guess = (F.cross_entropy(z, target, reduction="sum", **options) for z in (logits, 0 * logits))
    expected = real, entropy, counted.sum(), guess
    assert read_logits(logits, target, **options).tolist() == pytest.approx(list(map(float, expected)), 1e-5)


def tuned_with(loss):
    class Spelled(small.Net):
        def loss(self, batch):
            return loss(self.net(batch[0]), batch[1], self.training)

    small.fit(tuner := STNCallback("dropout/*"), model=Spelled)
    return tuner.state_dict()["loop"]["strain"]


def test_a_class_of_no_weight_is_read_like_an_ignored_one():
    ignored = tuned_with(lambda logits, y, _: F.cross_entropy(logits, y, ignore_index=0))
    weighted = tuned_with(lambda logits, y, _: F.cross_entropy(logits, y, torch.tensor([0.0, 1, 1])))
    assert ignored["gap"] and weighted == pytest.approx(ignored, rel=1e-3)


def test_an_auxiliary_loss_is_not_taken_for_strain():
    def loss(logits, y, training):
        return F.cross_entropy(logits, y) + (
            0 * F.cross_entropy(torch.zeros(len(y), 99), y) if training else 0
        )

    assert tuned_with(loss).items() >= {"gap": 0, "cost": 0, "validation": 0}.items()


@pytest.mark.parametrize("knobs", ["auto", "dropout/*"])
def test_a_real_fit_measures_what_dropout_costs_without_the_smoothing(knobs):
    def cost(rate):
        def model():
            return small.Net(nn.Sequential(nn.Dropout(rate), nn.Linear(8, 3)), lr=0.1)

        tuner = STNCallback(knobs, lr=0.0, start={"label_smoothing": 0.1} if knobs == "auto" else None)
        small.fit(tuner, model=model)
        return tuner.state_dict()["loop"]["strain"]["cost"]

    assert cost(0.0) == pytest.approx(0, abs=1e-6) and cost(0.6) > 0.05


@pytest.mark.parametrize(("examples", "epochs", "memorises"), [(64, 60, True), (4096, 1, False)])
def test_a_real_fit_measures_memorising(examples, epochs, memorises):
    def model():
        return small.Net(nn.Sequential(nn.Linear(8, 128), nn.ReLU(), nn.Dropout(0.0), nn.Linear(128, 3)))

    tuner = STNCallback(lr=0.0)
    data = DataLoader(small.dataset(0, examples), 32), DataLoader(small.dataset(1, 512), 32)
    small.fit(tuner, model=model, data=data, max_epochs=epochs)
    measured = Memorising(**tuner.state_dict()["loop"]["memorising"])
    assert measured.count == tuner.rounds
    assert (measured.level > 0.25) == memorises


def decay_after_the_first_round(optimizer, authored, **options):
    tuner = STNCallback("weight_decay", **options)
    small.fit(tuner, model=lambda: small.Net(optimizer=optimizer, weight_decay=authored))
    return tuner.schedule.at(tuner.schedule.steps[1])["weight_decay"]


def test_a_crushing_decay_is_cut_before_there_is_a_hypergradient():
    assert decay_after_the_first_round(torch.optim.Adam, 0.25) < 0.01
    assert decay_after_the_first_round(torch.optim.AdamW, 0.01, start={"weight_decay": 0.9}) < 0.1


@pytest.mark.parametrize(
    ("optimizer", "authored", "options"),
    [
        (torch.optim.Adam, 1e-3, {}),
        (torch.optim.Adam, 1e-3, {"bounds": {"weight_decay": (1e-6, 1e-3)}}),
        (torch.optim.Adam, 0.25, {"lr": 0.0}),
        (torch.optim.AdamW, 0.9, {}),
        (torch.optim.SGD, 0.9, {}),
    ],
)
def test_other_decay_waits_for_its_hypergradient(optimizer, authored, options):
    assert decay_after_the_first_round(optimizer, authored, **options) == authored


def test_noise_in_a_stalled_models_losses_does_not_free_its_decay():
    knob = Knob({"weight_decay": 0.25}, "weight_decay", range=(0, 1), scale="log")
    knob.spared = 0.0, 0.0
    panel = Panel([[knob]])

    def moved(signs):
        return Stepper(panel, steadied=True).step(panel.positions, [0.0], 0.1, signs)[0] - panel.positions[0]

    assert moved(Signs(memorising=1.0, slack=1.0, gap=0.0)) < -0.3
    assert moved(Signs(memorising=1.0, slack=1.0, gap=0.5)) == moved(Signs(memorising=1.0)) == 0


@pytest.mark.parametrize(
    ("optimizer", "has_rows", "gap", "is_held"),
    [
        (torch.optim.Adam, True, 0.0, True),
        (torch.optim.Adam, True, 0.2, False),
        (torch.optim.Adam, False, 0.0, False),
        (torch.optim.AdamW, True, 0.0, False),
    ],
)
def test_adams_decay_of_an_embedding_waits_for_a_gap(optimizer, has_rows, gap, is_held):
    layer = nn.Embedding(4, 4)
    decay = WeightDecay(optimizer(layer.parameters(), weight_decay=1e-5))
    (knob,), _ = decay.find(1000, [layer] * has_rows)
    panel = Panel([[knob]])
    start, stepper = panel.positions[0], Stepper(panel, steadied=True)
    for _ in range(20):
        panel.move(stepper.step(panel.positions, [-1.0], 0.01, Signs(slack=0.0, gap=gap)))
    assert panel.positions[0] - start == pytest.approx(0 if is_held else 0.2, abs=0.011)


def test_an_embedding_is_found_without_computing_its_weight():
    layer = nn.utils.parametrizations.spectral_norm(nn.Embedding(10, 16))
    before = [buffer.clone() for buffer in layer.buffers()]
    (knob,), _ = WeightDecay(torch.optim.Adam(layer.parameters())).find(1000, [layer])
    assert knob.wipes_rows and all(map(torch.equal, before, layer.buffers(), strict=True))
