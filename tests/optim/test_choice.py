"""`optimizer=` on the command line, and what carries over from a model's own optimizer."""

import json
import pickle
from pathlib import Path

import lightning as L
import pytest
import small
import torch
from hydra import compose, initialize_config_module
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import OmegaConf
from processes import Reseed
from test_cli import hypertune, result  # noqa: F401
from torch.optim import lr_scheduler

from lightning_hypertune import SetupError
from lightning_hypertune.configuration import ConfigError
from lightning_hypertune.examples import regression_episodes
from lightning_hypertune.optim import Controller
from lightning_hypertune.optimizer_choice import choose_optimizer

CHOICES = sorted(path.stem for path in Path(__file__).parents[2].glob("conf/optimizer/*.yaml"))
SCHEDULERS = {
    "cosine": lambda o: {
        "scheduler": lr_scheduler.CosineAnnealingLR(o, 12, eta_min=1e-4),
        "interval": "step",
    },
    "cycle": lambda o: {"scheduler": lr_scheduler.OneCycleLR(o, [0.01, 0.001], 12), "interval": "step"},
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, "max", patience=0, threshold=10),
}


class Authored(L.LightningModule):
    """Its second group has a tenth of the rate, and no decay."""

    training_step, validation_step, loss = small.Net.training_step, small.Net.validation_step, small.Net.loss

    def __init__(self, scheduler):
        super().__init__()
        self.net, self.scheduler, self.rates = small.Net().net, scheduler, []

    def configure_optimizers(self):
        spared = {"params": self.net[3].parameters(), "lr": 0.001, "weight_decay": 0.0}
        optimizer = torch.optim.AdamW([{"params": self.net[0].parameters()}, spared], 0.01, weight_decay=0.1)
        return {
            "optimizer": optimizer,
            "lr_scheduler": SCHEDULERS[self.scheduler](optimizer),
            "monitor": "val_loss",
        }

    def on_train_batch_start(self, *args):
        self.rates.append([group["lr"] for group in self.trainer.optimizers[0].param_groups])


def options_of(choice):
    with initialize_config_module("lightning_hypertune.conf", version_base="1.3"):
        return OmegaConf.to_container(compose("config", [f"optimizer={choice}"]).optimizer)


def fit(options, scheduler="cosine", *callbacks, **trainer_options):
    def model():
        choose_optimizer(made := Authored(scheduler), options)
        return pickle.loads(pickle.dumps(made))

    data = small.loaders(shuffle=False)
    return small.fit(Reseed(), *callbacks, model=model, data=data, **{"max_epochs": 3} | trainer_options)


def rates(trainer):
    return torch.tensor(trainer.lightning_module.rates)


def decays(trainer):
    return [group["weight_decay"] for group in trainer.optimizers[0].param_groups]


@pytest.mark.parametrize("choice", CHOICES)
def test_each_choice_trains_an_unedited_model_and_resumes(choice, tmp_path):
    options = (
        options_of(choice) | {"group_rates": False} if choice in ("prodigy", "dadapt") else options_of(choice)
    )
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    shared = {"max_epochs": 2, "default_root_dir": tmp_path}
    unbroken = fit(options, "cycle", saver, enable_checkpointing=True, **shared)
    resumed = fit(options, "cycle", ckpt_path=tmp_path / "epoch=0.ckpt", **shared)
    assert type(unbroken.optimizers[0]).__name__ == (options["_target_"] or "AdamW").rpartition(".")[2]
    assert torch.equal(rates(resumed), rates(unbroken)[4:])
    # The convex form's rollouts start short again, since batches are not saved.
    assert small.same_weights(resumed, unbroken) or choice == "convex_gpc"


