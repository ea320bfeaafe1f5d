"""Each ready condition against finite differences of an independent solver, in float64."""

import itertools
from functools import partial

import pytest
import torch
from torch.autograd import gradcheck

from lightning_hypertune.implicit import (
    ConvergenceError,
    block_coordinate,
    custom_fixed_point,
    custom_root,
    kkt,
    mirror_descent,
    newton,
    project_ball,
    project_box,
    project_simplex,
    projected_gradient,
    prox_elastic_net,
    prox_l1,
    proximal_gradient,
    stationary,
)

tensor = partial(torch.tensor, dtype=torch.float64)
CURVATURE = tensor([[2.0, 0.5, 0.2], [0.5, 1.5, -0.3], [0.2, -0.3, 1.0]])
EYE, ONES = torch.eye(3).double(), torch.ones(3).double()
# The first three entries are the linear term, and the last shapes the curvature and the constraints.
THETA = tensor([1.6, 1.1, -0.25, 0.5])


def curvature(theta):
    return CURVATURE + theta[3] * EYE


def objective(x, theta):
    return x @ curvature(theta) @ x / 2 - theta[:3] @ x


def programme(matrix, linear, rows, bounds, equalities=0):
    """Minimise a quadratic with rows @ x <= bounds, or = for the first, by trying every active set."""
    for chosen in itertools.product([False, True], repeat=len(rows) - equalities):
        active = torch.tensor([True] * equalities + list(chosen))
        system = torch.block_diag(matrix, torch.zeros(active.sum(), active.sum()))
        system[3:, :3], system[:3, 3:] = rows[active], rows[active].T
        answer, singular = torch.linalg.solve_ex(system, torch.cat([linear, bounds[active]]))
        multipliers = torch.zeros_like(bounds).masked_scatter(active, answer[3:])
        if (
            not singular
            and (rows @ answer[:3] <= bounds + 1e-12).all()
            and (multipliers[equalities:] >= 0).all()
        ):
            return answer[:3], multipliers[:equalities], multipliers[equalities:]
    raise AssertionError("infeasible")


def free(_, theta):
    return torch.linalg.solve(curvature(theta), theta[:3])


def simplex_programme(_, theta):
    rows = torch.cat([ONES[None], -EYE])
    return programme(curvature(theta), theta[:3], rows, tensor([1, 0, 0, 0]), equalities=1)


def on_simplex(_, theta):
    return simplex_programme(_, theta)[0].clamp_min(0)


def in_box(_, theta):
    return programme(curvature(theta), theta[:3], torch.cat([EYE, -EYE]), theta[3].expand(6))[0]


def in_ball(_, theta):
    low, high = 0.0, 10.0
    for _ in range(55):
        x = torch.linalg.solve(curvature(theta) + (middle := (low + high) / 2) * EYE, theta[:3])
        low, high = (middle, high) if x.norm() > theta[3] else (low, middle)
    return x


def sparse(_, theta, l2=0.0, penalised=ONES):
    x, matrix = torch.zeros(3).double(), curvature(theta) + l2 * EYE
    for index in [0, 1, 2] * 20:
        pull = theta[index] - matrix[index] @ x + matrix[index, index] * x[index]
        x[index] = pull.sign() * (pull.abs() - theta[3] * penalised[index]).relu() / matrix[index, index]
    return x


def positive(_, theta):
    return programme(curvature(theta), theta[:3], -EYE, 0 * ONES)[0].clamp_min(0)


def l1(z, step, theta):
    return prox_l1(z, step * theta[3])


def simplex_kkt():
    return kkt(objective, equality=lambda x, _: x.sum(0, keepdim=True) - 1, inequality=lambda x, _: -x)


def cases(step):
    fixed = custom_fixed_point
    return {
        "stationary": custom_root(stationary(objective))(free),
        "kkt": custom_root(simplex_kkt())(simplex_programme),
        "kkt, inequalities alone": custom_root(kkt(objective, inequality=lambda x, t: x - t[3]))(
            lambda _, t: (lambda x, _, mu: (x, None, mu))(*programme(curvature(t), t[:3], EYE, t[3] * ONES))
        ),
        "lasso": fixed(proximal_gradient(objective, l1, step=step))(sparse),
        "elastic net": fixed(
            proximal_gradient(objective, lambda z, s, t: prox_elastic_net(z, s * t[3], s * t[0]), step=step)
        )(lambda _, t: sparse(_, t, l2=t[0])),
        "simplex": fixed(projected_gradient(objective, lambda z, _: project_simplex(z), step=step))(
            on_simplex
        ),
        "box": fixed(projected_gradient(objective, lambda z, t: project_box(z, -t[3], t[3]), step=step))(
            in_box
        ),
        "ball": fixed(projected_gradient(objective, lambda z, t: project_ball(z, t[3]), step=step))(in_ball),
        "entropy": fixed(mirror_descent(objective, step=step))(on_simplex),
        "other mirror": fixed(
            mirror_descent(
                objective, step=step, mirror=lambda x, _: x.sinh(), project=lambda y, _: y.asinh().relu()
            )
        )(positive),
        "newton": fixed(newton(stationary(objective), step=step))(free),
        "blocks": fixed(
            block_coordinate(lambda x, t: objective(torch.cat(x), t), [None, l1], step=[step, 0.7])
        )(lambda _, t: sparse(_, t, penalised=tensor([0, 1, 1])).split([1, 2])),
    }


