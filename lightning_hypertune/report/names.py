"""The names under which loggers get a run's values, and the kinds that knobs are grouped by."""

import re
from collections.abc import Iterable

PREFIX = "hypertune"
# The x-axis that Lightning's WandbLogger gives every value.
WANDB_STEP = "trainer/global_step"
LR_MULTIPLIER, DISPLACEMENT_SCALE = "lr_multiplier", "displacement_scale"
_WORDS = {
    "minimize": {"loss", "error", "mse", "rmse", "mae", "nll", "perplexity", "ppl", "wer"},
    "maximize": {"acc", "accuracy", "f1", "auc", "auroc", "r2", "precision", "recall", "iou", "bleu"},
}


def value_key(knob: str) -> str:
    return f"{PREFIX}/{knob}"


def side_key(name: str) -> str:
    """For all else, such as `hypergradient/<knob>`. The underscore keeps it from clashing with a knob."""
    return f"{PREFIX}_{name}"


def final_key(knob: str) -> str:
    return side_key(f"final/{knob}")


def direction_of(metric: object) -> str:
    """The direction in which a metric improves, if its name makes that clear, and otherwise ""."""
    words = set(re.split(r"[^a-z0-9]+", str(metric).lower()))
    fitting = [direction for direction, known in _WORDS.items() if known & words]
    return fitting[0] if len(fitting) == 1 and "neg" not in words else ""


def by_kind(names: Iterable[str]) -> dict[str, list[str]]:
    """Group names by what precedes their first slash, keeping their order."""
    kinds: dict[str, list[str]] = {}
    for name in names:
        kinds.setdefault(name.partition("/")[0], []).append(name)
    return kinds
