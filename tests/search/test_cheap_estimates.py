"""Random-weight screening, and greedy layer-wise pretraining."""

import itertools

import pytest
import small
import torch
from processes import on_ranks
from scripted import quietly
from sklearn.linear_model import Ridge
from torch import nn

from lightning_hypertune import SetupError, STNCallback
from lightning_hypertune.recipes.digits import DigitsData
from lightning_hypertune.recipes.sigmoid import SigmoidNet
from lightning_hypertune.recipes.vision import MLP
from lightning_hypertune.search import Fit, Float, Pretraining, pretrain, screen
from lightning_hypertune.search.pretraining import autoencoder_gradients, rbm_gradients

DIGITS = DigitsData(train_size=400, val_size=200, test_size=200)


def mlp(width):
    return MLP(widths=[width], image_size=8, dropout=0.5)


def test_screening_ranks_bottlenecks_last_and_leaves_the_random_state():
    before = torch.get_rng_state()
    screening = screen(mlp, [8, 2, 500], DIGITS.train_dataloader(), DIGITS.val_dataloader(), draws=3)
    assert screening.best(2) == [500, 8] and screening.scores[2] > 0.9
    assert len(set(screening.draws[0])) == 3 and torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("features", [5, 60])
def test_the_head_is_scikit_learns_ridge_regression(features):
    torch.manual_seed(0)
    inputs = torch.randn(80, features)
    targets = inputs[:, :3].sum(1) + 0.3 * torch.randn(80)
    train, val = (inputs[:40], targets[:40]), (inputs[40:], targets[40:])
    (score,) = screen(lambda _: nn.Sequential(nn.Linear(features, 1)), [None], [train], [val], draws=1).scores
    unit = (train[0] - train[0].mean(0)).square().sum().item() / min(features, 40)
    train, val = ([part.numpy() for part in pair] for pair in (train, val))
    expected = max(Ridge(unit * factor).fit(*train).score(*val) for factor in (0.01, 0.1, 1, 10))
    assert score == pytest.approx(expected, abs=1e-4)


def test_screening_hands_its_best_few_to_a_search(tmp_path):
    def build(params):
        return Fit(mlp(params["width"]), DIGITS, max_epochs=1)

    space = {"width": [1, 64, -1, 16], "idle": Float(0, 1)}
    with pytest.warns(UserWarning, match="1 candidates could not be screened"):
        result = quietly(build, space, tmp_path, screen=["width"], screen_keep=2, trials=2)
    assert [trial.params["width"] for trial in result.study.trials] == [64, 16]


@pytest.mark.parametrize("binary", [True, False])
def test_autoencoder_gradients_match_the_formula(binary):
    torch.manual_seed(0)
    visible, weight, bias, visible_bias = torch.rand(6, 4), torch.randn(3, 4), torch.randn(3), torch.randn(4)
    hidden = (visible @ weight.T + bias).sigmoid()
    decoded = hidden @ weight + visible_bias
    error = ((decoded.sigmoid() if binary else decoded) - visible) / 6
    back = error @ weight.T * hidden * (1 - hidden)
    expected = back.T @ visible + hidden.T @ error, back.sum(0), error.sum(0)
    torch.testing.assert_close(autoencoder_gradients(visible, weight, bias, visible_bias, binary), expected)


def test_contrastive_divergence_raises_the_exact_likelihood():
    torch.manual_seed(0)
    data = torch.tensor([[1.0, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]]).repeat(16, 1)
    everything = torch.tensor(list(itertools.product([0.0, 1.0], repeat=6)))
    weight, bias, visible_bias = parameters = 0.1 * torch.randn(3, 6), torch.zeros(3), torch.zeros(6)

    def likelihood():
        free = [
            v @ visible_bias + nn.functional.softplus(v @ weight.T + bias).sum(1) for v in (data, everything)
        ]
        return (free[0].mean() - free[1].logsumexp(0)).exp()

    assert likelihood() < 0.02
    for _ in range(400):
        for parameter, gradient in zip(parameters, rbm_gradients(data, *parameters, True), strict=True):
            parameter -= 0.3 * gradient
    assert likelihood() > 0.4  # Two patterns share a probability of 1.


