"""The operations behind `Augment`, on batches of shape (B, C, H, W).

A name that ends in an underscore works in place. No operation reads a value back from the device, and
none lets its strength change which random numbers it draws.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# The NTSC matrix. The rows for I and Q sum to 0, so grey has no chroma.
_LUMA = (0.299, 0.587, 0.114)
_RGB_TO_YIQ = (_LUMA, (0.5959, -0.2746, -0.3213), (0.2115, -0.5227, 0.3112))
_NOISE_WINDOWS = 8192


def working_dtype(images: Tensor) -> torch.dtype:
    """Return at least float32: 16 bits cannot address the pixels of a large image."""
    return torch.float64 if images.dtype == torch.float64 else torch.float32


class Draws:
    """A private stream of random numbers, delivered on the device of `images`."""

    def __init__(self, seed: int, images: Tensor) -> None:
        self._device, self._dtype = images.device, working_dtype(images)
        # Other devices may have no generator of their own.
        self._source = images.device if images.is_cuda else torch.device("cpu")
        self._generator = torch.Generator(self._source).manual_seed(seed)

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        return self._deliver(self._empty(shape).uniform_(low, high, generator=self._generator))

    def symmetric(self, bound: float, *shape: int) -> Tensor:
        return self.uniform(*shape, low=-bound, high=bound)

    def normal(self, *shape: int) -> Tensor:
        return self._deliver(self._empty(shape).normal_(generator=self._generator))

    def permutation(self, count: int) -> Tensor:
        return self._deliver(torch.randperm(count, generator=self._generator, device=self._source))

    def _empty(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self._source)

    def _deliver(self, numbers: Tensor) -> Tensor:
        return numbers.to(self._device, non_blocking=True)


def rotate_and_shift(images: Tensor, degrees: Tensor, shift: Tensor) -> Tensor:
    """Shift each image and rotate it about the frame's centre, in one bilinear resampling.

    `degrees` has shape (B,), and `shift` (2, B), in fractions of the width and the height. The edge
    pixels are extended: zeros would be a grey frame on a normalised image.
    """
    _, _, height, width = images.shape
    radians = degrees.deg2rad()
    cos, sin = radians.cos(), radians.sin()
    # grid_sample's coordinates run from -1 to 1 along both sides, hence the aspect ratios.
    xs, ys = (
        torch.linspace(1 / side - 1, 1 - 1 / side, side, dtype=images.dtype, device=images.device)
        for side in (width, height)
    )
    along_x = torch.stack([cos, sin * (width / height)], 1)[:, :, None, None] * xs
    along_y = torch.stack([sin * (-height / width), cos], 1)[:, :, None, None] * ys[:, None]
    along_y.sub_(shift.T[:, :, None, None], alpha=2)
    # One broadcast sum with the coordinate as an outer axis, which vectorises where affine_grid does not.
    grid = (along_x + along_y).permute(0, 2, 3, 1)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def mixup(images: Tensor, alpha: float, draws: Draws) -> Tensor:
    """Mix each image with a random partner, leaving the labels as they are.

    The smaller share is m = U^(1 / alpha) / 2. Mixup (Zhang et al., 2018) gives the label of the image
    with that share the weight m in the loss. Here an example keeps its label and takes the smaller share
    with probability m, which has the same expectation for any loss that is linear in the target. The
    shares follow Beta(alpha, alpha) at alpha = 1 and in the tails; unlike a Beta sampler's, they are a
    smooth function of alpha for fixed draws.
    """
    level, coin = draws.uniform(2, len(images), 1, 1, 1)
    minor = 0.5 * level ** min(1 / alpha, 1e30)  # The exponent must fit in float32.
    partners = images.index_select(0, draws.permutation(len(images)))
    return images.lerp(partners, torch.where(coin < minor, 1 - minor, minor))


def brightness_(images: Tensor, strength: float, draws: Draws) -> Tensor:
    """Multiply by a factor uniform in 1 +- strength."""
    return images.mul_(1 + draws.symmetric(strength, len(images), 1, 1, 1))


def scale_noise_(images: Tensor, strength: float, draws: Draws) -> Tensor:
    """Multiply by a factor uniform in [1 / (1 + strength), 1 + strength]."""
    return images.mul_(draws.uniform(len(images), 1, 1, 1, low=1 / (1 + strength), high=1 + strength))


def contrast_(images: Tensor, strength: float, draws: Draws) -> Tensor:
    """Scale the distance from the image's mean by a factor uniform in 1 +- strength."""
    return _blend_(images, images.mean((1, 2, 3), keepdim=True), strength, draws)


