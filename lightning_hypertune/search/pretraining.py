"""Greedy layer-wise pretraining of sigmoid layers, by tied autoencoders or by RBMs."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, distributed, nn
from torch.distributed.tensor import DTensor

from ..callbacks.batches import twin_of
from ..errors import SetupError, refuse
from .features import first_examples, inputs_of, linear_layer

METHODS = ("autoencoder", "rbm")
EPOCHS, LR, BATCH_SIZE, EXAMPLES = 10, 3e-3, 64, 50_000


def autoencoder_gradients(
    visible: Tensor, weight: Tensor, bias: Tensor, visible_bias: Tensor, binary: bool
) -> Sequence[Tensor]:
    """Of the reconstruction error, with h = sigmoid(W v + b) and the decoder W^T h + c.

    The error is the cross-entropy for inputs in [0, 1], and half the squared error for others.
    """
    with torch.enable_grad():
        weight, bias, visible_bias = leaves = [
            p.detach().requires_grad_() for p in (weight, bias, visible_bias)
        ]
        decoded = F.linear(visible, weight, bias).sigmoid() @ weight + visible_bias
        if binary:
            error = F.binary_cross_entropy_with_logits(decoded, visible, reduction="sum")
        else:
            error = F.mse_loss(decoded, visible, reduction="sum") / 2
        return torch.autograd.grad(error / len(visible), leaves)


def rbm_gradients(
    visible: Tensor, weight: Tensor, bias: Tensor, visible_bias: Tensor, binary: bool
) -> Sequence[Tensor]:
    """CD-1 for the energy -h^T W v - b^T h - c^T v: roughly the gradient of -log likelihood.

    The hidden units are sampled and the reconstruction is its mean. Inputs outside [0, 1] are Gaussian units
    of variance 1.
    """
    hidden = F.linear(visible, weight, bias).sigmoid()
    dreamt = hidden.bernoulli() @ weight + visible_bias
    dreamt = dreamt.sigmoid() if binary else dreamt
    again = F.linear(dreamt, weight, bias).sigmoid()
    products = (again.T @ dreamt - hidden.T @ visible) / len(visible)
    return products, (again - hidden).mean(0), (dreamt - visible).mean(0)


def _stack(model: nn.Module, paths: Sequence[str] | None) -> dict[str, nn.Linear]:
    if paths is None:
        paths = [
            f"{path}.{name}".removeprefix(".")
            for path, parent in model.named_modules()
            if isinstance(parent, nn.Sequential)
            for (name, layer), (_, after) in pairwise(parent._modules.items())
            if isinstance(layer, nn.Linear) and isinstance(after, nn.Sigmoid)
        ]
    if not paths:
        raise SetupError(
            "Pretraining found no nn.Linear with an nn.Sigmoid after it in an nn.Sequential. Name the "
            "layers, lowest first, as in layers=['fc1', 'fc2']."
        )
    return {path: linear_layer(model, path) for path in paths}


def _problems(method: str, layers: Any, lr: Any, **counts: Any) -> list[str]:
    problems = [
        f"{name}={count!r} must be a positive integer"
        for name, count in counts.items()
        if type(count) is not int or count < 1
    ]
    if method not in METHODS:
        problems.append(f"method={method!r} must be {' or '.join(METHODS)}")
    if not isinstance(lr, int | float) or not lr > 0:
        problems.append(f"lr={lr!r} must be a positive number")
    if not isinstance(layers, list | tuple | None):
        problems.append(f"layers={layers!r} must be a list of module paths")
    return problems


@torch.no_grad()
def pretrain(
    model: nn.Module,
    batches: Iterable[Any],
    method: str = "autoencoder",
    *,
    layers: Sequence[str] | None = None,
    epochs: int = EPOCHS,
    lr: float = LR,
    batch_size: int = BATCH_SIZE,
    examples: int = EXAMPLES,
) -> list[str]:
    """Replace the weights of a stack of sigmoid layers, lowest first, and return their paths.

    Each layer starts uniform in ±4 sqrt(6 / (fan_in + fan_out)), and learns by Adam, without labels, from the
    output of those below it. The inputs of one layer at a time are held on its device.

    Args:
        batches: `(*inputs, target)`, or tensors of inputs. The model's `forward` takes the inputs.
        method: `"autoencoder"` or `"rbm"`.
        layers: Paths of `nn.Linear` layers. By default, those that an `nn.Sigmoid` follows in a `Sequential`.
        epochs: Passes over the examples for each layer.
        examples: How many to take from `batches`.
    """
    counts = {"epochs": epochs, "batch_size": batch_size, "examples": examples}
    refuse("pretrain got bad arguments", _problems(method, layers, lr, **counts))
    stack, taken = _stack(model, layers), first_examples(batches, examples)
    gradients = autoencoder_gradients if method == "autoencoder" else rbm_gradients
    for path, layer in stack.items():
        rows = inputs_of(layer, model, taken).float()
        binary = bool(((rows >= 0) & (rows <= 1)).all())
        bound = 4 * math.sqrt(6 / (layer.in_features + layer.out_features))
        weight = rows.new_empty(layer.weight.shape).uniform_(-bound, bound)
        bias, mean = rows.new_zeros(layer.out_features), rows.mean(0)
        parameters = weight, bias, mean.logit(1e-3) if binary else mean
        optimizer = torch.optim.Adam(parameters, lr)
        for _ in range(epochs):
            for chosen in torch.randperm(len(rows), device=rows.device).split(batch_size):
                for tensor, gradient in zip(
                    parameters, gradients(rows[chosen], *parameters, binary), strict=True
                ):
                    tensor.grad = None if tensor is bias and layer.bias is None else gradient
                optimizer.step()
        if not weight.isfinite().all():
            raise FloatingPointError(f"Pretraining diverged at {path}. Standardise the inputs, or lower lr.")
        layer.weight.copy_(weight)
        if layer.bias is not None:
            layer.bias.copy_(bias)
    return list(stack)


class Pretraining(Callback):
    """Runs `pretrain` on the training data before the first step. A resumed fit is left alone.

    `method` may also be `"none"`, so that a search can choose. Under DDP rank 0's result goes to all ranks.

    Attributes:
        layers: The paths of the layers that were pretrained.
    """

    def __init__(
        self,
        method: str = "autoencoder",
        *,
        layers: Sequence[str] | None = None,
        epochs: int = EPOCHS,
        lr: float = LR,
        batch_size: int = BATCH_SIZE,
        examples: int = EXAMPLES,
    ) -> None:
        counts = {"epochs": epochs, "batch_size": batch_size, "examples": examples}
        checked = METHODS[0] if method == "none" else method
        refuse("Pretraining got bad arguments", _problems(checked, layers, lr, **counts))
        self._method = method
        self._options: dict[str, Any] = {"layers": layers, "lr": lr, **counts}
        self.layers: list[str] = []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._method != "none" and any(isinstance(p, DTensor) for p in pl_module.parameters()):
            raise SetupError("Pretraining cannot work on sharded weights. Use strategy='ddp'.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._method == "none" or trainer.global_step > 0:
            return
        # The fit then sees the same batches and dropout masks as one from a random start.
        with isolate_rng():
            self.layers = pretrain(
                pl_module, twin_of(trainer.train_dataloader), self._method, **self._options
            )
        for path in self.layers if trainer.world_size > 1 else ():
            for parameter in pl_module.get_submodule(path).parameters():
                distributed.broadcast(parameter.data, 0)
