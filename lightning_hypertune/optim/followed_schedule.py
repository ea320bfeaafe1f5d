"""Carrying the shape of one optimizer's schedule over to another."""

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


def peak_rates(optimizer: Optimizer) -> list[float]:
    """Each group's full rate, also when a scheduler has begun with a warm-up."""
    keys = ("lr", "initial_lr", "max_lr")
    return [max(float(group.get(key) or 0.0) for key in keys) for group in optimizer.param_groups]


class FollowedSchedule(LRScheduler):
    """Steps `scheduler` on its own optimizer, and sets `optimizer`'s rates to the same shares of their peaks.

    So any scheduler works, even one that has absolute rates (`eta_min`, `max_lr`) or cycles a momentum.
    With `follow=False` the rates are left alone.
    """

    def __init__(self, optimizer: Optimizer, scheduler: Any, *, follow: bool = True) -> None:
        self.optimizer, self.scheduler = optimizer, scheduler
        self._source = scheduler.optimizer
        # The source is never stepped, which torch would take for a scheduler that runs ahead of it.
        self._source._opt_called = True
        self._ratios: list[float] = []
        # A wrapper has the very groups that the scheduler sets.
        if follow and optimizer.param_groups is not self._source.param_groups:
            for group, peak in zip(optimizer.param_groups, peak_rates(self._source), strict=True):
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
