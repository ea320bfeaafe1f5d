"""The losses of one tuning round, in the form that estimators take."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from ..knobs.panel import Panel
from ..stn.linearised import collapse, forward_mode, linearised_up_to
from ..stn.objective import Weights
from . import internals
from .batches import Batches
from .randomness import reseed
from .side_passes import SidePasses
from .validation_loss import LossSource


@dataclass
class Sources:
    """Where the batches and losses of every round come from."""

    passes: SidePasses
    seed: int
    validation: Batches | None = None
    loss: LossSource = field(default_factory=LossSource)
    loss_on_training_batch: LossSource = field(default_factory=LossSource)
    # Set when a knob acts in the dataset, so that each pass must load its own training batch.
    reloaded: Batches | None = None
    output_layer: nn.Module | None = None

    def seed_of(self, step: int) -> int:
        return (self.seed + 1_000_003 * step + 7_919 * self.passes.trainer.global_rank) % 2**62


@dataclass
class Round:
    """An `Objective`. Use it inside `SidePasses.session`."""

    sources: Sources
    panel: Panel
    batch: Any
    batch_idx: int
    step: int
    number: int = 0

    def train(self, positions: Sequence[float], weights: Weights) -> None:
        self.train_at(self.panel.values_at(positions), weights)

    def train_at(self, values: Mapping[str, float], weights: Weights) -> None:
        passes, stand_ins = self.sources.passes, self._by_id(weights)
        with self.panel.held_at(values):
            passes.train(self._training_batch(), self.batch_idx, stand_ins, self._seed)
            passes.harness.decay.add_gradient(stand_ins)

    def train_linearised(self, positions: Sequence[float], weights: Weights) -> None:
        passes, layer = self.sources.passes, self.sources.output_layer
        if layer is None:
            self.train(positions, weights)
            return
        stand_ins = self._by_id(weights)
        bases = {id(parameter): parameter.detach() for parameter in passes.module.parameters()}
        with self.panel.held_at(self.panel.values_at(positions)):
            batch = self._training_batch()
            with forward_mode(), torch.enable_grad():
                duals = {
                    key: forward_ad.make_dual(bases[key].clone(), shifted - bases[key])
                    for key, shifted in stand_ins.items()
                }
                shifted = {id(dual): stand_ins[key] for key, dual in duals.items()}
                passes.train(
                    batch,
                    self.batch_idx,
                    duals,
                    self._seed,
                    lambda: linearised_up_to(layer, passes.module, shifted),
                    collapse,
                )
            passes.harness.decay.add_gradient(stand_ins)

    def validate(self, weights: Weights) -> None:
        sources = self.sources
        assert sources.validation is not None
        with self.panel.held_at(self.panel.values_off):
            reseed(self._seed, sources.passes.device)
            batch = sources.validation.draw(self.number)
            sources.passes.evaluate(batch, sources.loss, self._by_id(weights), self._seed)

    def validate_on_training_batch(self, weights: Weights) -> None:
        sources = self.sources
        with self.panel.held_at(self.panel.values_off):
            batch, loss = self._training_batch(), sources.loss_on_training_batch
            sources.passes.evaluate(batch, loss, self._by_id(weights), self._seed, on_device=True)

    def average(self, tensors: Sequence[Tensor]) -> None:
        self.sources.passes.average(tensors)

    @property
    def _seed(self) -> int:
        return self.sources.seed_of(self.step)

    def _training_batch(self) -> Any:
        passes, reloaded = self.sources.passes, self.sources.reloaded
        if reloaded is None:
            return self.batch
        reseed(self._seed + 1, passes.device)
        with passes.sandbox(passes.module):
            return internals.to_device(passes.trainer, passes.sandbox.protect(reloaded.draw(self.step)))

    def _by_id(self, weights: Weights) -> dict[int, Tensor]:
        named = self.sources.passes.module.named_parameters()
        return {id(parameter): weights[name] for name, parameter in named if name in weights}


class Forgiving:
    """An `Objective` whose passes give NaN where `round` raises.

    An odd batch, or a lack of memory, then costs a round and not the run. Under DDP all ranks see the NaN.
    """

    def __init__(self, round: Round) -> None:
        self.train = self._guard(round.train)
        self.train_linearised = self._guard(round.train_linearised)
        self.validate = self._guard(round.validate)
        self.validate_on_training_batch = self._guard(round.validate_on_training_batch)
        self.average = round.average

    @staticmethod
    def _guard(side_pass: Callable[..., None]) -> Callable[..., None]:
        def guarded(*arguments: Any) -> None:
            try:
                side_pass(*arguments)
            except Exception as error:
                warnings.warn(f"A tuning round was skipped, since a pass raised {error!r}", stacklevel=1)
                weight = next(iter(arguments[-1].values()))
                weight.grad = torch.full_like(weight, torch.nan)

        return guarded
