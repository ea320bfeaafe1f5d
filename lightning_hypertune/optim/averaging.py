"""Switching a model between the weights that are trained, the iterate, and their average.

While the model holds the average, the iterate waits in the optimizer's state. So a checkpoint of that moment
gives the average to whoever loads the model alone, and the iterate, bit for bit, to a run that resumes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from torch.optim import Optimizer

from ..errors import SetupError
from .base import Closure
from .hosts import Hosted

_ITERATE = "waiting_iterate"


def shows_average(optimizer: Optimizer) -> bool:
    # `train_mode` is the convention of the Schedule-Free optimizers.
    flagged = not optimizer.param_groups[0].get("train_mode", True)
    return flagged or any(_ITERATE in state for state in optimizer.state.values())


def keep_iterate(optimizer: Optimizer) -> None:
    """Call it before the weights are replaced by their average."""
    for p, state in optimizer.state.items():
        if state:
            state[_ITERATE] = p.detach().clone()


def restore_iterate(optimizer: Optimizer) -> None:
    for p, state in optimizer.state.items():
        if _ITERATE in state:
            # Through `data`, so that a graph that was recorded before the switch stays valid.
            p.data.copy_(state.pop(_ITERATE))


class Averaging(Hosted):
    """An optimizer with `eval()` and `train()`. Under Lightning they are called for you."""

    def eval(self) -> Self:
        """Put the averaged weights into the model."""
        if not shows_average(self):
            self._to_average()
            self._set_mode(training=False)
        return self

    def train(self) -> Self:
        """Put back the weights that training goes on from."""
        if shows_average(self):
            self._to_iterate()
            self._set_mode(training=True)
        return self

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """The model holds the averaged weights inside this block."""
        before = self.eval if shows_average(self) else self.train
        self.eval()
        try:
            yield
        finally:
            before()

    def _to_average(self) -> None:
        raise NotImplementedError

    def _to_iterate(self) -> None:
        raise NotImplementedError

    def _set_mode(self, *, training: bool) -> None:
        for group in self.param_groups:
            group["train_mode"] = training

    def _prepare_step(self, closure: Closure | None) -> None:
        if not self.state:
            self._announce()
        elif shows_average(self):
            self._announce()
            if closure is None:
                raise SetupError(
                    f"{type(self).__name__} got a gradient that was taken at the averaged weights. After "
                    "optimizer.eval(), or after loading a state that was saved then, call optimizer.train() "
                    "before the forward pass."
                )
        self.train()
