"""`LearningRateCallback` on two real processes."""

import os
from unittest import mock

import pytest
import small
import torch
from parallel import Net, assert_equal, fit, weights
from processes import on_ranks

from lightning_hypertune import LearningRateCallback, SetupError, STNCallback


def tune(strategy, method):
    tuner = LearningRateCallback(method)
    trainer = fit(strategy, tuner, model=lambda: Net(0.0))
    (column,) = tuner.schedule.columns.values()
    return torch.tensor(column), weights(trainer)


@pytest.mark.parametrize(
    ("strategy", "method"), [("ddp", "hypergradient"), ("fsdp", "hypergradient"), ("ddp", "mechanic")]
)
def test_two_ranks_find_the_rates_of_one_rank_on_the_joined_batch(strategy, method):
    (alone,) = on_ranks(1, tune, "auto", method)
    first, second = on_ranks(2, tune, strategy, method)
    assert_equal(first, second)
    torch.testing.assert_close(first, alone, rtol=1e-2, atol=1e-4)
    assert first[0][-1] > 5 * first[0][0]


def resume_both(strategy, folder):
    fit(strategy, STNCallback(every=2), LearningRateCallback(), folder=folder)
    knobs = STNCallback(every=2)
    fit(strategy, knobs, LearningRateCallback(), ckpt_path=folder / "epoch=2.ckpt")
    return knobs.schedule.columns


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_both_callbacks_resume_and_agree_on_all_ranks(strategy, tmp_path):
    first, second = on_ranks(2, resume_both, strategy, tmp_path)
    assert first == second and len(set(first["lr_multiplier"])) > 15 and len(set(first["dropout/net.2"])) > 1


def refusal():
    with pytest.raises(SetupError) as raised:
        fit("fsdp", LearningRateCallback("mechanic"))
    return str(raised.value)


def test_mechanic_is_refused_on_shards():
    assert all("sharded weights" in message for message in on_ranks(2, refusal))


def fork():
    knobs, rate = STNCallback(every=2), LearningRateCallback()
    with mock.patch.dict(os.environ):
        small.fit(knobs, rate, strategy="ddp_fork", devices=2)
    return knobs.schedule, rate.schedule


def test_the_joined_schedule_comes_home_from_spawned_ranks():
    ((knobs, rate),) = on_ranks(1, fork)
    assert knobs == rate and {"lr_multiplier", "dropout/net.2"} <= set(rate.names)
