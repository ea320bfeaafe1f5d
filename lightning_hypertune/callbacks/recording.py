"""The record of a fit: its schedule, losses and diagnostics, kept in checkpoints and given to loggers."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from torch.utils._pytree import tree_map_only

from ..errors import SetupError
from ..knobs.knob import Knob
from ..knobs.panel import Panel
from ..report.curves import Curves
from ..report.schedule import Schedule
from .base import KnobCallback
from .losses import LossRecorder, is_due
from .reporting import log_result, log_start

# Format 1 has no "losses" or "diagnostics", and resumes with empty curves. See also `migration`.
FORMAT_VERSION = 2
_TRANSCRIPT = "_hypertune_transcript"


class RecordingCallback(KnobCallback):
    """A subclass opens its start with `_resume`, and closes it with `_start_record`."""

    def __init__(self, own_knobs: Sequence[Knob]) -> None:
        super().__init__(own_knobs)
        self._stored: dict[str, Any] = {}
        self._losses: LossRecorder | None = None
        self._diagnostics = Curves()

    def state_dict(self) -> dict[str, Any]:
        if self._losses is None or not self.schedule:
            return self._stored
        return {
            "format_version": FORMAT_VERSION,
            "schedule": self.schedule.state_dict(),
            "losses": self._losses.state_dict(),
            "diagnostics": self._diagnostics.state_dict(),
            # An argument or a rate may be one of NumPy's numbers, which `weights_only=True` refuses.
            **tree_map_only(np.generic, lambda number: number.item(), self._own_state()),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # The knobs are known only once there is a batch, so `_resume` hands it on.
        self._stored = state_dict
        if not self.schedule and 1 <= state_dict.get("format_version", 0) <= FORMAT_VERSION:
            self.schedule = Schedule.from_state_dict(state_dict["schedule"])
            self.schedule.losses = Curves.from_state_dict(state_dict.get("losses", {}).get("curves", {}))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._losses is not None:
            self._losses.after_training_batch(trainer, outputs)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._losses is not None:
            self._losses.before_validation(trainer)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._losses is not None:
            self._losses.after_validation_batch(outputs, dataloader_idx)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._losses is not None:
            self._losses.after_validation(trainer)

    def _own_state(self) -> dict[str, Any]:
        """What a subclass adds to a checkpoint."""
        return {}

    def _prepare(self, trainer: Trainer) -> None:
        # Only a Trainer that fits on, with no checkpoint, continues from the last fit.
        if trainer.global_step == 0:
            self._stored = {}
        self.schedule = Schedule()

    def _resume(self, trainer: Trainer) -> dict[str, Any]:
        """The state that this fit carries on from, which is empty for a new fit."""
        stored = self._stored if trainer.global_step else {}
        if stored and stored["format_version"] > FORMAT_VERSION:
            raise SetupError(
                f"The checkpoint's tuner state has format version {stored['format_version']}, and this "
                f"release reads up to {FORMAT_VERSION}. Upgrade lightning-hypertune."
            )
        if stored and stored["schedule"]["steps"][-1] > trainer.global_step:
            stored = {}
        return stored

    def _start_record(
        self,
        trainer: Trainer,
        stored: Mapping[str, Any],
        run_length: int,
        loss_name: str | None = None,
        loader: int = 0,
    ) -> None:
        log_start(trainer)
        self.schedule = Schedule.from_state_dict(stored["schedule"]) if stored else Schedule()
        self._diagnostics = Curves.from_state_dict(stored.get("diagnostics", {}))
        self._run_length = run_length
        self._losses = LossRecorder(self.schedule.losses, trainer.global_step, run_length, loss_name, loader)
        if "losses" in stored:
            self._losses.load_state_dict(stored["losses"])
        self._stored = {}  # It holds a second copy of the response.

    def _record(self, trainer: Trainer, diagnostics: Mapping[str, float] | None = None) -> None:
        super()._record(trainer, diagnostics)
        for name, value in (diagnostics or {}).items():
            points = self._diagnostics.get(name)
            if not points or is_due(trainer.global_step, next(reversed(points)), self._run_length):
                self._diagnostics.add(name, trainer.global_step, float(value))

    def _finish(self, trainer: Trainer, panel: Panel) -> None:
        assert self._losses is not None
        self._losses.settle()
        peers = [peer for peer in self._peers(trainer) if isinstance(peer, RecordingCallback)]
        # The last of them to finish reports for all.
        if all(peer._panel is None for peer in peers):
            diagnostics = Curves()
            for callback in (*peers, self):
                diagnostics.update(callback._diagnostics)
            log_result(trainer, self._whole_schedule(trainer), diagnostics)

    def _release(self) -> None:
        self._stored, self._losses = self.state_dict(), None
        super()._release()


def say_into(trainer: Trainer, path: Path) -> None:
    """Have `say` write to a file. The Trainer holds the path, so that spawned ranks get it too."""
    setattr(trainer, _TRANSCRIPT, path)


def say(trainer: Trainer, text: str) -> None:
    if not trainer.is_global_zero:
        return
    if (path := getattr(trainer, _TRANSCRIPT, None)) is None:
        print(f"\n{text}", flush=True)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(f"{text}\n\n")


def warn(trainer: Trainer, text: str) -> None:
    if trainer.is_global_zero:
        warnings.warn(text, stacklevel=2)
