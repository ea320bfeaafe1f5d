"""What an estimator needs of a training run."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor

Weights = Mapping[str, Tensor]


class Objective(Protocol):
    """The losses of one round, which draws one training batch, one validation batch and one random state.

    Each pass runs the model on `weights` instead of its own, and adds the gradient to their `.grad`.
    """

    def train(self, positions: Sequence[float], weights: Weights) -> None:
        """The regularised training loss, with the knobs at `positions`."""

    def train_linearised(self, positions: Sequence[float], weights: Weights) -> None:
        """The same, with the network's output taken to first order around the model's own weights."""

    def validate(self, weights: Weights) -> None:
        """The validation loss, with every knob off."""

    def validate_on_training_batch(self, weights: Weights) -> None:
        """The same loss on the training batch."""

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the processes of the run."""
