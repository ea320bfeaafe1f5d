"""Trial passes that find how to get a validation loss with a gradient out of a module."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from ..errors import SetupError
from . import internals
from .batches import Batches
from .round import Sources
from .side_passes import drop_gradients
from .validation_loss import LossSource, StepResult, choose_loss


class LossProbe:
    """Use it with every knob off."""

    def __init__(self, sources: Sources, batch: Any, batch_idx: int) -> None:
        self._sources, self._passes = sources, sources.passes
        self._batch, self._batch_idx = batch, batch_idx
        self._errors: list[Exception] = []
        # One set for all passes, since their results and errors keep it alive.
        self._stand_ins = self._passes.copies()

    def run(self, choices: Sequence[Batches], monitor: str | None) -> None:
        """Fill in the sources with the first way that works, among the `choices` of batch size."""
        carries_state = self._passes.note_hidden_state(self._batch, self._batch_idx, self._stand_ins)
        drop_gradients(self._stand_ins)
        source, batches = self._from_validation_step(choices, monitor) or self._from_training_step(choices)
        # Steps often do something slow on batch 0, such as plotting. Some reset their hidden state on it.
        if not carries_state and self._has_gradient(replace(source, batch_idx=1), batches):
            source = replace(source, batch_idx=1)
        self._sources.validation, self._sources.loss = batches, source
        same = self._has_gradient(source, None)
        self._sources.loss_on_training_batch = source if same else LossSource(batch_idx=source.batch_idx)

    def _from_validation_step(
        self, choices: Sequence[Batches], monitor: str | None
    ) -> tuple[LossSource, Batches] | None:
        names: list[str] = []
        callbacks = internals.callbacks(self._passes.trainer)
        minimised = [getattr(c, "monitor", "") for c in callbacks if getattr(c, "mode", None) == "min"]
        has_step = internals.defines(self._passes.module, "validation_step")
        # The hooks that open a validation epoch may do much else, so they run only if the step needs them.
        for batches, hooks in product(choices, (False, True)) if has_step else ():
            result, _ = self._try(LossSource("validation_step", with_hooks=hooks), batches)
            if result is None:
                continue
            names = list(result.losses())
            name = choose_loss(result, minimised) if monitor is None else monitor
            source = LossSource("validation_step", name, with_hooks=hooks)
            if name in names and self._has_gradient(source, batches):
                return source, batches
            break
        if monitor is not None:
            raise SetupError(
                f"monitor={monitor!r} is not a differentiable scalar that validation_step logs or returns; "
                f"choose from {[name for name in names if name]}, or log the loss tensor under that name"
            )
        return None

    def _from_training_step(self, choices: Sequence[Batches]) -> tuple[LossSource, Batches]:
        for batches in choices:
            if self._has_gradient(LossSource(), batches):
                return LossSource(), batches
        if self._errors:
            raise self._errors[0]
        raise SetupError(
            "no validation loss has a gradient; return or log one from validation_step as a tensor, "
            "outside torch.no_grad()"
        )

    def _has_gradient(self, source: LossSource, batches: Batches | None) -> bool:
        return self._try(source, batches)[1]

    def _try(self, source: LossSource, batches: Batches | None) -> tuple[StepResult | None, bool]:
        """One pass on a validation batch, or with None on the training batch."""
        passes, result = self._passes, None
        try:
            with passes.ranks.together():
                batch = self._batch if batches is None else batches.sample()
                outcome = passes.evaluate(
                    batch, source, self._stand_ins, self._sources.seed, on_device=batches is None
                )
            result = outcome
        except Exception as error:  # The first is raised if no other way works.
            self._errors.append(error)
        found = drop_gradients(self._stand_ins) and result is not None
        return result, any(passes.ranks.gather(found))
