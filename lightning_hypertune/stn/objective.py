"""What an estimator needs of a training run."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor

Weights = Mapping[str, Tensor]


class Pieces[Key](dict[Key, Tensor]):
    """Weights of which some hold only every nth slice of axis 1, with n in `strides`.

    A pass takes the other slices from the model, and gives no gradient for them.
    """

    def __init__(self, pieces: Mapping[Key, Tensor], strides: Mapping[Key, int]) -> None:
        super().__init__(pieces)
        self.strides = {key: stride for key, stride in strides.items() if stride > 1}


class Objective(Protocol):
    """The losses of one round, which draws one training batch, one validation batch and one random state.

    Each pass runs the model on `weights` instead of its own, and adds the gradient to their `.grad`.
    Of a sharded weight they hold this process's rows, whose gradient is already the mean over the processes.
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

    def read(self, numbers: Tensor) -> Tensor:
        """A vector on the host. Call it once, after the passes. It is a round's one wait for the device."""
