"""What tuning and replay share: finding a model's knobs on its first batch, and harnessing its steps."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from itertools import count
from tempfile import TemporaryDirectory
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, jit, nn

from ..knobs.harness import Harness
from ..knobs.knob import Knob
from ..knobs.panel import Panel
from . import internals
from .base import optimizer_problems
from .ranks import starting
from .recording import RecordingCallback
from .sharding import Sharding
from .side_passes import SidePasses
from .workers import WorkerLink

_MOST_ATTEMPTS = 5


def _model_problems(trainer: Trainer, module: LightningModule) -> list[str]:
    problems = Sharding(module).problems(trainer) + optimizer_problems(trainer)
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


class HarnessedCallback(RecordingCallback):
    """Subclasses choose the knobs in `_begin`, and move them in `_before_step`."""

    def __init__(self, own_knobs: Sequence[Knob]) -> None:
        super().__init__(own_knobs)
        self._link: WorkerLink | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and (in_dataset := [knob for knob in self._own_knobs if knob.in_dataset]):
            self._link = WorkerLink(in_dataset)
            self._cleanup.enter_context(internals.training_loader_changed(trainer, self._link.connect))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with starting(trainer):
            self._refuse(_model_problems(trainer, pl_module))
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

    def _begin(self, trainer: Trainer, passes: SidePasses, batch: Any, batch_idx: int) -> Panel:
        raise NotImplementedError

    def _before_step(self, trainer: Trainer, panel: Panel, batch: Any, batch_idx: int) -> None:
        raise NotImplementedError

    def _logit_sums(self) -> Tensor | None:
        """Where the coming real step's logits are to be read into, if at all."""
        return None

    def _note_loss(self, loss: Tensor) -> None:
        """Called with each loss that a real step differentiates, before penalties and fp16's scaling."""

    def _trainer_problems(self, trainer: Trainer) -> list[str]:
        problems = super()._trainer_problems(trainer)
        if "dataloader_iter" in internals.parameters_of(trainer.lightning_module, "training_step"):
            problems.append(
                "training_step takes dataloader_iter, so a batch cannot be run twice; take `batch`"
            )
        return problems

    def _resume(self, trainer: Trainer) -> dict[str, Any]:
        stored = super()._resume(trainer)
        # Which groups are knobs follows from the author's decays, but a checkpoint has the tuned ones.
        groups = trainer.optimizers[0].param_groups
        for group, decay in zip(groups, stored.get("authored_decays", ()), strict=False):
            if decay is not None:
                group["weight_decay"] = decay
        self._authored_decays = [float(g["weight_decay"]) if "weight_decay" in g else None for g in groups]
        return stored

    def _own_state(self) -> dict[str, Any]:
        return {"authored_decays": self._authored_decays}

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

    def _harness_real_steps(self, trainer: Trainer, harness: Harness) -> None:
        """Wrap the strategy's methods, so that the module stays as it can be copied, pickled and compiled."""
        real_step, real_backward = trainer.strategy.training_step, trainer.strategy.backward

        def training_step(batch: Any, *args: Any, **kwargs: Any) -> Any:
            sums = self._logit_sums()
            with nullcontext() if sums is None else harness.calls.reading(sums), harness.forward():
                return real_step(harness.augmented(batch), *args, **kwargs)

        def backward(loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            self._note_loss(loss)
            with harness.calls.active():
                return real_backward(
                    harness.penalised(loss, 1 / trainer.accumulate_grad_batches), *args, **kwargs
                )

        self._cleanup.enter_context(
            internals.overridden(trainer.strategy, training_step=training_step, backward=backward)
        )

    def _record(self, trainer: Trainer, diagnostics: Mapping[str, float] | None = None) -> None:
        super()._record(trainer, diagnostics)
        if self._link is not None:
            self._link.send()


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
