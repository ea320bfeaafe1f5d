"""The decorators: every mode of differentiation, against autograd through converged iterations."""

import gc
import math
from collections import namedtuple
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lightning_hypertune import implicit
from lightning_hypertune.implicit import (
    ConvergenceError,
    ConvergenceWarning,
    custom_fixed_point,
    custom_root,
    stationary,
)

close = partial(assert_close, rtol=1e-6, atol=1e-8)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


MIXING = 0.2 * normal(3, 3, seed=1)  # Not symmetric.
THETA = normal(3, seed=2)
ZERO = torch.zeros(3, dtype=torch.float64)


def layer(x, theta):
    return torch.tanh(MIXING @ x + theta) * theta.cos()


def iterate(init, theta, steps=30):
    for _ in range(steps):
        init = layer(init, theta)
    return init


unrolled = partial(iterate, ZERO)
equilibrium = partial(custom_fixed_point(layer)(iterate), ZERO)


def cube(x, theta):
    return x**3 - theta


@custom_root(cube)
def bisect(_, theta):
    low, high = 0.0, 10.0
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if middle**3 < theta.item() else (low, middle)
    return low


def scalar(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


def dual_tangent(function, theta):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(theta, theta.sin()))).tangent


BATCH = normal(2, 3, seed=3)
MODES = {
    "autograd": lambda f: torch.autograd.functional.jacobian(f, THETA),
    "autograd twice": lambda f: torch.autograd.functional.hessian(lambda t: f(t).prod(), THETA),
    "dual": lambda f: dual_tangent(f, THETA),
    "grad": lambda f: func.grad(lambda t: f(t).prod())(THETA),
    "vjp": lambda f: func.vjp(f, THETA)[1](BATCH[0]),
    "jacrev": lambda f: func.jacrev(f)(THETA),
    "jacfwd": lambda f: func.jacfwd(f)(THETA),
    "rev rev": lambda f: func.jacrev(func.jacrev(f))(THETA),
    "fwd rev": lambda f: func.jacfwd(func.jacrev(f))(THETA),
    "rev fwd": lambda f: func.jacrev(func.jacfwd(f))(THETA),
    "fwd fwd": lambda f: func.jacfwd(func.jacfwd(f))(THETA),
    "third": lambda f: func.grad(func.grad(func.grad(lambda s: f(s * THETA).sum())))(THETA[0]),
    "vmap": lambda f: func.vmap(f, in_dims=1)(BATCH.T),
    "vmap vmap": lambda f: func.vmap(func.vmap(f))(torch.stack([BATCH, -BATCH])),
    "vmap jacrev": lambda f: func.vmap(func.jacrev(f))(BATCH),
    "vmap jacfwd": lambda f: func.vmap(func.jacfwd(f))(BATCH),
    "jacrev vmap": lambda f: func.jacrev(func.vmap(f))(BATCH),
    "autograd vmap": lambda f: torch.autograd.functional.jacobian(func.vmap(f), BATCH),
    "vmap hessian": lambda f: func.vmap(func.hessian(lambda t: f(t).sum()))(BATCH),
}


@pytest.mark.parametrize("mode", MODES)
def test_a_non_symmetric_fixed_point_in_every_mode(mode):
    close(MODES[mode](equilibrium), MODES[mode](unrolled))


def test_a_non_symmetric_fixed_point_matches_finite_differences():
    theta = THETA.clone().requires_grad_()
    assert gradcheck(equilibrium, theta, atol=1e-7, rtol=1e-6, check_forward_ad=True)
    assert gradgradcheck(equilibrium, theta, atol=1e-7, rtol=1e-6, check_fwd_over_rev=True)


def test_bisection_has_second_and_third_derivatives():
    theta = scalar(2.0)
    assert gradgradcheck(partial(bisect, None), theta)
    derivative, factor = bisect(None, theta), 1.0
    for order in range(3):
        (derivative,) = torch.autograd.grad(derivative, theta, create_graph=True)
        factor *= 1 / 3 - order
        assert derivative.item() == pytest.approx(factor * 2 ** (-2 / 3 - order))


