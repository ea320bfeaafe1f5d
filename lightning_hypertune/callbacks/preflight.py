"""Everything that is found out before the first step. All problems are reported together."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch.nn.modules.batchnorm import _BatchNorm

from ..errors import SetupError, refuse
from ..knobs.knob import Knob
from ..knobs.panel import Panel
from ..knobs.selection import matches
from ..stn.linearised import output_layer
from . import internals
from .batches import Batches, UnusableLoader
from .liveness import find_idle
from .loss_probe import LossProbe
from .options import Options
from .randomness import reseed
from .ranks import RankFault
from .round import Round, Sources

_NO_DATA = "pass a validation loader to fit(), or give the callback holdout=0.1 or val_loader=..."
_STRAY = "the layer is not part of the model before the step; assign it to an attribute in __init__"


@dataclass
class Findings:
    knobs: list[Knob] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    adapted: list[str] = field(default_factory=list)
    data: str = ""


class Preflight:
    def __init__(self, sources: Sources, options: Options, batch: Any, batch_idx: int) -> None:
        self._sources = sources
        self._options = options
        self._batch = batch, batch_idx
        self._trainer: Trainer = sources.passes.trainer
        self._subject = f"{sources.passes.owner} cannot start"
        self._problems: list[str] = []
        self._findings = Findings()

    def run(self, steps: int, held_out: Any) -> Findings:
        """Complete the sources and choose the knobs, or raise a `SetupError`."""
        passes = self._sources.passes
        with passes.trial():
            reseed(self._sources.seed, passes.device)
            candidates = self._offer_knobs(steps)
            self._prove_knobs(candidates)
            everything = Panel([[knob] for knob in candidates])
            with (
                self._reported("log a differentiable val_loss in validation_step: no validation pass worked"),
                everything.held_at(everything.values_off),
            ):
                LossProbe(self._sources, *self._batch).run(
                    self._validation_data(held_out), self._options.monitor
                )
            linearised = self._options.paper and self._options.method == "delta"
            if linearised and passes.sharding:
                self._problems.append(
                    "paper=True needs forward-mode differentiation, which FSDP2 lacks; remove it, or use "
                    "strategy='ddp'"
                )
            elif linearised:
                with self._reported("paper=True needs forward-mode differentiation, which failed; remove it"):
                    self._try_linearising(everything)
        with passes.ranks.together():
            refuse(self._subject, self._problems)
        passes.harness.calls.keep([knob.name for knob in self._findings.knobs])
        return self._findings

    @contextmanager
    def _reported(self, what: str) -> Iterator[None]:
        try:
            with self._sources.passes.ranks.together():
                yield
        except (SetupError, RankFault) as error:
            self._problems.append(str(error))
        except UnusableLoader as error:
            self._problems.append(f"the tuner's validation loader {error}")
        except Exception as error:
            problem = f"{what} ({type(error).__name__}: {error}); the traceback above shows where"
            try:
                refuse(self._subject, [*self._problems, problem])
            except SetupError as summary:
                raise summary from error

    def _offer_knobs(self, steps: int) -> list[Knob]:
        passes, options = self._sources.passes, self._options
        harness = passes.harness
        harness.find(lambda note: passes.train(*self._batch, passes.copies(), 0, finish_loss=note), steps)
        harness.add_regularisers(options.add, as_published=options.moves_knobs)
        harness.add_augmentations(options.augment, self._batch[0])
        self._problems += harness.problems
        self._findings.skipped |= harness.skipped
        if any(knob.in_dataset for knob in options.own_knobs):
            self._sources.reloaded = Batches(
                self._trainer.train_dataloader, self._sources.seed, workers=False
            )
        # A user's own knob replaces the one found on the same attribute, or under the same name.
        taken = {key for knob in options.own_knobs for key in (knob.name, (id(knob.target), knob.attribute))}
        self._findings.skipped |= {
            f"dropout/{type(layer).__name__}({layer.p:g})": _STRAY
            for layer in harness.calls.strays
            if (id(layer), "p") not in taken
        }
        found = [
            k
            for k in harness.found
            if not {k.name, (id(k.target), k.attribute), (id(k.layer), k.attribute)} & taken
        ]
        asked = [knob for knob in found if knob.name.removeprefix("augment/") in options.augment]
        harness.found = [knob for knob in found if knob not in asked]
        harness.requested += asked
        return [*harness.found, *harness.requested, *options.own_knobs]

    def _prove_knobs(self, candidates: list[Knob]) -> None:
        harness, selection, findings = self._sources.passes.harness, self._options.selection, self._findings
        chosen = selection.choose(harness.found, [*harness.requested, *self._options.own_knobs])
        repeated = [name for name, count in Counter(knob.name for knob in chosen).items() if count > 1]
        self._problems += [f"several knobs are called {name!r}; give each its own name=" for name in repeated]
        self._problems += selection.adjust(chosen)
        idle, reached = find_idle(self._sources, chosen, *self._batch)
        findings.skipped |= idle
        findings.knobs = [knob for knob in chosen if knob.name not in idle]
        usable = [knob.name for knob in findings.knobs]
        self._problems += [
            f"the knob {knob.name!r} is idle: {idle[knob.name]}; check that training_step reads it"
            + ("" if knob.in_dataset else ", or pass in_dataset=True if the Dataset does")
            for knob in self._options.own_knobs
            if knob.name in idle
        ]
        self._problems += selection.unmatched(usable, findings.skipped, [knob.name for knob in candidates])
        if not reached:
            self._problems.append(
                "training_step gave no weight a gradient on the first batches; return the loss"
            )
        elif not self._options.tensors and all(matches(name, selection.freeze) for name in usable):
            reasons = "".join(f"\n      {name}: {why}" for name, why in list(findings.skipped.items())[:8])
            self._problems.append(
                "there is nothing to tune; exclude and freeze less, or pass add='dropout', augment='image' "
                f"or a Knob{reasons}"
            )
        weights = dict(self._sources.passes.module.named_parameters())
        findings.adapted = [name for name in weights if name in reached]
        findings.skipped |= {
            name: "weight without a gradient: no response"
            if weight.requires_grad
            else "frozen weight: no response"
            for name, weight in weights.items()
            if name not in reached
        }

    def _validation_data(self, held_out: Any) -> list[Batches]:
        """Its batches at the cheapest size that should work, and at the loader's own."""
        trainer, options, passes = self._trainer, self._options, self._sources.passes
        loaders = internals.validation_loaders(trainer)
        passes.loader_index = (0,) if len(loaders) > 1 else ()
        if options.holdout is not None:
            loader, self._findings.data = held_out, f"{options.holdout:.0%} of the training data, held out"
        elif hasattr(options.val_loader, "__iter__"):
            loader, self._findings.data = options.val_loader, "the tuner's own loader"
        else:
            if trainer.limit_val_batches == 0:
                raise SetupError(
                    f"Trainer(limit_val_batches=0) turns validation off; remove it, or {_NO_DATA}"
                )
            # A second loader often holds the test set, which must not be tuned on unasked.
            index = options.val_loader or 0
            if not loaders:
                raise SetupError(f"there is no validation data; {_NO_DATA}")
            if index >= len(loaders):
                raise SetupError(f"val_loader={index} is out of range; choose from 0 to {len(loaders) - 1}")
            loader = loaders[index]
            self._findings.data = "the validation loader"
            if len(loaders) > 1:
                passes.loader_index = (index,)
                self._findings.data = (
                    f"validation loader {index} of {len(loaders)} (val_loader= picks another)"
                )
        size = getattr(trainer.train_dataloader, "batch_size", None)
        exact = any(isinstance(layer, _BatchNorm) for layer in passes.module.modules())
        batches = partial(Batches, loader, self._sources.seed, ranks=passes.ranks)
        return [batches(size=size, exact=exact), batches()]

    def _try_linearising(self, panel: Panel) -> None:
        sources, passes = self._sources, self._sources.passes
        sources.output_layer = output_layer(
            passes.module, lambda: passes.train(*self._batch, passes.copies(), 0)
        )
        copies = passes.copies()
        weights = {name: copies[id(p)] for name, p in passes.module.named_parameters() if id(p) in copies}
        Round(sources, panel, *self._batch, 0).train_linearised(panel.positions, weights)
