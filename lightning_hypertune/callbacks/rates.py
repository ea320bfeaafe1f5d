"""The two knobs that scale an optimizer's steps, and leave its own rates and scheduler as they are."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from numbers import Real
from types import MethodType
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from ..knobs.knob import Knob
from ..optim import sets_its_own_rate
from ..optim.base import scaled_rates
from ..optim.kinds import averages
from ..optim.mechanic import MechanicScale
from ..report.names import DISPLACEMENT_SCALE, LR_MULTIPLIER
from . import internals
from .sharding import Sharding

_BARRED = {
    "LBFGS": "LBFGS chooses its steps by a line search",
    "Rprop": "Rprop reads its learning rate only before its first step",
}


class StepScale:
    """`value` is the knob. A subclass says in `_scaled` what it does to a step."""

    name: str

    def __init__(self, optimizer: Optimizer, value: float) -> None:
        self.optimizer, self.value = optimizer, value

    @classmethod
    def problems(cls, trainer: Trainer) -> list[str]:
        optimizer = trainer.optimizers[0]
        reasons = [reason for name, reason in _BARRED.items() if internals.is_a(optimizer, name)]
        if sets_its_own_rate(optimizer):
            reasons.append(f"{type(optimizer).__name__} sets its own learning rate")
        elif not all(isinstance(group.get("lr"), Real | Tensor) for group in optimizer.param_groups):
            reasons.append(f"{type(optimizer).__name__} has no learning rate")
        return [f"{reason}; use an optimizer such as SGD or AdamW" for reason in reasons]

    @property
    def params(self) -> list[Tensor]:
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]

    @property
    def own_rate(self) -> float:
        """The highest of the groups' rates, as the user's scheduler has set it."""
        return max(float(group["lr"]) for group in self.optimizer.param_groups)

    def knob(self) -> Knob:
        return Knob(self, "value", name=self.name, range=(0.0, 1e30), scale="log")

    def installed(self) -> AbstractContextManager[None]:
        real = self.optimizer.step

        # A scheduler looks for its own mark on `step`, which `wraps` carries over.
        @wraps(getattr(real, "__func__", real))
        def step(optimizer: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
            # Under Lightning the closure makes the gradients, and runs user code that may read the rate.
            if closure is not None:
                kwargs["closure"] = _begun(closure)
            with self._scaled():
                return real(**kwargs)

        return internals.overridden(self.optimizer, step=MethodType(step, self.optimizer))

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass

    def _scaled(self) -> AbstractContextManager[None]:
        raise NotImplementedError


def _begun(closure: Callable[[], Any]) -> Callable[[], Any]:
    """Run a closure now, and return one whose first call only hands over that result."""
    results = [closure()]
    return lambda: results.pop() if results else closure()


class RateMultiplier(StepScale):
    name = LR_MULTIPLIER

    def _scaled(self) -> AbstractContextManager[None]:
        return scaled_rates(self.optimizer, self.value)


class DisplacementScale(StepScale):
    """Scales all that the optimizer has moved the weights so far, as Mechanic does."""

    name = DISPLACEMENT_SCALE

    def __init__(
        self, optimizer: Optimizer, value: float, bounds: tuple[float, float] = (0, math.inf)
    ) -> None:
        super().__init__(optimizer, value)
        self._mechanic = MechanicScale(start=value, bounds=bounds)

    @classmethod
    def problems(cls, trainer: Trainer) -> list[str]:
        problems = super().problems(trainer)
        if not problems and averages(optimizer := trainer.optimizers[0]):
            problems.append(
                f"Mechanic's scale would miss the second set of weights in {type(optimizer).__name__}; use "
                "method='hypergradient'"
            )
        sharded = "Mechanic's scale does not work on sharded weights; use method='hypergradient' or DDP"
        return problems + [sharded] * bool(Sharding(trainer.lightning_module))

    def state_dict(self) -> dict[str, Any]:
        return self._mechanic.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._mechanic.load_state_dict(state)
        self.value = self._mechanic.scale

    @contextmanager
    def _scaled(self) -> Iterator[None]:
        self._mechanic.before(self.params, learn=False)
        yield
        self._mechanic.after(self.params, self.value)


STEP_SCALES: dict[str, type[StepScale]] = {scale.name: scale for scale in (RateMultiplier, DisplacementScale)}
