"""The optimizers under a Trainer that has been told nothing about them."""

import copy

import lightning as L
import pytest
import pytorch_lightning
import pytorch_optimizer
import small
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from problems import MAKERS, flat
from processes import Reseed, on_ranks
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from lightning_hypertune import FSDP2Strategy, OptimizerSupport, SetupError, STNCallback, optim
from lightning_hypertune.knobs.decay import WeightDecay

REPLAYING = {
    "replay": lambda params: optim.GPC(params, 0.01, replay=True),
    "convex": lambda params: optim.ConvexGPC(params, 0.05),
}
ALL = MAKERS | REPLAYING | {"foreign": lambda params: pytorch_optimizer.ScheduleFreeAdamW(params, 0.05)}


class Net(small.Net):
    def __init__(self, name, norm=nn.BatchNorm1d):
        super().__init__(nn.Sequential(nn.Linear(8, 8), norm(8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 3)))
        self.make_optimizer = ALL[name]
        self.passes = 0

    def training_step(self, batch, batch_idx):
        self.passes += 1
        self.log("passes", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
        return self.loss(batch)


def fit(name, *callbacks, **options):
    callbacks += (OptimizerSupport(),) * (name == "foreign")
    defaults = {"model": lambda: Net(name), "data": small.loaders(shuffle=False), "max_epochs": 3}
    return small.fit(Reseed(), *callbacks, **defaults | options)


def by_hand(name, steps, accumulate=1):
    """The model after so many optimizer steps of a plain loop, with its average in place."""
    torch.manual_seed(0)
    model, batches = Net(name), list(small.loaders(shuffle=False)[0]) * steps
    torch.manual_seed(0)
    optimizer = model.configure_optimizers()
    for step in range(steps):
        optimizer.zero_grad()
        for batch in batches[step * accumulate : (step + 1) * accumulate]:
            torch.manual_seed(10 * step)
            (model.loss(batch) / accumulate).backward()
        optimizer.step()
    iterate = flat(model)
    optimizer.eval()
    assert not torch.equal(flat(model), iterate)
    return model


class Scores(L.Callback):
    def __init__(self):
        self.at = {}

    def on_validation_end(self, trainer, module):
        self.at[trainer.global_step] = trainer.callback_metrics["val_loss"].item()


@pytest.mark.parametrize("name", ["dog", "ldog", "schedule_free", "foreign"])
def test_validation_and_checkpoints_have_the_average_and_training_goes_on_exactly(name, tmp_path):
    scores = Scores()
    savers = [
        ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1),
        ModelCheckpoint(
            tmp_path, "bare-{step}", every_n_train_steps=5, save_top_k=-1, save_weights_only=True
        ),
    ]
    options = {"val_check_interval": 2, "num_sanity_val_steps": 1}
    unbroken = fit(name, scores, *savers, enable_checkpointing=True, **options)
    for steps, weights in (
        (12, unbroken.lightning_module.state_dict()),
        (6, torch.load(tmp_path / "step=6.ckpt", weights_only=True)["state_dict"]),
        (5, torch.load(tmp_path / "bare-step=5.ckpt", weights_only=True)["state_dict"]),
    ):
        torch.testing.assert_close(weights, by_hand(name, steps).state_dict(), rtol=0, atol=0)

    reloaded = Net.load_from_checkpoint(tmp_path / "step=6.ckpt", name=name)
    (score,) = L.Trainer(**small.QUIET).validate(reloaded, small.loaders()[1], verbose=False)
    assert score["val_loss"] == scores.at[6]
    for step in (8, 12):
        assert small.same_weights(fit(name, ckpt_path=tmp_path / f"step={step}.ckpt", **options), unbroken)


def test_a_resume_that_accumulates_takes_every_gradient_at_the_iterate(tmp_path):
    fit("dog", accumulate_grad_batches=2, max_epochs=2).save_checkpoint(tmp_path / "end.ckpt")
    resumed = fit("dog", accumulate_grad_batches=2, ckpt_path=tmp_path / "end.ckpt")
    assert torch.equal(flat(resumed.lightning_module), flat(by_hand("dog", 6, accumulate=2)))


