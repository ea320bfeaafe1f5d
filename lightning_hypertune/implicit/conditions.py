"""Ready optimality conditions. Each takes an `objective(x, *theta)` that returns one number.

`stationary` and `kkt` are for `custom_root`; the rest are for `custom_fixed_point`. Every function given
here receives all of theta. Any positive `step` gives the same derivatives. The results are ordinary
functions, which a solver may also iterate.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .autodiff import clock, gradients, new_leaf, older_leaf, unit_cotangent, variables
from .root import Condition
from .transforms import needs_func
from .trees import Layout, Tree, map_tensors, take_apart

Objective = Callable[..., Tensor]


def stationary(objective: Objective) -> Condition:
    """F = grad f(x), for an unconstrained minimum, maximum or saddle point."""

    def scalar(x: Tree, *theta: Tree) -> Tensor:
        value = objective(x, *theta)
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"The objective must return a tensor of one number, not {found}. Sum its terms.")
        return value.squeeze() if value.ndim else value

    def gradient(x: Tree, *theta: Tree) -> Tree:
        parts, template = take_apart(x)
        if needs_func():
            return template.fill(torch.func.grad(lambda parts: scalar(template.fill(parts), *theta))(parts))
        start, tracking = next(clock), torch.is_grad_enabled()
        known = any(part.requires_grad for part in parts)
        parts = variables(parts, range(len(parts)), tracking=tracking)
        with torch.enable_grad():
            value = scalar(template.fill(parts), *theta)
        # No graph unless one is needed, or a solver that iterates this would grow one step by step.
        tracking = tracking and (known or older_leaf(value, start) is not None)
        one = unit_cotangent(value, parts) if tracking else torch.ones_like(value)
        return template.fill(gradients([value], parts, [one], create_graph=tracking))

    return gradient


def kkt(
    objective: Objective, *, equality: Condition | None = None, inequality: Condition | None = None
) -> Condition:
    """For minimising f subject to `equality(x, *theta) = 0` and `inequality(x, *theta) <= 0`.

    The solution is `(x, nu, mu)`, with the multipliers of the Lagrangian f + nu.E + mu.G, or None for an
    absent kind of constraint. F = (its gradient, E, max(G, -mu)). The last part has the derivatives of
    the usual mu * G, but is zero only if the point is also feasible and mu >= 0.
    """

    def lagrangian(x: Tree, multipliers: Sequence[Tree], *theta: Tree) -> Tensor:
        total = objective(x, *theta)
        for name, constraint, weights in zip(("nu", "mu"), (equality, inequality), multipliers, strict=True):
            if (constraint is None) != (weights is None):
                raise ValueError(
                    f"In (x, nu, mu), {name} must be None just when its constraint is not given."
                )
            if constraint is not None:
                layout = Layout(weights)
                values = layout.flatten(constraint(x, *theta), f"The constraint that goes with {name}")
                total = total + layout.flatten(weights, name) @ values
        return total

    gradient = stationary(lagrangian)

    def condition(solution: Tree, *theta: Tree) -> Tree:
        if not (isinstance(solution, tuple | list) and len(solution) == 3):
            raise ValueError(
                "With kkt, the solver must return (x, nu, mu), with None for absent multipliers."
            )
        x, nu, mu = solution
        return (
            gradient(x, (nu, mu), *theta),
            equality and equality(x, *theta),
            inequality and map_tensors(lambda m, g: torch.maximum(g, -m), mu, inequality(x, *theta)),
        )

    return condition


def proximal_gradient(objective: Objective, prox: Condition, *, step: float = 1.0) -> Condition:
    """T = prox(x - step grad f), for minimising f + r.

    `prox(z, step, *theta)` is the proximal map of step * r, as `lambda z, step, a: prox_l1(z, step * a)`.
    """
    _require_step(step)
    gradient = stationary(objective)
    return lambda x, *theta: prox(_descend(x, gradient(x, *theta), step), step, *theta)


def projected_gradient(objective: Objective, project: Condition, *, step: float = 1.0) -> Condition:
    """T = project(x - step grad f), for minimising f over a convex set; `project(z, *theta)`."""
    return proximal_gradient(objective, lambda z, _, *theta: project(z, *theta), step=step)


def mirror_descent(
    objective: Objective,
    *,
    step: float = 1.0,
    mirror: Condition | None = None,
    project: Condition | None = None,
) -> Condition:
    """T = project(mirror(x) - step grad f). By default, for entropy on simplices along the last axis.

    For another geometry phi, `mirror(x, *theta)` is grad phi, and `project(y, *theta)` is the x in the
    set that maximises <x, y> - phi(x). With entropy an entry that is exactly 0 stays 0, optimal or not.
    """
    if (mirror is None) != (project is None):
        raise ValueError("Give both `mirror` and `project`, or neither for entropy on the simplex.")
    _require_step(step)
    gradient = stationary(objective)

    def reweigh(x: Tensor, slope: Tensor) -> Tensor:
        # Not softmax(log x - step slope), whose derivative is not finite where x is 0.
        shift = (x.detach().log() - step * slope.detach()).logsumexp(-1, keepdim=True)
        weights = x * (-step * slope - shift).clamp_max(math.log(torch.finfo(x.dtype).max) - 1).exp()
        return weights / weights.sum(-1, keepdim=True)

    def mapping(x: Tree, *theta: Tree) -> Tree:
        if mirror is None or project is None:
            return map_tensors(reweigh, x, gradient(x, *theta))
        return project(_descend(mirror(x, *theta), gradient(x, *theta), step), *theta)

    return mapping


def newton(condition: Condition, *, step: float = 1.0) -> Condition:
    """T = x - step (dG/dx)^-1 G, for a root of `condition` G; to minimise, pass `stationary(objective)`.

    It builds dG/dx, from n products and in n^2 memory, and its own linear system is then step * I.
    Autograd takes that matrix as a constant, which changes no derivative of the fixed point.
    """
    _require_step(step)

    def mapping(x: Tree, *theta: Tree) -> Tree:
        layout = Layout(x)
        flat = layout.flatten(x, "x")

        def value_at(point: Tensor) -> Tensor:
            return layout.flatten(condition(layout.unflatten(point), *theta), "The condition's result")

        if needs_func():
            jacobian = torch.func.jacrev(value_at)(flat).detach()
        else:
            with torch.enable_grad():
                value = value_at(point := new_leaf(flat))
            axes = torch.eye(len(flat), dtype=flat.dtype, device=flat.device)
            jacobian = torch.stack([gradients([value], [point], [axis])[0] for axis in axes])
        change = torch.linalg.solve(jacobian, value_at(flat))
        return layout.unflatten(flat - step * change)

    return mapping


def block_coordinate(
    objective: Objective, proxes: Sequence[Condition | None], *, step: float | Sequence[float] = 1.0
) -> Condition:
    """T_i = prox_i(x_i - step_i grad_i f), for minimising f + sum r_i over a tuple or list of blocks x_i.

    Each prox is as in `proximal_gradient`, or None for a block with no penalty. All blocks are updated
    from the same x: a sweep in turn has the same fixed points.
    """
    steps = list(step) if isinstance(step, Sequence) else [step] * len(proxes)
    if len(steps) != len(proxes):
        raise ValueError(
            f"There are {len(proxes)} proxes but {len(steps)} steps. Give one step, or one each."
        )
    for length in steps:
        _require_step(length)
    gradient = stationary(objective)

    def mapping(x: Tree, *theta: Tree) -> Tree:
        if not (isinstance(x, tuple | list) and len(x) == len(proxes)):
            raise ValueError(
                f"The solution must be a tuple or list of {len(proxes)} blocks, one for each prox."
            )
        moved = map(_descend, x, gradient(x, *theta), steps, strict=True)
        return tuple(
            z if prox is None else prox(z, length, *theta)
            for z, prox, length in zip(moved, proxes, steps, strict=True)
        )

    return mapping


def _descend(x: Tree, gradient: Tree, step: float) -> Tree:
    return map_tensors(lambda part, slope: torch.sub(part, slope, alpha=step), x, gradient)


def _require_step(step: float) -> None:
    if isinstance(step, Tensor) or not 0 < step < math.inf:
        raise ValueError(f"step must be a positive Python number, not {step!r}.")
