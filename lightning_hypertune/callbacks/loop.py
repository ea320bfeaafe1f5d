"""The tuning loop: side passes, then a hypergradient, then a step of the knobs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple
from typing import Any, Protocol

import torch
from torch import Tensor

from ..errors import refuse
from ..implicit.estimator import CurvedObjective
from ..knobs.likelihood import Strain, as_cross_entropies, overconfidence
from ..knobs.memorising import Memorising, Repeats
from ..knobs.pace import paces
from ..knobs.panel import Panel
from ..knobs.priors import Signs
from ..knobs.scale import Scale
from ..knobs.stepper import Stepper
from .curvature import Curved
from .migration import upgraded
from .options import Options
from .pacing import Pacing, steps_per_epoch
from .round import Round, Sources

# The papers' 0.01 on a logit is this share of a range, at the middle of it.
_PAPER_LR = 0.0025
# The share of a run that rounds wait for a tuned learning rate, at most.
_LONGEST_WAIT = 0.2
_COUNTERS = ("rounds", "skipped_rounds", "_next_round", "_last_step", "_peak_rate")


class HypergradientEstimator(Protocol):
    @property
    def scales(self) -> Sequence[float]:
        """How far each position is perturbed."""

    def round(
        self, objective: CurvedObjective, positions: Sequence[float], gap: Sequence[float] | None
    ) -> list[float] | None:
        """The slope of (validation loss - gap * training loss) in the positions, or None if not finite."""

    def follow(self, old: Sequence[float], new: Sequence[float]) -> None:
        """Called when the knobs move."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class TuningLoop:
    """`diagnostics` holds the last round's `hypergradient/<knob>` and `perturbation/<knob>`."""

    def __init__(
        self,
        sources: Sources,
        panel: Panel,
        pacing: Pacing,
        options: Options,
        estimator: HypergradientEstimator,
    ) -> None:
        self._sources, self._panel, self._pacing, self._options = sources, panel, pacing, options
        self._trainer = trainer = sources.passes.trainer
        self.estimator = estimator
        self.diagnostics: dict[str, float] = {}
        # What a rank has seen can depend on its batch.
        passes = sources.passes
        own = None if options.paper else paces(panel.groups, classifies=passes.harness.classifies)
        self._paces = passes.ranks.gather(own)[0]
        self._stepper = Stepper(panel, self._paces, steadied=not options.paper)
        self._memorising, self._repeats, self._strain = Memorising(), Repeats(), Strain()
        # The round whose real step is under way, and the loss of that step.
        self.open_round: Round | None = None
        self.real_loss: Tensor | None = None
        self._is_other_loss = False
        # The last round's three cross-entropies. They come off the device with the next round's numbers.
        self._unread = torch.full((3,), torch.nan, device=sources.passes.device)
        self.rounds = 0
        self.skipped_rounds = 0
        self._next_round = trainer.global_step + pacing.warm_up()
        self._last_step = trainer.global_step
        self._peak_rate = 0.0
        self._is_at_start = options.moves_knobs and not options.paper

    def advance(self, batch: Any, batch_idx: int) -> bool:
        """Do what is due before this batch. Returns whether a round was completed."""
        step = self._trainer.global_step
        if step == self._last_step:
            return False
        self._last_step = step
        due, paper = step >= self._next_round, self._options.paper
        if not (due or paper):
            return False
        gap = [] if paper else self._pacing.gap_weights(step, self._panel.positions)
        if self._is_other_loss and self._strain.validation:
            # The budget guards against memorising. With the gap term too, regressions get too much noise.
            gap = [0.0] * len(gap)
        number, earlier = self.rounds + self.skipped_rounds, None if paper else self._unread
        objective = Round(self._sources, self._panel, batch, batch_idx, step, number, earlier)
        with self._sources.passes.session():
            hypergradient = self.estimator.round(
                Curved(objective, self._options.tensors), self._panel.positions, gap if due else None
            )
        if not due:
            return False
        self._next_round = step + self._pacing.every(step)
        if hypergradient is None:
            self.skipped_rounds += 1
            return False
        self.rounds += 1
        self.diagnostics = {
            f"{quantity}/{knob.name}": value
            for quantity, values in (
                ("hypergradient", hypergradient),
                ("perturbation", self.estimator.scales),
            )
            for group, value in zip(self._panel.groups, values, strict=True)
            for knob in group
        }
        lr = self._knob_lr(step)
        signs = Signs() if paper else self._signs(objective)
        positions = self._stepper.step(self._panel.positions, hypergradient, lr, signs)
        # Ranks whose loaders differ in length count epochs differently.
        lr, positions = self._sources.passes.ranks.gather((lr, positions))[0]
        for tensor_knob in self._options.tensors:
            tensor_knob.step(lr)
        self.estimator.follow(self._panel.positions, positions)
        self._panel.move(positions)
        return True

    def leave_ruinous_start(self) -> list[str]:
        """Acts once, after the first step. Returns the knobs that it has lowered."""
        if not self._is_at_start or self._trainer.global_step == self._last_step:
            return []
        self._is_at_start, before = False, self._panel.values
        if not self.rounds:
            self._panel.move(self._stepper.start_safely(self._panel.positions))
        return [name for name, value in self._panel.values.items() if value != before[name]]

    def adopt_rate(self, factor: float, settled: bool) -> bool:
        """Fit the range of weight decay to a tuned learning rate. Returns whether rounds may begin."""
        step, panel = self._trainer.global_step, self._panel
        if not settled and self._pacing.progress(step) < _LONGEST_WAIT:
            return False
        if step < self._next_round:
            return True
        decay = self._sources.passes.harness.decay
        ranges = decay.scales(panel.knobs.values(), self._pacing.horizon(0), factor)
        for index, group in enumerate(panel.groups):
            if all(k.name in ranges and not self._options.selection.is_bounded(k.name) for k in group):
                for knob in group:
                    knob.scale = ranges[knob.name]
                panel.positions[index] = group[0].scale.position(group[0].get())
        self._stepper = Stepper(panel, self._paces, steadied=not self._options.paper)
        return True

    def after_real_step(self) -> None:
        round, real, self.open_round, self.real_loss = self.open_round, self.real_loss, None, None
        if round is None:
            return
        if round.quiet_loss is not None:
            pair = torch.full_like(round.losses, torch.nan)
            if real is not None:
                pair[0], pair[1] = round.quiet_loss, real * self._trainer.accumulate_grad_batches
            self._sources.passes.average([pair])
            usual = self._memorising.training + self._memorising.gap
            self._unread = as_cross_entropies(round.losses, pair[0], pair[1], usual)
        else:
            sums = round.logit_sums
            self._sources.passes.average([sums[2]])
            # A step with a further cross-entropy, as of an auxiliary head, cannot be compared.
            alike = torch.isclose(sums[1, 2], sums[2, 2], rtol=1e-3)
            self._unread = (sums[:, 0] / sums[:, 2]).where(alike, torch.nan)

    def _signs(self, round: Round) -> Signs:
        if not round.signs:
            round.read(self._unread[:0])
        self.open_round, read = round, round.signs
        self._is_other_loss = round.quiet_loss is not None
        self._memorising.observe(*read[:2])
        self._strain.observe(*read[4:7])
        self._strain.observe_share(read[7])
        if not self._trainer.current_epoch:
            self._repeats.observe(*read[:2])
        if self._repeats.found:
            self._pacing.epochs = math.inf
        # In the first epoch the training batch is as new to the model as the validation batch.
        memorising = self._memorising.level if self._trainer.current_epoch or self._repeats.found else 0.0
        slack = self._strain.slack(self._pacing.horizon(round.step) / steps_per_epoch(self._trainer))
        if slack is not None and slack > 0:
            # In a regression the hypergradient finds the noise that helps, and any more does harm.
            slack *= self._pacing.risk(round.step) * self._sources.passes.harness.classifies
        return Signs(memorising, slack, overconfidence(*read[2:4]), self._strain.gap, self._strain.at_chance)

    def _knob_lr(self, step: int) -> float:
        lr = self._options.lr
        if self._options.paper:
            return _PAPER_LR if lr is None else lr
        # Weights stop following the knobs as their own learning rate decays.
        rate = max(float(group.get("lr") or 0.0) for group in self._trainer.optimizers[0].param_groups)
        self._peak_rate = max(self._peak_rate, rate)
        decayed = (rate / self._peak_rate) ** 0.5 if self._peak_rate else 1.0
        return decayed * (self._pacing.knob_lr(step) if lr is None else lr)

    def state_dict(self) -> dict[str, Any]:
        panel = self._panel
        return {
            "set_up": self._set_up(),
            "scales": {name: list(astuple(knob.scale)) for name, knob in panel.knobs.items()},
            "branches": panel.branches,
            "values": panel.values,
            "positions": list(panel.positions),
            "tensors": {knob.name: knob.tensor.to("cpu", copy=True) for knob in self._options.tensors},
            "estimator": self.estimator.state_dict(),
            "memorising": asdict(self._memorising),
            "repeats": asdict(self._repeats),
            "strain": asdict(self._strain),
            "is_other_loss": self._is_other_loss,
            "cross_entropies": self._unread.tolist(),
            "stepper": self._stepper.state_dict(),
            **{name.lstrip("_"): getattr(self, name) for name in _COUNTERS},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        panel, stored = self._panel, state["set_up"]
        problems = [
            f"the checkpoint has the knob {name}, this run has not"
            for name in state["values"]
            if name not in panel.knobs
        ]
        problems += [
            f"this run has the knob {name}, the checkpoint has not"
            for name in panel.knobs
            if name not in state["values"]
        ]
        problems = problems or [
            f"{key}: {stored[key]!r} in the checkpoint, {value!r} in this run"
            for key, value in self._set_up().items()
            if value != stored[key]
        ]
        tensors = state.get("tensors", {})
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        if shapes != (now := {knob.name: tuple(knob.tensor.shape) for knob in self._options.tensors}):
            problems.append(f"tensor knobs: {shapes} in the checkpoint, {now} in this run")
        refuse("The tuner cannot resume; give it its earlier arguments, or load only the weights", problems)
        state = upgraded(state, panel)
        panel.positions = list(state["positions"])
        values = dict(state["values"])
        for index, group in enumerate(panel.groups):
            for knob in group:
                scale = Scale(*state["scales"][knob.name])
                if scale != knob.scale and self._options.selection.is_bounded(knob.name):
                    values[knob.name] = knob.scale.clip(values[knob.name])
                    panel.positions[index] = knob.scale.position(values[knob.name])
                else:
                    knob.scale = scale
        panel.write(values)
        for tensor_knob in self._options.tensors:
            tensor_knob.tensor.copy_(tensors[tensor_knob.name])
        self.estimator.load_state_dict(state["estimator"])
        self._stepper.load_state_dict(state["stepper"])
        self._memorising = Memorising(**state.get("memorising", {}))
        self._repeats = Repeats(**state.get("repeats", {}))
        if self._repeats.found:
            self._pacing.epochs = math.inf
        self._strain = Strain(**state.get("strain", {}))
        self._is_other_loss = state.get("is_other_loss", False)
        self._unread = self._unread.new_tensor(state.get("cross_entropies", self._unread.tolist()))
        for name in _COUNTERS:
            setattr(self, name, state[name.lstrip("_")])

    def _set_up(self) -> dict[str, Any]:
        tuned = [[knob.name for knob in group] for group in self._panel.groups]
        return {"method": self._options.method, "paper": self._options.paper, "tuned groups": tuned}
