"""Each optimizer against its formula, written out on one float64 vector, step by step."""

import math

import pytest
import torch
from problems import flat, flat_gradient, flat_loss, network, take_step

from lightning_hypertune import optim
from lightning_hypertune.optim import cocob

EPS = 1e-8
STEPS = 40
# The two layers' groups have the multipliers 1 and 0.1.
RATES = torch.tensor([1.0] * 16 + [0.1] * 10, dtype=torch.float64)


def groups(model, lr=1.0):
    return [{"params": model[0].parameters(), "lr": lr}, {"params": model[2].parameters(), "lr": lr / 10}]


def follows(model, optimizer, oracle, decay_by=1.0):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, decay_by)
    start = flat(model)
    for step, expected in enumerate(oracle(start.clone())):
        take_step(model, optimizer, step)
        scheduler.step()
        torch.testing.assert_close(flat(model) - start, expected - start, rtol=1e-7, atol=1e-13)
    assert step == STEPS - 1 and (flat(model) - start).norm() > 1e-3


@pytest.mark.parametrize(("kind", "sizes"), [(optim.DoG, [26]), (optim.LDoG, [12, 4, 8, 2])])
def test_dog_and_its_average(kind, sizes):
    model = network()
    optimizer = kind(groups(model), start=1e-3, weight_decay=0.01)

    def norms(vector):
        return torch.cat([part.norm().expand(len(part)) for part in vector.split(sizes)])

    def oracle(x):
        x0, mean, r, squares = x, x, 1e-3 * (1 + norms(x)), EPS
        for t in range(1, STEPS + 1):
            g = flat_gradient(x, t - 1) + 0.01 * x
            r, squares = r.maximum(norms(x - x0)), squares + norms(g) ** 2
            x = x - 0.99 ** (t - 1) * RATES * r / squares.sqrt() * g
            mean = mean + 9 / (t + 8) * (x - mean)
            yield x
            with optimizer.averaged():
                torch.testing.assert_close(flat(model), mean, rtol=1e-10, atol=1e-13)

    follows(model, optimizer, oracle, 0.99)


@pytest.mark.parametrize("batch", [1000, 10])
def test_cocob(batch, monkeypatch):
    monkeypatch.setattr(cocob, "_CPU_BATCH", batch)

    def oracle(x):
        x0, largest, total, reward, pull = x, torch.full_like(x, EPS), 0, 0, 0
        for step in range(STEPS):
            g = flat_gradient(x, step) + 0.01 * x
            largest, total, pull = largest.maximum(g.abs()), total + g.abs(), pull - g
            reward = (reward - g * (x - x0) / RATES).relu()
            x = x0 + RATES * pull * (largest + reward) / (largest * (total + largest).maximum(20 * largest))
            yield x

    model = network()
    follows(model, optim.COCOB(groups(model), alpha=20, weight_decay=0.01), oracle)


@pytest.mark.parametrize("decay", [0.0, 0.01])
def test_mechanic(decay):
    def oracle(x):
        betas = 1 - 0.1 ** torch.arange(1, 7, dtype=torch.float64)
        x0, delta, velocity = x, torch.zeros_like(x), 0
        m = v = r = torch.zeros_like(betas)
        s = torch.full_like(betas, 1e-3)
        for step in range(STEPS):
            g = flat_gradient(x, step)
            velocity = 0.9 * velocity + g
            h = delta @ (g + decay * s.sum() * g.norm() * x / (x.norm() + EPS))
            delta = delta + 0.99**step * RATES * velocity
            clipped = h.clamp(-m, m)
            m, v, r = (betas * m).maximum(h.abs() + EPS), betas**2 * v + h**2, betas * r + clipped * s
            s = (1e-3 * m / 6 + r.relu()) / (v.sqrt() + EPS)
            x = x0 - s.sum() * delta
            yield x

    model = network()
    base = torch.optim.SGD(groups(model), momentum=0.9)
    follows(model, optim.Mechanic(base, start=1e-3, decay=decay), oracle, 0.99)


