"""Tuning on two real processes over gloo, under DDP and FSDP2."""

import contextlib
import io

import parallel
import pytest
import small
import torch
from parallel import STRATEGIES, Net, assert_equal, fit, weights, whole
from processes import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import BatchSampler, DataLoader, SubsetRandomSampler

from lightning_hypertune import ImplicitCallback, ScheduleReplay, STNCallback
from lightning_hypertune.callbacks import swap
from lightning_hypertune.stn import response
from lightning_hypertune.stn.estimator import Estimator


def tune_without_noise(strategy, large):
    # In float32, rounding alone comes to about 1e-5.
    torch.set_default_dtype(torch.float64)
    seen, real = [], Estimator.round
    Estimator.round = lambda *args: seen.append(real(*args)) or seen[-1]
    # A budget that thins the middle layer.
    response._BUDGET = 2**16
    swap.LARGE = 0 if large else swap.LARGE
    tuner = STNCallback(["weight_decay", "label_smoothing"], every=1, start={"label_smoothing": 0.05})
    fit(strategy, tuner, model=lambda: Net(0.0, 131), max_epochs=3)
    strides = [layer["stride"] for layer in tuner.state_dict()["loop"]["estimator"]["response"].values()]
    assert max(strides) > 1
    return torch.tensor(seen)


@pytest.mark.parametrize(("strategy", "large"), [("ddp", False), ("fsdp", False), ("fsdp", True)])
def test_two_ranks_give_the_hypergradient_of_one_rank_on_the_joined_batch(strategy, large):
    (alone,) = on_ranks(1, tune_without_noise, "auto", False)
    first, second = on_ranks(2, tune_without_noise, strategy, large)
    assert_equal(first, second)
    assert len(alone) == 11 and alone[1:].ne(0).all()
    # Hypergradients are small numbers, so the bound is relative to each knob's largest.
    assert ((first - alone).abs() / alone.abs().amax(0)).max() < 1e-7


def tune(strategy, options, trainer_options):
    tuner = STNCallback(every=2, **options)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        trainer = fit(strategy, tuner, **trainer_options)
    layers = tuner.state_dict()["loop"]["estimator"]["response"]
    held = response.piece(layers["net.3.weight"]["directions"]).shape[1]
    assert tuner.rounds == 9 and len(set(tuner.schedule.columns["dropout/net.2"])) > 2
    shared = {"weights": weights(trainer), "response": whole(layers), "values": dict(tuner.schedule.columns)}
    return shared, held, printed.getvalue()


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("options", "trainer_options"),
    [
        ({}, {"num_sanity_val_steps": 1}),
        ({"holdout": 0.25, "method": "stn"}, {"precision": "bf16-mixed", "max_epochs": -1, "max_steps": 20}),
    ],
    ids=["fp32", "bf16, uncentred, holdout"],
)
def test_ranks_hold_the_same_state_and_only_the_first_prints(strategy, options, trainer_options):
    if "holdout" in options:
        trainer_options = trainer_options | {"data": small.loaders()[:1]}
    shared, rows, printed = zip(*on_ranks(2, tune, strategy, options, trainer_options), strict=True)
    assert_equal(*shared)
    assert rows == ((17, 16) if strategy == "fsdp" else (33, 33))
    assert "Validation loss:" in printed[0] and not printed[1]


class Demanding(Net):
    """It shards itself, accumulates without communication, recomputes a block and keeps a teacher."""

    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(33))
        self.teacher = nn.Linear(8, 3).requires_grad_(False)

    def configure_model(self):
        mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("replicate", "shard"))
        for layer in (self.net[0], self.net[4], self.net, self.teacher):
            fully_shard(layer, mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float64))

    def on_train_start(self):
        self.net.reshard()
        self.net[0].weight.register_post_accumulate_grad_hook(lambda weight: CALLS.append(self.global_step))

    def training_step(self, batch, batch_idx):
        self.net.set_requires_gradient_sync(batch_idx % 2 == 1)
        self.teacher.weight.data.mul_(0.9)
        return torch.utils.checkpoint.checkpoint(self.loss, batch, use_reentrant=False)


CALLS = []


class Tied(small.Net):
    """It has a weight of its own, two children that share one, and a step that optimizes by hand."""

    def __init__(self):
        super().__init__(nn.Linear(8, 8))
        self.again, self.offset = nn.Linear(8, 8), nn.Parameter(torch.zeros(8))
        self.again.weight = self.net.weight
        self.automatic_optimization = False

    def forward(self, inputs):
        return self.again(nn.functional.dropout(self.net(inputs), 0.1, self.training)) + self.offset

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        self.optimizers().step()
        self.optimizers().zero_grad()


