"""How the dropouts of one model share its noise."""

import math

import pytest
import small
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_hypertune import Knob, STNCallback
from lightning_hypertune.knobs.likelihood import is_of_classes
from lightning_hypertune.knobs.pace import units_of
from lightning_hypertune.knobs.panel import Panel
from lightning_hypertune.knobs.priors import Signs
from lightning_hypertune.knobs.stepper import Stepper

FIRST, LAST = math.exp(0.5), math.exp(-0.5)


def paces_of(model, shape=(8,), **options):
    tuner = STNCallback("dropout/*", **options)
    small.fit(tuner, model=model, data=small.loaders(shape), max_epochs=1)
    return tuner.state_dict()["loop"]["stepper"]["paces"]


def dense(*widths):
    layers = [nn.Dropout(0.1)]
    for inputs, outputs in zip((8, *widths), widths, strict=False):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(0.1)]
    return nn.Sequential(*layers, nn.Linear(widths[-1], 3))


class Regression(small.Net):
    def loss(self, batch):
        return (self.net(batch[0]) - F.one_hot(batch[1], 3)).square().mean()


def test_narrow_and_late_dropouts_are_slower():
    assert paces_of(lambda: small.Net(dense(256, 256))) == pytest.approx([8 / 128, 1, LAST])


def test_a_regression_goes_by_width_alone():
    assert paces_of(lambda: Regression(dense(256, 256))) == pytest.approx([8 / 128, 1, 1])


def test_widths_are_relative_in_a_model_that_is_narrow_throughout():
    assert paces_of(lambda: Regression(dense(16))) == pytest.approx([0.5, 1])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"exclude": ["dropout/net.3", "dropout/net.6"]}, [1]),
        ({"tie": "dropout/*"}, [1]),
        ({"paper": True}, [1, 1, 1]),
    ],
)
def test_a_lone_dropout_a_tie_and_the_papers_keep_the_whole_step(options, expected):
    assert paces_of(lambda: small.Net(dense(256, 256)), **options) == expected


def test_feature_maps_count_by_their_channels():
    def model():
        layers = nn.Dropout(0.1), nn.Conv2d(3, 16, 3), nn.Dropout2d(0.1), nn.Flatten(), nn.Dropout(0.1)
        return Regression(nn.Sequential(*layers, nn.Linear(576, 3)))

    assert paces_of(model, (3, 8, 8)) == pytest.approx([27 / 128, 16 / 128, 1])


def test_depth_is_the_order_of_calls_whether_of_layers_or_functions():
    class Shuffled(nn.Module):
        def __init__(self):
            super().__init__()
            self.last, self.first = nn.Dropout(0.1), nn.Dropout(0.1)
            self.a, self.b, self.c = nn.Linear(8, 512), nn.Linear(512, 512), nn.Linear(512, 3)

        def forward(self, x):
            x = F.dropout(self.b(self.first(self.a(x))), 0.1, self.training)
            return self.c(self.last(x.relu()))

    assert paces_of(lambda: small.Net(Shuffled())) == pytest.approx([LAST, FIRST, 1])


def test_attention_with_few_heads_is_not_narrow():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Linear(8, 256), nn.Linear(256, 3)
            self.attn_drop, self.out = nn.Dropout(0.1), nn.Dropout(0.1)

        def forward(self, x):
            x = self.embed(x).view(-1, 1, 4, 64)
            return self.head(self.out((self.attn_drop((x @ x.mT / 8).softmax(-1)) @ x).flatten(1)))

    assert paces_of(lambda: small.Net(Attention())) == pytest.approx([FIRST, LAST])


def two_dropouts(first, second):
    starts = {"a": first, "b": second}
    return Panel([[Knob(starts, key, name=f"dropout/{key}", range=(0, 0.9))] for key in starts])


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.floats(0.02, 1.6), st.floats(0.05, 1))
def test_low_rates_rise_in_the_ratio_of_their_paces(pace, slack):
    panel = two_dropouts(0.0, 0.0)
    stepper = Stepper(panel, [pace, 1.0], steadied=True)
    for _ in range(5):
        panel.move(stepper.step(panel.positions, [-1.0, -1.0], 0.01, Signs(slack=slack)))
    assert panel.positions[1] > 0.05 and panel.positions[0] == pytest.approx(pace * panel.positions[1])