ROWS, TARGETS = normal(20, 4), normal(20, seed=1)


def ridge_loss(weights, penalty):
    return (ROWS @ weights - TARGETS).square().sum() + (penalty * weights.square()).sum()


def ridge(_, penalty):
    return torch.linalg.solve(ROWS.T @ ROWS + penalty * torch.eye(4), ROWS.T @ TARGETS)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "name",
    ["auto_solve", "conjugate_gradient", "normal_cg", "gmres", "bicgstab", "neumann", "lissa", "direct"],
)
def test_every_linear_solver_with_either_sign(name, sign):
    gradient = stationary(ridge_loss)
    decorate = custom_root(lambda *args: sign * gradient(*args), linear_solver=getattr(implicit, name))
    for mode in (func.jacrev, func.jacfwd, lambda f, _: func.grad(func.grad(lambda *a: f(*a).sum(), 1), 1)):
        close(*(mode(f, 1)(None, scalar(0.7).detach()) for f in (decorate(ridge), ridge)))


@pytest.mark.parametrize("sign", [1, -1])
def test_damping_shrinks_the_derivative_with_either_sign(sign):
    decorate = custom_root(
        lambda x, t: sign * (2 * x - t), linear_solver=partial(implicit.auto_solve, damping=1.0)
    )
    close(func.jacrev(decorate(lambda _, t: t / 2), 1)(None, THETA), torch.eye(3).double() / 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_scikit_learn_solver(dtype):
    @custom_root(stationary(lambda weights, penalty: ridge_loss(weights.double(), penalty)))
    def fit(_, penalty):
        return Ridge(penalty.item(), fit_intercept=False).fit(ROWS.numpy(), TARGETS.numpy()).coef_

    penalties = torch.tensor([0.5, 4.0], dtype=dtype)
    found, expected = (func.vmap(func.jacrev(partial(f, None)))(penalties) for f in (fit, ridge))
    assert_close(found, expected, rtol=1e-3 if dtype == torch.float32 else 1e-6, atol=0)


def test_nested_containers_constants_and_options():
    Pair = namedtuple("Pair", "first rest")

    def condition(x, theta, power, labels):
        first, rest = x["pair"]
        return {  # In another order than the solution.
            "pair": Pair(first**power - theta["a"], [rest[0] - first * theta["b"][0][labels], None]),
            "sum": x["sum"] - rest[0].sum(),
        }

    def solve(_, theta, power, labels, *, convert=lambda x: x):
        first = theta["a"] ** (1 / power)
        rest = first * theta["b"][0][labels]
        return {"sum": convert(rest.sum()), "pair": Pair(first, [convert(rest), None])}

    def loss(solver, theta):
        x = solver(None, theta, 3, torch.tensor([[0, 1], [1, 2]]))
        return x["sum"].sin() + x["pair"].rest[0].prod()

    theta = {"a": THETA[0].exp(), "b": (THETA,)}
    decorated = partial(custom_root(condition)(solve), convert=np.asarray)
    for mode in (func.grad, func.jacfwd, func.hessian):
        close(mode(partial(loss, decorated))(theta), mode(partial(loss, solve))(theta))


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(size=st.integers(1, 8), seed=st.integers(0, 999), scale=st.sampled_from([-1e-8, 1.0, 1e8]))
def test_arbitrary_linear_equations_in_any_units(size, seed, scale):
    theta = normal(size, size, seed=seed), normal(size, seed=seed + 1)
    solver = custom_root(lambda x, a, b: scale * (a @ x - b))(lambda _, a, b: torch.linalg.solve(a, b))
    found, expected = (
        func.grad(lambda a, b, f=f: f(a, b).sin().sum(), (0, 1))(*theta)
        for f in (partial(solver, None), torch.linalg.solve)
    )
    close(found, expected)


def test_the_jacobian_error_is_linear_in_the_inner_error():
    exact, errors = func.jacrev(unrolled)(THETA), []
    for size in (1e-2, 1e-3, 1e-4, 1e-5):
        solver = custom_fixed_point(layer, tolerance=1.0)(
            lambda _, t, size=size: unrolled(t) + size * BATCH[0]
        )
        errors.append((func.jacrev(solver, 1)(None, THETA) - exact).norm().item() / size)
    assert errors == pytest.approx([errors[-1]] * 4, rel=0.05)


def test_the_solver_may_train_and_write_in_place():
    @custom_root(lambda x, anchor: 2 * x - anchor)
    def train(x, anchor):
        optimizer = torch.optim.SGD([x.requires_grad_()], lr=0.4)
        for _ in range(20):
            optimizer.zero_grad()
            (x @ x - anchor @ x).backward()
            optimizer.step()
        return x

    theta = THETA.clone().requires_grad_()
    train(theta, theta).mul_(2).sum().backward()
    close((theta.detach(), theta.grad), (THETA, torch.ones_like(THETA)))
    with torch.no_grad():
        close(train(theta, theta), THETA / 2)


def test_a_solver_inside_a_condition():
    outer = custom_root(lambda x, t: bisect(None, x) - t)(lambda _, t: t**3)
    assert gradcheck(partial(outer, None), scalar(1.2), check_forward_ad=True)
    assert gradgradcheck(partial(outer, None), scalar(1.2))


def test_checkpointing_and_a_second_backward_pass():
    theta = scalar(0.7)
    solver = custom_root(stationary(ridge_loss))(ridge)
    total = checkpoint(lambda t: solver(None, t).sin().sum(), theta, use_reentrant=False)
    expected = torch.autograd.grad(ridge(None, theta).sin().sum(), theta)
    for _ in range(2):
        close(torch.autograd.grad(total, theta, retain_graph=True), expected)


def test_attention_in_an_objective():
    def objective(x, theta):
        mixed = torch.nn.functional.scaled_dot_product_attention(x.view(1, 1, 1, 3), *[BATCH[None, None]] * 2)
        return (x - theta).square().sum() + 0.1 * mixed.sum()

    @custom_root(stationary(objective))
    def descend(x, theta):
        for _ in range(20):
            x = x - 0.5 * stationary(objective)(x, theta)
        return x

    assert gradcheck(partial(descend, ZERO), THETA.clone().requires_grad_(), fast_mode=True)
    assert torch.backends.cuda.flash_sdp_enabled()


def test_extras():
    solver = custom_fixed_point(layer, has_aux=True)(
        lambda _, t: (unrolled(t), {"steps": 30, "twice": 2 * t})
    )
    x, extras = solver(None, THETA.clone().requires_grad_())
    assert x.requires_grad and extras["steps"] == 30 and not extras["twice"].requires_grad
    with pytest.raises(TypeError, match="must all be tensors"):
        func.vmap(partial(solver, None))(BATCH)
    solver = custom_fixed_point(layer, has_aux=True)(lambda _, t: (unrolled(t), 2 * t))
    close(func.vmap(func.jacrev(partial(solver, None), has_aux=True))(BATCH)[1], 2 * BATCH)


# Failures


@pytest.mark.parametrize("mode", ["autograd", "dual", "jacrev", "jacfwd"])
def test_a_singular_system_is_an_error_with_its_residual(mode):
    solver = custom_root(lambda x, t: (x - t) * torch.tensor([1, 1, 0]) + t - THETA)(lambda _, t: t)
    with pytest.raises(ConvergenceError, match=r"relative residual of \d"):
        MODES[mode](partial(solver, None))


def test_too_few_steps_are_an_error_or_a_warning():
    decorate = partial(custom_fixed_point, layer, linear_solver=partial(implicit.gmres, max_steps=1))
    with pytest.raises(ConvergenceError, match=r"relative residual of 0\.\d+ after 1 steps"):
        MODES["grad"](partial(decorate()(iterate), ZERO))
    with pytest.warns(ConvergenceWarning, match="relative residual"):
        assert MODES["grad"](partial(decorate(on_failure="warn")(iterate), ZERO)).isfinite().all()


@pytest.mark.parametrize("mode", ["autograd", "dual", "vmap jacrev"])
@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12, math.nan])
def test_a_point_that_is_no_root_has_a_value_but_no_derivative(mode, scale):
    solver = partial(custom_root(lambda x, t: scale * (x - layer(x, t)))(iterate), ZERO, steps=1)
    close(solver(THETA.clone().requires_grad_()), layer(ZERO, THETA))
    with pytest.raises(ConvergenceError, match="does not meet its condition: the residual is"):
        MODES[mode](solver)


