"""`LearningRateCallback` through a real Trainer."""

from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.precision import MixedPrecision
from small import QUIET, Net, dataset, fit, loaders, same_weights
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, OneCycleLR, ReduceLROnPlateau
from torch.utils.data import DataLoader

from lightning_hypertune import LearningRateCallback, Schedule, ScheduleReplay, SetupError, STNCallback

pytestmark = pytest.mark.filterwarnings("ignore:.*too short to find a rate")
METHODS = {"hypergradient": "lr_multiplier", "mechanic": "displacement_scale"}
each_method = pytest.mark.parametrize("method", METHODS)


def longer(size=640):
    return DataLoader(dataset(0, size), 16, shuffle=True), DataLoader(dataset(1, 320), 320)


def val_loss(trainer):
    return trainer.callback_metrics["val_loss"].item()


class Scheduled(Net):
    def __init__(self, scheduler, **options):
        super().__init__(**options)
        self.make_scheduler, self.rates = scheduler, []

    def training_step(self, batch, batch_idx):
        self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])
        return self.loss(batch)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        config = {"scheduler": self.make_scheduler(optimizer), "interval": "step", "monitor": "val_loss"}
        if isinstance(config["scheduler"], ReduceLROnPlateau):
            config["interval"] = "epoch"
        return {"optimizer": optimizer, "lr_scheduler": config}


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        optimizer.step()


@pytest.mark.parametrize(
    ("optimizer", "good"), [(Adam, 3e-3), (partial(SGD, momentum=0.9), 0.02), (SGD, 0.1)]
)
def test_poor_starts_lead_to_one_rate_and_a_good_loss(optimizer, good):
    run = partial(fit, data=longer(16 * 400), max_epochs=1)
    best, rates = val_loss(run(model=partial(Net, None, optimizer, lr=good))), []
    for lr in (good / 100, good * 10):
        tuner = LearningRateCallback()
        assert val_loss(run(tuner, model=partial(Net, None, optimizer, lr=lr))) < 1.08 * best
        rates.append(lr * tuner.schedule.at(200)["lr_multiplier"])
    assert val_loss(run(model=partial(Net, None, optimizer, lr=good / 100))) > 1.2 * best
    assert 1 / 10 < rates[0] / rates[1] < 10


def test_each_group_steps_by_its_own_rate_times_the_recorded_multiplier():
    class Groups(Net):
        def configure_optimizers(self):
            first, last = self.net[0], self.net[3]
            return SGD([{"params": first.parameters(), "lr": 0.01}, {"params": last.parameters()}], lr=0.1)

        def on_before_optimizer_step(self, optimizer):
            self.before = [(layer.weight.clone(), layer.weight.grad.clone()) for layer in self.net[::3]]

        def on_train_batch_end(self, *args):
            factor = tuner.schedule.at(self.global_step - 1)["lr_multiplier"]
            for layer, (old, gradient), lr in zip(self.net[::3], self.before, (0.01, 0.1), strict=True):
                torch.testing.assert_close(old - layer.weight, lr * factor * gradient, rtol=1e-6, atol=1e-15)

    tuner = LearningRateCallback()
    trainer = fit(tuner, model=Groups, precision="64-true")
    assert len(tuner.schedule) > 20
    assert [group["lr"] for group in trainer.optimizers[0].param_groups] == [0.01, 0.1]
    assert "step" not in vars(trainer.optimizers[0])


@pytest.mark.filterwarnings("error:.*(lr_scheduler|optimizer).step")
@each_method
@pytest.mark.parametrize(
    "scheduler",
    [
        partial(CosineAnnealingLR, T_max=40),
        partial(OneCycleLR, max_lr=0.01, total_steps=40),
        partial(ReduceLROnPlateau, patience=0, threshold=0.9),
    ],
)
def test_the_users_scheduler_runs_as_it_would_alone(method, scheduler):
    plain, tuned = (
        fit(*c, model=partial(Scheduled, scheduler)) for c in ([], [LearningRateCallback(method)])
    )
    assert tuned.lightning_module.rates == plain.lightning_module.rates
    assert len(set(plain.lightning_module.rates)) > 3 and not same_weights(plain, tuned)


def test_a_warm_up_is_not_cancelled():
    tuner = LearningRateCallback()
    model = partial(Scheduled, partial(LinearLR, start_factor=1e-3, total_iters=80), lr=1e-5)
    fit(tuner, model=model, data=longer(), max_epochs=10)
    factors = [tuner.schedule.at(step)["lr_multiplier"] for step in range(400)]
    assert max(factors[:80]) == 1 and max(factors) > 100


