"""Memory and speed of implicit differentiation, on one core: against unrolling, TorchOpt, Betty and JAXopt.

The task is the gradient of a validation loss by a decay for each weight of a softmax regression, in
float32. The other libraries are not dependencies: those that can be imported are timed.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from scipy.sparse.linalg import LinearOperator, cg
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from lightning_hypertune.examples.command import Labelled, image_splits
from lightning_hypertune.implicit import auto_solve, custom_root, stationary

from .jobs import ROOT, print_table

Weights = tuple[Tensor, ...]
Hypergradient = Callable[[], Tensor]


@dataclass
class Problem:
    train: Labelled
    val: Labelled
    log_decay: Tensor  # One for each weight; a class's bias takes the mean of its row.

    @classmethod
    def load(cls, folder: Path | None, size: int, decay: float) -> Problem:
        train, val, _ = image_splits(folder, size, size // 5, 1)
        return cls(train, val, torch.full((10, train.inputs.shape[1]), decay).log().requires_grad_())

    def zeros(self) -> Weights:
        return torch.zeros_like(self.log_decay), self.log_decay.new_zeros(10)

    def inner(self, weights: Weights, log_decay: Tensor) -> Tensor:
        decay = log_decay.exp()
        penalty = (decay * weights[0] ** 2).sum() + (decay.mean(1) * weights[1] ** 2).sum()
        return cross_entropy(linear(self.train.inputs, *weights), self.train.targets) + penalty / 2

    def outer(self, weights: Weights) -> Tensor:
        return cross_entropy(linear(self.val.inputs, *weights), self.val.targets)

    def hypergradient(self, solver: Callable[..., Weights], **options: int) -> Tensor:
        return torch.autograd.grad(self.outer(solver(None, self.log_decay, **options)), self.log_decay)[0]

    def descend(self, _: None, log_decay: Tensor, *, steps: int) -> Weights:
        """Gradient descent with momentum. Undecorated, autograd unrolls it."""
        weights = velocity = self.zeros()
        for _step in range(steps):
            gradient = stationary(self.inner)(weights, log_decay)
            velocity = tuple(0.9 * v - 0.3 * g for v, g in zip(velocity, gradient, strict=True))
            weights = tuple(w + v for w, v in zip(weights, velocity, strict=True))
        return weights

    def reference(self) -> tuple[Weights, Tensor]:
        """The solution and its hypergradient, from L-BFGS and SciPy's CG in float64."""
        train, val = (Labelled(part.inputs.double(), part.targets) for part in (self.train, self.val))
        exact = Problem(train, val, self.log_decay.detach().double().requires_grad_())
        weights = tuple(part.requires_grad_() for part in exact.zeros())
        optimizer = torch.optim.LBFGS(
            weights, max_iter=1000, tolerance_grad=1e-7, tolerance_change=0, line_search_fn="strong_wolfe"
        )

        def closure() -> Tensor:
            optimizer.zero_grad()
            loss = exact.inner(weights, exact.log_decay.detach())
            loss.backward()
            return loss

        def flat(output: Tensor, cotangent: Tensor | None = None, **options: bool) -> Tensor:
            parts = torch.autograd.grad(output, weights, cotangent, retain_graph=True, **options)
            return torch.cat([part.flatten() for part in parts])

        optimizer.step(closure)
        slope = flat(exact.inner(weights, exact.log_decay), create_graph=True)
        hessian = LinearOperator(
            (len(slope),) * 2, lambda v: flat(slope, torch.tensor(v)).numpy(), dtype=float
        )
        adjoint, failed = cg(hessian, flat(exact.outer(weights)).numpy(), rtol=1e-7)
        assert not failed
        (hypergradient,) = torch.autograd.grad(slope, exact.log_decay, -torch.tensor(adjoint))
        return tuple(part.detach().float() for part in weights), hypergradient


# Each library starts from the same solution, and runs its CG with an `effort` that raises the accuracy.


