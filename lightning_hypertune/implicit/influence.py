"""Which training examples help the validation loss, and which hurt it (Koh and Liang, 2017)."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import BatchSampler, DataLoader

from ..kernels import twice_differentiable
from .hessian import GradientGraph, flatten
from .linear_system import require_count
from .solvers import conjugate_gradient, spectral_radius

Losses = Callable[[Any], Tensor]

_SHUFFLES = "train_loader shuffles, so its scores could not be matched to examples. Pass shuffle=False."


@dataclass(frozen=True)
class Influence:
    """The outcome of `influence`.

    Attributes:
        scores: For each training example, in the loader's order, about how much the mean validation loss
            would rise if it were left out. Mislabelled examples tend to be the most negative.
        residual: The relative residual of the linear solve. Near 0, the scores are those of the formula;
            a solve that was cut off leaves out the directions of low curvature.
        damping: The one used, which is raised for as long as the solve meets negative curvature.
    """

    scores: Tensor
    residual: float
    damping: float


def influence(
    model: nn.Module,
    losses: Losses,
    train_loader: Iterable[Any],
    val_loader: Iterable[Any],
    *,
    weight_decay: float = 0.0,
    damping: float = 0.001,
    steps: int = 100,
    hessian_examples: int = 2048,
) -> Influence:
    """Score example i by v^T (H + weight_decay + damping L)^-1 g_i / n, with the model in eval mode.

    g_i is the gradient of the example's loss, H the Hessian of the mean training loss, and L its largest
    eigenvalue. v is the gradient of the mean validation loss less that of the training loss. The latter is 0
    at the optimum that the formula assumes; elsewhere, taking it off cancels the noise of the last steps of
    training. It takes one solve and two passes over the training data. The model is left as it was.

    Args:
        losses: Gives a batch's losses, one for each example: `F.cross_entropy(..., reduction="none")`.
        train_loader: Must not shuffle.
        weight_decay: The factor a of a penalty a |W|^2 / 2 that the model was trained with.
        steps: The most steps of conjugate gradients.
        hessian_examples: H is that of about this many examples, in batches from all over the loader. Their
            graph is kept for the solve, so this sets the memory.
    """
    require_count("steps", steps)
    require_count("hessian_examples", hessian_examples)
    if not (0 <= weight_decay < math.inf and 0 <= damping < math.inf):
        raise ValueError(f"weight_decay and damping must be 0 or more, not {weight_decay} and {damping}.")
    _require_order(train_loader)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if not weights:
        raise ValueError("The model has no trainable weight. Call model.requires_grad_() first.")

    def checked(batch: Any) -> Tensor:
        device = weights[0].device
        result = losses(tree_map_only(Tensor, lambda part: part.to(device, copy=part.is_inference()), batch))
        if not (isinstance(result, Tensor) and result.dim() == 1 and result.isfinite().all()):
            raise ValueError(
                "`losses` must give one finite loss for each example. Pass reduction='none' to the loss, "
                "average over any other axes, and check the data for NaN."
            )
        return result

    with _evaluating(model):
        validation, _ = _mean_gradient(map(checked, val_loader), weights, "val_loader")
        training, first = _mean_gradient(map(checked, train_loader), weights, "train_loader")
        sizes = [len(batch) for batch in first]
        target = validation - training - weight_decay * flatten(weights)
        graph, stride = GradientGraph(weights), math.ceil(sum(sizes) / hessian_examples)
        kept = (checked(batch).sum() for index, batch in enumerate(train_loader) if index % stride == 0)
        graph.add(torch.stack(list(kept)).sum() / sum(sizes[::stride]))
        largest = spectral_radius(graph.hessian_product, target)
        while True:
            shift = weight_decay + damping * largest
            solve = conjugate_gradient(graph.hessian_product, target, max_steps=steps, damping=shift)
            # Only negative curvature stops it sooner, and a damping of 1 leaves none.
            if solve.converged or solve.steps >= steps or damping >= 1:
                break
            damping = max(3 * damping, 1e-3)
        del graph
        scores, last = [], []
        for batch_losses in map(checked, train_loader):
            scores.append(_slopes(batch_losses, weights, solve.solution))
            last.append(batch_losses.detach())
    _require_same(torch.cat(first), torch.cat(last))
    return Influence(torch.cat(scores) / sum(sizes), solve.residual, damping)


def _require_order(loader: Iterable[Any]) -> None:
    if isinstance(loader, Iterator):
        raise ValueError("train_loader is read several times. Pass a DataLoader or a list, not an iterator.")
    if isinstance(loader, DataLoader) and isinstance(loader.batch_sampler, BatchSampler):
        sampler = loader.batch_sampler.sampler
        if "Random" in type(sampler).__name__ or getattr(sampler, "shuffle", False):
            raise ValueError(_SHUFFLES)


def _require_same(first: Tensor, last: Tensor) -> None:
    """The losses of two passes show a loader that shuffles in a way of its own."""

    def same(left: Tensor, right: Tensor) -> bool:
        return left.shape == right.shape and torch.allclose(
            left, right, 1e-3, 1e-3 * left.abs().mean().item()
        )

    if same(first, last):
        return
    if same(first.sort().values, last.sort().values):
        raise ValueError(_SHUFFLES)
    warnings.warn(
        "Two passes over train_loader gave different losses. If it shuffles, the scores match no examples; "
        "if it augments at random, they are those of one draw. Pass a loader that does neither.",
        stacklevel=3,
    )


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    with ExitStack() as undo, torch.inference_mode(False), torch.enable_grad(), twice_differentiable():
        for layer in model.modules():
            undo.callback(setattr, layer, "training", layer.training)
            if isinstance(layer, nn.Embedding):  # A sparse gradient has no derivative.
                undo.callback(setattr, layer, "sparse", layer.sparse)
                layer.sparse = False
        model.eval()
        yield


def _mean_gradient(
    batches: Iterable[Tensor], weights: list[nn.Parameter], source: str
) -> tuple[Tensor, list[Tensor]]:
    """The gradient of the mean loss, and the losses of each batch."""
    total, seen = flatten(weights).zero_(), []
    for losses in batches:
        found = torch.autograd.grad(losses.sum(), weights, allow_unused=True) if losses.requires_grad else ()
        if all(part is None for part in found):
            raise ValueError(
                "`losses` depends on no trainable weight of `model`. Compute it with that model and not a "
                "copy, and without detach() or no_grad()."
            )
        pairs = zip(found, weights, strict=True)
        total += flatten([torch.zeros_like(weight) if part is None else part for part, weight in pairs])
        seen.append(losses.detach())
    if not seen:
        raise ValueError(f"{source} gave no batch. Pass a DataLoader or a list that is not empty.")
    return total / sum(map(len, seen)), seen


def _slopes(losses: Tensor, weights: list[nn.Parameter], direction: Tensor) -> Tensor:
    """Each loss's slope along `direction`, with no gradient for each example ever formed."""
    shares = torch.ones_like(losses, requires_grad=True)
    graph = GradientGraph(weights)
    graph.add(losses @ shares)
    (slopes,) = graph.derivative(direction, [shares])
    assert slopes is not None
    return slopes.cpu()