def saturation_(images: Tensor, strength: float, draws: Draws) -> Tensor:
    """Scale each RGB pixel's distance from its luma by a factor uniform in 1 +- strength."""
    if images.shape[1] != 3:
        return images
    red, green, blue = images.split(1, dim=1)
    luma = (red * _LUMA[0]).add_(green, alpha=_LUMA[1]).add_(blue, alpha=_LUMA[2])
    return _blend_(images, luma, strength, draws)


def _blend_(images: Tensor, anchor: Tensor, strength: float, draws: Draws) -> Tensor:
    change = draws.symmetric(strength, len(images), 1, 1, 1)
    return images.mul_(1 + change).sub_(anchor * change)


def hue(images: Tensor, strength: float, draws: Draws) -> Tensor:
    """Rotate RGB colours in the IQ plane of YIQ by up to `strength` of a full turn, keeping the luma."""
    if images.shape[1] != 3:
        return images
    to_yiq = torch.tensor(_RGB_TO_YIQ, dtype=torch.float64, device="cpu")
    (y, i, q), (from_y, from_i, from_q) = to_yiq, to_yiq.inverse().T
    parts = torch.stack(
        [from_y.outer(y), from_i.outer(i) + from_q.outer(q), from_q.outer(i) - from_i.outer(q)]
    )
    fixed, with_cos, with_sin = parts.to(images.dtype).to(images.device, non_blocking=True)
    angle = draws.symmetric(2 * math.pi * strength, len(images), 1, 1)
    matrix = (fixed + angle.cos() * with_cos + angle.sin() * with_sin)[..., None, None]
    # Not a matrix product, which autocast and TF32 would round.
    red, green, blue = images.split(1, dim=1)
    return (matrix[:, :, 0] * red).addcmul_(matrix[:, :, 1], green).addcmul_(matrix[:, :, 2], blue)


def cutout_(images: Tensor, side: float, draws: Draws) -> Tensor:
    """Zero a box whose sides are `side` of the image's, centred anywhere in it.

    A pixel on the box's edge fades by the share of it that is covered, so the size acts continuously.
    """
    _, _, height, width = images.shape
    y, x = draws.uniform(2, len(images), 1)
    rows = _coverage((y - side / 2) * height, side * height, height)
    columns = _coverage((x - side / 2) * width, side * width, width)
    return _erase_(images, rows, columns)


def holes_(images: Tensor, size: int, count: int, draws: Draws) -> Tensor:
    """Zero `count` squares of `size` whole pixels. One more hole leaves the earlier ones where they were."""
    _, _, height, width = images.shape
    for _ in range(count):
        y, x = draws.uniform(2, len(images), 1)
        rows = _coverage((y * height).floor() - size // 2, size, height)
        columns = _coverage((x * width).floor() - size // 2, size, width)
        _erase_(images, rows, columns)
    return images


def _coverage(start: Tensor, length: float, pixels: int) -> Tensor:
    """Return the share of each pixel that lies in [start, start + length], with shape (B, pixels)."""
    edges = torch.arange(pixels + 1, dtype=start.dtype, device=start.device)
    return (edges - start).clamp_(0, length).diff()


def _erase_(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return images.mul_((rows.neg()[:, None, :, None] * columns[:, None, None, :]).add_(1))


def spread(images: Tensor) -> Tensor:
    """Return the standard deviation of all pixels, as a constant. `Tensor.std` is much slower on CPU."""
    images = images.detach()
    return (images - images.mean()).square_().mean().sqrt()


def noise_(images: Tensor, std: Tensor, draws: Draws) -> Tensor:
    """Add Gaussian noise, independent between the pixels of an image.

    Drawing a number for every pixel of a batch would be the largest cost on CPU. So each example takes
    its own window of one fresh, longer sequence: examples share numbers, but never at the same pixel.
    """
    count, size = len(images), images[0].numel()
    windows = max(_NOISE_WINDOWS, count)
    pool = draws.normal(size + windows).mul_(std)
    # One start in each of `count` disjoint stretches, which keeps the starts distinct.
    stretch = windows // count
    starts = draws.permutation(count) * stretch + (draws.uniform(count) * stretch).long()
    return images.add_(pool.unfold(0, size, 1).index_select(0, starts).view(images.shape))
