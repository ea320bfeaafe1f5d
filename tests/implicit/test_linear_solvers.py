"""The linear solvers against dense float64 algebra."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_hypertune.implicit import (
    auto_solve,
    bicgstab,
    conjugate_gradient,
    direct,
    gmres,
    lissa,
    neumann,
    normal_cg,
    spectral_radius,
)

GENERAL = [auto_solve, normal_cg, gmres, bicgstab, direct]
SOLVERS = [*GENERAL, conjugate_gradient, neumann, lissa]
quick = settings(max_examples=15, deadline=None, derandomize=True, database=None)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def with_spectrum(values, seed=0):
    axes = torch.linalg.qr(normal(len(values), len(values), seed=seed)).Q
    return axes * torch.as_tensor(values, dtype=torch.float64) @ axes.T


def definite(size=12, seed=0):
    return with_spectrum(torch.linspace(0.5, 4, size), seed)


def assert_solves(result, matrix, rhs):
    assert result.converged
    expected = torch.linalg.solve(matrix, rhs)
    assert (result.solution - expected).norm() <= 1e-6 * expected.norm()


@pytest.mark.parametrize("solver", SOLVERS)
@quick
@given(size=st.integers(1, 20), seed=st.integers(0, 999), damping=st.sampled_from([0.0, 0.3]))
def test_definite_systems(solver, size, seed, damping):
    matrix, rhs = definite(size, seed), normal(size, seed=seed + 1)
    assert_solves(solver(matrix.mv, rhs, damping=damping), matrix + damping * torch.eye(size).double(), rhs)


@pytest.mark.parametrize("solver", GENERAL)
@quick
@given(size=st.integers(1, 15), seed=st.integers(0, 999))
def test_arbitrary_systems(solver, size, seed):
    matrix, rhs = normal(size, size, seed=seed), normal(size, seed=seed + 1)
    assert_solves(solver(matrix.mv, rhs), matrix, rhs)


@pytest.mark.parametrize("solver", GENERAL)
@pytest.mark.parametrize(
    "matrix",
    [
        -definite(),
        with_spectrum([-2, -1, 1, 3]),
        torch.tensor([[0.0, 1], [-1, 0]]).double(),
        torch.eye(6).double().roll(1, 0),
    ],
    ids=["negative", "indefinite", "rotation", "cycle"],
)
def test_systems_that_break_simple_methods(solver, matrix):
    rhs = torch.eye(len(matrix)).double()[0]
    assert_solves(solver(matrix.mv, rhs), matrix, rhs)


@pytest.mark.parametrize("skew", [1e-6, 1e-4, 1e-3, 1e-2, 1e-1])
def test_default_solves_nearly_symmetric_systems(skew):
    matrix, rhs = with_spectrum(torch.logspace(-3, 0, 60)) + skew * normal(60, 60, seed=3) / 8, normal(60)
    assert_solves(auto_solve(matrix.mv, rhs), matrix, rhs)


def test_default_costs_what_cg_does_on_a_definite_system():
    matrix, rhs = with_spectrum(torch.logspace(-3, 0, 60)), normal(60)
    assert auto_solve(matrix.mv, rhs).steps == conjugate_gradient(matrix.mv, rhs).steps


@pytest.mark.parametrize("solver", [solver for solver in SOLVERS if solver is not direct])
def test_truncation_reports_the_true_residual(solver):
    matrix, rhs = definite(), normal(12)
    result = solver(matrix.mv, rhs, max_steps=3)
    assert result.steps == 3 and not result.converged
    assert result.residual == pytest.approx(((rhs - matrix @ result.solution).norm() / rhs.norm()).item())


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("spectrum", [[0, 0, 0], [0, 1, 2]])
def test_singular_systems_do_not_converge(solver, spectrum):
    result = solver(with_spectrum(spectrum).mv, normal(3, seed=5), max_steps=100)
    assert not result.converged and result.residual > 1e-3


@pytest.mark.parametrize("solver", SOLVERS)
def test_nan_never_converges(solver):
    assert not solver(lambda v: v * math.nan, normal(3)).converged
    assert not solver(lambda v: v, normal(3) * math.inf).converged


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("scale", [0.0, 1e-30, 1.0, 1e30])
def test_float32_at_any_scale(solver, scale):
    matrix, rhs = definite(), normal(12)
    result = solver(matrix.float().mv, rhs.float() * scale)
    expected = torch.linalg.solve(matrix, rhs) * scale
    assert result.converged
    torch.testing.assert_close(result.solution.double(), expected, rtol=0, atol=2e-3 * scale)


@pytest.mark.parametrize("solver", SOLVERS)
def test_nothing_else_is_touched(solver):
    rhs, weight = normal(4), torch.ones(4, dtype=torch.float64, requires_grad=True)
    state = torch.get_rng_state()
    for matvec in (lambda v: v, lambda v: weight * v):
        result = solver(matvec, rhs)
        torch.testing.assert_close(result.solution, normal(4))
        assert not result.solution.requires_grad
    assert torch.equal(rhs, normal(4)) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_tolerance_of_zero_keeps_a_good_solution(solver):
    matrix, rhs = definite(4), normal(4)
    assert solver(matrix.mv, rhs, rtol=0.0, max_steps=300).residual < 1e-12
    assert solver(matrix.float().mv, rhs.float(), rtol=0.0, max_steps=300).residual < 1e-5


def test_cg_stops_at_negative_curvature():
    result = conjugate_gradient(with_spectrum([-1, 1, 2, 3]).mv, normal(4, seed=2))
    assert not result.converged and result.solution.isfinite().all()


def test_cg_in_float32_finds_each_large_eigenvalue_once():
    matrix = with_spectrum(torch.cat([torch.logspace(0.5, 3, 20), torch.ones(80)])).float()
    result = conjugate_gradient(matrix.mv, normal(100).float(), rtol=1e-3)
    assert result.converged and result.steps <= 23  # There are 21 distinct ones.


def test_gmres_restarts():
    matrix, rhs = definite(30) + 0.05 * normal(30, 30), normal(30)
    assert_solves(gmres(matrix.mv, rhs, restart=4), matrix, rhs)


def test_neumann_sums_its_series_at_one_product_a_term():
    matrix, rhs, calls = definite(), normal(12), []
    result = neumann(lambda v: calls.append(1) or matrix @ v, rhs, max_steps=5, step=0.2)
    powers = [torch.matrix_power(torch.eye(12).double() - 0.2 * matrix, k) for k in range(5)]
    torch.testing.assert_close(result.solution, 0.2 * sum(powers) @ rhs)
    assert len(calls) == 5


def test_a_diverging_series_stays_finite():
    result = neumann(definite().float().mv, normal(12).float(), step=10.0)
    assert result.residual > 1 and result.solution.isfinite().all()


def test_lissa_averages_minibatch_noise_away():
    rows, rhs, rng = normal(200, 5), normal(5, seed=1), torch.Generator().manual_seed(0)
    matrix = rows.T @ rows / 200

    def sample(vector):
        batch = rows[torch.randint(200, (20,), generator=rng)]
        return batch.T @ (batch @ vector) / 20

    once, often = (
        lissa(matrix.mv, rhs, sample=sample, step=0.2, repeats=repeats, max_steps=40 * repeats)
        for repeats in (1, 50)
    )
    assert often.residual < min(0.05, once.residual / 2)


def test_spectral_radius():
    assert spectral_radius(with_spectrum([-5, 1, 2]).mv, normal(3)) == pytest.approx(5, rel=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gmres(lambda v: v, normal(2, 2)), "flat floating-point"),
        (lambda: gmres(lambda v: v[:1], normal(2)), "square"),
        (lambda: gmres(lambda v: v, normal(2), max_steps=0), "max_steps"),
        (lambda: gmres(lambda v: v, normal(2), damping=-1), "damping"),
        (lambda: gmres(lambda v: v, normal(2), restart=0), "restart"),
        (lambda: neumann(lambda v: v, normal(2), step=0.0), "step must"),
        (lambda: lissa(lambda v: v, normal(2), repeats=5, max_steps=2), "Raise max_steps"),
        (lambda: normal_cg(lambda v: v.detach(), normal(2)), "use gmres"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
