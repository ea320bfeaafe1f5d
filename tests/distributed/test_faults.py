"""A fault on one rank leaves no other waiting, and what cannot work is refused by all."""

import warnings

import lightning as L
import parallel
import pytest
import small
import torch
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import ModelParallelStrategy
from parallel import STRATEGIES, Net, assert_equal, fit, weights
from processes import on_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.utils.data import DataLoader

from lightning_hypertune import ImplicitCallback, SetupError, STNCallback
from lightning_hypertune.fsdp import FSDP2Strategy


class Faulty(Net):
    """On rank 1, the side passes of steps 4 to 14 each go wrong in another way."""

    def __init__(self):
        super().__init__()
        self.net[4].register_forward_hook(self.between_layers)

    def at(self, step):
        return self.in_side_pass() and (self.global_rank, self.global_step) == (1, step)

    def between_layers(self, layer, args, output):
        if self.at(4):
            raise MemoryError("in the forward pass")
        if self.at(6):
            output.register_hook(lambda gradient: 1 / 0)
        if self.at(8) and self.training:
            raise ValueError("in a training pass")

    def loss(self, batch):
        loss = super().loss(batch)
        # A collective of the user's own, which one rank skips or gives another size.
        if not self.at(10):
            self.all_gather(torch.zeros(2 if self.at(12) else 1))
        return loss * (torch.nan if self.at(14) and not self.training else 1.0)


class Noting(Logger):
    """Unlike Lightning's loggers, it records on every rank."""

    name, version = "noting", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows += [(step, name, value) for name, value in metrics.items() if name.startswith("hypertune")]


def survive(strategy):
    tuner, logger = STNCallback(every=2), Noting()
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit(strategy, tuner, model=Faulty, logger=logger)
    assert (tuner.rounds, tuner.skipped_rounds) == (3, 6)
    assert tuner.schedule.steps == [0, 2, 16, 18, 20]
    for step, name, value in logger.rows:
        if name.startswith("hypertune/"):
            assert value == tuner.schedule.at(step)[name.removeprefix("hypertune/")]

    still = fit(strategy, STNCallback(every=2, lr=0.0), model=Faulty)
    assert_equal(weights(still), weights(fit(strategy, model=Faulty)))
    return logger.rows, " ".join(str(each.message) for each in caught if "a pass raised" in str(each.message))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_fault_on_one_rank_costs_both_the_round_and_nothing_else(strategy):
    (rows, warned), (other_rows, other_warned) = on_ranks(2, survive, strategy)
    assert rows == other_rows and {step for step, _, _ in rows} == {0, 2, 16, 18, 20}
    for cause in ("rank 1 raised MemoryError", "ZeroDivisionError", "in a training pass", "out of step"):
        assert cause in warned
    assert not other_warned


def refusals(strategy, cases):
    """The error of each case. Since all run in one pair of processes, none may leave a rank behind."""
    errors = {}
    for name, (make_tuner, options) in cases().items():
        with pytest.raises((SetupError, OSError)) as caught:
            options = dict(options)
            fit(options.pop("strategy", strategy), make_tuner(), **options)
        errors[name] = str(caught.value)
    return errors


def one_sided():
    second = parallel.rank() == 1

    class Broken(Net):
        def training_step(self, batch, batch_idx):
            if second:
                raise OSError("no such image")
            return self.loss(batch)

    return {
        "no such image": (STNCallback, {"model": Broken}),
        "is empty": (
            lambda: STNCallback(val_loader=DataLoader(small.dataset(1, 0 if second else 16), 8)),
            {},
        ),
        "matches no usable knob": (lambda: STNCallback(exclude="absent" if second else ()), {}),
        "one side empty": (lambda: STNCallback(holdout=0.001 if second else 0.25), {"data": small.loaders()}),
        "another start or range on rank 1": (STNCallback, {"model": lambda: Net(0.3 if second else 0.2)}),
    }


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_error_at_the_start_of_one_rank_stops_both_and_names_its_cause(strategy):
    for errors in on_ranks(2, refusals, strategy, one_sided):
        for cause, message in errors.items():
            assert cause in message


def unsupported():
    class ByColumns(small.Net):
        def configure_model(self):
            fully_shard(self.net, shard_placement_fn=lambda weight: Shard(weight.dim() - 1))

    class Partly(small.Net):
        def configure_model(self):
            fully_shard(self.net[0])

    def with_scalar():
        model = Net()
        model.temperature = nn.Parameter(torch.ones(()))
        return model

    return {
        "data_parallel_size=2 and tensor_parallel_size=1": (
            STNCallback,
            {"strategy": ModelParallelStrategy()},
        ),
        "net.0.weight is not sharded by rows": (STNCallback, {"model": ByColumns}),
        "net.3.weight is not sharded by rows": (STNCallback, {"model": Partly}),
        "temperature has no rows": (STNCallback, {"model": with_scalar}),
        "paper=True needs forward-mode": (lambda: STNCallback(paper=True), {}),
        "l1 needs whole weights": (lambda: STNCallback(add="l1"), {}),
        "jacobian needs whole weights": (lambda: STNCallback(add="jacobian"), {}),
        "ImplicitCallback cannot start": (ImplicitCallback, {}),
    }


def test_what_fsdp_cannot_do_is_refused_with_a_strategy_that_can():
    for errors in on_ranks(2, refusals, "fsdp", unsupported):
        for cause, message in errors.items():
            assert cause in message and ("strategy='ddp'" in message or "FSDP2Strategy()" in message)


def reach_past_a_layer():
    class Reaching(small.Net):
        def loss(self, batch):
            return nn.functional.linear(batch[0], self.net[0].weight).sum()

    with pytest.raises(RuntimeError, match=r"outside the forward\(\) of the layer"):
        fit("fsdp", model=Reaching)


def test_a_step_that_uses_a_sharded_weight_directly_gets_the_remedy():
    on_ranks(2, reach_past_a_layer)


def mask_on_one_rank():
    class Masking(Net):
        def loss(self, batch):
            logits = torch.cat(
                [self.net(batch[0]), torch.full((len(batch[0]), 1), -1e9 * self.global_rank)], 1
            )
            return nn.functional.cross_entropy(logits, batch[1])

    tuner = STNCallback()
    fit("ddp", tuner, model=Masking, max_epochs=1)
    return tuner.values, tuner.skipped


def test_a_knob_that_one_rank_cannot_offer_is_skipped_by_both():
    (values, skipped), (other_values, _) = on_ranks(2, mask_on_one_rank)
    assert values == other_values and set(values) == {"dropout/net.2", "weight_decay"}
    assert skipped["label_smoothing"] == "not every rank has it"


def test_a_strategy_of_another_kind_is_refused_with_those_that_work():
    class Custom(L.pytorch.strategies.Strategy):
        """Stands for FSDPStrategy, DeepSpeed and XLA, which need hardware of their own."""

        root_device, is_global_zero = torch.device("cpu"), True
        model_to_device = barrier = lambda self, *args: None
        reduce = all_gather = broadcast = lambda self, value, *args, **kwargs: value

    with pytest.raises(SetupError, match=r"Custom.*strategy='ddp', or lightning_hypertune.FSDP2Strategy\(\)"):
        small.fit(STNCallback(), strategy=Custom())


def test_a_bad_block_size():
    with pytest.raises(SetupError, match="least_block=0"):
        FSDP2Strategy(least_block=0)