@pytest.mark.parametrize("method", ["autoencoder", "rbm"])
@pytest.mark.parametrize("scale", [1, 4], ids=["binary", "real"])
def test_pretrained_layers_carry_the_classes_to_the_top(method, scale):
    torch.manual_seed(0)
    model = SigmoidNet(widths=[24, 16, 10], image_size=8)
    train, val = ([(scale * rows.tensors[0], rows.tensors[1])] for rows in DIGITS.splits[:2])
    head = model.net[-1].weight.clone()

    def accuracy(epochs, lr):
        assert pretrain(model, train, method, epochs=epochs, lr=lr) == ["net.1", "net.3", "net.5"]
        return screen(lambda _: model, [None], train, val, draws=1).scores[0]

    assert accuracy(30, 0.02) > accuracy(1, 1e-9) + 0.1
    assert torch.equal(model.net[-1].weight, head) and model.training


def sigmoid_net():
    return small.Net(nn.Sequential(nn.Linear(8, 6), nn.Sigmoid(), nn.Dropout(0.1), nn.Linear(6, 3)))


def test_a_search_chooses_the_pretraining_and_tunes_quietly_after_it(tmp_path, capsys):
    callbacks = {}

    def build(params):
        callback = Pretraining(params["start"], epochs=1)
        callbacks.setdefault(params["start"], callback)
        return Fit(sigmoid_net(), *small.loaders(), max_epochs=2, callbacks=[callback, STNCallback()])

    result = quietly(build, {"start": ["none", "autoencoder", "rbm"]}, tmp_path, method="grid")
    assert {start: c.layers for start, c in callbacks.items()} == {
        "none": [],
        "autoencoder": ["net.0"],
        "rbm": ["net.0"],
    }
    assert len({trial.value for trial in result.study.trials}) == 3 and result.values
    assert not capsys.readouterr().out
    assert (tmp_path / "trials/0/tuner.txt").read_text().count("STNCallback: ") == 2


def test_a_resumed_fit_is_not_pretrained_again(tmp_path):
    small.fit(Pretraining(epochs=1), model=sigmoid_net, max_epochs=1).save_checkpoint(tmp_path / "a.ckpt")
    small.fit(again := Pretraining(), model=sigmoid_net, max_epochs=2, ckpt_path=tmp_path / "a.ckpt")
    assert again.layers == []


def test_pretraining_works_in_double_precision():
    small.fit(callback := Pretraining(epochs=1), model=sigmoid_net, max_epochs=1, precision="64-true")
    assert callback.layers == ["net.0"]


def pretrained_weights():
    trainer = small.fit(Pretraining(epochs=2), model=sigmoid_net, max_epochs=1, strategy="ddp", devices=2)
    return trainer.lightning_module.state_dict()


def test_all_ranks_start_from_one_pretraining():
    torch.testing.assert_close(*on_ranks(2, pretrained_weights), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Pretraining("dbn"), "autoencoder or rbm"),
        (lambda: Pretraining(epochs=0), "epochs=0"),
        (lambda: small.fit(Pretraining()), "Name the layers"),
        (lambda: pretrain(mlp(2), DIGITS.val_dataloader(), layers=["fc"]), "It has: net.2, net.5"),
        (lambda: pretrain(sigmoid_net(), [{"x": torch.ones(1)}]), r"\(\*inputs, target\)"),
        (lambda: screen(mlp, [2, 3], *[DIGITS.val_dataloader()] * 2, head="fc"), "not an nn.Linear"),
        (lambda: screen(mlp, [], [], []), "a candidate"),
        (lambda: screen(mlp, [2], [], []), "no batches"),
    ],
)
def test_mistakes_name_their_remedy(call, message):
    with pytest.raises(SetupError, match=message):
        call()