def ours(problem: Problem, solution: Weights, effort: int | None) -> Hypergradient:
    linear_solver = partial(auto_solve, rtol=effort and 0.9**effort)
    # The search for the least effort may overshoot to an rtol that float32 cannot reach.
    decorate = custom_root(stationary(problem.inner), linear_solver=linear_solver, on_failure="warn")
    return partial(problem.hypergradient, decorate(lambda *_: solution))


def torchopt(problem: Problem, solution: Weights, effort: int) -> Hypergradient:
    from torchopt.diff.implicit import custom_root
    from torchopt.linear_solve import solve_cg

    @custom_root(torch.func.grad(problem.inner), argnums=1, solve=solve_cg(maxiter=effort, rtol=0.0))
    def solver(init: None, log_decay: Tensor) -> Weights:
        return solution

    return partial(problem.hypergradient, solver)


def betty(problem: Problem, solution: Weights, effort: int) -> Hypergradient:
    """Its hypergradient function alone, which spares it the cost of its training engine.

    This needs Betty 0.2. The CG of 0.1.1 takes its new direction from the old residual, and diverges.
    """
    from betty.configs import Config
    from betty.hypergradient.cg import cg

    weights = [part.clone().requires_grad_() for part in solution]
    inner = SimpleNamespace(
        paths=[],
        config=Config(type="cg", cg_iterations=effort, cg_alpha=1.0),
        cur_batch=None,
        training_step_exec=lambda _: problem.inner(tuple(weights), problem.log_decay),
        parameters=lambda: weights,
        trainable_parameters=lambda: weights,
    )
    outer = SimpleNamespace(trainable_parameters=lambda: [problem.log_decay])
    return lambda: cg(torch.autograd.grad(problem.outer(tuple(weights)), weights), inner, outer, False)[0]


def jaxopt(problem: Problem, solution: Weights, effort: int) -> Hypergradient:
    """Compiled. The first call, which compiles, is not timed."""
    import jax
    import jax.numpy as jnp
    from jaxopt import implicit_diff, linear_solve

    def loss(weights, inputs, targets):
        scores = jax.nn.log_softmax(inputs @ weights[0].T + weights[1])
        return -jnp.take_along_axis(scores, targets[:, None], 1).mean()

    def inner(weights, log_decay, train):
        decay = jnp.exp(log_decay)
        return loss(weights, *train) + ((decay * weights[0] ** 2).sum() + decay.mean(1) @ weights[1] ** 2) / 2

    @implicit_diff.custom_root(jax.grad(inner), solve=partial(linear_solve.solve_cg, maxiter=effort, tol=0.0))
    def solver(weights, log_decay, train):
        return weights

    compiled = jax.jit(jax.grad(lambda log_decay, w, train, val: loss(solver(w, log_decay, train), *val)))
    tensors = (problem.log_decay, solution, problem.train, problem.val)
    arrays = jax.tree.map(lambda tensor: jnp.asarray(tensor.detach().numpy()), tensors)
    return lambda: torch.from_dlpack(compiled(*arrays).block_until_ready())


LIBRARIES = {"lightning_hypertune": ours, "TorchOpt": torchopt, "Betty": betty, "JAXopt, compiled": jaxopt}


def error(found: Tensor, expected: Tensor) -> float:
    return ((found - expected).norm() / expected.norm()).item()


def least_effort(build: Callable[[int], Hypergradient], expected: Tensor, accuracy: float) -> int:
    """The least effort that reaches `accuracy`, by doubling and then bisection."""

    def reaches(effort: int) -> bool:
        return error(build(effort)(), expected) <= accuracy

    low, high = 0, 32
    while not reaches(high):
        low, high = high, 2 * high
        if high > 4096:
            raise RuntimeError(f"An error of {accuracy} is out of reach.")
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if reaches(middle) else (middle, high)
    return high


