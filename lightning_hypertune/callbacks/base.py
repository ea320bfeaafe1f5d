"""What tuning and replay share: putting knobs on a model, recording them, and taking them off."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import count
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, jit, nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from ..errors import refuse
from ..knobs.harness import Harness
from ..knobs.knob import Knob
from ..knobs.panel import Panel
from ..report.schedule import Schedule
from . import internals
from .ranks import starting
from .reporting import log_round
from .sharding import Sharding
from .side_passes import SidePasses
from .spawning import SpawnableCallback
from .training_data import WorkerLink

_MOST_ATTEMPTS = 5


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


def trainer_problems(trainer: Trainer, module: LightningModule) -> list[str]:
    """What no knob can be set under."""
    problems = []
    if "dataloader_iter" in internals.parameters_of(module, "training_step"):
        problems.append("training_step takes dataloader_iter, so a batch cannot be run twice; take `batch`")
    if sum(isinstance(callback, KnobCallback) for callback in trainer.callbacks) > 1:  # type: ignore[attr-defined]
        problems.append("the Trainer has two callbacks that set knobs; keep one of them")
    return problems


def model_problems(trainer: Trainer, module: LightningModule) -> list[str]:
    """Likewise, once the model and its optimizer are made."""
    problems = Sharding(module).problems(trainer)
    if len(trainer.optimizers) != 1:
        problems.append(
            f"the module has {len(trainer.optimizers)} optimizers; use one, with parameter groups"
        )
    scripted = [
        path
        for path, layer in module.named_modules()
        if isinstance(layer, jit.ScriptModule)
        and (any(p.requires_grad for p in layer.parameters()) or (layer.training and list(layer.buffers())))
    ]
    if scripted:
        problems.append(
            f"{scripted[0]} is TorchScript, whose weights cannot be swapped; script it after the fit"
        )
    return problems


class KnobCallback(SpawnableCallback):
    """Subclasses choose the knobs in `_begin`, and move them in `_before_step`.

    Attributes:
        schedule: The values of the knobs at each optimizer step.
    """

    _works_sharded = True

    def __init__(self, own_knobs: Sequence[Knob]) -> None:
        super().__init__(own_knobs)
        self.schedule = Schedule()
        self._cleanup = ExitStack()
        self._panel: Panel | None = None
        self._link: WorkerLink | None = None

    @property
    def values(self) -> dict[str, float]:
        """The latest value of each knob. Empty before a fit."""
        return {name: column[-1] for name, column in self.schedule.columns.items()}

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
            self._refuse(problems + trainer_problems(trainer, pl_module))
        self._prepare(trainer)
        if in_dataset := [knob for knob in self._own_knobs if knob.in_dataset]:
            self._link = WorkerLink(in_dataset)
            self._cleanup.enter_context(internals.training_loader_changed(trainer, self._link.connect))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with starting(trainer):
            self._refuse(model_problems(trainer, pl_module))
        waited = count(1)
        announce = trainer.strategy.on_train_batch_start

        # The strategy's hook runs after the module's, which may prepare what training_step needs.
        def on_batch(batch: Any, batch_idx: int) -> None:
            announce(batch, batch_idx)
            if self._panel is None:
                self._try_to_begin(trainer, batch, batch_idx, next(waited))
            if self._panel is not None:
                self._before_step(trainer, self._panel, batch, batch_idx)

        self._cleanup.enter_context(internals.overridden(trainer.strategy, on_train_batch_start=on_batch))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._panel is not None:
            self._record(trainer)
            self._finish(trainer, self._panel)
        self._release()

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
        self._release()

    def _prepare(self, trainer: Trainer) -> None:
        """Runs before Lightning asks for the training loader."""

    def _begin(self, trainer: Trainer, passes: SidePasses, batch: Any, batch_idx: int) -> Panel:
        raise NotImplementedError

    def _before_step(self, trainer: Trainer, panel: Panel, batch: Any, batch_idx: int) -> None:
        raise NotImplementedError

    def _finish(self, trainer: Trainer, panel: Panel) -> None:
        """Runs after the last step of a fit that ended well."""

    def _try_to_begin(self, trainer: Trainer, batch: Any, batch_idx: int, attempt: int) -> None:
        # Lazy layers get their weights from the first real step, with that step's random state.
        if attempt == 1 and _awaits_weights(trainer):
            return
        module, device = trainer.lightning_module, trainer.strategy.root_device
        with starting(trainer) as ranks:
            harness = Harness(module, trainer.optimizers[0], device, self._cleanup)
            scratch = self._cleanup.enter_context(TemporaryDirectory())
            passes = SidePasses(trainer, ranks, harness, scratch, type(self).__name__)
            with passes.sandbox.watch.keeping_backups():
                # A step may return None to skip its batch.
                if attempt < _MOST_ATTEMPTS and not passes.gives_gradient(batch, batch_idx):
                    return
                self._panel = panel = self._begin(trainer, passes, batch, batch_idx)
            knobs = {name: (float(knob.get()), knob.scale) for name, knob in panel.knobs.items()}
            self._refuse(_disagreements(ranks.gather(knobs)))
            self._record(trainer)

    def _refuse(self, problems: Sequence[str]) -> None:
        refuse(f"{type(self).__name__} cannot start", problems)

    def _release(self) -> None:
        self._panel = None
        self._cleanup.close()

    def _harness_real_steps(self, trainer: Trainer, harness: Harness) -> None:
        """Wrap the strategy's methods, so that the module stays as it can be copied, pickled and compiled."""
        real_step, real_backward = trainer.strategy.training_step, trainer.strategy.backward

        def training_step(batch: Any, *args: Any, **kwargs: Any) -> Any:
            with harness.forward():
                return real_step(harness.augmented(batch), *args, **kwargs)

        def backward(loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            with harness.calls.active():
                return real_backward(
                    harness.penalised(loss, 1 / trainer.accumulate_grad_batches), *args, **kwargs
                )

        self._cleanup.enter_context(
            internals.overridden(trainer.strategy, training_step=training_step, backward=backward)
        )

    def _record(self, trainer: Trainer, diagnostics: Mapping[str, float] | None = None) -> None:
        assert self._panel is not None
        values: Mapping[str, float] = self._panel.values
        self.schedule.append(trainer.global_step, values)
        if self._link is not None:
            self._link.send()
        log_round(trainer, values, diagnostics or {})


def _disagreements(by_rank: Sequence[Mapping[str, Any]]) -> list[str]:
    """`by_rank` has each rank's start and range for each knob."""
    first, *others = by_rank
    return [
        f"the knob {name} has another start or range on rank {rank} than on rank 0; build the model "
        "and the callback with the same arguments on every rank"
        for rank, knobs in enumerate(others, start=1)
        for name in {**first, **knobs}
        if first.get(name) != knobs.get(name)
    ][:8]


def _awaits_weights(trainer: Trainer) -> bool:
    return any(nn.parameter.is_lazy(p) for p in trainer.lightning_module.state_dict(keep_vars=True).values())