def test_a_root_at_zero_is_accepted():
    solver = custom_root(lambda x, t: x - t)(lambda _, t: t + 1e-9)
    close(func.jacrev(solver, 1)(None, ZERO), torch.eye(3).double())


def test_an_overflow_from_upstream_passes_through_as_nan():
    assert func.vjp(equilibrium, THETA)[1](THETA * math.inf)[0].isnan().all()


@pytest.mark.parametrize("mode", ["autograd", "dual", "grad", "jacfwd", "fwd rev", "vmap jacrev"])
@pytest.mark.parametrize("passed", [False, True])
def test_a_captured_tensor_is_an_error(mode, passed):
    def function(theta):
        solver = custom_fixed_point(lambda x, _: layer(x, theta))(iterate)
        return theta + solver(ZERO, theta if passed else theta.detach())

    with pytest.raises((ValueError, RuntimeError), match="Pass it in"):
        MODES[mode](function)


def test_a_captured_module_is_an_error_unless_no_gradient_is_wanted():
    module = torch.nn.Linear(3, 3).double()
    solver = custom_root(stationary(lambda x: (x - module(THETA)).square().sum()))(lambda _: module(THETA))
    with pytest.raises(ValueError, match="named_parameters"):
        solver(None)
    with torch.no_grad():
        close(solver(None), module(THETA))