def test_a_warm_up_that_is_stepped_by_hand_peaks_at_the_chosen_rate():
    class Manual(Authored):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.01)
            return [optimizer], [lr_scheduler.LinearLR(optimizer, 0.01, total_iters=10)]

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()
            self.lr_schedulers().step()

    def model():
        choose_optimizer(made := Manual(None), options_of("dog"))
        made.automatic_optimization = False
        return made

    assert rates(small.fit(model=model, max_epochs=3)).max() == pytest.approx(1)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_groups_and_the_schedule_carry_over(scheduler):
    own = rates(fit({"_target_": None}, scheduler))
    assert own[-1, 0] < 0.2 * own.max()
    with pytest.warns(UserWarning, match="weight decay of 0.1 is left out"):
        trainer = fit({"_target_": "lightning_hypertune.optim.DoG"}, scheduler)
    torch.testing.assert_close(rates(trainer), own / own.max())
    assert decays(trainer) == [0, 0]
    torch.testing.assert_close(rates(fit({"_target_": "lightning_hypertune.optim.Mechanic"}, scheduler)), own)


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda o: lr_scheduler.CyclicLR(o, 1e-4, 1e-2, step_size_up=5),
        lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.01 * min((step + 1) ** -0.5, (step + 1) / 8)),
    ],
)
def test_the_peak_of_a_schedule_is_a_rate_of_one_wherever_it_lies(scheduler, monkeypatch):
    monkeypatch.setitem(SCHEDULERS, "odd", lambda o: {"scheduler": scheduler(o), "interval": "step"})
    own = rates(fit({"_target_": None}, "odd"))[:, 0]
    followed = rates(fit({"_target_": "lightning_hypertune.optim.DoG", "weight_decay": 0.0}, "odd"))[:, 0]
    torch.testing.assert_close(followed, own / own.max())


def test_decay_carries_over_where_it_means_the_same_and_schedule_free_has_no_schedule():
    trainer = fit(options_of("schedule_free"))
    assert decays(trainer) == [0.1, 0] and rates(trainer).unique().tolist() == pytest.approx([2.5e-4, 2.5e-3])
    assert decays(fit(options_of("cocob") | {"weight_decay": 1e-4}, max_epochs=1)) == [1e-4, 0]


@pytest.mark.parametrize(
    ("choice", "changes", "message"),
    [
        ("prodigy", {}, "optimizer.group_rates=false"),
        ("dog", {"rate": 1}, "It takes: params, lr"),
        ("dog", {"schedule": "no"}, "true or false"),
        ("mechanic", {"schedule": False}, "does not apply"),
        ("gpc", {"frozen": True, "file": "missing.pt"}, "needs a learned controller"),
    ],
)
def test_mistakes_are_refused(choice, changes, message):
    with pytest.raises((ConfigError, SetupError), match=message):
        fit(options_of(choice) | changes)


def test_runs_are_episodes_and_a_frozen_controller_is_reused(hypertune):  # noqa: F811
    quick = ["optimizer=gpc", "tuner=none", "trainer.max_epochs=1", "optimizer.controller.lr=0.03"]
    first = hypertune(*quick)
    path = first / "controller.pt"
    hypertune(*quick, "seed=1", f"optimizer.file={path}", folder="second")
    assert Controller.load(path).updates == 2 * 15
    learned = path.read_bytes()
    with pytest.warns(UserWarning, match="keeps its own settings"):
        frozen = hypertune(*quick[:-1], f"optimizer.file={path}", "optimizer.frozen=true", folder="frozen")
    assert path.read_bytes() == learned and result(frozen)["val_loss"] < result(first)["val_loss"]


def test_meta_regret_falls_on_the_regression_episodes(tmp_path):
    results = regression_episodes.main(
        ["--out", str(tmp_path), "--episodes", "32", "--steps", "12", "--size", "2"]
    )
    assert json.loads((tmp_path / "regression_episodes.json").read_text()) == results
    assert (tmp_path / "regression_episodes.png").stat().st_size
    for name in ("ConvexGPC, matrix gains", "GPC, matrix gains"):
        assert results[f"average regret after 32, {name}"] < results[f"average regret after 8, {name}"]
    assert results["last cost, GPC, matrix gains"] < results["last cost, gradient descent"]