class WarmedByEpoch(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [LinearLR(optimizer, 0.01, total_iters=2)]


class WarmedByHand(Net):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.step(closure=closure)
        optimizer.param_groups[0]["lr"] = 1e-5 * min(1, (self.trainer.global_step + 1) / 82)


@pytest.mark.parametrize("model", [WarmedByEpoch, WarmedByHand])
def test_nor_is_a_warm_up_by_epoch_or_by_hand(model):
    fit(tuner := LearningRateCallback(), model=partial(model, lr=1e-5), data=longer(), max_epochs=6)
    factors = [tuner.schedule.at(step)["lr_multiplier"] for step in range(240)]
    assert max(factors[:80]) == 1 and max(factors) > 20


def test_the_rate_comes_back_when_a_finished_run_gets_more_epochs(tmp_path):
    run = partial(fit, model=partial(Net, lr=0.1), data=longer())
    run(LearningRateCallback(), max_epochs=5).save_checkpoint(tmp_path / "end.ckpt")
    run(tuner := LearningRateCallback(), max_epochs=12, ckpt_path=tmp_path / "end.ckpt")
    level, end, resumed = (tuner.schedule.at(step)["lr_multiplier"] for step in (100, 199, 210))
    assert end < level / 10 and level / 2 < resumed < 2 * level


@each_method
def test_bounds_hold_and_a_run_at_a_bound_says_so(method):
    tuner = LearningRateCallback(method, bounds=(0.5, 2))
    with pytest.warns(UserWarning, match="at its bound of 2"):
        fit(tuner, model=partial(Net, lr=1e-6), data=longer(), max_epochs=5)
    column = tuner.schedule.columns[METHODS[method]]
    assert (min(column), max(column)) == (0.5, 2)


@each_method
@pytest.mark.parametrize("knobs", [False, True])
@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}])
def test_a_saved_schedule_repeats_the_run(tmp_path, method, knobs, options):
    tuners = [STNCallback(every=2)] * knobs + [LearningRateCallback(method)]
    tuned = fit(*tuners, model=partial(Net, None, AdamW), max_epochs=20, **options)
    assert tuners[0].schedule == tuners[-1].schedule and tuners[0].values == tuners[-1].values
    assert tuners[0].schedule.names[-1] == METHODS[method] and len(tuners[0].values) == (4 if knobs else 1)
    assert not knobs or tuners[0].rounds > 5
    tuners[0].schedule.save(tmp_path / "schedule.csv")
    replayed = fit(ScheduleReplay(tmp_path), model=partial(Net, None, AdamW), max_epochs=20, **options)
    torch.testing.assert_close(
        *(t.lightning_module.state_dict() for t in (tuned, replayed)), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: [LearningRateCallback()],
        lambda: [LearningRateCallback("mechanic")],
        lambda: [LearningRateCallback(), STNCallback(["weight_decay"], every=3)],
        lambda: [ScheduleReplay(Schedule.constant({"displacement_scale": 0.5, "lr_multiplier": 3.0}))],
    ],
)
def test_a_resumed_run_is_the_unbroken_run(tmp_path, make):
    def model():
        return Net(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3)))

    run = partial(fit, model=model, data=loaders(shuffle=False), max_epochs=50)
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, every_n_epochs=3)
    unbroken = make()
    whole = run(*unbroken, saver, enable_checkpointing=True)
    for epoch in (2, 44):
        torch.load(path := tmp_path / f"epoch={epoch}.ckpt", weights_only=True)
        resumed = make()
        assert same_weights(whole, run(*resumed, ckpt_path=path))
        assert resumed[0].values == unbroken[0].values
        assert all(resumed[0].schedule.at(s) == unbroken[0].schedule.at(s) for s in range(200))


def test_either_callback_can_join_or_leave_at_a_resume(tmp_path):
    fit(STNCallback(every=2), max_epochs=5).save_checkpoint(tmp_path / "a.ckpt")
    knobs, rate = STNCallback(every=2), LearningRateCallback()
    fit(knobs, rate, ckpt_path=tmp_path / "a.ckpt").save_checkpoint(tmp_path / "b.ckpt")
    assert knobs.schedule.at(19)["lr_multiplier"] == 1 != knobs.schedule.at(20)["lr_multiplier"]
    fit(alone := LearningRateCallback(), ckpt_path=tmp_path / "b.ckpt", max_epochs=12)
    assert alone.schedule.names == ["lr_multiplier"] and alone.schedule.steps[-1] == 48
    with pytest.raises(SetupError, match="method='hypergradient'"):
        fit(LearningRateCallback("mechanic"), ckpt_path=tmp_path / "b.ckpt", max_epochs=12)


def test_weight_decay_gets_the_range_of_the_rate_that_is_found():
    def highest(lr, *callbacks):
        knobs = STNCallback(["weight_decay"])
        fit(knobs, *callbacks, model=partial(Net, None, SGD, lr=lr), data=longer(), max_epochs=12)
        return knobs.state_dict()["loop"]["scales"]["weight_decay"][1]

    assert highest(30.0, LearningRateCallback()) > 5 * highest(30.0)