@pytest.mark.parametrize("mode", ["autograd", "dual", "grad", "jacfwd", "fwd rev"])
def test_captured_constants_and_inner_transforms_are_fine(mode):
    slope = func.grad(lambda x, t: (x.square() / 2 - x * t.sin()).sum())

    def function(theta):
        two = torch.ones(3).double() * 2  # Made inside the transform, which wraps it.
        solver = custom_root(lambda x, t: slope(two * x, t) + 0 * theta.detach())(lambda _, t: t.sin() / two)
        return solver(None, theta).sum()

    close(MODES[mode](function), MODES[mode](lambda theta: theta.sin().sum() / 2))


def test_a_closure_is_read_when_the_solver_is_called():
    theta, total = scalar(1.0), 0
    for factor in (2, 3):
        total = total + custom_root(lambda x, t: x - factor * t)(lambda _, t: factor * t)(None, theta)  # noqa: B023
    assert torch.autograd.grad(total, theta)[0].item() == pytest.approx(5)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return 2 * gradient


def test_a_function_that_is_differentiable_only_once_is_never_a_silent_zero():
    solver = partial(custom_root(lambda x, t: x + Doubled.apply(x) - t)(lambda _, t: t / 3), None)
    close(MODES["jacrev"](solver), torch.eye(3).double() / 3)
    for mode in ("jacfwd", "autograd twice"):
        with pytest.raises(RuntimeError, match="once_differentiable"):
            MODES[mode](solver)


class HalfSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square() / 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


class HalfSquareOnce(HalfSquare):
    backward = staticmethod(torch.autograd.function.once_differentiable(HalfSquare.backward))


def test_the_curvature_of_a_custom_function_at_the_end_of_an_objective_is_never_dropped():
    def slope(function):
        condition = stationary(lambda x, t: function.apply(x - 1) + t * x**2 / 2)
        theta = torch.tensor(1.0, requires_grad=True)
        return torch.autograd.grad(custom_root(condition)(lambda _, t: 1 / (1 + t))(None, theta), theta)[0]

    assert slope(HalfSquare).item() == pytest.approx(-0.25)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        slope(HalfSquareOnce)


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("read", [float, lambda a: (1 * a).item(), lambda a: a.detach().numpy().item()])
def test_a_parameter_that_is_read_past_autograd_is_told_from_an_unused_one(read):
    a, b = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True)
    with pytest.raises(ValueError, match="its gradient would be 0"):
        custom_root(lambda x, a, b: x - read(a) - b)(lambda _, a, b: a + b)(None, a, b)
    unused = custom_root(lambda x, a, b: x - b**2 + 0 * read(b))(lambda _, a, b: b**2)
    first = torch.autograd.grad(unused(None, a, b), (a, b), create_graph=True)
    assert [x.item() for x in (*first, *torch.autograd.grad(first[1], b))] == pytest.approx([0, 2, 2])


