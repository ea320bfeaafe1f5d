"""Running a model at other weights than its own, without a trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .hosts import Hosted

RandomState = list[Tensor]


def random_state(device: torch.device) -> RandomState:
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


def _set_random_state(device: torch.device, state: RandomState) -> None:
    torch.set_rng_state(state[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state[1], device)


class ExtraPasses(Hosted):
    """An optimizer that evaluates the loss more than once a step."""

    buffers: list[Tensor]

    @property
    def makes_extra_passes(self) -> bool:
        return True

    @contextmanager
    def isolation(self) -> Iterator[Any]:
        """Undoes what a pass does to the model. A training loop that knows the model may shadow it."""
        saved = [buffer.clone() for buffer in self.buffers]
        try:
            yield
        finally:
            for buffer, value in zip(self.buffers, saved, strict=True):
                buffer.data.copy_(value)

    @property
    def _device(self) -> torch.device:
        return self.param_groups[0]["params"][0].device

    @contextmanager
    def _extra_pass(self, randomness: RandomState | None = None) -> Iterator[None]:
        """The pass draws from `randomness`, or else the numbers that the next pass will draw again."""
        before = random_state(self._device)
        if randomness is not None:
            _set_random_state(self._device, randomness)
        try:
            with self.isolation(), torch.enable_grad():
                yield
        finally:
            _set_random_state(self._device, before)
