"""The arguments of `STNCallback`, checked."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from ..errors import is_number
from ..knobs.augment import AUGMENTATIONS, IMAGE
from ..knobs.harness import REGULARISERS
from ..knobs.knob import Knob
from ..knobs.selection import Selection
from ..knobs.tensor_knob import TensorKnob

Patterns = str | Sequence[str]


def as_list(value: Any) -> list[Any]:
    """One item may stand for a list of one."""
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


@dataclass(frozen=True)
class Options:
    selection: Selection
    own_knobs: list[Knob]
    tensors: list[TensorKnob]
    augment: list[str]
    add: list[str]
    method: str
    paper: bool
    every: int | None
    lr: float | None
    holdout: float | None
    val_loader: Any
    monitor: str | None

    @property
    def moves_knobs(self) -> bool:
        return self.lr != 0

    def problems(self, methods: Sequence[str]) -> list[str]:
        problems = self.selection.argument_problems()
        if not (self.selection.include or self.own_knobs or self.tensors or self.augment or self.add):
            problems.append(
                "knobs= is empty, so there is nothing to tune; pass 'auto', patterns or Knob objects"
            )
        if self.method not in methods:
            problems.append(f"method={self.method!r} is unknown; choose from {', '.join(methods)}")
        if len({knob.name for knob in self.tensors}) < len(self.tensors):
            problems.append("several TensorKnobs have one name; give each its own name=")
        if not isinstance(self.paper, bool):
            problems.append(f"paper={self.paper!r} must be True or False")
        problems += [
            f"augment={name!r} is unknown; choose from image, {', '.join(AUGMENTATIONS)}"
            for name in self.augment
            if name not in list(AUGMENTATIONS)
        ]
        if "cutout_holes" in self.augment and "cutout_size" not in self.augment:
            problems.append("augment='cutout_holes' needs holes to have a size; add 'cutout_size'")
        problems += [
            f"add={name!r} is unknown; choose from {', '.join(REGULARISERS)}"
            for name in self.add
            if name not in REGULARISERS
        ]
        if self.every is not None and not (is_number(self.every, Integral) and self.every >= 1):
            problems.append(f"every={self.every!r} must be a whole number of optimizer steps, 1 or more")
        if self.lr is not None and not (is_number(self.lr) and math.isfinite(self.lr) and 0 <= self.lr <= 1):
            problems.append(f"lr={self.lr!r} is a share of each knob's range, so it must be from 0 to 1")
        if self.holdout is not None and not (is_number(self.holdout) and 0 < self.holdout < 1):
            problems.append(f"holdout={self.holdout!r} must be a share between 0 and 1, such as 0.1")
        if self.holdout is not None and self.val_loader is not None:
            problems.append("holdout= and val_loader= both give the tuner its data; keep one")
        loader = self.val_loader
        is_loader = hasattr(loader, "__iter__") and not isinstance(loader, str)
        if not (loader is None or is_loader or (is_number(loader, Integral) and loader >= 0)):
            problems.append(
                f"val_loader={loader!r} must be a DataLoader, or the index of a validation loader"
            )
        if self.monitor is not None and not isinstance(self.monitor, str):
            problems.append(f"monitor={self.monitor!r} must be the name of a logged loss")
        return problems


def parse_options(
    knobs: Any,
    augment: Any,
    add: Any,
    exclude: Any,
    freeze: Any,
    tie: Any,
    start: Any,
    bounds: Any,
    methods: Sequence[str],
    **rest: Any,
) -> tuple[Options, list[str]]:
    """The options, and every problem with them."""
    maps = {"start": {} if start is None else start, "bounds": {} if bounds is None else bounds}
    wrong = [name for name, value in maps.items() if not isinstance(value, Mapping)]
    maps |= {name: {} for name in wrong}
    selection = Selection(
        include=[
            "*" if item == "auto" else item
            for item in as_list(knobs)
            if not isinstance(item, Knob | TensorKnob)
        ],
        exclude=as_list(exclude),
        freeze=as_list(freeze),
        tie=[as_list(patterns) for patterns in as_list(tie)],
        start=dict(maps["start"]),
        bounds=dict(maps["bounds"]),
    )
    options = Options(
        selection,
        own_knobs=[item for item in as_list(knobs) if isinstance(item, Knob)],
        tensors=[item for item in as_list(knobs) if isinstance(item, TensorKnob)],
        augment=[name for item in as_list(augment) for name in (IMAGE if item == "image" else [item])],
        add=as_list(add),
        **rest,
    )
    return options, [f"{name}= must be a dict keyed by name patterns" for name in wrong] + options.problems(
        methods
    )
