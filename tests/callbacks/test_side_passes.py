"""What side passes see, and what they must not leave behind."""

import pickle

import lightning as L
import pytest
import small
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_hypertune import STNCallback
from lightning_hypertune.callbacks.round import Round
from lightning_hypertune.stn.estimator import Estimator


def at_last_batch(action, tuner, **options):
    """Call `action(round, weights, module)` inside a real fit."""

    class Visit(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if trainer.global_step == trainer.estimated_stepping_batches:
                sources = tuner._loop._sources
                weights = {name: p.detach().clone().requires_grad_() for name, p in module.named_parameters()}
                with sources.passes.session():
                    self.result = action(Round(sources, tuner._panel, batch, batch_idx, 0), weights, module)

    visit = Visit()
    small.fit(tuner, visit, **options)
    return visit.result


@pytest.fixture
def hypergradients(monkeypatch):
    seen, real = [], Estimator.round
    monkeypatch.setattr(Estimator, "round", lambda *args: seen.append(real(*args)) or seen[-1])
    return seen


def test_rescaling_the_weights_before_batch_norm_is_no_gain():
    def slope(objective, weights, module):
        objective.validate(weights)
        return (weights["net.0.weight"].grad * weights["net.0.weight"]).sum().abs()

    layers = nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 3)
    assert at_last_batch(slope, STNCallback(), model=lambda: small.Net(nn.Sequential(*layers))) < 1e-3
    assert layers[1].num_batches_tracked == 40


def test_both_passes_share_their_masks_when_an_earlier_rate_is_zero():
    layers = nn.Dropout(0.0), nn.Linear(8, 64), nn.Dropout(0.5), nn.Linear(64, 3)

    def masks(objective, weights, module):
        seen = []
        with layers[2].register_forward_hook(lambda layer, args, output: seen.append(output == 0)):
            objective.train([0.0, 0.5], weights)
            objective.train([0.24, 0.5], weights)
        return seen

    first, second = at_last_batch(
        masks, STNCallback("dropout/*"), model=lambda: small.Net(nn.Sequential(*layers))
    )
    assert first.any() and torch.equal(first, second)


def test_the_tuners_validation_has_every_knob_off_and_the_users_keeps_its_smoothing():
    class Smoothed(small.Net):
        def loss(self, batch):
            logits = self.net(batch[0])
            loss = F.cross_entropy(logits, batch[1], label_smoothing=0.1)
            smoothing = 0.0 if torch.is_grad_enabled() else 0.1
            if not self.training:
                expected = torch._C._nn.cross_entropy_loss(logits, batch[1], None, 1, -100, smoothing)
                checks.append((smoothing, torch.equal(loss, expected)))
            return loss

    checks, tuner = [], STNCallback()
    small.fit(tuner, model=Smoothed)
    assert tuner.values["label_smoothing"] != 0.1
    assert set(checks) == {(0.0, True), (0.1, True)}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_block_gets_the_tuned_rate_of_its_dropout_call(reentrant):
    class Block(small.Net):
        recompute = False

        def block(self, hidden):
            return F.dropout(self.net[1](hidden), 0.1, self.training).tanh()

        def loss(self, batch):
            hidden = self.net[0](batch[0])
            checkpoint = torch.utils.checkpoint.checkpoint
            hidden = (
                checkpoint(self.block, hidden, use_reentrant=reentrant)
                if self.recompute
                else self.block(hidden)
            )
            return F.cross_entropy(self.net[3](hidden), batch[1])

    class Recomputed(Block):
        recompute = True

    runs = [
        small.fit(STNCallback(start={"dropout/block:0": 0.6}), model=model) for model in (Block, Recomputed)
    ]
    assert small.same_weights(*runs)


@pytest.mark.parametrize("stage", ["training", "validation"])
def test_a_non_finite_side_pass_skips_its_round(stage):
    class Fragile(small.Net):
        def loss(self, batch):
            side_pass = not isinstance(self.net[0].weight, nn.Parameter) and torch.is_grad_enabled()
            poisoned = side_pass and self.training == (stage == "training") and 10 <= self.global_step < 20
            return super().loss(batch) * (float("nan") if poisoned else 1.0)

    tuner = STNCallback(method="stn", every=2)
    model = small.fit(tuner, model=Fragile).lightning_module
    assert (tuner.skipped_rounds, tuner.rounds) == (5, 13)
    assert not any(10 <= step < 20 for step in tuner.schedule.steps)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_the_model_is_restored_when_the_fit_raises():
    class Failing(small.Net):
        def on_train_batch_end(self, *args):
            if self.global_step == 30:
                raise RuntimeError("disk full")

    model, tuner, functions = (
        Failing(),
        STNCallback(add=["dropout", "jacobian"]),
        (F.dropout, F.cross_entropy),
    )
    types = [type(layer) for layer in model.modules()]
    with pytest.raises(RuntimeError, match="disk full"):
        small.fit(tuner, model=lambda: model)

    assert [type(layer) for layer in model.modules()] == types
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())
    assert (F.dropout, F.cross_entropy) == functions
    assert b"lightning_hypertune" not in pickle.dumps(model.net)
    assert model.net[2].p == tuner.values["dropout/net.2"] != 0.2


