"""The noise budget of models whose loss is not a readable cross-entropy."""

import pytest
import small
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from processes import Reseed, on_ranks
from torch import nn
from torch.utils.data import DataLoader

from lightning_hypertune import FSDP2Strategy, STNCallback
from lightning_hypertune.knobs.likelihood import as_cross_entropies


class Regression(small.Net):
    """Its target is an exact function of the inputs, so noise on them can only hurt."""

    def __init__(self, rate=0.3, unit=1.0, **options):
        super().__init__(
            nn.Sequential(nn.Dropout(rate), nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1)), **options
        )
        self.unit = unit

    def loss(self, batch):
        return self.unit * (self.net(batch[0])[:, 0] - batch[0].sum(1) / 3).square().mean()


class ByHand(Regression):
    def __init__(self, rate):
        super().__init__(rate)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class ValidatedByRoot(Regression):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch).sqrt())


class Masked(Regression):
    def loss(self, batch):
        logits = F.pad(self.net(batch[0]), (0, 1))
        return (
            F.cross_entropy(logits, (batch[0].sum(1) > 0).long(), reduction="none") * (batch[1] > 0)
        ).mean()


def strain(model, **options):
    small.fit(tuner := STNCallback("dropout/*", lr=0.0, every=2), model=model, **options)
    assert not tuner.skipped_rounds
    return tuner.state_dict()["loop"]["strain"]


def test_losses_are_put_in_units_of_the_usual_validation_loss():
    losses, quiet, real = torch.tensor([30.0, 20.0]), torch.tensor(4.0), torch.tensor(5.0)
    assert as_cross_entropies(losses, quiet, real, 40.0).tolist() == pytest.approx([0.3, 0.2, 0.25])
    assert as_cross_entropies(-losses, quiet, real, 40.0).isnan().all()
    assert as_cross_entropies(losses, -quiet, -real, 40.0).isnan().all()


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (Regression, dict),
        (ByHand, dict),
        (ValidatedByRoot, dict),
        (Masked, dict),
        (Regression, lambda: {"accumulate_grad_batches": 2, "max_epochs": 20}),
        (
            Regression,
            lambda: {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64.0))},
        ),
    ],
)
def test_dropout_alone_has_a_cost(model, options):
    none, heavy = (strain(lambda rate=rate: model(rate), **options()) for rate in (0.0, 0.6))
    assert none["validation"] > 0 and none["cost"] == pytest.approx(0, abs=1e-3) and heavy["cost"] > 0.02


def test_the_unit_of_the_loss_does_not_matter():
    first, second = (strain(lambda unit=unit: Regression(unit=unit)) for unit in (1.0, 1024.0))
    assert first["cost"] > 0 and first == pytest.approx(second, rel=1e-3)


def test_noise_that_only_hurts_is_kept_low():
    data = DataLoader(small.dataset(0, 128), 16, shuffle=True), DataLoader(small.dataset(1, 128), 16)
    small.fit(tuner := STNCallback("dropout/*"), model=lambda: Regression(0.0), data=data, max_epochs=60)
    assert torch.tensor(tuner.schedule.columns["dropout/net.0"]).mean() < 0.04


def test_it_resumes_exactly(tmp_path):
    options = {"model": Regression, "data": small.loaders(shuffle=False)}
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    unbroken = small.fit(STNCallback(every=2), Reseed(), saver, enable_checkpointing=True, **options)
    resumed = small.fit(STNCallback(every=2), Reseed(), ckpt_path=tmp_path / "epoch=4.ckpt", **options)
    assert small.same_weights(resumed, unbroken)


def on_two(sharded):
    return strain(Regression, strategy=FSDP2Strategy(least_block=100) if sharded else "ddp", devices=2)


@pytest.mark.parametrize("sharded", [False, True])
def test_ranks_agree_on_the_cost(sharded):
    first, second = on_ranks(2, on_two, sharded)
    assert first == second and first["cost"] > 0.02
