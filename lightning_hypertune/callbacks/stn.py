"""`STNCallback`: tuning in one run, by a learned response."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from ..errors import refuse
from ..knobs.knob import Knob
from ..stn.estimator import Estimator
from .options import Patterns, parse_options
from .round import Round
from .tuning import TuningCallback


class STNCallback(TuningCallback):
    """Tunes a model's regularisers while it trains, by the gradient of the validation loss.

    Args:
        knobs: `"auto"` for all that are found, or name patterns and `Knob` objects. A list may hold `"auto"`.
        method: `"delta"` (Delta-STN), `"centered"` or `"stn"`.
        paper: Use the papers' set-up, which adds a pass to every step.
        augment: `"image"`, or names of augmentations, to add to the images of each training batch.
        add: Names of regularisers to add to the model for this fit, such as `"dropout"` or `"l1"`.
        every: Optimizer steps between rounds. By default it follows the length of the run.
        lr: A knob's typical step in a round, as a share of its range. At 0 no knob moves.
        exclude: Patterns of knobs to leave alone.
        freeze: Patterns of knobs to hold at their start.
        tie: Groups of knobs that move as one. Each group is a pattern or a list of patterns.
        start: First values, by pattern.
        bounds: Ranges `(low, high)`, by pattern.
        holdout: A share of the training data to keep out of training and tune on.
        val_loader: A loader to tune on, or the index of one of the Trainer's validation loaders.
        monitor: The name under which `validation_step` logs the loss to minimise.

    Attributes:
        values: The tuned values.
        schedule: The values over the run.
        skipped: The reason for each knob that is not tuned and each weight that has no response.
        adapted: The names of the weights that have a response.
        rounds: How many rounds were completed.
        skipped_rounds: How many were dropped because a pass raised or was not finite.
    """

    def __init__(
        self,
        knobs: str | Knob | Sequence[str | Knob] = "auto",
        *,
        method: Literal["delta", "centered", "stn"] = "delta",
        paper: bool = False,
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
            methods=("delta", "centered", "stn"),
            method=method,
            paper=paper,
            every=every,
            lr=lr,
            holdout=holdout,
            val_loader=val_loader,
            monitor=monitor,
        )
        if options.tensors:
            problems.append("an STN cannot tune a TensorKnob; use ImplicitCallback")
        refuse("STNCallback got bad arguments", problems)
        super().__init__(options)

    def _estimator(self, first: Round) -> Estimator:
        options, sources = self._options, first.sources
        return Estimator(
            sources.passes.module, first.panel, options.method, sources.seed, paper=options.paper
        )