def test_a_large_frozen_teacher_that_the_step_updates_in_place_is_protected():
    class Distilling(small.Net):
        def __init__(self):
            super().__init__()
            self.teacher = nn.Parameter(torch.zeros(2**18 + 1), requires_grad=False)

        def training_step(self, batch, batch_idx):
            self.teacher.data.add_(1)
            return self.loss(batch)

    assert small.fit(STNCallback(), model=Distilling).lightning_module.teacher.eq(40).all()


def test_frozen_weights_have_no_response():
    def model():
        net = small.Net()
        net.net[0].requires_grad_(False)
        return net

    tuner = STNCallback()
    small.fit(tuner, model=model)
    assert set(tuner.state_dict()["loop"]["estimator"]["response"]) == {"net.3.weight", "net.3.bias"}
    assert "frozen" in tuner.skipped["net.0.weight"]


def test_each_adapted_weight_of_a_transformer_layer_changes_the_output():
    net = nn.Sequential(
        nn.Unflatten(1, (2, 4)), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), nn.Flatten()
    )
    tuner = STNCallback()

    def unchanged(objective, weights, module):
        outputs, idle = [], []
        shifts = tuner._loop.estimator.response.shift(torch.ones(len(tuner.values)))
        with net.register_forward_hook(lambda layer, args, output: outputs.append(output)):
            for run in (objective.validate, lambda w: objective.train(objective.panel.positions, w)):
                run(weights)
                base = outputs[-1]
                for name in tuner.adapted:
                    run(weights | {name: (weights[name] + shifts[name]).detach().requires_grad_()})
                    idle += [name] * torch.equal(outputs[-1], base)
        return idle

    assert at_last_batch(unchanged, tuner, model=lambda: small.Net(net)) == []
    assert len(tuner.adapted) == 12


def test_hypergradients_are_finite_and_non_zero_in_bf16(hypergradients):
    class Checked(small.Net):
        def on_before_optimizer_step(self, optimizer):
            assert all(parameter.grad is not None for parameter in self.parameters())

    small.fit(STNCallback(), model=Checked, precision="bf16-mixed")
    slopes = torch.tensor(hypergradients[1:])
    assert slopes.isfinite().all() and slopes.ne(0).all()


def test_a_gradient_scaler_leaves_the_hypergradient_as_it_is(hypergradients):
    class Scaled(MixedPrecision):
        def autocast_context_manager(self):
            return torch.autocast("cpu", enabled=False)

    small.fit(STNCallback(lr=0.0))
    plain, hypergradients[:] = list(hypergradients), []
    small.fit(STNCallback(lr=0.0), plugins=[Scaled("16-mixed", "cpu", torch.amp.GradScaler("cpu"))])
    torch.testing.assert_close(torch.tensor(hypergradients), torch.tensor(plain))


def test_ignored_rows_do_not_change_the_hypergradient(hypergradients):
    class Padded(small.Net):
        def loss(self, batch):
            logits, labels = self.net(batch[0]), batch[1]
            return F.cross_entropy(logits.repeat(2, 1), torch.cat([labels, torch.full_like(labels, -100)]))

    small.fit(STNCallback(), precision="64-true")
    plain, hypergradients[:] = list(hypergradients), []
    small.fit(STNCallback(), model=Padded, precision="64-true")
    torch.testing.assert_close(torch.tensor(hypergradients), torch.tensor(plain))


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda self, loss: loss, "what validation_step returns"),
        (lambda self, loss: {"loss": loss, "n": 3}, "'loss' of validation_step"),
        (
            lambda self, loss: self.log_dict({"kl_loss": 2 * loss, "val/loss": loss}),
            "'val/loss' of validation_step",
        ),
        (lambda self, loss: self.log("val_mse", loss), "'val_mse' of validation_step"),
        (lambda self, loss: self.log("val_psnr", -loss), "training_step in eval mode"),
        (lambda self, loss: self.log("val_loss", loss.item()), "training_step in eval mode"),
    ],
)
def test_the_tables_name_the_loss_the_knobs_and_the_cost(step, expected, capsys):
    class Styled(small.Net):
        def validation_step(self, batch, batch_idx):
            return step(self, self.loss(batch))

    tuner = STNCallback()
    small.fit(tuner, model=Styled)
    printed = capsys.readouterr().out
    assert f"Validation loss: {expected}" in printed and "% of the training time" in printed
    assert all(printed.count(name) == 2 for name in tuner.values)
