"""Runs as episodes: a controller that is read before a fit, and written after it."""

from collections.abc import Callable
from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer

from ..errors import SetupError
from ..optim.controller import Controller
from . import internals
from .recording import say, warn


class ControllerFile(Callback):
    """Without a `path`, the controller is new and goes to controller.pt in the Trainer's folder."""

    def __init__(self, path: str | None, frozen: bool) -> None:
        self._path, self._frozen = None if path is None else Path(str(path)), frozen

    def open(self, trainer: Trainer, new: Callable[[], Controller]) -> Controller:
        """Read the controller, or else make it, and see to it that `trainer` saves it."""
        stored = self._path is not None and self._path.exists()
        if self._frozen and not stored:
            raise SetupError(
                f"optimizer.frozen=true needs a learned controller, and optimizer.file={self._path} is none. "
                "Give the controller.pt of an earlier run."
            )
        self._controller = asked = new()
        if self._path and stored:
            self._controller = Controller.load(self._path)
            if (settings := self._controller.settings) != asked.settings:
                warn(
                    trainer,
                    f"{self._path} keeps its own settings, {settings}, and not optimizer.controller's.",
                )
        if self._frozen:
            return self._controller.freeze()
        self._path = self._path or Path(trainer.default_root_dir, "controller.pt")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"optimizer.file={self._path} cannot be written: {error}") from error
        internals.put_callback_first(trainer, self)
        return self._controller

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._path is not None
        if not all(p.isfinite().all() for p in pl_module.parameters()):
            warn(trainer, f"The run diverged, so its controller was not written to {self._path}.")
        elif trainer.is_global_zero:
            self._controller.save(self._path)
            say(trainer, f"The controller, after {self._controller.updates} updates, is in {self._path}")