@pytest.mark.parametrize("make", [implicit.newton, lambda gradient: lambda x, t: x - gradient(x, t)])
def test_a_ready_condition_is_right_in_inference_mode(make):
    mapping = make(stationary(lambda x, t: (x - t).square().sum() / 2))
    solver = partial(custom_fixed_point(mapping)(mapping), torch.zeros(2))
    weight = torch.tensor([1.0, 2.0], requires_grad=True)
    with torch.inference_mode():
        assert solver(weight).tolist() == [1, 2]
        assert torch.vmap(solver)(torch.eye(2)).tolist() == [[1, 0], [0, 1]]
        with torch.enable_grad():
            assert solver(weight).tolist() == [1, 2]
        for transform in (func.jacfwd, func.jacrev):
            with pytest.raises(RuntimeError, match="inference_mode=False"):
                transform(solver)(torch.ones(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: custom_root(cube, linear_solver="cg"), "must be a function"),
        (lambda t: custom_root(cube, tolerance=0), "tolerance must"),
        (lambda t: custom_root(cube, on_failure="ignore"), "'raise' or 'warn'"),
        (lambda t: custom_root(iterate)(ZERO, t), "Give the decorator a condition"),
        (lambda t: bisect(None, theta=t), "by position"),
        (lambda t: bisect(None, t * 1j), "view_as_real"),
        (lambda t: custom_root(cube)(lambda _, t: None)(None, t), "floating-point tensors"),
        (lambda t: custom_root(cube)(lambda _, t: (t, "done"))(None, t), "has_aux=True"),
        (lambda t: custom_root(cube, has_aux=True)(lambda _, t: t)(None, t), "must return a pair"),
        (lambda t: custom_root(lambda x, t: x.sum())(lambda _, t: ZERO)(None, t), "shaped like"),
        (lambda t: custom_root(lambda x, t: x[0])(lambda _, t: (t, t))(None, t), "structure"),
        (lambda t: custom_root(lambda x, t: x - t.item())(lambda _, t: t)(None, t), "written in torch"),
        (lambda t: custom_fixed_point(lambda x, t: t.detach())(lambda _, t: t)(None, t), "written in torch"),
        (
            lambda t: custom_root(cube, linear_solver=lambda _, b: b)(lambda _, t: t)(None, t).backward(),
            "SolveResult",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(scalar(1.0))


# Cost


def live_tensors():
    return sum(issubclass(type(item), torch.Tensor) for item in gc.get_objects())


def test_live_tensors_stay_flat_over_200_solves():
    solver, theta, counts = custom_root(stationary(ridge_loss))(ridge), scalar(0.7), []
    gc.disable()  # So that a reference cycle counts as a leak.
    try:
        for solves in (1, 200):
            for _ in range(solves):
                solver(None, theta).sum().backward()
            counts.append(live_tensors())
    finally:
        gc.enable()
    assert counts[1] <= counts[0]


def test_what_is_saved_does_not_grow_with_the_iterations():
    def saved(steps):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            equilibrium(THETA.clone().requires_grad_(), steps=steps).sum().backward()
        return sizes

    assert saved(20) == saved(1000)


@pytest.mark.parametrize("mode", [torch.autograd.functional.jacobian, lambda f, x: func.jacrev(f)(x)])
def test_all_hessian_vector_products_share_one_graph(mode):
    evaluations, products = [], []

    def counting(matvec, rhs):
        return implicit.auto_solve(lambda v: products.append(1) or matvec(v), rhs)

    condition = stationary(lambda *args: evaluations.append(1) or ridge_loss(*args))
    solver = custom_root(condition, linear_solver=counting)(ridge)
    mode(lambda penalty: solver(None, penalty).sum(), scalar(0.7))
    assert len(evaluations) == 1 and len(products) >= 4
