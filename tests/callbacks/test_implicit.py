"""ImplicitCallback against dense float64 formulas, and as a user of tensor knobs would try it."""

import csv
import math

import lightning as L
import pytest
import small
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from lightning_hypertune import ImplicitCallback, Knob, SetupError, STNCallback, TensorKnob
from lightning_hypertune.callbacks.pacing import Pacing
from lightning_hypertune.implicit import estimator

FEATURES = 4


def draw(count, seed):
    rng = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, FEATURES, generator=rng, dtype=torch.float64)
    return inputs, inputs.sum(1) + torch.randn(count, generator=rng, dtype=torch.float64)


TRAIN, VAL = draw(12, 0), draw(30, 1)


class Ridge(L.LightningModule):
    """Starts at its optimum, under a penalty, a weight for each example and the optimizer's decay."""

    DECAY = 0.05

    def __init__(self):
        super().__init__()
        self.strength = 0.3
        self.register_buffer("shares", torch.linspace(0.2, 0.9, 12, dtype=torch.float64))
        self.weight = nn.Parameter(self.optimum(self.strength, self.shares))

    def hessian(self, strength, shares):
        return (TRAIN[0].T * shares) @ TRAIN[0] / 12 + (strength + self.DECAY) * torch.eye(FEATURES).double()

    def optimum(self, strength, shares):
        return torch.linalg.solve(self.hessian(strength, shares), (TRAIN[0].T * shares) @ TRAIN[1] / 12)

    def training_step(self, batch, batch_idx):
        errors = (batch[0] @ self.weight - batch[1]).square()
        return ((self.shares * errors).mean() + self.strength * self.weight.square().sum()) / 2

    def validation_step(self, batch, batch_idx):
        return F.mse_loss(batch[0] @ self.weight, batch[1]) / 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, weight_decay=self.DECAY)


def hypergradients(**options):
    model = Ridge()
    shares = TensorKnob(model, "shares", range=(0, 1))
    tuner = ImplicitCallback([Knob(model, "strength", range=(0, 1)), shares], lr=0.0, every=1, **options)
    logged = []
    watch = L.pytorch.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_: logged.append(tuner._loop.diagnostics.get("hypergradient/strength"))
    )
    data = [DataLoader([batch], batch_size=None) for batch in (TRAIN, VAL)]
    small.fit(tuner, watch, model=lambda: model, data=data, max_epochs=3, precision="64-true")
    return torch.tensor(logged[-1], dtype=torch.float64), shares.hypergradient


def oracle(weights_of):
    model = Ridge()
    knobs = torch.tensor(model.strength, dtype=torch.float64).requires_grad_(), model.shares.requires_grad_()
    return torch.autograd.grad(F.mse_loss(VAL[0] @ weights_of(model, *knobs), VAL[1]) / 2, knobs)


@pytest.mark.parametrize(("method", "steps"), [("cg", 8), ("neumann", 300)])
def test_a_converged_solve_gives_the_true_hypergradient(method, steps):
    found = hypergradients(method=method, steps=steps, damping=0.0)
    torch.testing.assert_close(found, oracle(Ridge.optimum), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("method", ["unrolled", "neumann"])
def test_truncation_matches_backpropagation_through_gradient_descent(method, monkeypatch):
    monkeypatch.setattr(estimator, "spectral_radius", lambda *args, **kwargs: 4.0)

    def descended(model, strength, shares):
        weight = model.weight.detach()
        for _ in range(3):
            weight = (
                weight
                - (model.hessian(strength, shares) @ weight - (TRAIN[0].T * shares) @ TRAIN[1] / 12) / 4
            )
        return weight

    found = hypergradients(method=method, steps=3, **({"damping": 0.0} if method == "neumann" else {}))
    torch.testing.assert_close(found, oracle(descended), rtol=1e-6, atol=1e-9)


def test_damping_is_a_share_of_the_largest_eigenvalue(monkeypatch):
    monkeypatch.setattr(estimator, "spectral_radius", lambda *args, **kwargs: 4.0)
    model = Ridge()
    weight = model.weight.detach()
    damped = model.hessian(model.strength, model.shares) + 2.0 * torch.eye(FEATURES)
    expected = -weight @ torch.linalg.solve(damped, VAL[0].T @ (VAL[0] @ weight - VAL[1]) / 30)
    torch.testing.assert_close(hypergradients(steps=8, damping=0.5)[0], expected)


def test_knobs_that_share_differences_get_their_own_slopes_over_a_cycle_of_rounds(monkeypatch):
    monkeypatch.setattr(estimator, "_MOST_DIFFERENCES", 1)
    monkeypatch.setattr(Pacing, "gap_weights", lambda *args: [])
    strengths = dict.fromkeys("abc", 0.3)
    factors = dict(zip("abc", (0.5, 1.5, -1.0), strict=True))

    class Mixed(Ridge):
        strength = property(
            lambda self: sum(factors[key] * strengths[key] for key in factors), lambda *_: None
        )

    tuner = ImplicitCallback(
        [Knob(strengths, key, range=(0, 1)) for key in factors], steps=8, damping=0.0, lr=0.0, every=1
    )
    seen = []
    watch = L.pytorch.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_: seen.append(tuner._loop.diagnostics)
    )
    data = [DataLoader([batch], batch_size=None) for batch in (TRAIN, VAL)]
    small.fit(tuner, watch, model=Mixed, data=data, max_epochs=5, precision="64-true")
    for key, factor in factors.items():
        mean = sum(row[f"hypergradient/{key}"] for row in seen[1:]) / 4
        assert mean == pytest.approx(factor * oracle(Ridge.optimum)[0].item())