def test_samuel():
    """The oracle takes the optimizer's draws, whose law the next test checks."""
    model, factors, mixing = network(), [0.1, 1.0, 5.0], torch.tensor([1.0, 0.25], dtype=torch.float64)
    base = torch.optim.Adagrad(groups(model, 0.1), eps=EPS)
    optimizer = optim.SAMUEL(base, factors=factors, mixing_rates=mixing.tolist(), restart=15)
    points, squares, weights = [flat(model)] * 3, [0.0] * 3, mixing.repeat(3, 1)
    leaders = set()
    for step in range(STEPS):
        before = optimizer.leader
        loss = take_step(model, optimizer, step)
        losses = torch.stack([flat_loss(x, step) for x in points])
        torch.testing.assert_close(loss, losses[before])
        weights = weights * (mixing * (losses[optimizer.drawn] - losses)[:, None]).exp()
        for i, factor in enumerate(factors):
            g = flat_gradient(points[i], step)
            squares[i] = squares[i] + g**2
            points[i] = points[i] - 0.1 * factor * RATES * g / (squares[i].sqrt() + EPS)
        leader = optimizer.leader
        if step % 15 == 14:
            points, squares, weights = [points[leader]] * 3, [squares[leader]] * 3, mixing.repeat(3, 1)
        assert weights.sum(1)[leader] == pytest.approx(weights.sum(1).max().item(), rel=1e-12)
        torch.testing.assert_close(optimizer.log_weights.exp(), weights, rtol=1e-8, atol=0)
        torch.testing.assert_close(flat(model), points[leader], rtol=1e-9, atol=1e-12)
        leaders.add(leader)
    assert len(leaders) > 1


def test_samuel_draws_in_proportion_to_the_weights():
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = optim.SAMUEL(torch.optim.SGD([weight]), factors=[1, 2], mixing_rates=[1, 0.5], restart=1000)
    optimizer.log_weights[1] += math.log(4)
    draws = []
    for _ in range(300):
        optimizer.step(lambda: torch.zeros(()))
        draws.append(optimizer.drawn)
    assert sum(draws) / 300 == pytest.approx(0.8, abs=0.07)


def test_prodigy_has_the_published_defaults():
    def oracle(x):
        x0, d, b, m, v, r, s = x, 1e-3, 0.999**0.5, 0, 0, 0, 0
        for t in range(1, STEPS + 1):
            g = flat_gradient(x, t - 1)
            a = d * (1 - 0.999**t) ** 0.5 / (1 - 0.9**t)
            m, v = 0.9 * m + 0.1 * d * g, 0.999 * v + 0.001 * d**2 * g**2
            r, s = b * r + a * d * g @ (x0 - x), b * s + a * d * g
            d = max(d, r / s.abs().sum())
            x = x - a * m / (v.sqrt() + d * EPS) - a * 0.1 * x
        return x

    model = network()
    expected, optimizer = oracle(flat(model)), optim.Prodigy(model.parameters(), d0=1e-3, weight_decay=0.1)
    for step in range(STEPS):
        take_step(model, optimizer, step)
    # The package sums in float32.
    torch.testing.assert_close(flat(model), expected, rtol=1e-4, atol=1e-5)


def test_schedule_free_shows_its_average():
    model = network()
    optimizer = optim.ScheduleFreeAdamW(groups(model, 0.05))

    def oracle(x):
        z, v = x, 0
        for t in range(1, STEPS + 1):
            g = flat_gradient(0.9 * x + 0.1 * z, t - 1)
            v = 0.999 * v + 0.001 * g**2
            z = z - 0.05 * RATES * g / ((v / (1 - 0.999**t)).sqrt() + EPS)
            x = x + (z - x) / t
            yield 0.9 * x + 0.1 * z
            with optimizer.averaged():
                torch.testing.assert_close(flat(model), x, rtol=1e-6, atol=1e-7)

    follows(model, optimizer, oracle)
