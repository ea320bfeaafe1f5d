"""A small noisy regression, and each optimizer with settings at which it moves in a few steps."""

import torch
from torch import nn

from lightning_hypertune import optim

MAKERS = {
    "dog": lambda params: optim.DoG(params, start=1e-2),
    "ldog": lambda params: optim.LDoG(params, start=1e-2),
    "cocob": optim.COCOB,
    "mechanic": lambda params: optim.Mechanic(torch.optim.AdamW(params, 1.0), start=1e-2),
    "samuel": lambda params: optim.SAMUEL(torch.optim.Adam(params, 0.01), factors=[0.3, 3.0], restart=7),
    "prodigy": lambda params: optim.Prodigy(params, d0=1e-3),
    "dadapt": lambda params: optim.DAdaptAdam(params, d0=1e-2, growth_rate=1.02),
    "schedule_free": lambda params: optim.ScheduleFreeAdamW(params, 0.05),
    "gpc": lambda params: optim.GPC(params, 0.02, controller=optim.Controller(3)),
}


def batch(step, like):
    rng = torch.Generator().manual_seed(step)
    inputs = torch.randn(16, 3, generator=rng)
    targets = inputs[:, :2] * 2 + 0.1 * torch.randn(16, 2, generator=rng)
    return inputs.to(like), targets.to(like)


def network(dtype=torch.float64, device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).to(device, dtype)


def loss_of(model, step):
    inputs, targets = batch(step, model[0].weight)
    return (model(inputs) - targets).square().mean()


def take_step(model, optimizer, step):
    def closure():
        optimizer.zero_grad()
        loss = loss_of(model, step)
        loss.backward()
        return loss

    if hasattr(optimizer, "observe"):
        optimizer.observe(loss_of, model, step)
    return optimizer.step(closure)


def train(model, optimizer, steps):
    for step in steps:
        take_step(model, optimizer, step)
    return flat(model)


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def flat_loss(x, step):
    """The loss of `network` as a function of one vector, for the oracles."""
    w1, b1, w2, b2 = x.split([12, 4, 8, 2])
    inputs, targets = batch(step, x)
    return ((inputs @ w1.view(4, 3).T + b1).tanh() @ w2.view(2, 4).T + b2 - targets).square().mean()


flat_gradient = torch.func.grad(flat_loss)