class Weighted(small.Net):
    def __init__(self):
        super().__init__(nn.Linear(8, 3))
        self.register_buffer("shares", torch.full((128,), 0.5))

    def training_step(self, batch, batch_idx):
        return (
            F.cross_entropy(self.net(batch[0]), batch[1], reduction="none") * self.shares[batch[2]]
        ).mean()


def flipped(shuffle=True):
    inputs = torch.randn(384, 8, generator=torch.Generator().manual_seed(0))
    labels = inputs[:, :3].argmax(1)
    labels[:25] = (labels[:25] + 1) % 3
    rows = inputs, labels, torch.arange(384)
    train, val = TensorDataset(*(r[:128] for r in rows)), TensorDataset(*(r[128:] for r in rows))
    return DataLoader(train, 32, shuffle=shuffle), DataLoader(val, 256)


def weighted_fit(*callbacks, shuffle=True, **options):
    torch.manual_seed(0)
    model = Weighted()
    tuner = ImplicitCallback(TensorKnob(model, "shares", range=(0, 1)))
    return small.fit(tuner, *callbacks, model=lambda: model, data=flipped(shuffle), **options)


def test_example_weights_fall_on_flipped_labels_and_the_residual_is_logged(tmp_path):
    logger = CSVLogger(tmp_path)
    shares = weighted_fit(max_epochs=25, logger=logger).lightning_module.shares
    assert shares[:25].mean() + 0.2 < shares[25:].mean()
    rows = list(csv.DictReader((tmp_path / "lightning_logs/version_0/metrics.csv").read_text().splitlines()))
    residual, mean = ([key for key in rows[0] if part in key] for part in ("residual", "shares"))
    assert len(residual) == len(mean) == 1
    assert 0 < min(float(row[residual[0]]) for row in rows if row[residual[0]]) < 1


def test_a_resumed_run_equals_the_unbroken_one(tmp_path):
    saver = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole = weighted_fit(saver, shuffle=False, enable_checkpointing=True)
    torch.load(tmp_path / "epoch=4.ckpt", weights_only=True)
    resumed = weighted_fit(shuffle=False, ckpt_path=tmp_path / "epoch=4.ckpt")
    assert small.same_weights(whole, resumed)
    assert whole.lightning_module.shares.std() > 0


def test_a_decay_for_each_weight_rises_on_the_useless_inputs():
    class Decayed(small.Net):
        def __init__(self):
            super().__init__(nn.Linear(8, 3), lr=0.05)
            self.decays = torch.full((3, 8), 1e-2)

        def training_step(self, batch, batch_idx):
            return self.loss(batch) + (self.decays * self.net.weight.square()).sum()

    torch.manual_seed(0)
    model = Decayed()
    tuner = ImplicitCallback(TensorKnob(model, "decays", range=(0, 1), scale="log"))
    data = DataLoader(small.dataset(0), 64), DataLoader(small.dataset(1, 512), 512)
    small.fit(tuner, model=lambda: model, data=data, max_epochs=150)
    assert model.decays[:, 3:].mean() > 5 * model.decays.diagonal().mean()


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.integers(0, 999),
    st.sampled_from(["linear", "log"]),
    st.floats(1e-3, 1),
    st.sampled_from([1e-25, 1, 1e25]),
)
def test_a_tensor_moves_against_its_hypergradient_within_its_range(seed, scale, lr, size):
    rng = torch.Generator().manual_seed(seed)
    before = 0.1 + torch.rand(20, generator=rng)
    knob = TensorKnob({"x": before.clone()}, "x", range=(0, 2), scale=scale)
    knob.hypergradient = size * torch.randn(20, generator=rng) * (torch.arange(20) % 2)
    knob.step(lr)
    assert knob.tensor.min() >= 0 and knob.tensor.max() <= 2
    assert ((knob.tensor - before) * knob.hypergradient.sign()).max() <= 0
    assert torch.equal(knob.tensor[::2], before[::2]) and not torch.equal(knob.tensor, before)


@pytest.mark.parametrize("make", [ImplicitCallback, STNCallback, lambda **o: STNCallback(paper=True, **o)])
def test_fused_attention_is_tuned_and_the_choice_of_kernel_is_kept(make):
    kernels = set()

    class Attentive(small.Net):
        def loss(self, batch):
            x = self.net[:3](batch[0]).view(-1, 1, 4, 8)
            return F.cross_entropy(self.net[3](F.scaled_dot_product_attention(x, x, x).flatten(1)), batch[1])

        def on_train_batch_end(self, *args):
            kernels.add((torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.math_sdp_enabled()))

    tuner = make(every=4)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        small.fit(tuner, model=Attentive, max_epochs=5)
    assert kernels == {(True, False)}
    assert tuner.skipped_rounds == 0 and tuner.values["dropout/net.2"] != 0.2


