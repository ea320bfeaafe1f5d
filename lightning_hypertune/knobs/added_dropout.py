"""Dropout that is added to a model on request, through forward hooks that last as long as the fit."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .dropout import HIGHEST_RATE, drop
from .knob import Knob, Setting

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def layers_of(model: nn.Module, kinds: Any) -> dict[str, Any]:
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, kinds)}


def _mask(like: Tensor, shape: tuple[int, ...], rate: float) -> Tensor:
    return drop(like.new_ones(shape), rate)


def _drop_input(rate: Setting, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if not (rate.value and layer.training and args):
        return args
    return (drop(args[0], rate.value), *args[1:])


def insert_dropout(model: nn.Module, hooks: ExitStack) -> list[Knob]:
    """Drop the inputs of hidden linear layers; failing those, of hidden convolutions or the only layer."""
    layers = list(layers_of(model, (nn.Linear, nn.Embedding, nn.RNNBase, *_CONVOLUTIONS)).items())
    chosen: list[tuple[str, Any]] = (
        [(path, layer) for path, layer in layers[1:] if isinstance(layer, nn.Linear)]
        or [(path, layer) for path, layer in layers[1:] if isinstance(layer, _CONVOLUTIONS)]
        or [(path, layer) for path, layer in layers[:1] if isinstance(layer, (nn.Linear, *_CONVOLUTIONS))]
    )

    knobs = []
    for path, layer in chosen:
        rate = Setting()
        hooks.enter_context(layer.register_forward_pre_hook(partial(_drop_input, rate)))
        knobs.append(rate.knob(f"dropout/{path}.input", HIGHEST_RATE, layer=layer))
    return knobs


def _drop_sequences(rnn: nn.RNNBase, sequences: Any, rate: float) -> Any:
    """One mask for each sequence, used at all of its time steps."""
    if not (rate and rnn.training):
        return sequences
    if isinstance(sequences, PackedSequence):
        data, sizes = sequences.data, sequences.batch_sizes.tolist()
        mask = _mask(data, (sizes[0], data.shape[-1]), rate)
        return PackedSequence(data * torch.cat([mask[:size] for size in sizes]), *sequences[1:])
    shape = list(sequences.shape)
    shape[1 if rnn.batch_first and len(shape) == 3 else 0] = 1
    return sequences * _mask(sequences, tuple(shape), rate)


def _drop_rnn_input(rate: Setting, rnn: nn.RNNBase, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (_drop_sequences(rnn, args[0], rate.value), *args[1:]) if args else args


def _drop_rnn_output(rate: Setting, rnn: nn.RNNBase, args: Any, output: tuple[Any, Any]) -> tuple[Any, Any]:
    return _drop_sequences(rnn, output[0], rate.value), output[1]


def variational_dropout(model: nn.Module, hooks: ExitStack) -> list[Knob]:
    """Drop the input of the first recurrent layer and the output of each (Gal and Ghahramani, 2016)."""

    knobs: list[Knob] = []
    for path, rnn in layers_of(model, nn.RNNBase).items():
        if not knobs:
            rate = Setting()
            hooks.enter_context(rnn.register_forward_pre_hook(partial(_drop_rnn_input, rate)))
            knobs.append(rate.knob(f"variational_dropout/{path}.input", HIGHEST_RATE, layer=rnn))
        rate = Setting()
        hooks.enter_context(rnn.register_forward_hook(partial(_drop_rnn_output, rate)))
        knobs.append(rate.knob(f"variational_dropout/{path}.output", HIGHEST_RATE, layer=rnn))
    return knobs


def _drop_words(rate: Setting, layer: nn.Embedding, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if not (rate.value and layer.training and args):
        return output
    return output * _mask(output, (layer.num_embeddings, 1), rate.value)[args[0]]


def embedding_dropout(model: nn.Module, hooks: ExitStack) -> list[Knob]:
    """Drop whole words: all uses of a token in a batch go together."""

    knobs = []
    for path, layer in layers_of(model, nn.Embedding).items():
        rate = Setting()
        hooks.enter_context(layer.register_forward_hook(partial(_drop_words, rate)))
        knobs.append(rate.knob(f"embedding_dropout/{path}", HIGHEST_RATE, layer=layer))
    return knobs


# The fused kernels read `_flat_weights`. Masking that list leaves the parameters as they are.
def _mask_weights(rate: Setting, rnn: nn.RNNBase, args: Any) -> None:
    if rate.value and rnn.training:
        rnn._update_flat_weights()
        rnn._flat_weights = [
            drop(getattr(rnn, name), rate.value) if "weight_hh" in name else getattr(rnn, name)
            for name in rnn._flat_weights_names
        ]


def _unmask_weights(rate: Setting, rnn: nn.RNNBase, args: Any, output: Any) -> None:
    if rate.value and rnn.training:
        rnn._flat_weights = [getattr(rnn, name) for name in rnn._flat_weights_names]


def weight_dropout(model: nn.Module, hooks: ExitStack) -> list[Knob]:
    """DropConnect on the hidden-to-hidden weights of all recurrent layers (Merity et al., 2018)."""
    rate = Setting()

    rnns = list(layers_of(model, nn.RNNBase).values())
    for rnn in rnns:
        hooks.enter_context(rnn.register_forward_pre_hook(partial(_mask_weights, rate)))
        hooks.enter_context(rnn.register_forward_hook(partial(_unmask_weights, rate), always_call=True))
    return [rate.knob("weight_dropout", HIGHEST_RATE, layer=rnns[0])] if rnns else []
