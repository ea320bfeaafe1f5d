"""ImplicitCallback under DDP, on two real processes."""

import lightning as L
import pytest
import small
import torch
import torch.nn.functional as F
from processes import on_ranks
from torch import nn
from torch.utils.data import DataLoader

from lightning_hypertune import FSDP2Strategy, ImplicitCallback, SetupError, TensorKnob


class Weighted(small.Net):
    """Each rank takes its own part of every batch. If `faulty`, one fails in the middle of a solve."""

    def __init__(self, faulty):
        super().__init__(
            nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 3)), torch.optim.SGD, weight_decay=0.01
        )
        self.register_buffer("shares", torch.full((16,), 0.5))
        self.faulty = faulty

    def losses(self, batch):
        logits, calls = self.net(batch[0]), []

        def fail(gradient):
            calls.append(gradient)
            if len(calls) > 3:
                raise MemoryError

        if self.faulty and logits.requires_grad and (self.global_rank, self.global_step) == (1, 3):
            logits.register_hook(fail)
        return F.cross_entropy(logits, batch[1], reduction="none")

    def mine(self, losses):
        return losses[self.global_rank :: self.trainer.world_size].mean()

    def training_step(self, batch, batch_idx):
        return self.mine(self.shares * self.losses(batch))

    def validation_step(self, batch, batch_idx):
        return self.mine(self.losses(batch))


def tune(method, faulty=False, **options):
    L.seed_everything(0, verbose=False)
    model = Weighted(faulty)
    tuner = ImplicitCallback(
        ["weight_decay", TensorKnob(model, "shares", range=(0, 1))], method=method, every=1
    )
    data = [DataLoader([small.dataset(seed, 16).tensors], batch_size=None) for seed in (0, 1)]
    small.fit(
        tuner,
        model=lambda: model,
        data=data,
        max_epochs=6,
        precision="64-true",
        use_distributed_sampler=False,
        **options,
    )
    return model.shares, torch.tensor(tuner.schedule.columns["weight_decay"]), tuner.skipped_rounds


def on_a_rank():
    results = {method: tune(method, strategy="ddp", devices=2) for method in ("cg", "unrolled")}
    with pytest.raises(SetupError, match="ddp"):
        small.fit(ImplicitCallback(), strategy=FSDP2Strategy(), devices=2)
    return results, tune("cg", faulty=True, strategy="ddp", devices=2)


def test_two_ranks_tune_as_one_does_on_the_joined_batch_and_skip_a_fault_together():
    (first, faulted), (second, also_faulted) = on_ranks(2, on_a_rank)
    torch.testing.assert_close((first, faulted), (second, also_faulted), rtol=0, atol=0)
    assert faulted[2] == 1
    for method, result in first.items():
        assert result[0].std() > 0
        torch.testing.assert_close(result, tune(method), rtol=1e-5, atol=1e-8)
