"""What a user should act on after a tuning run, each with its remedy."""

from collections.abc import Collection

from ..knobs.knob import Knob
from .schedule import Schedule
from .tables import some_names

# A knob counts as held if it spends half of the run's last quarter this near the top of its range.
# Noise keeps one that presses on its bound from resting exactly there.
_NEAR_TOP = 0.95
_LEAST_EXAMPLES = 200
_EXAMPLES_PER_KNOB = 25
_MOST_PASSES = 20


def on_bounds(callback: str, knobs: Collection[Knob], schedule: Schedule) -> list[str]:
    held = [knob for knob in knobs if _is_held(knob, schedule)]
    wider = {knob.name: (knob.scale.low, high) for knob in held if (high := _higher_bound(knob)) is not None}
    advice = []
    if wider:
        name, (low, high) = next(iter(wider.items()))
        advice.append(
            f"{some_names(list(wider))} stayed at the upper bound, so the best value may lie above it. "
            f"Widen the range, as in {callback}(bounds={{{name!r}: ({low:g}, {high:g})}})."
        )
    if capped := [knob.name for knob in held if knob.name not in wider]:
        advice.append(
            f"{some_names(capped)} stayed at the upper bound, which cannot be raised. Offer another "
            "regulariser with add= or augment=, or train on more data."
        )
    return advice


def on_validation(callback: str, knobs: int, examples: int | None, passes: float | None) -> list[str]:
    """For a tuner of so many `knobs` that read the Trainer's validation `examples` in so many `passes`."""
    causes = []
    if examples is not None and examples < max(_LEAST_EXAMPLES, _EXAMPLES_PER_KNOB * knobs):
        causes.append(f"has only {examples} examples for {knobs} tuned knob{'s' * (knobs != 1)}")
    if passes is not None and passes > _MOST_PASSES:
        causes.append(f"was read {passes:.0f} times by the tuner")
    if not causes:
        return []
    return [
        f"The validation set {' and '.join(causes)}, so its score is likely optimistic. Report a test score, "
        f"or give the tuner other data with {callback}(holdout=0.1) or {callback}(val_loader=...)."
    ]


def _is_held(knob: Knob, schedule: Schedule) -> bool:
    steps, top = schedule.steps, knob.scale.value(_NEAR_TOP)
    late = steps[-1] - (steps[-1] - steps[0]) / 4
    spans = zip(steps, steps[1:], schedule.columns[knob.name], strict=False)
    at_top = sum(end - max(start, late) for start, end, value in spans if end > late and value >= top)
    return at_top > (steps[-1] - late) / 2


def _higher_bound(knob: Knob) -> float | None:
    low, high = knob.scale.low, knob.scale.high
    # The second is for rates, which must stay below 1.
    choices = (10 * high if knob.scale.log else 2 * high - low, (high + 1) / 2)
    return next((choice for choice in choices if choice > high and not knob.impossible(choice)), None)
