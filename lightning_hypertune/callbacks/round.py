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
from ..stn.objective import Pieces, Weights
from ..stn.shards import piece
from . import internals
from .batches import Batches
from .randomness import reseed
from .ranks import Ranks
from .side_passes import SidePasses
from .validation_loss import RETURNED, LossSource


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
    # The three cross-entropies of the round before, if this one's signs are wanted.
    earlier: Tensor | None = None

    def __post_init__(self) -> None:
        # The validation loss on the validation batch and on the training batch, once they are taken.
        self.losses = torch.full((2,), torch.nan, device=self.sources.passes.device)
        # `read_logits` of those two passes, and of the real step that follows.
        self.logit_sums = torch.zeros(3, 4, device=self.sources.passes.device)
        # Where there is no cross-entropy to read: that batch's training loss with every knob off.
        self.quiet_loss: Tensor | None = None
        # Once read: `losses`, the validation batch's cross-entropy and entropy, `earlier`, and the
        # training batch's cross-entropy over a guess's.
        self.signs: list[float] = []

    def train(self, positions: Sequence[float], weights: Weights) -> None:
        self.train_at(self.panel.values_at(positions), weights)

    def train_at(self, values: Mapping[str, float], weights: Weights) -> None:
        passes, stand_ins = self.sources.passes, self.by_id(weights)
        with self.panel.held_at(values):
            passes.train(self.training_batch(), self.batch_idx, stand_ins, self.seed)
            self._add_decay(stand_ins)

    def train_linearised(self, positions: Sequence[float], weights: Weights) -> None:
        passes, layer = self.sources.passes, self.sources.output_layer
        if layer is None:
            self.train(positions, weights)
            return
        stand_ins = self.by_id(weights)
        bases = {id(parameter): parameter.detach() for parameter in passes.module.parameters()}
        with self.panel.held_at(self.panel.values_at(positions)):
            batch = self.training_batch()
            with passes.swap(stand_ins, in_place=False) as wholes, forward_mode(), torch.enable_grad():
                duals = {
                    key: forward_ad.make_dual(bases[key].clone(), shifted - bases[key])
                    for key, shifted in wholes.items()
                }
                shifted = {id(dual): wholes[key] for key, dual in duals.items()}
                passes.train(
                    batch,
                    self.batch_idx,
                    duals,
                    self.seed,
                    lambda: linearised_up_to(layer, passes.module, shifted),
                    collapse,
                )
            self._add_decay(stand_ins)

    def validate(self, weights: Weights) -> None:
        sources = self.sources
        assert sources.validation is not None
        with self.panel.held_at(self.panel.values_off):
            reseed(self.seed, sources.passes.device)
            batch = sources.validation.draw(self.number)
            self._evaluate(0, batch, sources.loss, weights)

    def validate_on_training_batch(self, weights: Weights) -> None:
        passes = self.sources.passes
        with self.panel.held_at(self.panel.values_off):
            batch = self.training_batch()
            self._evaluate(1, batch, self.sources.loss_on_training_batch, weights)
            is_noisy = any(knob.family in ("dropout", "augment") for knob in self.panel.knobs.values())
            if is_noisy and self.earlier is not None and not passes.harness.calls.has_read:
                self.quiet_loss = passes.training_loss(batch, self.batch_idx, self.by_id(weights), self.seed)

    def average(self, tensors: Sequence[Tensor]) -> None:
        self.sources.passes.average(tensors)

    def read(self, numbers: Tensor) -> Tensor:
        if self.earlier is None:
            return numbers.cpu()
        sums = self.logit_sums
        self.average([self.losses, sums])
        signs = self.losses, sums[0, :2] / sums[0, 2], self.earlier, sums[1, :1] / sums[1, 3]
        read = torch.cat([numbers, *signs]).cpu()
        self.signs = read[len(numbers) :].tolist()
        return read[: len(numbers)]

    @property
    def seed(self) -> int:
        return self.sources.seed_of(self.step)

    def _evaluate(self, place: int, batch: Any, source: LossSource, weights: Weights) -> None:
        passes = self.sources.passes
        with passes.harness.calls.reading(self.logit_sums[place]):
            result = passes.evaluate(batch, source, self.by_id(weights), self.seed, on_device=bool(place))
        losses = result.losses()
        loss = losses.get("loss" if source.name is None else source.name, losses.get(RETURNED))
        # Two different losses would have a gap of their own.
        if loss is not None and self.sources.loss == self.sources.loss_on_training_batch:
            self.losses[place] = loss.detach().reshape(())

    def training_batch(self) -> Any:
        passes, reloaded = self.sources.passes, self.sources.reloaded
        if reloaded is None:
            return self.batch
        reseed(self.seed + 1, passes.device)
        with passes.sandbox(passes.module):
            return internals.to_device(passes.trainer, passes.sandbox.protect(reloaded.draw(self.step)))

    def _add_decay(self, stand_ins: Pieces[int]) -> None:
        decay, strides = self.sources.passes.harness.decay, stand_ins.strides
        decay.add_gradient(stand_ins, lambda key, tensor: piece(tensor, strides.get(key, 1)))

    def by_id(self, weights: Weights) -> Pieces[int]:
        ids = {name: id(parameter) for name, parameter in self.sources.passes.module.named_parameters()}
        strides = weights.strides if isinstance(weights, Pieces) else {}
        return Pieces({ids[n]: w for n, w in weights.items()}, {ids[n]: s for n, s in strides.items()})


class Forgiving:
    """An `Objective` whose passes give NaN where `round` raises, on any rank.

    An odd batch, or a lack of memory, then costs a round and not the run.
    """

    def __init__(self, round: Round) -> None:
        self._ranks: Ranks = round.sources.passes.ranks
        self.train = self._guard(round.train)
        self.train_linearised = self._guard(round.train_linearised)
        self.validate = self._guard(round.validate)
        self.validate_on_training_batch = self._guard(round.validate_on_training_batch)
        self.average, self.read = round.average, round.read

    def _guard(self, side_pass: Callable[..., None]) -> Callable[..., None]:
        def guarded(*arguments: Any) -> None:
            try:
                with self._ranks.together():
                    side_pass(*arguments)
            except Exception as error:
                if self._ranks.rank == 0:
                    warnings.warn(f"A tuning round was skipped, since a pass raised {error!r}", stacklevel=1)
                weight = next(iter(arguments[-1].values()))
                weight.grad = torch.full_like(weight, torch.nan)

        return guarded
