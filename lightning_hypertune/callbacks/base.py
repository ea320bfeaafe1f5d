"""What all callbacks that set knobs share: checking the Trainer, noting values, and cleaning up."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from ..errors import refuse
from ..knobs.knob import Knob
from ..knobs.panel import Panel
from ..report.names import DISPLACEMENT_SCALE
from ..report.schedule import Schedule
from . import internals
from .ranks import starting
from .reporting import log_round
from .sharding import Sharding
from .spawning import SpawnableCallback


def strategy_problems(strategy: Any, works_sharded: bool) -> list[str]:
    name = type(strategy).__name__
    sharded = "lightning_hypertune.FSDP2Strategy()"
    if internals.is_a(strategy, "ModelParallelStrategy"):
        if not works_sharded:
            return [f"it cannot work on the sharded weights of {name}; use strategy='ddp'"]
        if strategy.device_mesh["tensor_parallel"].size() > 1:
            return [
                "tensor parallelism, which ModelParallelStrategy has by default, is not supported; pass it "
                f"data_parallel_size={strategy.world_size} and tensor_parallel_size=1, or use {sharded}"
            ]
        return []
    plain = internals.is_a(strategy, "SingleDeviceStrategy") or internals.is_a(strategy, "DDPStrategy")
    if plain and not any(word in name for word in ("DeepSpeed", "XLA")):
        return []
    others = f", or {sharded} to shard the model" * works_sharded
    return [f"the strategy ({name}) is not supported; use one device or strategy='ddp'{others}"]


def optimizer_problems(trainer: Trainer) -> list[str]:
    count = len(trainer.optimizers)
    return [] if count == 1 else [f"the module has {count} optimizers; use one, with parameter groups"]


class KnobCallback(SpawnableCallback):
    """A subclass has a `_panel` of knobs while it runs.

    Attributes:
        schedule: The values of the knobs at each optimizer step.
    """

    _works_sharded = True
    # A Trainer may have one callback for each.
    _sets = "knobs"
    _regularises = False

    def __init__(self, own_knobs: Sequence[Knob]) -> None:
        super().__init__(own_knobs)
        self.schedule = Schedule()
        self._cleanup = ExitStack()
        self._panel: Panel | None = None

    @property
    def values(self) -> dict[str, float]:
        """See `Schedule.tuned`. Empty before a fit."""
        return self.schedule.tuned if self.schedule else {}

    def __iter__(self) -> NoReturn:
        """`pytorch_lightning.Trainer` takes any lone callback that is not of its own class for a list."""
        raise TypeError(
            f"Under pytorch_lightning, pass this callback in a list: callbacks=[{type(self).__name__}(...)]"
        )

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self._release()
        self._stop_sharing(trainer)
        with starting(trainer):
            problems = strategy_problems(trainer.strategy, self._works_sharded)
            self._refuse(problems + self._trainer_problems(trainer))
        self._prepare(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._panel is not None:
            self._record(trainer)
            self._finish(trainer, self._panel)
        self._end(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._release()
            self._report_to_parent(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Join the shards here, where all ranks come. `state_dict` may be called by one alone."""

        def joined(shard: DTensor) -> Tensor | None:
            whole = shard.full_tensor()
            return whole.cpu() if trainer.is_global_zero else None

        states = checkpoint["callbacks"]
        if self.state_key in states and Sharding(pl_module):
            states[self.state_key] = tree_map_only(DTensor, joined, states[self.state_key])

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._panel is not None:
            self.schedule.append(trainer.global_step, self._panel.values)
        self._end(trainer)

    def _prepare(self, trainer: Trainer) -> None:
        """Runs before Lightning asks for the training loader."""

    def _finish(self, trainer: Trainer, panel: Panel) -> None:
        """Runs after the last step of a fit that ended well."""

    def _peers(self, trainer: Trainer) -> list[KnobCallback]:
        others = (other for other in internals.callbacks(trainer) if other is not self)
        return [other for other in others if isinstance(other, KnobCallback)]

    def _trainer_problems(self, trainer: Trainer) -> list[str]:
        if any(peer._sets == self._sets for peer in self._peers(trainer)):
            return [f"the Trainer has two callbacks that set {self._sets}; keep one of them"]
        return []

    def _whole_schedule(self, trainer: Trainer) -> Schedule:
        """This callback's knobs and its peer's, with the learning rate last."""
        both = sorted([self, *self._peers(trainer)], key=lambda callback: callback._sets != "knobs")
        return both[0].schedule.joined(both[-1].schedule) if len(both) > 1 else self.schedule

    def _end(self, trainer: Trainer) -> None:
        # In this order, since a checkpoint holds each callback's own knobs only.
        self._release()
        self.schedule = self._whole_schedule(trainer)

    def _refuse(self, problems: Sequence[str]) -> None:
        refuse(f"{type(self).__name__} cannot start", problems)

    def _release(self) -> None:
        self._panel = None
        self._cleanup.close()

    def _record(self, trainer: Trainer, diagnostics: Mapping[str, float] | None = None) -> None:
        assert self._panel is not None
        values: Mapping[str, float] = self._panel.values
        self.schedule.append(trainer.global_step, values)
        # That scale changes on every step.
        if DISPLACEMENT_SCALE not in values or not trainer.global_step % max(1, trainer.log_every_n_steps):  # type: ignore[attr-defined]
            log_round(trainer, values, diagnostics or {})
