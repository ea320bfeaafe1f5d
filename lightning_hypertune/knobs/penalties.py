"""Penalties that are added to the training loss on request."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, unpack_sequence

from ..kernels import twice_differentiable
from .added_dropout import layers_of
from .knob import Knob, Setting


class Penalty(Setting):
    """A loss term with a tunable strength. Hooks leave in `seen` what it needs of the forward pass."""

    # The strength to start from beside a cross-entropy. Beside another loss no scale is known.
    published: float | None = None

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Any] = []
        self.knobs: list[Knob] = []

    def terms(self) -> Sequence[Tensor]:
        """The penalty is the strength times the sum of these."""
        raise NotImplementedError

    def kernels(self) -> AbstractContextManager[None]:
        """The context that the forward pass needs."""
        return nullcontext()

    def watching(self, layer: nn.Module) -> bool:
        return bool(self.value) and layer.training and torch.is_grad_enabled()


class L1Penalty(Penalty):
    """The sum of |W| over trainable weights, without biases and norm scales."""

    def __init__(self, model: nn.Module, hooks: ExitStack) -> None:
        super().__init__()
        self._model = model
        self.knobs = [self.knob("l1", 1e-2, decades=4)]

    def terms(self) -> Sequence[Tensor]:
        return [w.abs().sum() for w in self._model.parameters() if w.requires_grad and w.dim() > 1]


class ActivationPenalty(Penalty):
    """mean(h^2) of the last recurrent layer's output, after variational dropout (Merity et al., 2018)."""

    name, published = "activation_penalty", 2.0
    before_dropout = False

    def __init__(self, model: nn.Module, hooks: ExitStack) -> None:
        super().__init__()
        for rnn in list(layers_of(model, nn.RNNBase).values())[-1:]:
            hooks.enter_context(rnn.register_forward_hook(self._note, prepend=self.before_dropout))
            self.knobs = [self.knob(self.name, 10.0, layer=rnn, decades=2)]

    def _note(self, rnn: nn.RNNBase, args: Any, output: tuple[Any, Any]) -> None:
        if self.watching(rnn):
            self.seen.append(self._penalised(rnn, output[0]))

    def _penalised(self, rnn: nn.RNNBase, states: Any) -> Tensor:
        return states.data if isinstance(states, PackedSequence) else states

    def terms(self) -> Sequence[Tensor]:
        return [seen.float().square().mean() / len(self.seen) for seen in self.seen if seen.numel()]


class TemporalPenalty(ActivationPenalty):
    """mean((h[t] - h[t-1])^2) of the last recurrent layer's output, before variational dropout."""

    name, published = "temporal_penalty", 1.0
    before_dropout = True

    def _penalised(self, rnn: nn.RNNBase, states: Any) -> Tensor:
        if isinstance(states, PackedSequence):
            return torch.cat([sequence.diff(dim=0) for sequence in unpack_sequence(states)])
        return states.diff(dim=1 if rnn.batch_first and states.dim() == 3 else 0)


class JacobianPenalty(Penalty):
    """Half the squared Frobenius norm of d(output)/d(input), for the mean example.

    The input is what the first layer with weights receives (for token ids, returns); the output is what
    the last one returns. For random signs v, E |J^T v|^2 = |J|^2, which costs one more backward pass.
    """

    def __init__(self, model: nn.Module, hooks: ExitStack) -> None:
        super().__init__()
        layers = [layer for layer in model.modules() if list(layer.parameters(recurse=False))]
        layers = [layer for layer in layers if layer is not model]
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(self._note_input))
            hooks.enter_context(layer.register_forward_hook(self._note_output))
        self.knobs = [self.knob("jacobian", 10.0, layer=layer, decades=4) for layer in layers[:1]]
        self._is_recurrent = bool(layers_of(model, nn.RNNBase))

    def kernels(self) -> AbstractContextManager[None]:
        return twice_differentiable(recurrent=self._is_recurrent) if self.value else nullcontext()

    def _note_input(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if self.seen or not (self.watching(layer) and args):
            return args
        if not (isinstance(args[0], Tensor) and args[0].is_floating_point()):
            return args
        self.seen.append(args[0] if args[0].requires_grad else args[0].detach().requires_grad_())
        return (self.seen[0], *args[1:])

    def _note_output(self, layer: nn.Module, args: Any, output: Any) -> None:
        if self.watching(layer) and isinstance(output, Tensor) and output.requires_grad:
            self.seen[1:] = [output]

    def terms(self) -> Sequence[Tensor]:
        if len(self.seen) < 2:
            return []
        source, output = self.seen
        signs = torch.randint_like(output, 2) * 2 - 1
        (slope,) = torch.autograd.grad(output, source, signs, create_graph=True, allow_unused=True)
        return [] if slope is None else [slope.square().sum() / (2 * len(source))]