def milliseconds(calls: list[Callable[[], object]], in_a_row: int) -> list[float]:
    """The median time of each. They take five turns each, so that a slow spell hits them alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(5):
        for call, record in zip(calls, times, strict=True):
            for _ in range(in_a_row):
                start = time.perf_counter()
                call()
                record.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(record) for record in times]


def stored(path: Path, compute: Callable[[], Any]) -> Any:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(compute(), path)
    return torch.load(path)


def speed(problem: Problem, accuracies: list[float], folder: Path, in_a_row: int) -> None:
    solution, expected = stored(folder / "reference.pt", problem.reference)
    print(f"{sum(part.numel() for part in solution)} weights, {len(problem.train.targets)} examples\n")
    rows = []
    for accuracy in accuracies:
        calls = {}
        for name, library in LIBRARIES.items():
            build = partial(library, problem, solution)
            search = partial(least_effort, build, expected, accuracy)
            try:
                calls[name] = build(stored(folder / f"{library.__name__}-{accuracy:g}.pt", search))
            except ImportError as reason:
                print(f"{name} is left out: {reason}")
        errors = [f"{error(call(), expected):.1e}" for call in calls.values()]
        times = milliseconds(list(calls.values()), in_a_row)
        for name, found, taken in zip(calls, errors, times, strict=True):
            rows.append([name, f"{accuracy:g}", found, taken, taken / times[0]])
    print_table(["Library", "Error allowed", "Error", "ms", "Times ours"], rows)


def unrolling(problem: Problem) -> None:
    """Our time includes the graph of the condition, which the forward pass builds."""
    solution = problem.descend(None, problem.log_decay, steps=1000)
    backward = partial(torch.autograd.grad, problem.outer(solution), problem.log_decay, retain_graph=True)
    implicit = ours(problem, tuple(part.detach() for part in solution), None)
    slow, fast = milliseconds([backward, implicit], 2)
    print_table(
        ["Unrolled backward, ms", "Implicit, ms", "Ratio", "Relative difference"],
        [[slow, fast, slow / fast, f"{error(implicit(), backward()[0]):.1e}"]],
    )


def _added_megabytes(implicit: bool, steps: int) -> float:
    problem = Problem.load(None, 1000, 1e-2)
    # Ten steps do not converge, and are still to be measured.
    decorate = custom_root(stationary(problem.inner), tolerance=float("inf"))
    solver = decorate(problem.descend) if implicit else problem.descend
    problem.hypergradient(solver, steps=1)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    problem.hypergradient(solver, steps=steps)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def memory() -> None:
    """The growth of a new process's peak resident memory, beyond that of a run of one step. Linux only."""

    def measure(implicit: bool, steps: int) -> float:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return pool.submit(_added_megabytes, implicit, steps).result()

    rows = [[steps, measure(True, steps), measure(False, steps)] for steps in (10, 100, 1000, 3000)]
    print_table(["Inner steps", "Implicit, MB", "Unrolled, MB"], rows)


def main() -> None:
    parts = ["memory", "unrolling", "small", "large"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=ROOT / "data", help="holds fashion_mnist, for `large`")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--accuracy", nargs="+", type=float, default=[1e-2, 1e-4], help="relative errors")
    parser.add_argument(
        "--results",
        type=Path,
        default=ROOT / "outputs" / "implicit_solve",
        help="keeps the references and efforts, never times; delete to find them anew",
    )
    options = parser.parse_args()
    warnings.filterwarnings("ignore", category=FutureWarning)  # TorchOpt's, about functorch.
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # JAX has no setting for one thread.
    if "memory" in options.parts:
        memory()
    if "unrolling" in options.parts:
        unrolling(Problem.load(None, 1000, 1e-2))
    if "small" in options.parts:
        speed(Problem.load(None, 100, 1e-3), options.accuracy, options.results / "small", 20)
    if "large" in options.parts:
        problem = Problem.load(options.data / "fashion_mnist", 5000, 1e-3)
        speed(problem, options.accuracy, options.results / "large", 1)


if __name__ == "__main__":
    main()