def flat(solver):
    def function(theta):
        solution = solver(None, theta)
        return torch.cat([x for x in solution if x is not None]) if isinstance(solution, tuple) else solution

    return function


@pytest.mark.parametrize("name", cases(1.0))
def test_first_derivatives_match_finite_differences_at_any_step(name):
    solve = flat(cases(1.0)[name].__wrapped__)
    differences = [
        (solve(THETA + nudge) - solve(THETA - nudge)) / 2e-5 for nudge in 1e-5 * torch.eye(4).double()
    ]
    for step, jacobian in ((1.0, torch.func.jacrev), (0.1, torch.func.jacfwd)):
        found = jacobian(flat(cases(step)[name]))(THETA)
        torch.testing.assert_close(found, torch.stack(differences, 1), atol=1e-8, rtol=1e-6)


@pytest.mark.parametrize("name", cases(1.0))
def test_second_derivatives_match_finite_differences(name):
    gradient = torch.func.grad(lambda theta: flat(cases(0.5)[name])(theta).exp().sum())
    direction = tensor([0.3, -1.0, 0.6, 0.8])
    difference = (gradient(THETA + 1e-5 * direction) - gradient(THETA - 1e-5 * direction)) / 2e-5
    found = torch.func.jvp(gradient, (THETA,), (direction,))[1]
    torch.testing.assert_close(found, difference, atol=1e-7, rtol=1e-6)


def test_the_cases_have_active_and_inactive_constraints():
    for solver in (on_simplex, sparse, positive):
        assert (solver(None, THETA).abs() < 1e-12).sum() == 1
    assert (in_box(None, THETA).abs() > 0.5 - 1e-12).sum() == 1 and free(None, THETA).norm() > 0.5


@pytest.mark.parametrize("fault", ["infeasible", "negative multiplier"])
def test_kkt_refuses_a_point_that_is_only_complementary(fault):
    bound = 0.0 if fault == "infeasible" else 2.0
    condition = kkt(lambda x, t: (x - t).square().sum() / 2, inequality=lambda x, _: x - bound)
    solver = custom_root(condition)(lambda _, t: (t, None, 0 * t) if bound == 0 else (2 * t, None, -t))
    with pytest.raises(ConvergenceError, match="does not meet"):
        solver(None, tensor([1.0], requires_grad=True))[0].backward()


@pytest.mark.parametrize(
    ("mapping", "oracle"),
    [
        (proximal_gradient(objective, l1, step=0.4), sparse),
        (mirror_descent(objective, step=0.9), on_simplex),
        (newton(stationary(objective)), free),
    ],
)
def test_a_mapping_can_be_iterated_and_transformed(mapping, oracle):
    x = ONES / 3
    for _ in range(150):
        x = mapping(x, THETA)
    assert not x.requires_grad
    torch.testing.assert_close(x, oracle(None, THETA))
    torch.testing.assert_close(torch.vmap(mapping, (0, None))(x[None], THETA)[0], x)


def test_a_gradient_keeps_what_its_objective_captures():
    theta = THETA.clone().requires_grad_()
    assert gradcheck(lambda t: stationary(lambda x: objective(x, t))(ONES), theta, check_forward_ad=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stationary(lambda x: x)(ONES), "Sum its terms"),
        (lambda: simplex_kkt()(ONES, THETA), r"must return \(x, nu, mu\)"),
        (lambda: simplex_kkt()((ONES, None, ONES), THETA), "nu must be None just when"),
        (lambda: simplex_kkt()((ONES, ONES, ONES), THETA), "constraint that goes with nu"),
        (lambda: proximal_gradient(objective, l1, step=0), "step must"),
        (lambda: mirror_descent(objective, mirror=torch.log), "both"),
        (lambda: block_coordinate(objective, [l1], step=[1, 2]), "one each"),
        (lambda: block_coordinate(objective, [l1])(ONES, THETA), "1 blocks"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
