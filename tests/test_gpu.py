"""What only a GPU can show. Other GPU tests stand beside their CPU twins, with the same marker."""

import math
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import small
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from processes import Reseed
from torch import nn

import lightning_hypertune
from lightning_hypertune import ImplicitCallback, LearningRateCallback, ScheduleReplay, STNCallback, optim
from lightning_hypertune.implicit import custom_root

pytestmark = pytest.mark.gpus(1)
DEVICE = "cuda"
PRECISIONS = pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
PICTURE = (3, 8, 8)
OPTIMIZERS = {
    **{name: getattr(optim, name) for name in ("COCOB", "DoG", "LDoG", "Prodigy", "DAdaptAdam")},
    "GPC": lambda parameters: optim.GPC(parameters, 0.05),
    "ScheduleFreeAdamW": lambda parameters: optim.ScheduleFreeAdamW(parameters, 0.02),
}


def fit(*callbacks, **options):
    return small.fit(*callbacks, **{"accelerator": DEVICE, "devices": 1} | options)


def convolutional(**options):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2)
    return small.Net(nn.Sequential(*layers, nn.Linear(288, 3)), **options)


def linear():
    return small.Net(nn.Linear(8, 3), torch.optim.AdamW, weight_decay=0.1)


def training_loss(trainer):
    return trainer.lightning_module.eval().loss(small.dataset(0).tensors).item()


class Waits(L.Callback):
    """Counts, for each step, the lines of the package that make the host wait for the GPU."""

    def __init__(self, caught):
        self.caught, self.steps = caught, []

    def on_train_batch_end(self, *args):
        package = Path(lightning_hypertune.__file__).parent
        ours = [
            w for w in self.caught if "synchroniz" in str(w.message) and package in Path(w.filename).parents
        ]
        self.steps.append(Counter(f"{Path(w.filename).name}:{w.lineno}" for w in ours))
        self.caught.clear()


def waits(*callbacks, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            fit(*callbacks, counter := Waits(caught), **options)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return counter.steps[1:]


@PRECISIONS
@pytest.mark.parametrize("fused", [False, True])
def test_only_a_round_waits_for_the_gpu_and_only_once(fused, precision):
    tuner = STNCallback(every=5, augment="image")
    model = partial(convolutional, optimizer=torch.optim.AdamW, fused=fused)
    steps = waits(tuner, model=model, data=small.loaders(PICTURE), precision=precision)
    assert [step.total() for step in steps if step] == [1] * tuner.rounds, steps


def test_a_replay_never_waits_for_the_gpu():
    options = {"model": convolutional, "data": small.loaders(PICTURE)}
    fit(tuner := STNCallback(every=5, augment="image"), **options)
    assert not any(waits(ScheduleReplay(tuner.schedule), **options))


@pytest.mark.parametrize("options", [{}, {"method": "stn", "paper": True}], ids=["default", "paper"])
@pytest.mark.parametrize("target", [DEVICE, "cpu"])
def test_a_checkpoint_from_a_gpu_resumes(target, options, tmp_path, repeatable):
    first, second = STNCallback(every=2, **options), STNCallback(every=2, **options)
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    data = small.loaders(shuffle=False)
    unbroken = fit(first, Reseed(), saver, enable_checkpointing=True, data=data)
    resumed = fit(second, Reseed(), ckpt_path=tmp_path / "epoch=4.ckpt", accelerator=target, data=data)
    assert second.rounds == first.rounds and second.schedule.at(19) == first.schedule.at(19)
    assert target == "cpu" or small.same_weights(resumed, unbroken)


@pytest.mark.parametrize("make", [STNCallback, ImplicitCallback])
def test_the_gpu_and_the_cpu_tune_a_decay_alike(make):
    tuners = {device: make(["weight_decay"], every=4) for device in (DEVICE, "cpu")}
    for device, tuner in tuners.items():
        fit(tuner, model=linear, accelerator=device, precision="64-true")
    assert tuners["cpu"].values["weight_decay"] != 0.1
    assert tuners[DEVICE].values == pytest.approx(tuners["cpu"].values, rel=1e-6)


@PRECISIONS
@pytest.mark.parametrize("method", ["cg", "neumann", "unrolled"])
def test_implicit_differentiation_tunes_on_a_gpu(method, precision):
    tuner = ImplicitCallback(method=method, every=4, augment="image")
    fit(tuner, model=convolutional, data=small.loaders(PICTURE), precision=precision)
    assert tuner.rounds >= 5 and tuner.values["dropout/net.4"] != 0.2


@PRECISIONS
@pytest.mark.parametrize("fused", [False, True])
def test_a_learning_rate_that_is_far_too_low_rises(fused, precision):
    options = {"model": lambda: small.Net(lr=1e-5, fused=fused), "precision": precision, "max_epochs": 50}
    tuned = fit(LearningRateCallback(), STNCallback(), **options)
    assert training_loss(tuned) < 0.9 * training_loss(fit(**options))


@PRECISIONS
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_learns_on_a_gpu(name, precision):
    def model():
        net = small.Net()
        net.make_optimizer = OPTIMIZERS[name]
        return net

    assert training_loss(fit(model=model, precision=precision, max_epochs=50)) < 0.9 * math.log(3)


def test_a_model_compiled_by_inductor_is_tuned_without_compiling_again():
    def model():
        net = convolutional()
        net.net.compile()
        return net

    torch.compiler.reset()
    tuner = STNCallback(every=2, augment="image")
    with torch._dynamo.config.patch(recompile_limit=3, fail_on_recompile_limit_hit=True):
        fit(tuner, model=model, data=small.loaders(PICTURE), precision="bf16-mixed")
    assert len(set(tuner.schedule.columns["dropout/net.4"])) > 5


@pytest.mark.parametrize("size", [5, 300])
def test_a_root_on_a_gpu_has_the_derivative_of_its_closed_form(size):
    torch.manual_seed(0)
    inputs, targets = torch.randn(2 * size, size + 1, dtype=torch.float64, device=DEVICE).split(size, 1)
    penalty = torch.tensor(3.0, dtype=torch.float64, device=DEVICE, requires_grad=True)

    def ridge(_, penalty):
        return torch.linalg.solve(
            inputs.T @ inputs + penalty * torch.eye(size).to(inputs), inputs.T @ targets
        )

    solver = custom_root(lambda w, penalty: inputs.T @ (inputs @ w - targets) + penalty * w)(ridge)
    ours, exact = (torch.autograd.grad(f(None, penalty).square().sum(), penalty) for f in (solver, ridge))
    torch.testing.assert_close(ours, exact, rtol=1e-5, atol=0)
