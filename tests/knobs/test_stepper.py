"""The knobs' step, and the measure of memorising that lifts dropout."""

import math

import pytest
import small
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

from lightning_hypertune import Knob, STNCallback
from lightning_hypertune.knobs.memorising import Memorising
from lightning_hypertune.knobs.panel import Panel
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


def settled(name, start, slope, memorising):
    knob = Knob({name: start}, name, range=(0, 0.9 if "dropout" in name else 0.1))
    panel = Panel([[knob]])
    stepper = Stepper(panel, steadied=True)
    for number in range(400):
        panel.move(stepper.step(panel.positions, [slope(number)], 0.02, memorising))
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
