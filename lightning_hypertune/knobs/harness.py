"""Finds a model's knobs, and holds what they add to its training step."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .added_dropout import embedding_dropout, insert_dropout, layers_of, variational_dropout, weight_dropout
from .augment import AUGMENTATIONS, Augment
from .batch_images import Path, find_images, replace_images
from .decay import WeightDecay
from .dropout import SwappedDropout, find_dropout
from .functional import FunctionalCalls, in_compiled_code
from .knob import Knob
from .likelihood import is_of_classes
from .panel import Panel
from .penalties import ActivationPenalty, JacobianPenalty, L1Penalty, Penalty, TemporalPenalty

_DROPOUTS: dict[str, Callable[[nn.Module, ExitStack], list[Knob]]] = {
    "dropout": insert_dropout,
    "variational_dropout": variational_dropout,
    "embedding_dropout": embedding_dropout,
    "weight_dropout": weight_dropout,
}
_PENALTIES: dict[str, Callable[[nn.Module, ExitStack], Penalty]] = {
    "activation_penalty": ActivationPenalty,
    "temporal_penalty": TemporalPenalty,
    "l1": L1Penalty,
    "jacobian": JacobianPenalty,
}
REGULARISERS = (*_DROPOUTS, *_PENALTIES)

_COMPILED = (
    "each change would make torch.compile compile again; use an nn.Dropout layer, or do not compile it"
)


def _augment_knobs(augment: Augment, suffix: str = "") -> list[Knob]:
    knobs = []
    for name, strength in augment.strengths.items():
        spec = AUGMENTATIONS[name]
        limits = (0, max(spec.high, strength))
        knobs.append(
            Knob(augment.strengths, name, name=f"augment/{name}{suffix}", range=limits, integer=spec.integer)
        )
        knobs[-1].layer = augment
    return knobs


class Harness:
    """Real steps and side passes both run inside it. `cleanup` undoes all that it adds to the model.

    Attributes:
        found: The knobs that the model has by itself.
        proved: Those of them that were seen to act on the gradient, and so need no trial of their own.
        requested: The knobs of added regularisers and augmentations.
        skipped: Why a knob cannot be offered, by its name.
        problems: Requests that cannot be met.
        classifies: Whether the training loss is a likelihood of classes.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, device: torch.device, cleanup: ExitStack
    ) -> None:
        self.found: list[Knob] = []
        self.proved: set[Knob] = set()
        self.requested: list[Knob] = []
        self.skipped: dict[str, str] = {}
        self.problems: list[str] = []
        self.classifies = False
        self.calls = FunctionalCalls(model, device)
        self.decay = WeightDecay(optimizer)
        self._model = model
        self._device = device
        self._cleanup = cleanup
        self._penalties: list[Penalty] = []
        self._augment: Augment | None = None
        self._image_path: Path = ()
        self._compiled_layers: set[nn.Module] = set()

    def find(self, run_step: Callable[[Callable[[Tensor], Tensor]], object], steps: int) -> None:
        """Look at the model and the optimizer, and watch one training step.

        `run_step` runs it, and passes its loss through the function that it is given.
        """
        rates = Panel([[knob] for knob in find_dropout(self._model)])
        # Unlikely rates show which dropout calls take theirs from an attribute.
        marks = {name: 0.1 + 1e-7 * (index + 1) for index, name in enumerate(rates.knobs)}

        def note_compiled(layer: nn.Module, args: Any) -> None:
            if in_compiled_code():
                self._compiled_layers.add(layer)

        def note_loss(loss: Tensor) -> Tensor:
            self.classifies |= is_of_classes(loss)
            return loss

        with ExitStack() as watch:
            for layer in self._model.modules():
                if not isinstance(layer, torch.jit.ScriptModule):
                    watch.enter_context(layer.register_forward_pre_hook(note_compiled))
            with rates.held_at(marks), self.calls.recording(set(marks.values())):
                run_step(note_loss)
        self.classifies |= self.calls.has_cross_entropy
        self.proved = {rates.knobs[name] for name, mark in marks.items() if mark in self.calls.felt_rates}
        called = [*rates.knobs.values(), *self.calls.knobs()]
        for knob in called:
            knob.call = call = self.calls.dropouts.get(marks.get(knob.name, knob.name))
            if call and knob.scale.bend != 1:  # Attention weights are no feature map.
                knob.call = call._replace(units=math.inf)

        augments = layers_of(self._model, Augment)
        placed = [
            knob
            for path, augment in augments.items()
            for knob in _augment_knobs(augment, f"@{path}" if len(augments) > 1 else "")
        ]
        embeddings = layers_of(self._model, (nn.Embedding, nn.EmbeddingBag)).values()
        decays, skipped = self.decay.find(steps, embeddings)
        self.skipped |= skipped | self.calls.skipped
        self.found = self._settable([*called, *decays, *placed])

    def add_regularisers(self, names: Collection[str], *, as_published: bool = False) -> None:
        """They start at 0 unless `as_published`, which holds only beside a cross-entropy."""
        # In this order, so that the activation penalty sees the output of variational dropout.
        for name in (name for name in REGULARISERS if name in names):
            if name in _DROPOUTS:
                knobs = _DROPOUTS[name](self._model, self._cleanup)
            else:
                self._penalties.append(_PENALTIES[name](self._model, self._cleanup))
                knobs = self._penalties[-1].knobs
                for knob in knobs if as_published and self.calls.has_cross_entropy else ():
                    knob.start = self._penalties[-1].published
            if not knobs:
                self.problems.append(f"add={name!r}: the model has no layer that it applies to; remove it")
            elif not (knobs := self._settable(knobs)):
                self.problems.append(f"add={name!r} cannot be tuned inside torch.compile; remove one of them")
            self.requested += knobs

    def add_augmentations(self, names: Sequence[str], batch: Any) -> None:
        """Augment the images of each training batch, unless the model has an `Augment` that does."""
        names = [name for name in names if all(knob.name != f"augment/{name}" for knob in self.found)]
        if not names:
            return
        path, has_pixel_target = find_images(batch)
        if path is None:
            self.problems.append(
                "augment= found no images in the training batch (a float tensor of shape (B, C, H, W) or "
                "(B, H, W)); put an Augment() layer where the model has them as such, or remove augment="
            )
            return
        for name in names:
            if has_pixel_target and AUGMENTATIONS[name].geometric:
                self.skipped[f"augment/{name}"] = "the batch's masks, boxes or second image would not follow"
        if names := [name for name in names if f"augment/{name}" not in self.skipped]:
            self._augment, self._image_path = Augment(*names), path
            self.requested += _augment_knobs(self._augment)

    def _settable(self, knobs: Sequence[Knob]) -> list[Knob]:
        """Drop the knobs that compiled code holds as constants."""
        kept = []
        for knob in knobs:
            compiled = knob.layer in self._compiled_layers
            if SwappedDropout.supports(knob.layer, compiled=compiled):
                knob.target = SwappedDropout(knob.layer, self._device, compiled=compiled)
                self._cleanup.callback(knob.target.restore)
            elif compiled or knob.name in self.calls.compiled:
                self.skipped[knob.name] = _COMPILED
                continue
            kept.append(knob)
        return kept

    def augmented(self, batch: Any) -> Any:
        if self._augment is None or not any(self._augment.strengths.values()):
            return batch
        return replace_images(batch, self._image_path, self._augment)

    @contextmanager
    def forward(self) -> Iterator[None]:
        """The context of a step."""
        with ExitStack() as contexts:
            for penalty in self._penalties:
                penalty.seen.clear()
                contexts.enter_context(penalty.kernels())
            contexts.enter_context(self.calls.active())
            yield

    def penalised(self, loss: Tensor, weight: float = 1.0) -> Tensor:
        """The loss with the penalties on the last forward pass."""
        for penalty in self._penalties:
            if penalty.value:
                loss = loss + weight * penalty.value * sum(penalty.terms())
            penalty.seen.clear()
        return loss
