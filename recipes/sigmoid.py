"""A deep network of sigmoid layers: the kind that layer-wise pretraining was invented for."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from .supervised import Classifier


class SigmoidNet(Classifier):
    """Takes square images in [0, 1]. Its layers start as torch's `nn.Linear` does."""

    def __init__(
        self,
        *,
        widths: Sequence[int] = (128,) * 5,
        image_size: int = 28,
        in_channels: int = 1,
        classes: int = 10,
        optimizer: str = "adam",
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        schedule: str = "constant",
    ) -> None:
        super().__init__(classes, optimizer, lr, weight_decay, schedule)
        self.save_hyperparameters()
        sizes = [in_channels * image_size**2, *widths]
        self.net = nn.Sequential(nn.Flatten())
        for inputs, outputs in pairwise(sizes):
            self.net.extend([nn.Linear(inputs, outputs), nn.Sigmoid()])
        self.net.append(nn.Linear(sizes[-1], classes))

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)
