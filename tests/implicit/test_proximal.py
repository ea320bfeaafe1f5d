"""Proximal maps and projections, against the inequalities that define them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

from lightning_hypertune.implicit import (
    project_ball,
    project_box,
    project_l1_ball,
    project_simplex,
    prox_elastic_net,
    prox_group_lasso,
    prox_l1,
)

# The map, and its penalty.
PROXES = {
    "l1": (prox_l1, lambda x, a: a * x.abs().sum(-1)),
    "elastic net": (lambda z, a: prox_elastic_net(z, a, 2 * a), lambda x, a: a * (x.abs() + x**2).sum(-1)),
    "group lasso": (prox_group_lasso, lambda x, a: a * x.norm(dim=-1)),
}
# The map, how far a point is outside the set, and the largest <direction, y> for y in the set.
PROJECTIONS = {
    "box": (
        lambda z, a: project_box(z, -a, a),
        lambda x, a: x.abs().max() - a,
        lambda d, a: a * d.abs().sum(),
    ),
    "simplex": (project_simplex, lambda x, a: max((x.sum() - a).abs(), -x.min()), lambda d, a: a * d.max()),
    "ball": (project_ball, lambda x, a: x.norm() - a, lambda d, a: a * d.norm()),
    "l1 ball": (project_l1_ball, lambda x, a: x.abs().sum() - a, lambda d, a: a * d.abs().max()),
}
MAPS = {name: entry[0] for name, entry in (PROXES | PROJECTIONS).items()}
quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)
vectors = st.lists(st.floats(-5, 5) | st.sampled_from([0.0, 1.0]), min_size=1, max_size=6).map(
    lambda values: torch.tensor(values, dtype=torch.float64)
)


@pytest.mark.parametrize("name", PROXES)
@quick
@given(z=vectors, strength=st.floats(0, 3))
def test_no_nearby_point_beats_a_prox(name, z, strength):
    prox, penalty = PROXES[name]
    nudges = 1e-4 * torch.randn(200, len(z), generator=torch.Generator().manual_seed(0))
    points = prox(z, strength) + torch.cat([0 * nudges[:1], nudges])
    costs = (points - z).square().sum(-1) / 2 + penalty(points, strength)
    assert costs[0] <= costs.min() + 1e-12


@pytest.mark.parametrize("name", PROJECTIONS)
@quick
@given(z=vectors, size=st.floats(0, 3))
def test_a_projection_is_the_nearest_point_of_its_set(name, z, size):
    project, excess, support = PROJECTIONS[name]
    x = project(z, size)
    assert excess(x, size) <= 1e-12
    assert support(z - x, size) <= (z - x) @ x + 1e-11


@pytest.mark.parametrize("name", MAPS)
def test_derivatives_in_batches_and_at_zero(name):
    z = torch.tensor(
        [[0.9, -1.7, 0.2], [0.1, 0.05, -0.2], [0, 0, 0]], dtype=torch.float64, requires_grad=True
    )
    size = torch.tensor([[1.1], [0.7], [0.5]], dtype=torch.float64, requires_grad=True)
    assert gradcheck(MAPS[name], (z, size), atol=1e-7, rtol=1e-6) and gradgradcheck(MAPS[name], (z, size))
    torch.testing.assert_close(torch.vmap(MAPS[name])(z, size), MAPS[name](z, size))


@pytest.mark.parametrize("name", MAPS)
@pytest.mark.parametrize("size", [-1.0, torch.tensor(-1.0), float("nan")])
def test_a_negative_size_is_refused(name, size):
    with pytest.raises(ValueError, match="must be 0 or more"):
        MAPS[name](torch.ones(2), size)


@pytest.mark.parametrize("name", MAPS)
def test_nan_is_not_hidden(name):
    assert MAPS[name](torch.tensor([float("nan"), 1.0]), 0.5).isnan().any()


def test_a_large_offset_does_not_round_the_simplex_away():
    assert project_simplex(torch.tensor([1e9, 1e9, 0.0])).tolist() == [0.5, 0.5, 0.0]
