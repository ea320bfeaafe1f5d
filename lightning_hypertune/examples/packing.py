"""How the discs of a jammed packing move when the smaller half of them grows.

Soft discs settle in a periodic box. One forward-mode derivative of that minimum gives every disc's
velocity, which is compared with settling them again at two nearby sizes.
"""

import argparse
import math
from collections.abc import Sequence
from functools import partial

import torch
from matplotlib.axes import Axes
from matplotlib.patches import Circle
from torch import Tensor

from lightning_hypertune.implicit import auto_solve, custom_root, stationary
from lightning_hypertune.recipes.files import DataError

from .command import Outcome, panels, run
from .minimisers import accelerate

SMALL, COVER = 0.6, 0.95  # The small diameter, where the large is 1; and the discs' area over the box's.


def diameters(count: int, small: Tensor) -> Tensor:
    return torch.where(torch.arange(count) % 2 == 0, 1.0, small)


def box_side(count: int) -> float:
    return math.sqrt(count * math.pi / 4 * (1 + SMALL**2) / 2 / COVER)


def overlaps(positions: Tensor, small: Tensor) -> Tensor:
    """For each pair, 1 - distance / mean diameter, or 0 if they do not touch."""
    count, side = len(positions), box_side(len(positions))
    first, second = torch.triu_indices(count, count, 1)
    gaps, sizes = positions[first] - positions[second], diameters(count, small)
    distances = (gaps - side * (gaps / side).round()).norm(dim=1)
    return (1 - 2 * distances / (sizes[first] + sizes[second])).relu()


def energy(positions: Tensor, small: Tensor) -> Tensor:
    return overlaps(positions, small).square().sum() / 2


# Shifting all discs, or a loose one, costs no energy: the Hessian is singular, and needs damping.
@custom_root(stationary(energy), linear_solver=partial(auto_solve, damping=1e-9, rtol=1e-7))
def settle(init: Tensor, small: Tensor) -> Tensor:
    # No line search: near the minimum, changes of energy are lost in rounding before the forces are.
    return accelerate(lambda x: x - 0.05 * stationary(energy)(x, small), init, change_below=1e-12)


def draw_packing(axes: Axes, positions: Tensor, sizes: Tensor, velocity: Tensor) -> None:
    side = box_side(len(positions))
    positions = positions % side
    for centre, size in zip(positions.tolist(), sizes.tolist(), strict=True):
        axes.add_patch(Circle(centre, size / 2, color="C0" if size == 1 else "C1", alpha=0.35, linewidth=0))
    axes.quiver(*positions.T, *velocity.T)
    axes.set(xlim=(0, side), ylim=(0, side), aspect="equal", xticks=[], yticks=[])


def experiment(options: argparse.Namespace) -> Outcome:
    count, small, nudge = options.discs, torch.tensor(SMALL, dtype=torch.float64), 1e-5
    if count < 8:
        raise DataError("--discs must be at least 8, or a disc would touch another on both sides of the box.")
    start = box_side(count) * torch.rand(count, 2, dtype=torch.float64)
    positions, velocity, *_ = torch.func.jvp(partial(settle, start), (small,), (torch.ones_like(small),))
    difference = (settle(positions, small + nudge) - settle(positions, small - nudge)) / (2 * nudge)

    # A disc with fewer than three contacts is loose, and has no one place to be.
    touching = torch.triu_indices(count, count, 1)[:, overlaps(positions, small) > 1e-6]
    held = touching.flatten().bincount(minlength=count) >= 3
    velocity, difference = (
        (motion - motion[held].mean(0)) * held[:, None] for motion in (velocity, difference)
    )

    figure, (left, right) = panels("Motion as the orange discs grow", "Velocities of the discs that are held")
    draw_packing(left, positions, diameters(count, small), velocity)
    right.axline((0, 0), slope=1, color="grey", linewidth=0.7)
    right.plot(difference[held].flatten(), velocity[held].flatten(), ".")
    right.set(xlabel="finite difference", ylabel="implicit derivative")
    error = ((velocity - difference).norm() / difference.norm()).item()
    return Outcome(figure, {"discs_held": held.sum().item(), "error_against_finite_differences": error})


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    return run("packing", experiment, arguments, description=__doc__, counts={"discs": 128})


if __name__ == "__main__":
    main()
