"""A round's training pass with its graph kept, for second derivatives."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from ..implicit.estimator import Curvature
from ..implicit.hessian import GradientGraph, flatten
from ..kernels import twice_differentiable
from ..knobs.tensor_knob import TensorKnob
from ..stn.objective import Weights
from . import internals
from .round import Forgiving, Round

Product = Callable[[Tensor], Tensor]
MixedProduct = Callable[[Tensor], Sequence[Tensor | None]]


def with_graph[T](
    round: Round,
    positions: Sequence[float],
    weights: Weights,
    knobs: Sequence[TensorKnob],
    use: Callable[[Product, MixedProduct], T],
) -> T:
    """Call `use` with this process's v -> H v and v -> the mixed derivative for each of `knobs`.

    It runs inside the pass, since activation checkpointing runs the model again for each product.
    """
    passes, graph = round.sources.passes, GradientGraph(list(weights.values()))
    leaves = [knob.tensor.detach().clone().requires_grad_() for knob in knobs]
    stand_ins = round.by_id(weights) | {id(k.tensor): leaf for k, leaf in zip(knobs, leaves, strict=True)}
    results: list[T] = []

    def keep(loss: Tensor) -> Tensor:
        graph.add(loss)
        return loss.detach().requires_grad_()

    @contextmanager
    def around_step() -> Iterator[None]:
        with twice_differentiable():
            yield
            results.append(
                use(
                    lambda v: graph.hessian_product(v).addcmul_(decay, v),
                    lambda v: graph.derivative(v, leaves),
                )
            )

    with round.panel.held_at(round.panel.values_at(positions)), _in_full_precision(round):
        decay = _decay_curvature(round, weights)
        passes.train(round.training_batch(), round.batch_idx, stand_ins, round.seed, around_step, keep)
    return results[0]


def read_in_validation(round: Round, weights: Weights, knobs: Sequence[TensorKnob]) -> list[str]:
    """The names of the `knobs` that the validation loss reads itself, as far as the training batch shows."""
    sources = round.sources
    if not knobs or sources.loss != sources.loss_on_training_batch:
        return []
    leaves = {id(knob.tensor): knob.tensor.detach().clone().requires_grad_() for knob in knobs}
    # Validation code need not work on tensors that require gradients: no round gives it any.
    with suppress(Exception), round.panel.held_at(round.panel.values_off):
        stand_ins = round.by_id(weights) | leaves
        sources.passes.evaluate(round.training_batch(), sources.loss, stand_ins, round.seed, on_device=True)
    return [knob.name for knob in knobs if leaves[id(knob.tensor)].grad is not None]


def _decay_curvature(round: Round, weights: Weights) -> Tensor:
    """The optimizer's decay amounts to a gradient that is linear in each weight, with this slope."""
    ones = {name: torch.ones_like(weight) for name, weight in weights.items()}
    slopes = [torch.zeros_like(weight) for weight in weights.values()]
    for weight, slope in zip(ones.values(), slopes, strict=True):
        weight.grad = slope
    round.sources.passes.harness.decay.add_gradient(round.by_id(ones))
    return flatten(slopes)


@contextmanager
def _in_full_precision(round: Round) -> Iterator[None]:
    """Second derivatives underflow in fp16, and there is no loss scale for them."""
    passes = round.sources.passes
    plugin = passes.trainer.precision_plugin
    uncast = {"train_step_context": lambda: torch.autocast(passes.device.type, enabled=False)}
    with internals.overridden(plugin, **(uncast if plugin.precision == "16-mixed" else {})):
        yield


class Curved(Forgiving):
    """A `CurvedObjective`."""

    def __init__(self, round: Round, knobs: Sequence[TensorKnob]) -> None:
        super().__init__(round)
        self._round, self._knobs = round, knobs

    def with_curvature[T](
        self, positions: Sequence[float], weights: Weights, use: Callable[[Curvature], T]
    ) -> T:
        results: list[T] = []
        sizes = [knob.tensor.numel() for knob in self._knobs]

        def averaged(vector: Tensor) -> Tensor:
            if len(vector):
                self.average([vector])
            return vector

        def joined(parts: Sequence[Tensor | None], like: Tensor) -> Tensor:
            pairs = zip(parts, sizes, strict=True)
            flat = [
                like.new_zeros(size) if part is None else part.reshape(-1).to(like) for part, size in pairs
            ]
            return torch.cat([like.new_zeros(0), *flat])

        def on_all_ranks(hessian: Product, mixed: MixedProduct) -> T:
            return use(Curvature(lambda v: averaged(hessian(v)), lambda v: averaged(joined(mixed(v), v))))

        def side_pass(weights: Weights) -> None:
            results.append(with_graph(self._round, positions, weights, self._knobs, on_all_ranks))

        self._guard(side_pass)(weights)
        failed = Curvature(lambda v: v * math.nan, lambda v: v.new_full((sum(sizes),), math.nan))
        return results[0] if results else use(failed)
