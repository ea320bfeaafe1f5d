"""`ImplicitCallback`: tuning in one run, by implicit differentiation."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from numbers import Integral
from typing import Any, Literal

from lightning.pytorch import Trainer

from ..errors import SetupError, is_number, refuse
from ..implicit.estimator import METHODS, ImplicitEstimator
from ..implicit.hessian import flatten
from ..knobs.knob import Knob
from ..knobs.panel import Panel
from ..knobs.tensor_knob import TensorKnob
from .curvature import read_in_validation, with_graph
from .options import Patterns, parse_options
from .pacing import steps_per_epoch
from .recording import say, warn
from .round import Round
from .side_passes import SidePasses
from .tuning import TuningCallback

# A batch reaches only its own examples' weights, so tensors need many more rounds than numbers do.
_TENSOR_EVERY = 3
# Held-out examples and idle weights leave some entries unreached in any run.
_MOST_UNREACHED = 0.3


def _tensor_every(trainer: Trainer) -> int:
    """Coprime with the steps of an epoch, so that rounds meet every batch of an unshuffled loader."""
    steps = steps_per_epoch(trainer)
    epoch = math.ceil(steps) if math.isfinite(steps) else 1
    return next(every for every in count(_TENSOR_EVERY) if math.gcd(every, epoch) == 1)


class ImplicitCallback(TuningCallback):
    """Tunes the knobs of `STNCallback`, and whole tensors of hyperparameters, through the Hessian.

    A round costs about 20 passes, against `STNCallback`'s 4. The arguments that are not listed here, and
    the attributes, are `STNCallback`'s.

    Args:
        knobs: `"auto"`, name patterns, `Knob` and `TensorKnob` objects.
        method: `"cg"` for conjugate gradients, `"neumann"` for the Neumann series, or `"unrolled"` to
            differentiate through steps of gradient descent.
        steps: Where the solve, the series or the descent is cut off.
        damping: Added to the Hessian's diagonal, as a share of its largest eigenvalue. `"unrolled"` has
            none.
    """

    _works_sharded = False

    def __init__(
        self,
        knobs: str | Knob | TensorKnob | Sequence[str | Knob | TensorKnob] = "auto",
        *,
        method: Literal["cg", "neumann", "unrolled"] = "cg",
        steps: int = 3,
        damping: float | None = None,
        augment: Patterns | None = None,
        add: Patterns = (),
        every: int | None = None,
        lr: float | None = None,
        exclude: Patterns = (),
        freeze: Patterns = (),
        tie: str | Sequence[Patterns] = (),
        start: Mapping[str, float] | None = None,
        bounds: Mapping[str, tuple[float, float]] | None = None,
        holdout: float | None = None,
        val_loader: Iterable[Any] | int | None = None,
        monitor: str | None = None,
    ) -> None:
        options, problems = parse_options(
            *(knobs, augment, add, exclude, freeze, tie, start, bounds),
            methods=METHODS,
            method=method,
            paper=False,
            every=every,
            lr=lr,
            holdout=holdout,
            val_loader=val_loader,
            monitor=monitor,
        )
        if not (is_number(steps, Integral) and steps >= 1):
            problems.append(f"steps={steps!r} must be a whole number, 1 or more")
        if damping is not None and method == "unrolled":
            problems.append("method='unrolled' solves no system, so it has no damping; remove damping=")
        elif damping is not None and not (is_number(damping) and 0 <= damping < math.inf):
            problems.append(f"damping={damping!r} must be a number, 0 or more, such as 0.01")
        refuse("ImplicitCallback got bad arguments", problems)
        super().__init__(options)
        self._paces_tensors = bool(options.tensors) and every is None
        self._steps, self._damping = int(steps), 0.01 if damping is None else float(damping)

    def _estimator(self, first: Round) -> ImplicitEstimator:
        self._prove_curvature(first)
        options, sources = self._options, first.sources
        return ImplicitEstimator(
            sources.passes.module,
            first.panel,
            options.tensors,
            options.method,
            sources.seed,
            steps=self._steps,
            damping=self._damping,
        )

    def _begin(self, trainer: Trainer, passes: SidePasses, batch: Any, batch_idx: int) -> Panel:
        if self._paces_tensors:
            self._options = replace(self._options, every=_tensor_every(trainer))
        panel = super()._begin(trainer, passes, batch, batch_idx)
        self._describe_tensors(trainer)
        return panel

    def _finish(self, trainer: Trainer, panel: Panel) -> None:
        super()._finish(trainer, panel)
        self._describe_tensors(trainer)

    def _describe_tensors(self, trainer: Trainer) -> None:
        lines = [
            f"  Tensor {knob.name}: {values.numel():,} entries from {values.min():.3g} to "
            f"{values.max():.3g}, mean {values.mean():.3g}"
            for knob in self._options.tensors
            for values in [knob.tensor]
        ]
        if lines:
            say(trainer, "\n".join(lines))

    def _advice(self, panel: Panel) -> list[str]:
        assert self._loop is not None and isinstance(self._loop.estimator, ImplicitEstimator)
        return super()._advice(panel) + [
            f"{missed:,} of the {knob.tensor.numel():,} entries of {knob.name} never got a hypergradient, so "
            "they were not tuned. A round sees one batch: shuffle the training data, train longer, or pass "
            "every=1."
            for knob, missed in zip(self._options.tensors, self._loop.estimator.unreached, strict=True)
            if self.rounds and missed > _MOST_UNREACHED * knob.tensor.numel()
        ]

    def _record(self, trainer: Trainer, diagnostics: Mapping[str, float] | None = None) -> None:
        if diagnostics is not None and self._loop is not None:
            assert isinstance(self._loop.estimator, ImplicitEstimator)
            means = {f"mean/{knob.name}": knob.tensor.mean().item() for knob in self._options.tensors}
            diagnostics = {**diagnostics, **means, "solve/residual": self._loop.estimator.residual}
        super()._record(trainer, diagnostics)

    def _prove_curvature(self, round: Round) -> None:
        """Before the first step, see that the loss has second derivatives, and reads each tensor."""
        passes, knobs = round.sources.passes, self._options.tensors
        named = passes.module.named_parameters()
        weights = {name: p.detach().clone().requires_grad_() for name, p in named if p.requires_grad}
        vector = flatten(list(weights.values()))
        try:
            with passes.session():
                _, mixed = with_graph(
                    round, round.panel.positions, weights, knobs, lambda h, m: (h(vector), m(vector))
                )
                in_validation = read_in_validation(round, weights, knobs)
        except Exception as error:
            raise SetupError(
                f"ImplicitCallback needs second derivatives of training_step, which failed ({error}). "
                "Use checkpoint(use_reentrant=False) and dense embeddings, or use STNCallback."
            ) from error
        refuse(
            "ImplicitCallback cannot start",
            [
                f"the training gradient does not depend on {knob.name!r}; keep the tensor on the module that "
                "is being fitted, as with register_buffer, and compute the loss from it without detach() "
                "or item()"
                for knob, derivative in zip(knobs, mixed, strict=True)
                if derivative is None
            ],
        )
        for name in in_validation:
            warn(
                passes.trainer,
                f"The validation loss reads {name!r}, but its hypergradient counts only what it does to "
                "training, so it may be tuned the wrong way. Keep it out of the validation loss, as with "
                "`if self.training:`.",
            )
