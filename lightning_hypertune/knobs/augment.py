"""Image augmentation whose strengths can be tuned."""

from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor, nn

from lightning_hypertune.knobs import image_ops


@dataclass(frozen=True)
class Augmentation:
    """The range and nature of one strength.

    Attributes:
        high: The strength runs from 0, which is off, to this.
        integer: Only whole numbers differ in effect.
        geometric: A per-pixel target, such as a mask, would no longer match the image.
    """

    high: float
    integer: bool = False
    geometric: bool = False


AUGMENTATIONS: dict[str, Augmentation] = {
    "rotation": Augmentation(30.0, geometric=True),
    "translation": Augmentation(0.25, geometric=True),
    "cutout": Augmentation(0.7),
    "noise": Augmentation(1.0),
    "brightness": Augmentation(1.0),
    "contrast": Augmentation(1.0),
    "saturation": Augmentation(1.0),
    "hue": Augmentation(0.5),
    "scale_noise": Augmentation(0.3),
    "cutout_size": Augmentation(24.0, integer=True),
    "cutout_holes": Augmentation(4.0, integer=True),
    "mixup": Augmentation(1.0, geometric=True),
}
IMAGE = ("rotation", "translation", "cutout", "noise")

_COLOUR_OPS = {
    "brightness": image_ops.brightness_,
    "contrast": image_ops.contrast_,
    "saturation": image_ops.saturation_,
    "hue": image_ops.hue,
    "scale_noise": image_ops.scale_noise_,
}


class Augment(nn.Module):
    """Augment a batch of images on its device, with separate draws for each example.

    `Augment()` holds rotation, translation, cutout and noise, all at 0. `Augment("hue", rotation=10.0)`
    holds only those named, at 0 or at the strength given. See `AUGMENTATIONS` for the names and ranges.

    The input is a floating-point batch of shape (B, C, H, W) or (B, H, W). It is never modified or
    clamped. In eval mode, or with every strength at 0, it is returned as it is.

    In train mode a call takes one seed for each held augmentation from torch's global CPU generator,
    whatever the strengths. Two passes from one random state therefore share all their noise, here and
    in the layers after, and differ only by the effect of the strengths.

    Attributes:
        strengths: The current strength of each held augmentation. Write to it at any time.
    """

    def __init__(self, *names: str, **strengths: float) -> None:
        super().__init__()
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"Augment takes names one by one, as in Augment('hue', noise=0.1); got {names}.")
        held = dict.fromkeys(names if names or strengths else IMAGE, 0.0) | strengths
        _check_strengths(held)
        for name, strength in held.items():
            if AUGMENTATIONS[name].integer and strength != round(strength):
                raise ValueError(f"Augment got {name}={strength}, which is a count. Give a whole number.")
        self.strengths: dict[str, float] = {name: float(strength) for name, strength in held.items()}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={strength:g}" for name, strength in self.strengths.items())

    # Compiled, each new strength would recompile the model, and generators cannot be traced.
    @torch.compiler.disable
    def forward(self, images: Tensor) -> Tensor:
        if not self.training:
            return images
        _check_images(images)
        _check_strengths(self.strengths)
        seeds = torch.randint(2**62, (len(self.strengths),), device="cpu").tolist()
        draws = {
            name: image_ops.Draws(seed, images)
            for (name, strength), seed in zip(self.strengths.items(), seeds, strict=True)
            if (round(strength) if AUGMENTATIONS[name].integer else strength) > 0
        }
        if not draws or images.numel() == 0:
            return images
        batch = images if images.ndim == 4 else images.unsqueeze(1)
        return self._augment(batch, draws).to(images.dtype).reshape(images.shape)

    def _augment(self, batch: Tensor, draws: dict[str, image_ops.Draws]) -> Tensor:
        """Apply the augmentations that have draws, in place once there is a copy to work on."""
        strengths = self.strengths
        out = original = batch.to(image_ops.working_dtype(batch))
        if "mixup" in draws:
            out = image_ops.mixup(out, strengths["mixup"], draws["mixup"])
        if "rotation" in draws or "translation" in draws:
            angle, shift = out.new_zeros(len(out)), out.new_zeros(2, len(out))
            if "rotation" in draws:
                angle = draws["rotation"].symmetric(strengths["rotation"], len(out))
            if "translation" in draws:
                shift = draws["translation"].symmetric(strengths["translation"], 2, len(out))
            out = image_ops.rotate_and_shift(out, angle, shift)
        if out is original:
            out = out.clone()
        for name, op in _COLOUR_OPS.items():
            if name in draws:
                out = op(out, strengths[name], draws[name])
        if "cutout" in draws:
            image_ops.cutout_(out, strengths["cutout"], draws["cutout"])
        if "cutout_size" in draws:
            size, count = round(strengths["cutout_size"]), round(strengths.get("cutout_holes", 1))
            image_ops.holes_(out, size, count, draws["cutout_size"])
        if "noise" in draws:
            # Measured on the input, so that the other strengths do not change what this one means.
            image_ops.noise_(out, strengths["noise"] * image_ops.spread(original), draws["noise"])
        return out


def _check_strengths(strengths: dict[str, float]) -> None:
    problems = []
    for name, strength in strengths.items():
        if name not in AUGMENTATIONS:
            problems.append(f"there is no augmentation {name!r}; choose from {', '.join(AUGMENTATIONS)}")
        # The slack admits the top of the range after a trip through float32.
        elif not isinstance(strength, Real) or not 0 <= float(strength) <= AUGMENTATIONS[name].high + 1e-6:
            problems.append(f"{name} is {strength!r}; give a number from 0 to {AUGMENTATIONS[name].high:g}")
    if "cutout_holes" in strengths and "cutout_size" not in strengths:
        problems.append("cutout_holes counts holes that have no size; add cutout_size, as in cutout_size=4")
    if problems:
        raise ValueError("\n  ".join(["Augment cannot use these settings:", *problems]))


def _check_images(images: object) -> None:
    if not isinstance(images, Tensor):
        raise TypeError(f"Augment got a {type(images).__name__}. Pass it the tensor of images alone.")
    if not images.is_floating_point():
        raise TypeError(f"Augment got {images.dtype} images. Convert them first, as in images.float() / 255.")
    if images.ndim not in (3, 4):
        raise ValueError(
            f"Augment got shape {tuple(images.shape)}, and needs a batch of images: (B, C, H, W) or "
            "(B, H, W). Apply it before the images are flattened."
        )