def test_an_optimizer_made_before_the_fit_and_the_other_package():
    class Other(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.inner = Net("dog")
            self.made = self.inner.configure_optimizers()

        def training_step(self, batch):
            torch.manual_seed(10 * self.made.param_groups[0].get("step", 0))
            return self.inner.loss(batch)

        def configure_optimizers(self):
            return self.made

    torch.manual_seed(0)
    model = Other()
    for steps in (4, 8):
        pytorch_lightning.Trainer(max_epochs=1, **small.QUIET).fit(model, small.loaders(shuffle=False)[0])
        assert torch.equal(flat(model), flat(by_hand("dog", steps)))


def test_other_trainers_get_no_callback_and_this_one_is_left_clean():
    assert not small.fit(max_epochs=1).callbacks
    trainer = fit("dog", max_epochs=1)
    assert "save_checkpoint" not in vars(trainer) and "on_validation_end" not in vars(trainer.strategy)


@pytest.mark.parametrize("name", ["samuel", *REPLAYING])
def test_extra_passes_leave_no_trace(name):
    trainer = fit(name, precision="bf16-mixed")
    model = trainer.lightning_module
    assert model.passes == model.net[1].num_batches_tracked == trainer.global_step == 12
    assert trainer.callback_metrics["passes"] == 4
    optimizer = copy.deepcopy(trainer.optimizers[0])
    assert optimizer.log_weights.std(0).all() if name == "samuel" else optimizer.controller.matrix.any()
    with pytest.raises(SetupError, match="gradients are accumulated"):
        fit(name, accumulate_grad_batches=2)


@pytest.mark.parametrize("name", [*MAKERS, *REPLAYING])
def test_a_tuner_of_regularisation_can_be_added(name):
    tuner = STNCallback(every=2)
    trainer = fit(name, tuner, max_epochs=2)
    assert flat(trainer.lightning_module).isfinite().all()
    assert len(set(tuner.schedule.columns["dropout/net.3"])) > 1
    assert trainer.optimizers[0].param_groups[0]["weight_decay"] == tuner.values["weight_decay"]


@pytest.mark.parametrize("name", ["dog", "cocob", "mechanic", "prodigy", "dadapt", "schedule_free", "gpc"])
def test_weight_decay_amounts_to_the_right_gradient(name):
    weight = nn.Parameter(torch.ones(2, 2))
    optimizer = MAKERS[name]([weight])
    optimizer.param_groups[0]["weight_decay"] = 1e-3
    for gradient in [5.0, -5.0] * 15:
        weight.grad = torch.full_like(weight, gradient)
        optimizer.step()
    stand_in = nn.Parameter(torch.ones(2, 2))
    stand_in.grad = torch.zeros(2, 2)
    decay = WeightDecay(optimizer)
    decay.add_gradient({id(weight): stand_in})
    # Decoupled decay balances a step that was divided by the gradient's size.
    size = 1 if name in ("dog", "cocob", "gpc") else 5
    assert stand_in.grad[0, 0] == pytest.approx(1e-3 * size, rel=0.05)
    assert decay.find(1000)[0][0].scale.high >= 0.1


def fits_on_ranks(folder):
    ends = {}
    for name, strategy in [("samuel", "ddp"), ("gpc", "ddp"), ("ldog", "ddp"), *SHARDED]:

        def run(*callbacks, name=name, strategy=strategy, **options):
            trainer = fit(
                name,
                *callbacks,
                model=lambda: Net(name, nn.Identity),
                strategy="ddp"
                if strategy == "ddp"
                else FSDP2Strategy(save_distributed_checkpoint=strategy == "shards"),
                **{"devices": 2, "max_epochs": 2, "use_distributed_sampler": name == "samuel"} | options,
            )
            weights = tree_map_only(DTensor, DTensor.full_tensor, list(trainer.lightning_module.parameters()))
            return torch.cat([weight.detach().flatten() for weight in weights])

        saver = ModelCheckpoint(folder / name / strategy, "{epoch}", save_top_k=-1)
        ends[name, strategy] = run(saver, enable_checkpointing=True)
        if name != "samuel":  # Its sampler shuffles.
            assert torch.equal(run(ckpt_path=f"{saver.dirpath}/epoch=0.ckpt"), ends[name, strategy]), name
    with pytest.raises(SetupError, match="sharded"):
        fit("prodigy", strategy=FSDP2Strategy(), devices=2)
    return ends


SHARDED = [("dog", "shards"), ("ldog", "fsdp"), ("cocob", "fsdp")]


def test_ranks_agree_and_resume_and_sharding_changes_nothing(tmp_path):
    first, second = on_ranks(2, fits_on_ranks, tmp_path)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first["ldog", "fsdp"], first["ldog", "ddp"], rtol=0, atol=1e-5)