def stay_intact(strategy, model, options):
    tuner, results = STNCallback(lr=0.0, every=2), []
    for callbacks in ([], [tuner]):
        CALLS.clear()
        trainer = fit(strategy, *callbacks, model=model, max_epochs=3, **options)
        state = whole(trainer.optimizers[0].state_dict()["state"])
        results.append([weights(trainer), state, torch.get_rng_state(), list(CALLS)])
    assert_equal(*results)
    assert tuner.rounds > 2 and not tuner.skipped_rounds


@pytest.mark.parametrize(
    ("strategy", "model", "options"),
    [
        ("ddp", Net, {}),
        ("fsdp", Net, {"gradient_clip_val": 0.1}),
        ("fsdp", Tied, {}),
        ("fsdp", Demanding, {"accumulate_grad_batches": 2}),
    ],
)
def test_the_run_stays_intact(strategy, model, options):
    on_ranks(2, stay_intact, strategy, model, options)


def replay(strategy):
    tuner = STNCallback(every=2, add="dropout")
    tuned = weights(fit(strategy, tuner))
    assert_equal(weights(fit(strategy, ScheduleReplay(tuner.schedule))), tuned)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_replay_gives_the_tuned_weights(strategy):
    on_ranks(2, replay, strategy)


def examples_tuned_on():
    class Noting(Net):
        def validation_step(self, batch, batch_idx):
            if self.in_side_pass() and self.global_step:
                NOTED.update(batch[0][:, 0].tolist())
            return self.loss(batch)

    data, seen = small.dataset(1, 16), {}
    loaders = {
        "in order": DataLoader(data, 4),
        "shuffled": DataLoader(data, 4, shuffle=True),
        "subset": DataLoader(data, 4, sampler=SubsetRandomSampler(range(16))),
        "whole batches": DataLoader(data, None, sampler=BatchSampler(range(16), 4, False)),
        "own shares": DataLoader(data, 4, sampler=range(parallel.rank(), 16, 2)),
        "list": list(DataLoader(data, 4)),
    }
    for name, loader in loaders.items():
        NOTED.clear()
        fit("ddp", STNCallback(every=1, val_loader=loader), model=Noting, max_steps=5)
        seen[name] = NOTED & set(data.tensors[0][:, 0].tolist())
    return seen


NOTED = set()


def test_each_rank_tunes_on_its_own_share_of_the_validation_data():
    first, second = on_ranks(2, examples_tuned_on)
    for name in first:
        assert len(first[name]) == len(second[name]) == 8 and not first[name] & second[name], name


def tune_implicitly():
    tuner = ImplicitCallback(every=4)
    fit("ddp", tuner, max_epochs=3)
    assert tuner.rounds == 3
    return tuner.values


def test_implicit_differentiation_agrees_on_both_ranks():
    first, second = on_ranks(2, tune_implicitly)
    assert first == second and first["dropout/net.2"] != 0.2


def tune_on_gpus(strategy):
    torch.cuda.set_device(parallel.rank())
    tuner = STNCallback(every=2)
    trainer = fit(strategy, tuner, accelerator="cuda", precision="bf16-mixed")
    assert tuner.rounds == 9
    return tuner.values, {name: weight.cpu() for name, weight in weights(trainer).items()}


@pytest.mark.gpus(1)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_strategy_tunes_over_nccl(strategy):
    ((values, _),) = on_ranks(1, tune_on_gpus, strategy, backend="nccl")
    assert values["dropout/net.2"] != 0.2


@pytest.mark.gpus(2)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_gpus_agree(strategy):
    assert_equal(*on_ranks(2, tune_on_gpus, strategy, backend="nccl"))


def tune_on_loaders_of_unequal_length():
    tuner, size = STNCallback(every=2), 32 + 128 * parallel.rank()
    data = DataLoader(small.dataset(parallel.rank(), size), 8), parallel.loaders()[1]
    options = {"use_distributed_sampler": False, "check_val_every_n_epoch": None, "val_check_interval": 20}
    fit("ddp", tuner, data=data, max_epochs=-1, max_steps=40, **options)
    return dict(tuner.schedule.columns)


def test_ranks_that_count_epochs_differently_keep_the_same_values():
    first, second = on_ranks(2, tune_on_loaders_of_unequal_length)
    assert first == second and len(set(first["dropout/net.2"])) > 5
