"""Step scales that move themselves."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from ..optim.followed_schedule import peak_rates
from ..optim.hypergradient import RateDescent, first_multiplier
from ..optim.step_probe import StepProbe
from .pacing import Pacing, steps_per_epoch
from .ranks import Ranks
from .rates import DisplacementScale, RateMultiplier
from .sharding import Sharding

# Takes a new value's diagnostics, during the optimizer step that first uses that value.
Recorder = Callable[[Mapping[str, float]], None]


class Hypergradient(RateMultiplier):
    def __init__(self, trainer: Trainer, bounds: tuple[float, float], record: Recorder, bold: bool) -> None:
        self._pacing, self._ranks = Pacing.of(trainer), Ranks(trainer)
        first = first_multiplier(self._pacing.horizon(0))
        super().__init__(trainer.optimizers[0], min(max(first, bounds[0]), bounds[1]))
        self._trainer, self._record = trainer, record
        self._descent, self._probe = RateDescent(*bounds, self.value, bold=bold), StepProbe()
        self._readings: list[Tensor] = []

    @property
    def settled(self) -> bool:
        return self._descent.settled

    def state_dict(self) -> dict[str, Any]:
        state = {"descent": asdict(self._descent), "readings": [each.tolist() for each in self._readings]}
        # One rank's sample of the last step is no use to the others.
        return state if Sharding(self._trainer.lightning_module) else state | self._probe.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        low, high = self._descent.low, self._descent.high
        self.value = min(max(state["descent"]["multiplier"], low), high)
        present = {"low": low, "high": high, "multiplier": self.value, "bold": self._descent.bold}
        self._descent = RateDescent(**state["descent"] | present)
        self._readings = [torch.tensor(each, dtype=torch.float64) for each in state["readings"]]
        if "taken" in state and not Sharding(self._trainer.lightning_module):
            self._probe.load_state_dict(state)

    @contextmanager
    def _scaled(self) -> Iterator[None]:
        step, params, descent = self._trainer.global_step, self.params, self._descent
        # A fused optimizer is handed gradients that still carry the factor of 16-bit training.
        loss_scale = getattr(self.optimizer, "grad_scale", None)
        loss_scale = 1.0 if loss_scale is None else loss_scale
        horizon = self._pacing.horizon(step)
        epoch = steps_per_epoch(self._trainer)
        descent.follow(self.own_rate, max(peak_rates(self.optimizer)), min(epoch + 1, horizon / 5))
        if (reading := self._probe.read(params, loss_scale)) is not None:
            self._readings.append(reading)
        every, window = descent.pace(horizon)
        diagnostics = self._update(step, horizon) if len(self._readings) >= window else {}
        if descent.multiplier != self.value:
            self.value = descent.multiplier
            self._record(diagnostics)

        measured = step % every == 0 and descent.rate > 0
        if measured:
            self._probe.begin(params, loss_scale)
        with super()._scaled():
            yield
        if measured:
            self._probe.end(params, self.value * descent.rate)

    def _update(self, step: int, horizon: int) -> dict[str, float]:
        readings = torch.stack([each.to(self._readings[-1]) for each in self._readings])
        self._readings = []
        self._ranks.average([readings])
        # A run that may go on for ever has no end to slow down for.
        progress = step / planned if (planned := self._pacing.planned) else 0.0
        return {
            f"hypergradient/{self.name}": self._descent.update(readings.tolist(), horizon, min(progress, 1))
        }


class Mechanic(DisplacementScale):
    """It has no bolder form."""

    def __init__(self, trainer: Trainer, bounds: tuple[float, float], record: Recorder, bold: bool) -> None:
        super().__init__(trainer.optimizers[0], bounds[0], bounds)
        self._trainer, self._record = trainer, record

    @property
    def settled(self) -> bool:
        return self._trainer.global_step >= 200

    @contextmanager
    def _scaled(self) -> Iterator[None]:
        self._mechanic.before(self.params)
        yield
        if (scale := self._mechanic.after(self.params)) != self.value:
            self.value = scale
            self._record({})


TUNERS: dict[str, type[Hypergradient | Mechanic]] = {"hypergradient": Hypergradient, "mechanic": Mechanic}