def test_a_slow_dropout_leaves_a_high_rate_as_fast_as_any():
    panel = two_dropouts(0.4, 0.4)
    slow, usual = Stepper(panel, [0.05, 1.0], steadied=True).step(panel.positions, [1.0, 1.0], 0.05, Signs())
    assert slow == pytest.approx(usual) and slow < panel.positions[0]


def test_a_slow_dropout_does_not_take_the_brake_off_the_others():
    panel = two_dropouts(0.1, 0.3)
    stepper = Stepper(panel, [1 / 128, 1.0], steadied=True)
    stepped = stepper.step(panel.positions, [-1.0, -1.0], 0.02, Signs(slack=-1.0, gap=0.3))
    assert stepped[0] < panel.positions[0] and stepped[1] <= panel.positions[1] - 0.02


@pytest.mark.parametrize("shape", [(4, 96, 7, 7), (4, 7, 7, 96), (4, 96, 8, 16), (4, 1, 1, 96)])
def test_channels_may_come_first_or_last(shape):
    assert units_of("dropout", shape) == 9 * 96


def test_a_backward_pass_by_hand_is_a_classifier_too():
    class Manual(small.Net):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.loss(batch).backward()
            self.optimizers().step()

    assert paces_of(lambda: Manual(dense(256, 256))) == pytest.approx([8 / 128, 1, LAST])


def test_a_resumed_run_keeps_its_paces(tmp_path):
    saver = ModelCheckpoint(tmp_path, "saved")
    options = {"enable_checkpointing": True, "max_epochs": 2}
    first, tuner = STNCallback("dropout/*"), STNCallback("dropout/*")
    small.fit(first, saver, model=lambda: small.Net(dense(256)), **options)
    small.fit(tuner, model=lambda: Regression(dense(256)), ckpt_path=saver.best_model_path)
    paces = [each.state_dict()["loop"]["stepper"]["paces"] for each in (first, tuner)]
    assert paces[0] == paces[1] == pytest.approx([8 / 128, LAST])


LABELS, TARGETS = torch.tensor([0, 1]), torch.eye(2)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda z: F.cross_entropy(z, LABELS, reduction="none").mean(), True),
        (lambda z: F.nll_loss(z.log_softmax(1), LABELS), True),
        (lambda z: -(z.log_softmax(1) * TARGETS).sum() + z.square().sum(), True),
        (lambda z: F.binary_cross_entropy_with_logits(z, TARGETS), True),
        (lambda z: F.binary_cross_entropy(z.sigmoid(), TARGETS), True),
        (lambda z: -((z.softmax(1) + 1e-8).log() * TARGETS).sum(), True),
        (lambda z: F.multi_margin_loss(z, LABELS), True),
        (lambda z: F.soft_margin_loss(z, 2 * TARGETS - 1), True),
        (lambda z: F.gaussian_nll_loss(z, TARGETS, z.exp()), False),
        (lambda z: -(1 - z.sigmoid()).clamp(min=1e-8).log().mean(), True),
        (lambda z: -z.softmax(1).gather(1, LABELS[:, None]).log().mean(), True),
        (lambda z: F.gaussian_nll_loss(z, TARGETS, nn.GRU(2, 2)(z)[0].exp()), False),
        (lambda z: F.gaussian_nll_loss(z, TARGETS, F.softplus(z.softmax(1) @ z)), False),
        (lambda z: (z.sigmoid() - TARGETS).cosh().log().mean(), False),
        (lambda z: F.mse_loss(z.sigmoid(), TARGETS).log(), False),
        (lambda z: F.mse_loss(z, TARGETS), False),
        (lambda z: F.huber_loss(z.softmax(1) @ z.sigmoid(), TARGETS), False),
    ],
)
def test_a_classifier_is_known_by_its_loss(loss, expected):
    assert is_of_classes(loss(torch.ones(2, 2, requires_grad=True))) == expected


@pytest.mark.parametrize(("model", "is_lifted"), [(small.Net, True), (Regression, False)])
def test_only_a_classifier_is_lifted_to_spend_its_budget(model, is_lifted, monkeypatch):
    slacks, step = [], Stepper.step

    def noted(self, *arguments):
        slacks.append(arguments[-1].slack)
        return step(self, *arguments)

    monkeypatch.setattr(Stepper, "step", noted)
    small.fit(STNCallback(start={"dropout/*": 0.0}), model=model, max_epochs=30)
    assert (max(slack for slack in slacks if slack is not None) > 0) == is_lifted
