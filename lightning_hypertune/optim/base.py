"""What the optimizers here share: checks of their arguments, closures, and copying."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from ..errors import is_number, refuse
from .vectors import gradients

Closure = Callable[[], Any]
Group = dict[str, Any]


@contextmanager
def scaled_rates(optimizer: Optimizer, factor: float) -> Iterator[None]:
    groups = list(optimizer.param_groups)
    rates = [group["lr"] for group in groups]
    for group in groups:
        group["lr"] = group["lr"] * factor
    try:
        yield
    finally:
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate


def number_problems(
    *,
    positive: Mapping[str, Any] | None = None,
    non_negative: Mapping[str, Any] | None = None,
    counts: Mapping[str, Any] | None = None,
) -> list[str]:
    """A line for each named value that is not of its kind."""
    rules: list[tuple[Mapping[str, Any] | None, str, Callable[[Any], bool]]] = [
        (positive, "a finite number above 0", lambda value: 0 < value < math.inf),
        (non_negative, "a finite number, 0 or more", lambda value: 0 <= value < math.inf),
        (counts, "a whole number, 1 or more", lambda value: isinstance(value, int) and value >= 1),
    ]
    return [
        f"{name} must be {wanted}, not {value!r}"
        for values, wanted, holds in rules
        for name, value in (values or {}).items()
        if not (is_number(value, int | float) and holds(value))
    ]


def evaluate(closure: Closure | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def decayed_gradients(group: Group) -> tuple[list[Tensor], list[Tensor]]:
    """The group's parameters that have a gradient, and those gradients plus weight_decay * W."""
    params = [p for p in group["params"] if p.grad is not None]
    grads = gradients(params)
    if params and group["weight_decay"]:
        grads = list(torch._foreach_add(grads, params, alpha=group["weight_decay"]))
    return params, grads


class Portable(Optimizer):
    """Keeps its own attributes through `pickle` and `deepcopy`, which torch's base class drops."""

    def __getstate__(self) -> dict[str, Any]:
        # A scheduler shadows `step`, and a training loop `isolation`. Hooks stay behind, as in torch.
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("step", "isolation") and not name.startswith("_optimizer_")
        }

    def _refuse(self, problems: list[str]) -> None:
        refuse(f"{type(self).__name__} cannot start", problems)

    def _own_state(self, state_dict: dict[str, Any], key: str) -> Any:
        if key not in state_dict:
            self._refuse([f"the state has no {key!r}, so another optimizer saved it; load only the weights"])
        return state_dict[key]


class Checked(Portable):
    """Refuses each parameter group that it would train wrongly."""

    works_sharded = False

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        self._check_last_group()

    def _check_last_group(self) -> None:
        if problems := self._group_problems(self.param_groups[-1]):
            self.param_groups.pop()
            self._refuse(problems)

    def _group_problems(self, group: Group) -> list[str]:
        options = {name: group[name] for name in ("lr", "weight_decay") if name in group}
        problems = number_problems(non_negative=tree_map_only(Tensor, float, options))
        training = [p for p in group["params"] if p.requires_grad]
        for dtype in {p.dtype for p in training} - {torch.float32, torch.float64}:
            problems.append(
                f"a weight is {dtype}, and this method's small steps need float32 or float64; "
                "for 16 bits, use mixed precision such as Trainer(precision='bf16-mixed')"
            )
        if not self.works_sharded and any(hasattr(p, "full_tensor") for p in training):
            problems.append("the weights are sharded; use one device or DDP, or else DoG, LDoG or COCOB")
        return problems
