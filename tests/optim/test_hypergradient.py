"""The slopes that the learning rate is tuned on, and the rule that tunes it."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_hypertune.optim.hypergradient import RateDescent
from lightning_hypertune.optim.step_probe import StepProbe


def probed(optimizer, shape, rate):
    """The probe's reading of a third step, and the loss as a function of that step's rate."""
    rng = torch.Generator().manual_seed(0)
    target, curvature = (torch.rand(shape, generator=rng, dtype=torch.float64) for _ in range(2))

    def after(last_rate):
        weight, probe = torch.zeros(shape, dtype=torch.float64, requires_grad=True), StepProbe()
        stepper = optimizer([weight], lr=rate)
        for step in range(4):
            stepper.zero_grad()
            loss = (curvature * (weight - target) ** 4).sum()
            loss.backward()
            if step < 3:
                stepper.param_groups[0]["lr"] = last_rate if step == 2 else rate
                probe.begin([weight])
                stepper.step()
                probe.end([weight], rate)
        return loss.item(), probe.read([weight])

    return after(rate)[1].tolist(), lambda last_rate: after(last_rate)[0]


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop])
@pytest.mark.parametrize(("shape", "tolerance"), [((5, 3), 1e-6), ((300, 301), 0.05)])
def test_readings_are_the_derivatives_of_the_loss_in_the_rate(optimizer, shape, tolerance):
    (at_end, at_start, _), loss = probed(optimizer, shape, 0.02)
    assert at_end == pytest.approx((loss(0.02 - 1e-6) - loss(0.02 + 1e-6)) / 2e-6, rel=tolerance)
    assert at_start == pytest.approx((loss(-1e-6) - loss(1e-6)) / 2e-6, rel=tolerance)


def test_a_sparse_gradient_reads_like_the_dense_one():
    def reading(sparse):
        torch.manual_seed(0)
        table, probe = torch.nn.Embedding(3000, 8, sparse=sparse), StepProbe()
        table(torch.tensor([1, 5, 5])).square().sum().backward()
        probe.begin([table.weight])
        torch.optim.SGD([table.weight], 0.1).step()
        probe.end([table.weight], 0.1)
        return probe.read([table.weight])

    torch.testing.assert_close(reading(True), reading(False))


@pytest.mark.parametrize("curvature", [0.01, 2.0, 30.0])
def test_on_a_parabola_the_rate_settles_between_the_greedy_one_and_its_overshoot(curvature):
    descent = RateDescent(1e-4, 1e4, 0.01)
    for _ in range(400):
        descent.follow(1.0)
        descent.update([(1 - descent.multiplier * curvature, 1.0, 1.0)], 10_000, 0.0)
    assert 1 < descent.multiplier * curvature < 1.26


@pytest.mark.parametrize(("own_rate", "share"), [(lambda p: 1.0, 0.2), (lambda p: 1 - p, 1.0)])
def test_the_rate_decays_late_unless_the_users_schedule_does(own_rate, share):
    descent = RateDescent(1e-4, 1.0, 1.0)
    for step in range(901):
        descent.follow(own_rate(step / 1000))
        descent.update([(0.5, 1.0, 1.0)], 1000, step / 1000)
    assert descent.multiplier == pytest.approx(share)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.floats(1e-9, 10), st.floats(), st.floats()), max_size=60), st.integers(1, 10**7))
def test_any_readings_move_the_multiplier_little_and_keep_it_in_bounds(steps, horizon):
    descent = RateDescent(0.1, 3.0, 0.5)
    for rate, at_end, at_start in steps:
        descent.follow(rate)
        before = descent.multiplier
        descent.update([(at_end, at_start, 1.0)], horizon, 0.0)
        assert 0.1 <= descent.multiplier <= 3 and abs(math.log(descent.multiplier / before)) < 0.36


def heated(flattening, bold, steps=300):
    """Greedy at 1. Above that the slope ends at -0.3, and a step's fall grows as rate ** (1 - flattening)."""
    descent = RateDescent(1e-4, 1e4, 0.5, bold=bold)
    for step in range(steps):
        descent.follow(1.0)
        fall = max(descent.multiplier, 1) ** -flattening
        descent.update([(fall * max(1 - descent.multiplier, -0.3), fall, 1.0)], 1000, step / 1000)
    return descent


def test_a_bold_rate_goes_further_where_the_loss_flattens_but_five_times_at_most():
    assert heated(0.9, bold=False).multiplier < 1.3
    assert 1.3 < heated(0.0, bold=True).multiplier < 2.2
    flat = heated(0.9, bold=True)
    assert flat.multiplier == pytest.approx(5 * flat.greedy, rel=0.15)


def test_a_bold_rate_decays_sooner():
    descent = heated(0.9, bold=True, steps=651)
    assert descent.multiplier == pytest.approx(descent.level / 4, rel=0.05)