@each_method
@pytest.mark.parametrize("fused", [False, True])
def test_the_loss_scale_of_16_bit_training_changes_nothing(method, fused):
    def tune(scale):
        scaler = torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=7)
        tuner = LearningRateCallback(method)
        fit(
            tuner,
            model=partial(Net, fused=fused),
            plugins=MixedPrecision("16-mixed", "cpu", scaler),
            max_epochs=5,
        )
        return max(tuner.schedule.columns[METHODS[method]]), tuner.schedule.at(0)[METHODS[method]]

    (small, start), (large, _) = tune(8.0), tune(1024.0)
    assert small == pytest.approx(large, rel=0.05) and small > 3 * start


def test_steps_too_short_for_16_bit_weights_grow():
    tuner = LearningRateCallback()
    fit(tuner, model=partial(Net, None, SGD, lr=1e-4), data=longer(), max_epochs=6, precision="bf16-true")
    assert max(tuner.schedule.columns["lr_multiplier"]) > 30


@each_method
def test_odd_modules_are_tuned(method):
    class Odd(Net):
        """Sparse gradients, a lazy layer, skipped batches, and a group that joins late."""

        def __init__(self):
            super().__init__(nn.Sequential(nn.LazyLinear(3)), SGD)
            self.table, self.late = nn.Embedding(2, 3, sparse=True), nn.Parameter(torch.zeros(3))

        def configure_optimizers(self):
            return self.make_optimizer([*self.net.parameters(), self.table.weight])

        def training_step(self, batch, batch_idx):
            if self.global_step == 9:
                self.trainer.optimizers[0].add_param_group({"params": [self.late]})
            logits = self.net(batch[0]) + self.table((batch[0][:, 0] > 0).long()) + self.late
            return None if batch_idx == 2 else nn.functional.cross_entropy(logits, batch[1])

    for model in (Odd, Manual):
        fit(tuner := LearningRateCallback(method), EarlyStopping("val_loss", patience=99), model=model)
        column = tuner.schedule.columns[METHODS[method]]
        assert max(column) > 3 * column[0]


def test_loggers_get_the_multiplier_and_the_rate_in_use(tmp_path):
    L.Trainer(
        **QUIET | {"logger": CSVLogger(tmp_path, "", "")}, callbacks=[LearningRateCallback()], max_epochs=3
    ).fit(Net(), loaders()[0])
    header = (tmp_path / "metrics.csv").read_text().splitlines()[0].split(",")
    assert {"hypertune/lr_multiplier", "hypertune_learning_rate"} <= set(header)


def test_a_fault_in_a_step_leaves_the_rate_and_keeps_the_schedule():
    class Failing(SGD):
        def step(self, closure=None):
            if len(tuner.schedule) > 5:
                raise MemoryError
            return super().step(closure)

    model, tuner = Net(None, Failing), LearningRateCallback()
    with pytest.raises(MemoryError):
        fit(tuner, model=lambda: model)
    assert model.trainer.optimizers[0].param_groups[0]["lr"] == 0.01
    assert len(tuner.schedule) > 5


@pytest.mark.parametrize(
    ("callbacks", "optimizer", "message"),
    [
        (lambda: [LearningRateCallback("adam")], Adam, "hypergradient, mechanic"),
        (lambda: [LearningRateCallback(bounds=(0, 1))], Adam, "above 0"),
        (lambda: [LearningRateCallback(bounds=10)], Adam, "two factors"),
        (
            lambda: [LearningRateCallback(), LearningRateCallback("mechanic")],
            Adam,
            "two callbacks|more than one",
        ),
        (lambda: [LearningRateCallback()], torch.optim.LBFGS, "line search"),
        (lambda: [LearningRateCallback()], torch.optim.Rprop, "only before its first step"),
        (
            lambda: [LearningRateCallback(), ScheduleReplay(Schedule.constant({"lr_multiplier": 2.0}))],
            Adam,
            "delete that column",
        ),
        (lambda: [ScheduleReplay(Schedule.constant({"LR_multiplier": -2.0}))], Adam, "cannot be negative"),
    ],
)
def test_refusals_name_the_cause(callbacks, optimizer, message):
    with pytest.raises((SetupError, RuntimeError), match=message):
        fit(*callbacks(), model=partial(Net, None, optimizer))


def test_a_tuner_that_moves_nothing_leaves_the_rate_as_it_would_be_alone():
    alone = fit(LearningRateCallback(), data=longer())
    assert same_weights(fit(LearningRateCallback(), STNCallback(lr=0.0), data=longer()), alone)


@pytest.mark.parametrize("stops", [False, True])
def test_the_rate_is_bold_only_in_a_run_that_reaches_its_decay(stops, tmp_path):
    saver, rate = ModelCheckpoint(tmp_path), LearningRateCallback()
    stoppers = [EarlyStopping("val_loss")] * stops
    fit(rate, STNCallback(), saver, *stoppers, max_epochs=2, enable_checkpointing=True)
    state = torch.load(saver.best_model_path)["callbacks"][rate.state_key]
    assert state["tuner"]["descent"]["bold"] is not stops