def test_a_bad_batch_costs_a_round_and_never_reaches_a_tensor():
    class Faulty(Weighted):
        def training_step(self, batch, batch_idx):
            if self.global_step == 7 and self.shares.requires_grad:
                raise MemoryError
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            return self.loss(batch) * (torch.nan if self.global_step == 10 else 1)

    model = Faulty()
    tuner = ImplicitCallback(TensorKnob(model, "shares", range=(0, 1)))
    with pytest.warns(UserWarning, match="MemoryError"):
        small.fit(tuner, model=lambda: model, data=flipped())
    assert tuner.skipped_rounds == 2 and model.shares.isfinite().all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ImplicitCallback(method="delta"), "choose from cg, neumann, unrolled"),
        (lambda: ImplicitCallback(steps=0), "steps=0"),
        (lambda: ImplicitCallback(damping=-1), "damping=-1"),
        (lambda: ImplicitCallback(method="unrolled", damping=0.1), "remove damping="),
        (lambda: STNCallback(TensorKnob(Weighted(), "shares", range=(0, 1))), "use ImplicitCallback"),
        (lambda: TensorKnob(Weighted(), "shares", range=(0, 0.1)), "widen range="),
        (lambda: TensorKnob(Weighted(), "share", range=(0, 1)), "check the name"),
        (lambda: TensorKnob(nn.Linear(1, 1), "weight", range=(-1, 1)), "register_buffer"),
    ],
)
def test_a_bad_argument_is_named(build, message):
    with pytest.raises(SetupError, match=message):
        build()


def test_a_tensor_that_the_loss_does_not_read_is_refused():
    with pytest.raises(SetupError, match="does not depend on 'unused'"):
        small.fit(ImplicitCallback(["auto", TensorKnob({"unused": torch.ones(3)}, "unused", range=(0, 1))]))


def test_reentrant_checkpointing_is_refused_with_the_remedy():
    class Checkpointed(small.Net):
        def loss(self, batch):
            return F.cross_entropy(
                checkpoint(self.net[1:], self.net[0](batch[0]), use_reentrant=True), batch[1]
            )

    with pytest.raises(SetupError, match=r"checkpoint\(use_reentrant=False\)"):
        small.fit(ImplicitCallback(), model=Checkpointed)


def test_a_loss_that_is_differentiable_only_once_is_refused():
    class Once(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, gradient: gradient))

    class Opaque(small.Net):
        def loss(self, batch):
            return F.cross_entropy(Once.apply(self.net(batch[0])), batch[1])

    with pytest.raises(SetupError, match="once_differentiable"):
        small.fit(ImplicitCallback(), model=Opaque)


def test_the_new_switch_for_tf32_is_no_obstacle(request):
    conv = torch.backends.cudnn.conv
    before, conv.fp32_precision = conv.fp32_precision, "ieee"
    request.addfinalizer(lambda: setattr(conv, "fp32_precision", before))
    assert weighted_fit(max_epochs=2).lightning_module.shares.std() > 0
    small.fit(paper := STNCallback(paper=True))
    assert paper.rounds and not paper.skipped_rounds
    assert torch.backends.cudnn.enabled and torch.backends.mkldnn.enabled


@pytest.mark.parametrize(("every", "warned"), [(2, True), (3, False)])
def test_entries_that_no_round_reaches_are_reported(every, warned, capsys):
    model = Weighted()
    tuner = ImplicitCallback(TensorKnob(model, "shares", range=(0, 1)), every=every)
    small.fit(tuner, model=lambda: model, data=flipped(shuffle=False), max_epochs=3)
    printed = capsys.readouterr().out
    assert "Tensor shares: 128 entries from 0.5 to 0.5" in printed
    assert ("64 of the 128 entries of shares never got" in printed) == ("never got" in printed) == warned


@pytest.mark.parametrize("batches", [1, 3, 6])
def test_by_default_rounds_reach_every_batch_of_an_unshuffled_loader(batches):
    model, (train, val) = Weighted(), flipped()
    tuner = ImplicitCallback(TensorKnob(model, "shares", range=(0, 1)), lr=0.01)
    data = DataLoader(train.dataset, math.ceil(128 / batches)), val
    small.fit(tuner, model=lambda: model, data=data, max_epochs=8)
    assert (model.shares != 0.5).float().mean() > 0.95


@pytest.mark.parametrize("shared", [True, False])
def test_a_tensor_that_the_validation_loss_reads_gives_a_warning(shared, recwarn):
    class Shared(Weighted):
        def loss(self, batch):
            return self.training_step(batch, 0) if shared else super().loss(batch)

    model = Shared()
    tuner, train = ImplicitCallback(TensorKnob(model, "shares", range=(0, 1))), flipped()[0]
    small.fit(tuner, model=lambda: model, data=(train, train), max_epochs=2)
    assert any("validation loss reads 'shares'" in str(w.message) for w in recwarn) == shared
