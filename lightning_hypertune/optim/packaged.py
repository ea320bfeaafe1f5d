"""D-Adaptation, Prodigy and Schedule-Free AdamW from pytorch-optimizer, with checks and exact switching.

The arithmetic is that package's. This module is imported on first use, because that package is slow to load.
"""

import inspect
from typing import Any

import pytorch_optimizer
from torch.optim.optimizer import ParamsT

from .averaging import Averaging, keep_iterate, restore_iterate
from .base import Checked, Closure, Group


class _Packaged(Checked):
    def __init__(self, params: ParamsT, **options: Any) -> None:
        # The package takes any keyword, and ignores those that it does not know.
        known = [*inspect.signature(super().__init__).parameters][1:-1]
        self._refuse(
            [f"it has no option {name}; it takes {', '.join(known)}" for name in options.keys() - known]
        )
        super().__init__(params, **options)


class _OneRate(_Packaged):
    """The package takes the first group's `lr` for all groups, and says nothing."""

    def __init__(self, params: ParamsT, lr: float = 1.0, **options: Any) -> None:
        super().__init__(params, lr=lr, **{"bias_correction": True, "weight_decouple": True} | options)
        self.decay_style = "decoupled" if self.defaults["weight_decouple"] else "coupled"

    def _group_problems(self, group: Group) -> list[str]:
        return super()._group_problems(group) + self._rate_problems()

    def _rate_problems(self) -> list[str]:
        rates = sorted({float(group["lr"]) for group in self.param_groups})
        if len(rates) == 1:
            return []
        return [
            f"its groups have the rates {rates}, and it learns one rate for all; give them the same lr "
            "(optimizer.group_rates=false on the command line), or use Mechanic, DoG or COCOB"
        ]

    def step(self, closure: Closure | None = None) -> Any:
        self._refuse(self._rate_problems())
        return super().step(closure)


class DAdaptAdam(_OneRate, pytorch_optimizer.DAdaptAdam):
    """D-Adaptation (Defazio and Mishchenko, 2023), with bias correction and decoupled decay by default."""


class Prodigy(_OneRate, pytorch_optimizer.Prodigy):
    """Prodigy (Mishchenko and Defazio, 2023), with bias correction and decoupled decay by default."""


class ScheduleFreeAdamW(Averaging, _Packaged, pytorch_optimizer.ScheduleFreeAdamW):
    """Schedule-Free AdamW (Defazio et al., 2024) needs a rate but no schedule. Score and save its average."""

    def __init__(self, params: ParamsT, lr: float = 2.5e-3, **options: Any) -> None:
        super().__init__(params, lr=lr, **options)

    def _to_average(self) -> None:
        keep_iterate(self)
        pytorch_optimizer.ScheduleFreeAdamW.eval(self)

    def _to_iterate(self) -> None:
        """From a copy, since the package's own way back rounds."""
        restore_iterate(self)

    def step(self, closure: Closure | None = None) -> Any:
        self._prepare_step(closure)
        return super().step(closure)
