"""The decorators that make a solver differentiable."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..kernels import twice_differentiable
from .autodiff import nodes
from .captured import Leaks, Watch, explaining_escapes
from .derivatives import attach
from .equation import Equation, Settings
from .linear_system import LinearSolver
from .solvers import auto_solve
from .transforms import call_plainly, refuse_hidden_inference_mode, transformed
from .trees import Layout, Template, Tree, as_tensors, take_apart, tensors_in

Solver = Callable[..., Any]
Condition = Callable[..., Tree]


def custom_root(
    condition: Condition,
    *,
    linear_solver: LinearSolver = auto_solve,
    tolerance: float = 1e-3,
    on_failure: Literal["raise", "warn"] = "raise",
    has_aux: bool = False,
) -> Callable[[Solver], Solver]:
    """Decorate `solver(init, *theta)`, whose result x has `condition(x, *theta) = 0`.

    The solver is never differentiated: it gets detached tensors, and may return arrays. A derivative of
    x costs one linear solve with dF/dx, where F is the condition, written in torch and shaped like x.
    x and theta may be nested containers. Keyword arguments go to the solver alone.

    Args:
        condition: F. Its sign does not matter.
        linear_solver: Called as `linear_solver(matvec, rhs)`. Set its options with `functools.partial`.
        tolerance: How far x may be from a root, as a share of its norm, when it is differentiated.
        on_failure: Whether a point beyond `tolerance`, or a linear solve that falls short, raises
            `ConvergenceError` or only gives a `ConvergenceWarning`.
        has_aux: The solver returns `(x, extras)`, and the extras are not differentiated.
    """
    settings = Settings(linear_solver, tolerance, on_failure, either_sign=True)
    return functools.partial(_decorate, condition, settings, False, has_aux)


def custom_fixed_point(
    mapping: Condition,
    *,
    linear_solver: LinearSolver = auto_solve,
    tolerance: float = 1e-3,
    on_failure: Literal["raise", "warn"] = "raise",
    has_aux: bool = False,
) -> Callable[[Solver], Solver]:
    """Decorate `solver(init, *theta)`, whose result x has `mapping(x, *theta) = x`.

    This is `custom_root` of x - T(x, theta), and takes the same options. T need not be a contraction.
    """
    settings = Settings(linear_solver, tolerance, on_failure, either_sign=False)
    return functools.partial(_decorate, mapping, settings, True, has_aux)


def _decorate(
    condition: Condition, settings: Settings, fixed_point: bool, has_aux: bool, solver: Solver, *stray: Any
) -> Solver:
    if stray or not callable(solver):
        raise TypeError("Give the decorator a condition, as in @custom_root(condition) above the solver.")

    @functools.wraps(solver)
    def differentiable(init: Tree, *theta: Tree, **options: Any) -> Any:
        if options and tensors_in(options):
            raise TypeError(
                f"Keyword arguments ({', '.join(options)}) reach only the solver, and not its condition, "
                "so they cannot hold tensors. Pass parameters by position."
            )
        guesses, init_template = take_apart(init)
        parameters, template = take_apart(theta)
        if any(tensor.is_complex() for tensor in parameters):
            raise TypeError("Complex parameters are not supported. Pass torch.view_as_real of them.")
        run = _Run(functools.partial(solver, **options), init_template, template, has_aux)
        watch = Watch() if transformed() else None
        with explaining_escapes():
            root, *extras = call_plainly(run, *(tensor.detach() for tensor in guesses + parameters))
            if watch or (torch.is_grad_enabled() and not torch.is_inference_mode_enabled()):
                residual = functools.partial(_residual, condition, fixed_point, run.layout, template)
                equation = Equation(residual, settings, watch)
                root = attach(equation, root, *parameters)
                if watch:
                    equation.watch = None
                    watch.refuse_differentiated()
        # A copy, so that changing the result in place cannot move the point that is differentiated.
        solution = run.layout.unflatten(root, copy=True)
        return (solution, run.extras(extras)) if has_aux else solution

    return differentiable


def _residual(
    condition: Condition, fixed_point: bool, layout: Layout, theta: Template, x: Tensor, *parameters: Tensor
) -> Tensor:
    def evaluate() -> Tree:
        with twice_differentiable():
            return condition(layout.unflatten(x), *theta.fill(parameters))

    value = layout.flatten(evaluate(), "The condition's result")
    wanted = {get_gradient_edge(tensor).node: tensor for tensor in parameters if tensor.requires_grad}
    unreached = wanted.keys() - nodes([value.view_as(value)]) if wanted else set()
    if wanted and len(unreached) == len(wanted):
        raise ValueError(
            "Autograd sees no path to the condition from any parameter that needs a gradient. Unlike the "
            "solver, a condition must be written in torch: without item(), numpy() or detach(), and with "
            "create_graph=True in autograd.grad. Does it capture a parameter? Pass it in, and use that "
            "argument. Does only the solver use one? Detach it."
        )
    if unreached:
        # A parameter may simply be unused. Watching is slow, so only now is the condition run to find out.
        with Leaks() as leaks:
            evaluate()
        if lost := [tuple(wanted[node].shape) for node in unreached & leaks.nodes]:
            raise ValueError(
                f"The condition reads a parameter of shape {lost[0]} only by way of item(), float(), "
                "detach() or the like, so its gradient would be 0. Compute with it in torch, or detach "
                "it before you pass it in."
            )
    return x - value if fixed_point else value


class _Run:
    """The user's solver as a function of tensors. It returns the flat solution, then the extras' tensors."""

    layout: Layout

    def __init__(self, solver: Solver, init: Template, theta: Template, has_aux: bool) -> None:
        self.solver, self.init, self.theta, self.has_aux = solver, init, theta, has_aux
        self.extra_templates: list[Template] = []  # One for each sample, under vmap.

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        refuse_hidden_inference_mode()
        guesses, parameters = tensors[: len(self.init.holes)], tensors[len(self.init.holes) :]
        # A solver may well call backward() on its own loss, and update its starting point in place.
        with torch.enable_grad():
            result = self.solver(self.init.fill([x.clone() for x in guesses]), *self.theta.fill(parameters))
        extras: list[Tensor] = []
        if self.has_aux:
            if not (isinstance(result, tuple) and len(result) == 2):
                raise TypeError("With has_aux=True, the solver must return a pair: (solution, extras).")
            extras, template = take_apart(result[1])
            self.extra_templates.append(template)
            result = result[0]
        solution = result if isinstance(result, Tensor) else as_tensors(result, parameters + guesses)
        self.layout = Layout(solution)
        return [self.layout.flatten(solution, "The solution"), *extras]

    def extras(self, tensors: Sequence[Tensor]) -> Tree:
        template, *others = self.extra_templates
        if others and any(leaf is not None for leaf in template.leaves):
            raise TypeError(
                "Under vmap, the solver's extras must all be tensors, so that they can be stacked."
            )
        return template.fill(tensors)
