"""The names under which loggers get a run's values, and the kinds that knobs are grouped by."""

from collections.abc import Iterable

PREFIX = "hypertune"
# The x-axis that Lightning's WandbLogger gives every value.
WANDB_STEP = "trainer/global_step"
LR_MULTIPLIER, DISPLACEMENT_SCALE = "lr_multiplier", "displacement_scale"


def value_key(knob: str) -> str:
    return f"{PREFIX}/{knob}"


def side_key(name: str) -> str:
    """For all else, such as `hypergradient/<knob>`. The underscore keeps it from clashing with a knob."""
    return f"{PREFIX}_{name}"


def final_key(knob: str) -> str:
    return side_key(f"final/{knob}")


def by_kind(names: Iterable[str]) -> dict[str, list[str]]:
    """Group names by what precedes their first slash, keeping their order."""
    kinds: dict[str, list[str]] = {}
    for name in names:
        kinds.setdefault(name.partition("/")[0], []).append(name)
    return kinds
