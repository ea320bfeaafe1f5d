"""Which training examples help the validation loss, and which hurt it (Koh and Liang, 2017)."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import BatchSampler, DataLoader

from .hessian import GradientGraph, flatten, twice_differentiable
from .linear_system import require_count
from .solvers import conjugate_gradient, spectral_radius

Losses = Callable[[Any], Tensor]


@dataclass(frozen=True)
class Influence:
    """The outcome of `influence`.

    Attributes:
        scores: For each training example, in the loader's order, about how much the mean validation loss
            would rise if it were left out. Mislabelled examples tend to be the most negative.
        residual: The relative residual of the linear solve. Near 0, the scores are those of the formula;
            a solve that was cut off leaves out the directions of low curvature.
    """

    scores: Tensor
    residual: float


def influence(
    model: nn.Module,
    losses: Losses,
    train_loader: Iterable[Any],
    val_loader: Iterable[Any],
    *,
    weight_decay: float = 0.0,
    damping: float = 0.01,
    steps: int = 30,
    hessian_examples: int = 2048,
) -> Influence:
    """Score example i by v^T (H + weight_decay + damping L)^-1 g_i / n, with the model in eval mode.

    v and g_i are the gradients of the mean validation loss and of the example's loss. H is the Hessian of
    the mean training loss, and L its largest eigenvalue. It takes one solve, and then one pass over the
    training data. The model is left as it was.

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
        result = losses(tree_map_only(Tensor, lambda tensor: tensor.to(weights[0].device), batch))
        if not (isinstance(result, Tensor) and result.dim() == 1 and result.isfinite().all()):
            raise ValueError(
                "`losses` must give one finite loss for each example. Pass reduction='none' to the loss, "
                "average over any other axes, and check the data for NaN."
            )
        return result

    with _evaluating(model):
        target = _mean_gradient(map(checked, val_loader), weights)
        with torch.no_grad():
            sizes = [len(checked(batch)) for batch in train_loader]
        if not sizes:
            raise ValueError("train_loader gave no batch. Pass a DataLoader or a list that is not empty.")
        graph, stride = GradientGraph(weights), math.ceil(sum(sizes) / hessian_examples)
        kept = (checked(batch).sum() for index, batch in enumerate(train_loader) if index % stride == 0)
        graph.add(torch.stack(list(kept)).sum() / sum(sizes[::stride]))
        largest = spectral_radius(graph.hessian_product, target)
        for added in (damping, *(more for more in (0.1, 1.0) if more > damping)):
            limit = weight_decay + added * largest
            solve = conjugate_gradient(graph.hessian_product, target, max_steps=steps, damping=limit)
            # Negative curvature along v itself stops the solve at 0.
            if solve.solution.any():
                break
        del graph
        scores = [_slopes(checked(batch), weights, solve.solution) for batch in train_loader]
    return Influence(torch.cat(scores) / sum(sizes), solve.residual)


def _require_order(loader: Iterable[Any]) -> None:
    if isinstance(loader, Iterator):
        raise ValueError("train_loader is read several times. Pass a DataLoader or a list, not an iterator.")
    if isinstance(loader, DataLoader) and isinstance(loader.batch_sampler, BatchSampler):
        sampler = loader.batch_sampler.sampler
        if "Random" in type(sampler).__name__ or getattr(sampler, "shuffle", False):
            raise ValueError(
                "train_loader shuffles, so its scores could not be matched to examples. Pass shuffle=False."
            )


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {layer: layer.training for layer in model.modules()}
    try:
        model.eval()
        with torch.enable_grad(), twice_differentiable():
            yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


def _mean_gradient(batches: Iterable[Tensor], weights: list[nn.Parameter]) -> Tensor:
    total, count = flatten(weights).zero_(), 0
    for losses in batches:
        total += flatten(torch.autograd.grad(losses.sum(), weights, materialize_grads=True))
        count += len(losses)
    if not count:
        raise ValueError("val_loader gave no batch. Pass a DataLoader or a list that is not empty.")
    return total / count


def _slopes(losses: Tensor, weights: list[nn.Parameter], direction: Tensor) -> Tensor:
    """Each loss's slope along `direction`, with no gradient for each example ever formed."""
    shares = torch.ones_like(losses, requires_grad=True)
    graph = GradientGraph(weights)
    graph.add(losses @ shares)
    (slopes,) = graph.derivative(direction, [shares])
    assert slopes is not None
    return slopes.cpu()
