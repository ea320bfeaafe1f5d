"""Linear models, whose best response and best validation loss are known exactly (in float64)."""

import lightning as L
import pytest
import small
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_hypertune import Knob, STNCallback

FEATURES = 20


def draw(count, seed):
    """Correlated features, with signal in all their directions: shrinking W is then not the response."""
    fixed, rng = torch.Generator().manual_seed(3), torch.Generator().manual_seed(seed)
    rotation = torch.linalg.qr(torch.randn(FEATURES, FEATURES, generator=fixed, dtype=torch.float64))[0]
    spread = torch.cat([torch.full((14,), 2.0), torch.full((6,), 0.3)]).double()
    truth = rotation.T @ (0.4 * torch.randn(FEATURES, 1, generator=fixed, dtype=torch.float64))
    inputs = (torch.randn(count, FEATURES, generator=rng, dtype=torch.float64) * spread) @ rotation
    return inputs, inputs @ truth + 1.5 * torch.randn(count, 1, generator=rng, dtype=torch.float64)


TRAIN, VAL = draw(40, 0), draw(400, 1)
COVARIANCE, CROSS = TRAIN[0].T @ TRAIN[0] / 40, TRAIN[0].T @ TRAIN[1] / 40
PENALTIES = {"ridge": torch.eye(FEATURES, dtype=torch.float64), "dropout": COVARIANCE.diag().diag()}


def best_weights(problem, strength):
    return torch.linalg.solve(COVARIANCE + strength * PENALTIES[problem], CROSS)


def val_loss(weights):
    return F.mse_loss(VAL[0] @ weights, VAL[1]).item() / 2


def best_val_loss(problem):
    return min(val_loss(best_weights(problem, a)) for a in torch.logspace(-4, 1, 200).tolist())


class Regression(L.LightningModule):
    def __init__(self, net, lr=0.03, decay=0.0):
        super().__init__()
        self.net, self.lr, self.decay = net, lr, decay

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch[0]), batch[1]) / 2

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.lr, weight_decay=self.decay)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return [optimizer], [{"scheduler": cosine, "interval": "step"}]


def linear_model(problem, value):
    linear = nn.Linear(FEATURES, 1, bias=False)
    if problem == "ridge":
        return Regression(nn.Sequential(linear), 0.1, value)
    return Regression(nn.Sequential(nn.Dropout(value), linear), 0.04)


class KeepResponse(L.Callback):
    def __init__(self, tuner):
        self.tuner = tuner

    def on_train_batch_end(self, *args):
        self.response = self.tuner._loop.estimator.response


def tune(model, tuner, steps=1500):
    """Each batch is the training set 8 times over, which averages the dropout masks."""
    batch = [tensor.repeat(8, 1) for tensor in TRAIN]
    data = DataLoader([batch] * steps, batch_size=None), DataLoader([VAL], batch_size=None)
    keep = KeepResponse(tuner)
    trainer = small.fit(tuner, keep, model=model, data=data, max_steps=steps, precision="64-true")
    return trainer.lightning_module, keep.response


KNOBS = {"ridge": "weight_decay", "dropout": "dropout/*"}


@pytest.mark.parametrize(
    ("problem", "value", "options"),
    [("ridge", 0.1, {}), ("dropout", 0.12, {}), ("ridge", 0.1, {"paper": True})],
    ids=["ridge", "dropout", "ridge, exact linearisation"],
)
def test_the_response_matches_the_closed_form(problem, value, options):
    tuner = STNCallback(KNOBS[problem], lr=0.0, **options)
    _, response = tune(lambda: linear_model(problem, value), tuner, 600 if options else 1500)

    strength = value if problem == "ridge" else value / (1 - value)
    weights = best_weights(problem, strength)
    exact = -torch.linalg.solve(COVARIANCE + strength * PENALTIES[problem], PENALTIES[problem] @ weights)
    (learned,) = response.shift(torch.ones(1)).values()
    assert F.cosine_similarity(-weights, exact, dim=0) < 0.7
    assert F.cosine_similarity(learned.T, exact, dim=0) > 0.95


@pytest.mark.parametrize(
    ("problem", "start"), [("ridge", 0.0), ("ridge", 2.0), ("dropout", 0.0), ("dropout", 0.8)]
)
def test_tuning_ends_within_2_percent_of_the_best_validation_loss(problem, start):
    model, _ = tune(lambda: linear_model(problem, start), STNCallback(KNOBS[problem]))

    best = best_val_loss(problem)
    assert val_loss(best_weights(problem, start if problem == "ridge" else start / (1 - start))) > 1.1 * best
    assert val_loss(model.net[-1].weight.detach().T) < 1.02 * best


def test_a_deep_linear_network_with_the_jacobian_penalty_finds_the_best_ridge_solution():
    def model():
        return Regression(
            nn.Sequential(*(nn.Linear(FEATURES, n, bias=False) for n in (FEATURES, FEATURES, 1)))
        )

    tuner = STNCallback("jacobian", add="jacobian")
    first, second, third = (layer.weight.detach() for layer in tune(model, tuner)[0].net)

    assert val_loss((third @ second @ first).T) < 1.02 * best_val_loss("ridge")


class Toy(L.LightningModule):
    """The inner loss w^2 ignores the knob, but for a trace that makes it live: the true response is 0."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(1.0))
        self.knob = 2.0

    def training_step(self, batch, batch_idx):
        return self.w**2 + 1e-6 * self.knob * self.w

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02)


def test_the_uncentred_response_strays_on_the_toy_problem():
    def peak(method):
        toy, slopes = Toy(), []
        tuner = STNCallback(Knob(toy, "knob", range=(-4, 4)), method=method, every=1, lr=0.0)

        class Watch(L.Callback):
            def on_train_batch_end(self, *args):
                slopes.append(tuner._loop.estimator.response.shift(torch.ones(1))["w"].abs().item())

        data = DataLoader(range(100)), DataLoader(range(1))
        small.fit(tuner, Watch(), model=lambda: toy, data=data, max_epochs=1, precision="64-true")
        return max(slopes)

    stray = peak("stn")
    assert stray > 0.2
    assert peak("centered") < stray / 3
    assert peak("delta") < stray / 5
