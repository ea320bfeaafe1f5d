"""Hypergradients from a learned response: Delta-STN, the centred STN and the STN."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..knobs.panel import Panel
from .hyper_weight import Reading
from .objective import Objective, Pieces, Weights
from .perturbation import Perturbation
from .response import Response

# The uncentred STN's weights are W0 + D(positions - _ORIGIN). The middle of a range is the papers' 0.
_ORIGIN = 0.5


class Estimator:
    """The methods differ only in the gradient that the response learns from.

    With c the knobs and e their offset, it is the training gradient:
        "delta":    at (c + e, W + D(e)) minus that at (c - e, W - D(e)), under one random state; with
                    `paper`, at c + e of the network linearised in D(e) (Bae and Grosse, 2020);
        "centered": at (c + e, W + D(e));
        "stn":      the same, but the response is credited with all of c + e, not only e. The model's own
                    parameters hold W = W0 + D(c), so they move with the response and with the knobs.
    """

    def __init__(self, model: nn.Module, panel: Panel, method: str, seed: int, *, paper: bool) -> None:
        self._method = method
        self._paper = paper
        self.response = Response(model, panel.branches, averaged=not paper and method != "stn")
        least = [max(knob.scale.least_radius for knob in group) for group in panel.groups]
        self.perturbation = Perturbation(least, seed, learned=paper)
        self._draws = 0

    @property
    def scales(self) -> list[float]:
        return self.perturbation.scale.tolist()

    @torch.no_grad()
    def round(
        self, objective: Objective, positions: Sequence[float], gap: Sequence[float] | None
    ) -> list[float] | None:
        """Return the hypergradient of (validation loss - gap * training loss), and train the response.

        `gap` has a weight for each knob, or is empty for none. With `gap=None` only the response is trained,
        and the list is empty. If anything is not finite, nothing changes and None is returned.
        """
        self._draws += 1
        real = self.response.parts()
        weights = Pieces({name: part.clone().requires_grad_() for name, part in real.items()}, real.strides)
        here = torch.tensor(positions, dtype=torch.float64)
        probe = self.perturbation.draw(self._draws, stream=1) if self._paper else None

        # First, because a response that has just learned from a batch overlaps with that batch's noise.
        slopes = [] if gap is None else [self._hypergradient(objective, weights, gap, probe)]
        offset, gradients = self._training_gradient(objective, real, weights, here)
        size, readings = self._join(objective, slopes, gradients)
        read = objective.read(torch.cat([*slopes, size]))
        if not read.isfinite().all():
            return None

        self._learn(real, gradients, readings, here, offset)
        if probe is not None and slopes:
            self.perturbation.learn(probe, read[:-1])
        return read[:-1].tolist()

    @torch.no_grad()
    def follow(self, old: Sequence[float], new: Sequence[float]) -> None:
        """Call it when the knobs move."""
        if self._method == "stn":
            self.response.add_shift(self.response.parts(), torch.tensor(new) - torch.tensor(old))

    def state_dict(self) -> dict[str, Any]:
        perturbation = {"scale": self.perturbation.scale, "power": self.perturbation.power}
        return {"response": self.response.state_dict(), "draws": self._draws, **perturbation}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.response.load_state_dict(state["response"])
        self._draws = state["draws"]
        self.perturbation.scale, self.perturbation.power = state["scale"].cpu(), state["power"].cpu()

    def _hypergradient(
        self, objective: Objective, weights: Weights, gap: Sequence[float], probe: Tensor | None
    ) -> Tensor:
        if probe is not None:
            self.response.add_shift(weights, probe)
        objective.validate(weights)
        slope = self._slope(weights)
        # Also at weights of 0, since the priors read this pass.
        if gap:
            objective.validate_on_training_batch(weights)
            slope -= self.response.sent(torch.tensor(gap, dtype=torch.float64)) * self._slope(weights)
        return slope

    def _slope(self, weights: Weights) -> Tensor:
        """Take the gradients out of `weights`, and carry them through the response to the knobs."""
        layers = self.response.layers
        gates = next(iter(layers.values())).gates
        total = gates.new_zeros(gates.shape[1])
        for name, weight in weights.items():
            if weight.grad is not None:
                total += layers[name].hypergradient(weight.grad)
                weight.grad = None
        return total

    def _training_gradient(
        self, objective: Objective, real: Weights, weights: Weights, here: Tensor
    ) -> tuple[Tensor, Weights]:
        """The offset, and the method's gradient there."""
        scale = self.perturbation.scale
        centre = here.clamp(scale, 1 - scale)
        offset = (centre + self.perturbation.draw(self._draws - 1)).clamp(0, 1) - centre

        def shifted_by(step: Tensor) -> list[float]:
            torch._foreach_copy_(list(weights.values()), list(real.values()))
            self.response.add_shift(weights, step)
            return (centre + step).tolist()

        def gradients() -> Weights:
            taken = {}
            for name, weight in weights.items():
                gradient, weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad, None
                taken[name] = gradient.contiguous()
            return taken

        linearised = self._method == "delta" and self._paper
        (objective.train_linearised if linearised else objective.train)(shifted_by(offset), weights)
        first = gradients()
        if self._method == "delta" and not linearised:
            objective.train(shifted_by(-offset), weights)
            torch._foreach_sub_(list(first.values()), list(gradients().values()))
        return offset, first

    def _join(
        self, objective: Objective, slopes: list[Tensor], gradients: Weights
    ) -> tuple[Tensor, dict[str, Reading]]:
        """Make `slopes` and `gradients` those of the joined batch, with one message between the processes.

        Returns the size of the whole gradient, and each layer's reading of it.
        """
        shards, layers, weights = self.response.shards, self.response.layers, self.response.weights()
        if shards is None:
            objective.average([*slopes, *gradients.values()])
        norms = torch._foreach_norm(list(gradients.values()))
        size = torch.stack([norm.float() for norm in norms]).sum(0, keepdim=True)
        readings = {name: layers[name].read(weights[name], gradient) for name, gradient in gradients.items()}
        if shards is not None:
            terms = [*slopes, size, *(term for reading in readings.values() for term in reading.partial)]
            objective.average(terms)
            torch._foreach_mul_(terms, shards)
        return size, readings

    def _learn(
        self, real: Weights, gradients: Weights, readings: Mapping[str, Reading], here: Tensor, offset: Tensor
    ) -> None:
        credited = here - _ORIGIN if self._method == "stn" else torch.zeros_like(here)
        size = (self.perturbation.scale.square() + credited.square()).mean().sqrt()
        unit_offset, credited = map(self.response.sent, ((credited + offset) / size, credited))
        for name, gradient in gradients.items():
            layer, weight = self.response.layers[name], real[name]
            if self._method != "stn":
                layer.learn(readings[name], gradient, unit_offset)
                continue
            change = torch.zeros_like(weight)
            layer.add_shift(change, -credited)
            layer.learn(readings[name], gradient, unit_offset)
            layer.add_shift(change, credited)
            weight.add_(change)
