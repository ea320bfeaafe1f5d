"""Carrying the shape of one optimizer's schedule over to another."""

import copy
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..knobs.decay import peak_rate

_MOST_STEPS = 100_000


def peak_rates(optimizer: Optimizer) -> list[float]:
    return [peak_rate(group) for group in optimizer.param_groups]


def scheduled_peaks(scheduler: Any, steps: float, shared: object) -> list[float]:
    """Each group's highest rate over `steps` steps of a copy. `shared`, such as the model, is not copied.

    No rate in the optimizer need be the peak: `CyclicLR` has its lowest there, and a Noam schedule has 1.
    """
    groups = scheduler.optimizer.param_groups
    kept = [shared, *(weight for group in groups for weight in group["params"])]
    seen = [[float(group["lr"]) for group in groups]]
    # A scheduler may want a metric, or end before the run does.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        twin = copy.deepcopy(scheduler, {id(each): each for each in kept})
        twin.optimizer._opt_called = True
        for _ in range(int(min(steps, _MOST_STEPS))):
            twin.step()
            seen.append([float(group["lr"]) for group in twin.optimizer.param_groups])
    if all(rates == seen[0] for rates in seen):
        return peak_rates(scheduler.optimizer)
    return [max(rates) for rates in zip(*seen, strict=True)]


class FollowedSchedule(LRScheduler):
    """Steps `scheduler` on its own optimizer, and sets `optimizer`'s rates to the same shares of `peaks`.

    So any scheduler works, even one that has absolute rates (`eta_min`, `max_lr`) or cycles a momentum.
    Without `peaks` the rates are left alone.
    """

    def __init__(self, optimizer: Optimizer, scheduler: Any, peaks: Sequence[float] | None) -> None:
        self.optimizer, self.scheduler = optimizer, scheduler
        self._source = scheduler.optimizer
        # The source is never stepped, which torch would take for a scheduler that runs ahead of it.
        self._source._opt_called = True
        self._ratios: list[float] = []
        # A wrapper has the very groups that the scheduler sets.
        if peaks and optimizer.param_groups is not self._source.param_groups:
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                self._ratios.append(group.setdefault("initial_lr", group["lr"]) / peak if peak else 0.0)
        self._follow()

    def step(self, *args: Any, **kwargs: Any) -> None:
        self.scheduler.step(*args, **kwargs)
        self._follow()

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def _follow(self) -> None:
        groups = zip(self.optimizer.param_groups, self._source.param_groups, self._ratios, strict=False)
        for group, source, ratio in groups:
            # Rounded, so that groups whose shares differ only by rounding have equal rates.
            group["lr"] = float(f"{ratio * float(source['lr']):.12g}")

    def state_dict(self) -> dict[str, Any]:
        # Most schedulers work from the last rate, which no checkpoint has for the source.
        rates = [group["lr"] for group in self._source.param_groups]
        return {"scheduler": self.scheduler.state_dict(), "source_rates": rates}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(state_dict["scheduler"])
        for group, rate in zip(self._source.param_groups, state_dict["source_rates"], strict=True):
            group["lr"] = rate
