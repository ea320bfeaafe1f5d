"""Fashion-MNIST with clean training images, and corrupted validation and test images."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from .fashion_mnist import FashionMNISTData
from .files import DataError
from .splits import Rows, Splits


def _add_noise(images: Tensor, severity: float, rng: Generator) -> Tensor:
    return (images + 0.3 * severity * torch.randn(images.shape, generator=rng)).clamp(0, 1)


def _rotate(images: Tensor, severity: float, rng: Generator) -> Tensor:
    angle = math.radians(45) * severity * (2 * torch.rand(len(images), generator=rng) - 1)
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
    transform = torch.stack([cos, -sin, zero, sin, cos, zero], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(transform, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)


def _translate(images: Tensor, severity: float, rng: Generator) -> Tensor:
    size = images.shape[-1]
    reach = round(0.2 * severity * size)
    corners = torch.randint(2 * reach + 1, (len(images), 2), generator=rng).tolist()
    padded = zip(F.pad(images, [reach] * 4), corners, strict=True)
    return torch.stack([image[:, top : top + size, left : left + size] for image, (top, left) in padded])


def _occlude(images: Tensor, severity: float, rng: Generator) -> Tensor:
    size = images.shape[-1]
    side = min(round(0.5 * severity * size), size)
    offsets = torch.arange(size) - torch.randint(size - side + 1, (2, len(images), 1, 1), generator=rng)
    rows, columns = (offsets >= 0) & (offsets < side)
    return images.masked_fill(rows.unsqueeze(-1) & columns.unsqueeze(-2), 0)


CORRUPTIONS: dict[str, Callable[[Tensor, float, Generator], Tensor]] = {
    "none": lambda images, severity, rng: images,
    "noise": _add_noise,
    "rotation": _rotate,
    "translation": _translate,
    "occlusion": _occlude,
}


class CorruptedData(FashionMNISTData):
    """Each validation and test image is corrupted once; other options are `FashionMNISTData`'s.

    At `severity=1`: noise of deviation 0.3, rotation up to 45 degrees, translation up to a fifth of the
    side, or a black square of half the side.
    """

    def __init__(
        self,
        dir: str | Path | None = None,
        *,
        corruption: str = "rotation",
        severity: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(dir, **options)
        if corruption not in CORRUPTIONS:
            raise DataError(f"corruption must be one of {', '.join(CORRUPTIONS)}, not {corruption!r}.")
        if not isinstance(severity, int | float) or not severity >= 0:
            raise DataError(f"severity must be a number, 0 or more, not {severity!r}.")
        self.corruption = corruption
        self.severity = severity

    def load(self) -> Splits:
        train, val, test = super().load()
        rng = Generator().manual_seed(self.split_seed)
        return Splits(train, self._corrupt(val, rng), self._corrupt(test, rng))

    def _corrupt(self, rows: Rows, rng: Generator) -> Rows:
        images, labels = rows.tensors
        return Rows(CORRUPTIONS[self.corruption](images, self.severity, rng), labels)
