"""Meta-optimization against oracles that differentiate the whole rollout, and its stored controllers."""

import pytest
import torch
from problems import batch, flat, flat_gradient, flat_loss, network, take_step, train
from torch import nn

from lightning_hypertune import SetupError
from lightning_hypertune.optim import GPC, Controller, ConvexGPC
from lightning_hypertune.optim.controller import FORMAT_VERSION

H, K, RATE, LEAK, META_RATE = 3, 3, 0.05, 0.01, 0.2
RANKS = {"scalar": 0, "diagonal": 1, "matrix": 2}


def control(gains, disturbances, t):
    """The sum of M[i] d[t - i]."""
    terms = [(gains[i], disturbances[t - i]) for i in range(H) if t - i >= 0]
    return sum((m @ d if m.dim() == 2 else m * d for m, d in terms), 0 * gains.sum())


@pytest.mark.parametrize(
    ("gains", "replay", "normalise"),
    [
        ("scalar", True, False),
        ("diagonal", True, True),
        ("scalar", False, True),
        ("diagonal", False, False),
        ("matrix", False, False),
    ],
)
def test_the_deep_form(gains, replay, normalise):
    model = network()
    controller = Controller(H, gains=gains, learner="sgd", lr=META_RATE)
    optimizer = GPC(
        [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": RATE / 10}],
        RATE,
        controller=controller,
        **{"rollout": K, "normalise": normalise, "clip": 1.0, "replay": replay, "leak": LEAK},
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    rates = RATE * torch.tensor([1.0] * 16 + [0.1] * 10, dtype=torch.float64)
    xs, ds, factors, v = [flat(model)], [], [], 0
    matrix = torch.zeros(H, *[26] * RANKS[gains], dtype=torch.float64)

    def surrogate(matrix, t):
        y = xs[max(t - K, 0)]
        for s in range(max(t - K, 0), t):
            d = factors[s] * flat_gradient(y, s) if replay else ds[s]
            y = (1 - LEAK) * y + 0.9**s * rates * (control(matrix, ds, s) - d)
        return flat_loss(y, t) if replay else y @ flat_gradient(xs[t], t)

    for t in range(12):
        g = flat_gradient(xs[t], t)
        factor = min(1, 1 / g.norm())
        v = 0.999 * v + 0.001 * (factor * g) ** 2
        factors.append(factor / ((v / (1 - 0.999 ** (t + 1))).sqrt() + 1e-8) if normalise else factor)
        ds.append(factors[t] * g)
        if t:
            matrix = matrix - META_RATE * torch.func.grad(surrogate)(matrix, t)
        xs.append((1 - LEAK) * xs[t] + 0.9**t * rates * (control(matrix, ds, t) - ds[t]))
        take_step(model, optimizer, t)
        scheduler.step()
        torch.testing.assert_close(controller.matrix, matrix, rtol=1e-8, atol=1e-12)
        torch.testing.assert_close(flat(model), xs[-1], rtol=1e-9, atol=1e-12)
    assert matrix.abs().max() > 1e-3


def quadratic(x, step):
    inputs, targets = batch(step, x)
    return (inputs @ x - targets[:, 0]).square().mean() / 2


@pytest.mark.parametrize("gains", RANKS)
def test_the_convex_form_follows_its_linear_system_over_two_episodes(gains):
    x, rollout = nn.Parameter(torch.ones(3, dtype=torch.float64)), 5
    controller = Controller(H, gains=gains, learner="adagrad", lr=META_RATE, radius=0.5)
    optimizer = ConvexGPC([x], RATE, controller=controller, rollout=rollout, leak=LEAK)
    matrix, squares = torch.zeros(H, *[3] * RANKS[gains], dtype=torch.float64), 0
    one, zero = torch.eye(3, dtype=torch.float64), torch.zeros(3, 3, dtype=torch.float64)

    def advance(z, matrix, t, ws):
        inputs = batch(t, z)[0]
        hessian = inputs.T @ inputs / len(inputs)
        rows = [[(1 - LEAK) * one, zero, -RATE * one], [one, zero, zero], [hessian, -hessian, zero]]
        pushed = torch.cat([RATE * control(matrix, ws, t - 1) + zero[0], zero[0], ws[t]])
        return torch.cat([torch.cat(row, 1) for row in rows]) @ z + pushed

    def surrogate(matrix, t, zs, ws):
        z = zs[max(t - rollout, 0)]
        for s in range(max(t - rollout, 0), t):
            z = advance(z, matrix, s, ws)
        return quadratic(z[:3], t)

    for start in (1.0, -2.0):
        x.data.fill_(start)
        optimizer.reset()
        zs, ws = [torch.cat([x, x, zero[0]]).detach()], []
        for t in range(10):
            ws.append(torch.func.grad(quadratic)(zs[t][3:6], t))
            slope = torch.func.grad(surrogate)(matrix, t, zs, ws)
            if slope.any():
                squares = squares + slope.square().sum()
                matrix = matrix - META_RATE * slope / squares.sqrt()
                matrix = matrix * min(1, 0.5 / matrix.norm())
            zs.append(advance(zs[t], matrix, t, ws))
            optimizer.observe(quadratic, x, t)
            optimizer.zero_grad()
            quadratic(x, t).backward()
            optimizer.step()
            torch.testing.assert_close(controller.matrix, matrix, rtol=1e-8, atol=1e-12)
            torch.testing.assert_close(x.detach(), zs[-1][:3], rtol=1e-9, atol=1e-12)
    assert matrix.norm() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("make", [lambda p, **o: GPC(p, 0.02, replay=True, **o), ConvexGPC])
def test_a_replay_with_unchanged_gains_ends_at_the_present_weights(make):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2)).double()
    optimizer = make(model.parameters(), rollout=4, leak=LEAK, buffers=model.buffers())
    train(model, optimizer, range(8))
    optimizer.controller.learn = lambda slope: None
    train(model, optimizer, range(8, 12))
    seen = []
    model.register_forward_pre_hook(lambda *args: seen.append(flat(model)))
    present = flat(model)
    take_step(model, optimizer, 12)
    assert optimizer.controller.matrix.abs().max() > 1e-3
    assert sum(torch.allclose(weights, present, rtol=0, atol=1e-12) for weights in seen) == 2
    assert model[1].num_batches_tracked == 13


