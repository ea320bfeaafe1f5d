"""Follows a fit's training and validation loss, from what the user's steps return and log anyway."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from ..report.curves import TRAINING, VALIDATION, Curves
from .validation_loss import RETURNED, StepResult, choose_loss


def is_due(step: int, last: int, run_length: int) -> bool:
    """Whether a curve takes a new point: about 100 in a run, and few more in one of unknown length."""
    return step - last >= max(1, run_length // 100, step // 200)


def _is_scalar(value: object) -> TypeGuard[Tensor]:
    """A step may return anything, and a hook may put anything in `callback_metrics`."""
    return isinstance(value, Tensor) and value.numel() == 1


@dataclass
class _Mean:
    """Sums on the loss's device, so that adding to it never waits for that device."""

    total: Tensor | float = 0.0
    count: int = 0

    def add(self, outputs: Any, name: str, factor: int = 1) -> None:
        loss = (outputs if isinstance(outputs, Mapping) else {RETURNED: outputs}).get(name)
        if not _is_scalar(loss):
            return
        if not isinstance(self.total, Tensor):
            self.total = loss.new_full((), self.total, dtype=torch.float32)
        self.total.add_(loss.detach().view(()), alpha=factor)
        self.count += 1


class LossRecorder:
    """Fills `curves` with this rank's losses. It reads numbers off the device only in `settle`.

    Args:
        name: What the validation loss is logged or returned as. With None, a logged name is chosen.
        loader: The index of the validation loader to follow.
    """

    def __init__(self, curves: Curves, step: int, run_length: int, name: str | None, loader: int) -> None:
        self._curves, self._run_length, self._name, self._loader = curves, run_length, name, loader
        self._since = step
        self._training, self._validation = _Mean(), _Mean()
        self._unread: list[tuple[str, int, _Mean]] = []
        self._earlier_metrics: dict[str, Tensor] = {}

    def after_training_batch(self, trainer: Trainer, outputs: Any) -> None:
        # Lightning hands on the loss divided by this.
        self._training.add(outputs, "loss", trainer.accumulate_grad_batches)
        if is_due(trainer.global_step, self._since, self._run_length):
            self._unread.append((TRAINING, trainer.global_step, self._training))
            self._since, self._training = trainer.global_step, _Mean()

    def before_validation(self, trainer: Trainer) -> None:
        self._validation, self._earlier_metrics = _Mean(), dict(trainer.callback_metrics)

    def after_validation_batch(self, outputs: Any, loader: int) -> None:
        if self._name is not None and loader == self._loader:
            self._validation.add(outputs, self._name)

    def after_validation(self, trainer: Trainer) -> None:
        # Lightning keeps training's metrics in the same dictionary.
        logged = {
            name.removesuffix(f"/dataloader_idx_{self._loader}"): value
            for name, value in trainer.callback_metrics.items()
            if value is not self._earlier_metrics.get(name) and _is_scalar(value)
        }
        name = self._name if self._name in logged else None
        if name is None and not self._validation.count:
            # Logged values have lost their gradients, which `choose_loss` looks for.
            stand_ins = {key: torch.zeros((), requires_grad=True) for key in logged}
            name = choose_loss(StepResult(logged=stand_ins), minimised=())
        mean = self._validation if name is None else _Mean(logged[name], 1)
        self._unread.append((VALIDATION, trainer.global_step, mean))
        self.settle()

    def settle(self) -> None:
        for name, step, mean in self._unread:
            if mean.count:
                self._curves.add(name, step, float(mean.total) / mean.count)
        self._unread.clear()

    def state_dict(self) -> dict[str, Any]:
        self.settle()
        window = [self._since, float(self._training.total), self._training.count]
        return {"curves": self._curves.state_dict(), "window": window}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._curves.update(Curves.from_state_dict(state["curves"]))
        self._since, self._training.total, self._training.count = state["window"]
