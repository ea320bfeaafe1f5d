"""How an optimizer that needs something of its training loop finds one, without importing any."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

# Each is called with the optimizer, and helps it if its own kind of loop is running.
HOSTS: list[Callable[[Optimizer], None]] = []


class Hosted(Optimizer):
    """Makes itself known when it is made and loaded. A subclass does so on its first step too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._announce()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._announce()

    def _announce(self) -> None:
        for host in HOSTS:
            host(self)