def test_one_gain_and_one_step_are_hypergradient_descent():
    model = network()
    controller = Controller(1, learner="sgd", lr=META_RATE)
    optimizer = GPC(model.parameters(), RATE, controller=controller, rollout=1, normalise=False)
    x, rate, last = flat(model), RATE, torch.zeros(26).double()
    for step in range(15):
        g = flat_gradient(x, step)
        rate, last = rate + META_RATE * RATE**2 * g @ last, g
        x = x - rate * g
    torch.testing.assert_close(train(model, optimizer, range(15)), x)


def test_the_adam_learner_is_adam():
    controller, gains = Controller(4, lr=0.1), nn.Parameter(torch.zeros(4).double())
    controller.fit_to(gains.detach())
    adam = torch.optim.Adam([gains], 0.1, eps=0)
    for gains.grad in torch.randn(5, 4, generator=torch.Generator().manual_seed(0)).double():
        controller.learn(gains.grad)
        controller.learn(gains.grad * torch.nan)
        adam.step()
    torch.testing.assert_close(controller.matrix, gains.detach())


def learned(**options):
    model, controller = network(), Controller(lr=0.05, **options)
    train(model, GPC(model.parameters(), controller=controller), range(30))
    return controller


def test_a_saved_controller_is_frozen_and_speeds_up_another_model(tmp_path):
    learned().save(tmp_path / "new/controller.pt")
    controller = Controller.load(tmp_path / "new/controller.pt").freeze()
    gains, losses = controller.matrix.float(), []
    for used in (controller, Controller(lr=1e-12)):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(3, 9), nn.Tanh(), nn.Linear(9, 2))
        optimizer = GPC(model.parameters(), controller=used, replay=used.frozen)
        losses.append([take_step(model, optimizer, step) for step in range(60)][-1])
    assert torch.equal(controller.matrix, gains) and losses[0] < 0.3 * losses[1]


def test_misuse_is_refused(tmp_path):
    model, path = nn.Sequential(nn.Linear(3, 2)), tmp_path / "controller.pt"
    with pytest.raises(SetupError, match="for 26 weights"):
        take_step(model, GPC(model.parameters(), controller=learned(gains="diagonal")), 0)
    with pytest.raises(SetupError, match=r"learned by GPC\(normalise=True\)"):
        ConvexGPC(model.parameters(), controller=learned())
    with pytest.raises(SetupError, match="observe"):
        ConvexGPC(model.parameters()).step()
    with pytest.raises(SetupError, match="learned nothing"):
        Controller().freeze()
    with pytest.raises(SetupError, match=r"(?s)history must be.*gains must be"):
        Controller(0, gains="full")
    torch.save(learned().state_dict() | {"format_version": FORMAT_VERSION + 1}, path)
    with pytest.raises(SetupError, match="Upgrade"):
        Controller.load(path)
    for write in (lambda: path.write_text("step,lr"), lambda: torch.save({"a": 1}, path), path.unlink):
        write()
        with pytest.raises(SetupError, match="not a saved controller"):
            Controller.load(path)
